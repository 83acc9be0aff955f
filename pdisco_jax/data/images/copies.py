"""Finds which photos are copies or near copies of others: by their hashes, and then by a closer look."""

import collections
from collections.abc import Collection, Sequence

import numpy as np
from jaxtyping import Int

from pdisco_jax.data.images.files import ImageFile
from pdisco_jax.data.images.lookalikes import Pair, confirmed
from pdisco_jax.data.images.perceptual_hash import BYTES, near_copies
from pdisco_jax.data.images.scans import require_readable, scan

_MOST_SHARING = 4  # photos with one hash that are paired, at each end of the list


def fingerprints_of(files: Sequence[ImageFile]) -> list[str]:
    """What a model keeps to know each file again: a short hash of its bytes, and its perceptual hash."""
    hashes = require_readable(files)["hashes"][:, 0]
    return [f"{file.short_hash}:{x.tobytes().hex()}" for file, x in zip(files, hashes, strict=True)]


def copy_groups(files: Sequence[ImageFile], near: bool = True) -> Int[np.ndarray, " files"]:
    """A number for each file, which it shares with its copies and, if `near`, its near copies."""
    from scipy.cluster.hierarchy import DisjointSet

    scans = scan(files)
    _, firsts, exact = np.unique(scans["digest"], return_index=True, return_inverse=True)
    if not (near and files):
        return exact
    distinct, groups = [files[index] for index in firsts.tolist()], DisjointSet(range(len(firsts)))
    pairs = _lookalikes(scans["hashes"][firsts], scans["hashes"][firsts, 0])
    for pair in confirmed(pairs, distinct):
        groups.merge(pair.photo, pair.other)
    return np.unique([groups[index] for index in exact.tolist()], return_inverse=True)[1]


def copies_among(
    files: Sequence[ImageFile],
    fingerprints: Collection[str],
    originals: Sequence[ImageFile],
    near: bool = True,
) -> dict[int, str]:
    """Finds the copies of fingerprinted photos.

    Args:
      files: the photos that may be copies.
      fingerprints: from `fingerprints_of`.
      originals: those fingerprinted photos that are at hand. A pair with one of them gets a closer look, and
        for the others the hash alone decides.
      near: whether near copies count.

    Returns:
      For the index of each copy among `files`, the short hash of its original.
    """
    require_readable(files)
    looks = dict(fingerprint.partition(":")[::2] for fingerprint in sorted(fingerprints))
    copies = {n: file.short_hash for n, file in enumerate(files) if file.short_hash in looks}
    if not (near and files):
        return copies
    at_hand = [*files, *originals]
    present = {file.short_hash for file in originals}
    # Models of format 2 and earlier have no perceptual hashes.
    absent = {short: look for short, look in looks.items() if look and short not in present}
    shorts = [*(file.short_hash for file in at_hand), *absent]
    stored = np.frombuffer(bytes.fromhex("".join(absent.values())), np.uint8).reshape(-1, BYTES)

    # One search among all the photos, which also tells whether they are posed alike.
    hashes = scan(at_hand)["hashes"]
    pairs = _lookalikes(hashes, np.concatenate([hashes[:, 0], stored]))
    pairs = [pair for pair in pairs if min(pair[:2]) < len(files) <= max(pair[:2])]
    by_hash_alone = [pair for pair in pairs if pair.other >= len(at_hand)]
    for pair in (*confirmed([x for x in pairs if x.other < len(at_hand)], at_hand), *by_hash_alone):
        copy, original = sorted(pair[:2])
        copies.setdefault(copy, shorts[original])
    return copies


def _lookalikes(sought: np.ndarray, known: np.ndarray) -> list[Pair]:
    """`near_copies`, for hashes that may repeat. `known` starts with the sought photos' own."""
    distinct, inverse = np.unique(known, return_inverse=True, axis=0)
    owners = collections.defaultdict(list)
    for index, row in enumerate(inverse.ravel().tolist()):
        owners[row].append(index)
    return [
        Pair(photo, other, frame)
        for photo, row, frame in near_copies(sought, distinct).T.tolist()
        for other in dict.fromkeys([*owners[row][:_MOST_SHARING], *owners[row][-_MOST_SHARING:]])
        if other != photo
    ]
