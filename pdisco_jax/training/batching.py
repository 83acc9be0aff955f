"""What every pass over a split without gradients shares: its batch size, its queue and its progress bar."""

import collections
from collections.abc import Iterable, Iterator
from typing import TypeVar

from jax.sharding import Mesh
from tqdm import tqdm

from pdisco_jax import hosts
from pdisco_jax.backbones import Spec

Result = TypeVar("Result")


def default_batch_size(spec: Spec, mesh: Mesh) -> int:
    """Enough tokens to fill each device, and few enough for the smallest one's memory."""
    tokens = 2**11 if mesh.devices.flat[0].platform == "cpu" else 2**16
    return mesh.size * max(round(tokens / spec.tokens), 1)


def ahead(results: Iterable[Result], depth: int = 2) -> Iterator[Result]:
    """Starts later results before handing over each one, so that the devices always have work."""
    queued: collections.deque[Result] = collections.deque()
    for result in results:
        queued.append(result)
        if len(queued) > depth:
            yield queued.popleft()
    yield from queued


def with_progress(batches: Iterable[Result], title: str, images: int, batch_size: int) -> Iterable[Result]:
    return tqdm(
        batches,
        title,
        -(-images // batch_size),
        unit="batch",
        leave=False,
        disable=None if hosts.is_leader() else True,
    )
