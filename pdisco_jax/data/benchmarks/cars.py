"""Stanford Cars. Its boxes and labels count from 1."""

from typing import NamedTuple

from etils import epath

from pdisco_jax.data.benchmarks.tables import variables_of
from pdisco_jax.data.dataset import Dataset, Example
from pdisco_jax.data.folders.listing import find
from pdisco_jax.data.images.files import ImageFile, require_files
from pdisco_jax.runtime.errors import UserError, repeated

_TEST_LABELS = "cars_test_annos_withlabels.mat"


class _Annotation(NamedTuple):
    name: str  # with its folder, since both splits number their images from 00001
    class_id: int
    box: tuple[int, int, int, int]


def read(root: epath.Path) -> Dataset:
    with variables_of(find(root, "cars_meta.mat")) as variables:
        names = {n: str(name.item()) for n, name in enumerate(variables["class_names"].ravel(), start=1)}
    train = _read_split("cars_train", find(root, "cars_train_annos.mat"), names)
    test = _read_split("cars_test", _find_test_labels(root), names)
    class_ids = sorted({annotation.class_id for annotation in train + test})
    labels = {class_id: label for label, class_id in enumerate(class_ids)}

    def examples(split: list[_Annotation], name: str) -> list[Example]:
        folder = find(root, name)
        paths = [folder / x.name.partition("/")[2] for x in split]
        require_files(paths, root)
        return [
            Example(x.name, labels[x.class_id], ImageFile.at(y), x.box)
            for x, y in zip(split, paths, strict=True)
        ]

    class_names = tuple(names[class_id] for class_id in class_ids)
    return Dataset(
        "Stanford Cars", class_names, examples(train, "cars_train"), test=examples(test, "cars_test")
    )


def _find_test_labels(root: epath.Path) -> epath.Path:
    if (path := find(root, _TEST_LABELS)).exists():
        return path
    raise UserError(
        f"{root / _TEST_LABELS} is missing, and the devkit's cars_test_annos.mat has no labels. "
        "Add that file, which is a separate download."
    )


def _read_split(folder: str, path: epath.Path, names: dict[int, str]) -> list[_Annotation]:
    with variables_of(path) as variables:
        rows = variables["annotations"].ravel()
        has_labels = "class" in rows.dtype.names
        split = sorted(
            _Annotation(
                f"{folder}/{row['fname'].item()}",
                int(row["class"].item()),
                _box(*(int(row[f"bbox_{corner}"].item()) for corner in ("x1", "y1", "x2", "y2"))),
            )
            for row in (rows if has_labels else ())
        )
    if not has_labels:
        raise UserError(f"{path} has no labels. Replace it with the official {path.name}.")
    if twice := repeated(annotation.name for annotation in split):
        raise UserError(f"{path} names {twice[0]} twice. Keep one row.")
    if unknown := {annotation.class_id for annotation in split} - names.keys():
        raise UserError(f"{path} has class {min(unknown)}, which cars_meta.mat lacks. Restore both files.")
    return split


def _box(left: int, top: int, right: int, bottom: int) -> tuple[int, int, int, int]:
    """The file gives the first and last pixels inside the box."""
    return left - 1, top - 1, right - left + 1, bottom - top + 1
