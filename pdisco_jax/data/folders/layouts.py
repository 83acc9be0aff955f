"""What a tree of folders means: each photo's split and class, from the paths alone.

Where a tree can be read in two ways, it is refused, and the error gives the `--layout` for each.
"""

import collections
import fnmatch
import logging
import re
from collections.abc import Collection, Iterable, Mapping

from pdisco_jax.data.dataset import SPLITS
from pdisco_jax.data.folders.split_names import mention_in, split_named
from pdisco_jax.runtime.errors import UserError, some_of

log = logging.getLogger(__name__)

Path = tuple[str, ...]  # folders, then the file's name
Splits = dict[str, dict[Path, Path]]  # by split: each photo's path, and the part of it below the split

AS_CLASSES = "If they are classes, give --layout classes."
_AS_SPLITS = "If they hold splits, name those to use, as in --layout train=FOLDER,test=FOLDER."
_DATE = re.compile(r"(19|20)\d\d(?![a-z])", re.I)


def divide(paths: Collection[Path], layout: str) -> Splits:
    """The photos by split. With no splits, all are in `train`."""
    if "=" in layout:
        return _as_given(paths, layout)
    if layout not in ("", "classes", "unlabelled"):
        raise UserError(f"The layout is {layout!r}. Give classes, unlabelled, or train=FOLDER,test=FOLDER.")
    whole = _unwrapped({path: path for path in paths}, keep=set(filter(split_named, _all_folders(paths))))
    if layout != "classes":
        for level in (0, 1):  # SPLIT/CLASS, or else CLASS/SPLIT
            if named := _splits_among({path[level:] for path in whole.values()}, is_top=not level):
                return _by_split(whole, named, level)
    return {"train": _unwrapped(whole)}


def classes_in(splits: Splits, layout: str) -> dict[Path, str | None]:
    """Each photo's class: the first folder below its split, once wrapping folders are passed."""
    if layout == "unlabelled":
        return {path: None for paths in splits.values() for path in paths}
    trained = _tops((train := _unwrapped(splits.get("train", {}))).values())
    inner = {split: train if split == "train" else _unwrapped(x, keep=trained) for split, x in splits.items()}
    if layout != "classes":
        _refuse_doubtful_classes(list(train.values()), check_splits=not layout)
    tops = [set(map(str.casefold, _tops(paths.values()))) for paths in inner.values()]
    are_wrappers = max(map(len, tops)) < 2 and any(x != tops[0] for x in tops)  # as train/train and test/test
    return {
        path: below[0] if below[1:] and not are_wrappers else None
        for paths in inner.values()
        for path, below in paths.items()
    }


def _all_folders(paths: Iterable[Path]) -> set[str]:
    return {folder for path in paths for folder in path[:-1]}


def _tops(paths: Iterable[Path]) -> set[str]:
    return {path[0] for path in paths if path[1:]}


def _unwrapped(paths: dict[Path, Path], keep: Collection[str] = ()) -> dict[Path, Path]:
    """The paths below any folders that merely wrap other folders, as archives' do."""
    while len(tops := _tops(paths.values())) == 1:
        nested = [path for path in paths.values() if path[2:]]
        mentions = [mention_in(path[1]) for path in nested]
        wraps_splits = all(mentions) or len({mention[0] for mention in mentions if mention}) > 1
        if 2 * len(nested) <= len(paths) or (min(tops) in keep and not wraps_splits):
            break
        paths = {path: below[1:] or below for path, below in paths.items()}
    return paths


def _splits_among(paths: set[Path], is_top: bool) -> dict[str, str]:
    """The split of each top folder, or nothing if they are classes. A class may be called "train"."""
    tops, nested = _tops(paths), {path[0] for path in paths if path[2:]}
    mentions = {top: mention for top in tops if (mention := mention_in(top))}
    splits = {top: split for top, (split, _) in mentions.items()}
    if list(splits.values()).count("test") == 2 and "validation" not in splits.values():
        splits |= {top: "validation" for top in splits if "eval" in top.lower()}
    kinds, is_plain = set(splits.values()), len({rest for _, rest in mentions.values()} - {""}) < 2
    if len(kinds) == len(tops) > 1 and (is_plain or (is_top and nested == tops)):
        return splits
    if is_top and len(kinds) == len(tops) == 1 and split_named(min(tops)):
        return splits
    exact = {top for top in splits if split_named(top)}
    is_lone = is_top and (exact & nested or len(exact) > 1 or (nested and splits.keys() == tops))
    if is_lone or (len(kinds) > 1 and (exact or 2 * len(splits) > len(tops))):
        raise UserError(f"Cannot tell what the folders {some_of(tops)} are. {_AS_SPLITS} {AS_CLASSES}")
    return {}


def _by_split(paths: dict[Path, Path], named: Mapping[str, str], level: int) -> Splits:
    splits: Splits = collections.defaultdict(dict)
    for path, below in paths.items():
        if below[level + 1 :]:
            splits[named[below[level]]][path] = below[:level] + below[level + 1 :]
    if 2 * sum(map(len, splits.values())) < len(paths):
        raise UserError(f"Most photos lie outside the folders {some_of(named)}. {_AS_SPLITS} {AS_CLASSES}")
    return splits


def _as_given(paths: Collection[Path], layout: str) -> Splits:
    """From text like `train=site*,test=site9`, in which a later folder overrules an earlier one."""
    placed: dict[Path, tuple[str | None, Path]] = {}
    for entry in layout.split(","):
        word, _, pattern = entry.partition("=")
        steps = pattern.strip().strip("/").split("/")
        inside = [x for x in paths if x[len(steps) :] and all(map(_fits, x, steps))]
        if (split := split_named(word)) not in SPLITS or not inside:
            folders = some_of(_tops(paths))
            raise UserError(f"The layout's {entry!r} must name a split and a folder of photos: {folders}.")
        placed |= {path: (split, path[len(steps) :]) for path in inside}
    splits: Splits = collections.defaultdict(dict)
    for path, (split, below) in placed.items():
        splits[str(split)][path] = below
    return splits


def _fits(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def _refuse_doubtful_classes(paths: list[Path], check_splits: bool) -> None:
    tops = _tops(paths)
    if tops and 2 * sum(not path[1:] for path in paths) > len(paths):
        raise UserError(
            f"Most photos lie beside the folders {some_of(tops, 3)}, and not in them. {AS_CLASSES} "
            "To use every photo, give --layout unlabelled."
        )
    if check_splits and (
        held := [x for x in _all_folders(y[1:] for y in paths) if split_named(x) in SPLITS[1:]]
    ):
        raise UserError(
            f"Photos in folders named {some_of(held, 3)} would be trained on. {_AS_SPLITS} {AS_CLASSES}"
        )
    direct = {path[0] for path in paths if len(path) == 2}
    pairs = {path[:2] for path in paths if path[2:] and path[0] not in direct and not _DATE.match(path[1])}
    seconds = collections.Counter(second for _, second in pairs)
    if len(seconds) > 1 and (shared := [name for name, count in seconds.items() if count > 1]):
        raise UserError(
            f"The folders {some_of(tops)} repeat the names {some_of(shared, 3)}, which may be the classes. "
            f"If so, name the folders to use, as in --layout train={min(tops)} or train=*. If the outer "
            "ones are the classes, give --layout classes."
        )
