"""Gives examples their objects' regions, from the foreground in the tiles of each whole photo."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from pdisco_jax.data.dataset import Example
from pdisco_jax.data.images.scans import require_readable
from pdisco_jax.masks.regions import region_among, tiles_of


def tiled(examples: Sequence[Example]) -> list[list[Example]]:
    """What the first look sees of each photo."""
    sizes = require_readable([example.image for example in examples])["size"].tolist()
    return [
        [dataclasses.replace(example, region=region, cached={}) for region in tiles_of(tuple(size))]
        for example, size in zip(examples, sizes, strict=True)
    ]


def located(
    examples: Sequence[Example], tiles: Sequence[Sequence[Example]], scores: Iterator[np.ndarray]
) -> list[Example]:
    """`scores` are the foreground's, for each tile in turn."""
    regions = (
        region_among([x.region for x in own if x.region], list(itertools.islice(scores, len(own))))
        for own in tiles
    )
    return [dataclasses.replace(x, region=y) for x, y in zip(examples, regions, strict=True)]
