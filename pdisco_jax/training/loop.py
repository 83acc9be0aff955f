"""The one training loop."""

import collections
import contextlib
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import Array

from pdisco_jax.backbones.base import Params
from pdisco_jax.data.batches import Batch, stack, training_batches, training_row
from pdisco_jax.data.dataset import Example
from pdisco_jax.methods.base import Method, Stage
from pdisco_jax.methods.head import Outputs
from pdisco_jax.runtime import devices, hosts
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.interruptions import StopRequest
from pdisco_jax.training.checkpoints import Checkpoints
from pdisco_jax.training.layout import BatchLayout
from pdisco_jax.training.memory import compile_steps
from pdisco_jax.training.step import initial_state, split_params

# The host hears of a step only after queueing this many more, so the devices never wait for it.
_STEPS_AHEAD = 3
_STEPS_BETWEEN_ASKING = 10

Logged = dict[str, Array]  # one step's values, still on the devices


class Progress(NamedTuple):
    step: int  # how many are done
    logged: dict[str, float]  # means since the last that had any
    for_review: bool  # if so, an epoch has ended, and `Trainer.params` is at this step


class Trainer:
    """Runs a method's stages, from the latest checkpoint if there is one."""

    def __init__(
        self,
        method: Method,
        params: Params,
        examples: Sequence[Example],
        layout: BatchLayout,
        checkpoints: Checkpoints,
        outputs_of: Callable[[Params], Iterable[tuple[int, Outputs]]] = lambda _: (),
        recompute: Callable[[Batch], Batch] | None = None,
    ) -> None:
        """Places the parameters on the devices.

        Args:
          method: with its config.
          params: all that it starts from, whether they train or not.
          examples: one epoch.
          layout: of a batch. It gets more microbatches if memory is short.
          checkpoints: of this run.
          outputs_of: gives each training image's label and outputs, for a stage's `finish`.
          recompute: gives a batch the features that found no room in the cache.
        """
        self._method, self._config, self._examples = method, method.config, examples
        self._layout, self._checkpoints, self._outputs_of = layout, checkpoints, outputs_of
        self.steps_per_epoch = len(examples) // method.config.train.batch_size
        self._recompute, self.total_steps = recompute or (lambda batch: batch), 0
        self._stages: list[tuple[Stage, range]] = []
        for stage in method.stages():
            start, self.total_steps = self.total_steps, self.total_steps + stage.epochs * self.steps_per_epoch
            self._stages.append((stage, range(start, self.total_steps)))

        trained, frozen = split_params(method, params)
        self._frozen = devices.place(method.network.cast_for_matmuls(frozen), layout.mesh)
        self._state = checkpoints.restore(initial_state(method, trained, layout.mesh))
        self.first_step = int(self._state.step)

    @property
    def trained(self) -> Params:
        return self._state.average or self._state.params

    @property
    def params(self) -> Params:
        """All parameters, on the devices. They are valid until the next step."""
        return self._frozen | self.trained

    def run(self) -> Iterator[Progress]:
        """Trains from the latest checkpoint to the end, and yields as each step finishes."""
        config = self._config
        queued: collections.deque[tuple[int, Logged]] = collections.deque()
        unlogged: list[Logged] = []
        saved_at = time.monotonic()
        with StopRequest() as request, contextlib.closing(self._steps()) as steps:
            for step, metrics in enumerate(steps, start=self.first_step + 1):
                self._checkpoints.check()
                queued.append((step, metrics))
                is_due = time.monotonic() - saved_at > 60 * config.train.checkpoint_minutes
                stops, is_due = self._agree(step, request.signal is not None, is_due)
                saves = stops or is_due or self._saves_at(step)
                while len(queued) > (0 if saves else _STEPS_AHEAD):
                    done, metrics = queued.popleft()
                    unlogged.append(jax.block_until_ready(metrics))
                    logged = {}
                    if done % config.train.log_every == 0 or (saves and done == step):
                        logged, unlogged = _finite_means(unlogged, done), []
                    yield Progress(done, logged, self._reviews_at(done))
                if saves:
                    self._checkpoints.save(step, self._state)
                    saved_at = time.monotonic()
                if stops:
                    request.stop(step)

    def _steps(self) -> Generator[Logged, None, None]:
        """Queues each remaining step on the devices, and yields what it will log."""
        if self.first_step >= self.total_steps:
            return
        config, method = self._config, self._method
        one_example = stack([training_row(self._examples[0], method.view, np.random.default_rng(0))])
        row = jax.tree.map(lambda x: x[0], self._recompute(one_example))
        self._layout, compiled = compile_steps(
            method, self._layout, self._state, self._frozen, row, self.steps_per_epoch
        )
        batches = training_batches(
            self._examples,
            method.view,
            batch_size=config.train.batch_size,
            seed=config.seed,
            steps=range(self.first_step, self.total_steps),
            microbatches=self._layout.microbatches,
            threads=config.data.threads,
        )
        with contextlib.closing(batches):
            for index, (stage, steps) in enumerate(self._stages):
                for step in range(max(steps.start, self.first_step), steps.stop):
                    if self._restarts_at(step, steps):
                        self._state = self._state.replace(optimizer=_zeros_like(self._state.optimizer))
                    batch = self._layout.place(self._recompute(next(batches)))
                    self._state, metrics = compiled[index](self._state, self._frozen, batch)
                    if stage.finish and step == steps[-1]:
                        self._replace(stage.finish(self.params, self._outputs_of(self.params)))
                    yield metrics

    def _restarts_at(self, step: int, stage: range) -> bool:
        return step == stage.start or (self._config.optimizer.restarts and step % self.steps_per_epoch == 0)

    def _replace(self, params: Params) -> None:
        def replaced(held: Params) -> Params:
            return held and held | devices.place(params, self._layout.mesh)

        state = self._state
        self._state = state.replace(params=replaced(state.params), average=replaced(state.average))

    def _agree(self, step: int, *wishes: bool) -> tuple[bool, ...]:
        """What any host wishes. Asking makes the devices wait, so several hosts ask only now and then."""
        if hosts.are_several() and step % _STEPS_BETWEEN_ASKING:
            return (False,) * len(wishes)
        return tuple(map(hosts.anywhere, wishes))

    def _reviews_at(self, step: int) -> bool:
        every = self._config.train.review_every * self.steps_per_epoch
        return step % every == 0 or step == self.total_steps

    def _saves_at(self, step: int) -> bool:
        every = self._config.train.checkpoint_every
        return self._reviews_at(step) or (every > 0 and step % every == 0)


@jax.jit
def _zeros_like(tree: optax.OptState) -> optax.OptState:
    return jax.tree.map(lambda x: x * 0, tree)  # unlike new zeros, these stay on the same devices


def _finite_means(steps: list[Logged], step: int) -> dict[str, float]:
    means = jax.tree.map(lambda *values: np.mean(values, axis=0, dtype=float), *jax.device_get(steps))
    if broken := [name for name, mean in means.items() if not np.isfinite(mean).all()]:
        raise UserError(
            f"Training diverged by step {step}: {', '.join(broken)} not finite. "
            "Nothing from then on was saved. Lower optimizer.rates."
        )
    *parts, background = means.pop("part_usage").tolist()
    usage = {f"part_usage/{number}": share for number, share in enumerate(parts, start=1)}
    return {name: float(x) for name, x in means.items()} | usage | {"part_usage/background": background}
