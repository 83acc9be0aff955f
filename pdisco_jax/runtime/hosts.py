"""Several processes acting as one run. In a single process, everything here is trivial."""

import contextlib
import ipaddress
import itertools
import operator
import os
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils

from pdisco_jax.runtime.errors import UserError

_ITEMS_IN_AN_EXCHANGE = 16
# A host that fails waits this long for the others to end too, and then JAX stops them all.
_SECONDS_TO_LEAVE = 15


def join(coordinator: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Connects this process to the others. On a TPU pod or under Slurm, JAX finds what is None."""
    given = [value is not None for value in (coordinator, num_processes, process_id)]
    # That service would take SIGTERM, and leave the process deaf until the training loop listens.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            coordinator,
            num_processes,
            process_id,
            cluster_detection_method="deactivate" if all(given) else None,
            coordinator_bind_address=bind_address(coordinator),
            shutdown_timeout_seconds=_SECONDS_TO_LEAVE,
        )
    except ValueError as error:
        raise UserError(
            f"Cannot join the other hosts ({str(error).splitlines()[0].rstrip('.')}). "
            "Give --coordinator, --num-processes and --process-id."
        ) from error


def bind_address(coordinator: str | None) -> str | None:
    """Where process 0 listens. None leaves it to JAX_COORDINATOR_BIND_ADDRESS, or else to every interface."""
    if not coordinator or "JAX_COORDINATOR_BIND_ADDRESS" in os.environ:
        return None
    host = coordinator.rpartition(":")[0].strip("[]")
    with contextlib.suppress(ValueError):
        if host == "localhost" or ipaddress.ip_address(host):
            return coordinator
    # Debian maps a machine's own name to loopback, which no other reaches.
    with contextlib.suppress(OSError):
        return None if ipaddress.ip_address(socket.gethostbyname(host)).is_loopback else coordinator
    return None


def leave() -> None:
    """Waits for all hosts, since one that ended while the leader was still writing would stop it."""
    if jax.distributed.is_initialized():
        barrier()


def are_several() -> bool:
    return jax.process_count() > 1


def is_leader() -> bool:
    """Whether this is process 0, which alone writes files."""
    return jax.process_index() == 0


def own_share(rows: np.ndarray) -> np.ndarray:
    """What this host's devices hold of a last axis that is laid over all devices."""
    return np.split(rows, jax.process_count(), axis=-1)[jax.process_index()]


def gather[Tree](tree: Tree) -> Tree:
    """Whole NumPy arrays on every host, from arrays that span hosts or from each one's `own_share`."""
    return multihost_utils.process_allgather(tree, tiled=True) if are_several() else jax.device_get(tree)


def share_work[Item, Tree](
    work: Callable[[Sequence[Item]], Iterable[list[Tree]]], items: Sequence[Item]
) -> Iterator[list[Tree]]:
    """Deals the items among the hosts, and yields every item's results, in order, on each of them.

    Args:
      work: gives one or more results for each of this host's items. All results have the same shapes.
      items: the same on every host.
    """
    if not are_several():
        yield from work(items)
        return
    hosts = jax.process_count()
    padded = [*items, *items[-1:] * (-len(items) % hosts)]
    own = iter(work(padded[jax.process_index() :: hosts]))
    remaining = len(items)
    while done := list(itertools.islice(own, _ITEMS_IN_AN_EXCHANGE)):
        by_host = _exchange(done)
        in_order = [results for turn in zip(*by_host, strict=True) for results in turn]
        yield from in_order[:remaining]
        remaining -= len(in_order)


def _exchange[Tree](own: list[list[Tree]]) -> list[list[list[Tree]]]:
    """Every host's results, by host and then by item."""
    counts = gather(np.array([[len(results) for results in own]]))
    flat = [result for results in own for result in results]
    room = 1 << (int(counts.sum(axis=1).max()) - 1).bit_length()  # a power of two, so that few shapes compile
    flat += flat[-1:] * (room - len(flat))
    stacked = gather(jax.tree.map(lambda *values: np.stack(values), *flat))
    by_host = []
    for host, own_counts in enumerate(counts):
        results = (jax.tree.map(operator.itemgetter(host * room + row), stacked) for row in range(room))
        by_host.append([list(itertools.islice(results, count)) for count in own_counts.tolist()])
    return by_host


def anywhere(condition: bool) -> bool:
    """Whether it holds on any host. Hosts must decide alike, or they would wait for ever."""
    return bool(gather(np.array([condition])).any())


def smallest(value: int) -> int:
    """The least of the hosts' values. Hosts must read equally far ahead in a stream from `share_work`."""
    return int(gather(np.array([value])).min())


def everywhere(condition: bool) -> bool:
    return not anywhere(not condition)


def barrier() -> None:
    anywhere(False)


def from_leader[Tree](tree: Tree) -> Tree:
    return multihost_utils.broadcast_one_to_all(tree) if are_several() else tree
