"""Small data sets, written in the official layouts."""

import io
import json

import numpy as np
import scipy.io
from PIL import Image

from tests.helpers import DATA


def jpeg(seed=0, size=(80, 60), mode="RGB"):
    noise = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
    Image.fromarray(noise).resize(size).convert(mode).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def write_cub(root, classes=(1, 2, 3, 4, 5), per_class=4):
    """Image n is the same in any subset. Odd images train, and each has three keypoints."""
    labels = {10 * label + index: label for label in classes for index in range(per_class)}
    names = {image: f"{label:03}.Bird_{label}/{image}.jpg" for image, label in labels.items()}
    tables = {
        "classes.txt": [f"{label} {label:03}.Bird_{label}" for label in classes],
        "images.txt": [f"{image} {name}" for image, name in names.items()],
        "image_class_labels.txt": [f"{image} {label}" for image, label in labels.items()],
        "train_test_split.txt": [f"{image} {image % 2}" for image in labels],
        "bounding_boxes.txt": [f"{image} 12.0 6.0 50.0 40.0" for image in labels],
        "parts/part_locs.txt": [
            f"{image} {part} {5.0 + 15 * part + image % 7} {12.0 * part + image % 5} 1"
            for image in labels
            for part in (1, 2, 3)
        ],
    }
    for name, rows in tables.items():
        write(root / name, "\n".join(rows) + "\n")
    for image, name in names.items():
        write(root / "images" / name, jpeg(image))
    return root


def write_ood(root):
    """The drawn Seg images in the OOD layout. Image 1 is the test split."""
    seg = DATA / "masks" / "PartImageNet"
    coco = json.loads((seg / "annotations/test/test.json").read_text())
    write(root / "train.json", json.dumps(coco))
    rows = []
    for image in coco["images"]:
        name, wordnet_id = image["file_name"], image["file_name"][:9]
        write(root / "train" / wordnet_id / name, (seg / "images/test" / name).read_bytes())
        rows.append(f"{image['id']}\t{int(image['id'] == 1)}\t7\t{wordnet_id}\t{name}\n")
    write(root / "train_test_split_pimagenet_ood.txt", "".join(rows))
    return root


def write_seg(root):
    """The drawn Seg annotations as all three splits, with other images and names in each."""
    seg = DATA / "masks" / "PartImageNet"
    for split in ("train", "val", "test"):
        coco = json.loads((seg / "annotations/test/test.json").read_text())
        for image in coco["images"]:
            content = jpeg([len(split), image["id"]], (image["width"], image["height"]))
            image["file_name"] = image["file_name"].replace("_", f"_{split}")
            write(root / "images" / split / image["file_name"], content)
        write(root / f"annotations/{split}/{split}.json", json.dumps(coco))
    return root


def write_cars_annotations(path, rows):
    """A row is a file name, a box's corners and, unless the file is unlabelled, a class."""
    fields = ("fname", "bbox_x1", "bbox_y1", "bbox_x2", "bbox_y2", "class")[: len(rows[0])]
    scipy.io.savemat(path, {"annotations": np.array([rows], [(field, object) for field in fields])})


def write_cars(root, classes=(2, 3, 5)):
    """Some of five classes. Both splits have an image of each, under the same names."""
    rows = [(f"{label:05}.jpg", 11, 6, 60 + label, 45, label) for label in classes]
    for seed, split in enumerate(("cars_train", "cars_test")):
        for name, *_, label in rows:
            write(root / split / name, jpeg(10 * label + seed))
    (devkit := root / "devkit").mkdir()
    names = np.array([[f"Car {label} Sedan 2012" for label in range(1, 6)]], object)
    scipy.io.savemat(devkit / "cars_meta.mat", {"class_names": names})
    write_cars_annotations(devkit / "cars_train_annos.mat", rows)
    write_cars_annotations(devkit / "cars_test_annos.mat", [row[:-1] for row in rows])
    write_cars_annotations(root / "cars_test_annos_withlabels.mat", rows)
    return root


def dogs_xml(*boxes):
    edges = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    objects = "".join(f"<object><bndbox>{edges.format(*box)}</bndbox></object>" for box in boxes)
    return f"<annotation>{objects}</annotation>"


def write_dogs_list(path, labels):
    columns = np.array(list(labels), object)[:, None], np.array(list(labels.values()), np.uint8)[:, None]
    scipy.io.savemat(path, dict(zip(("file_list", "labels"), columns, strict=True)))


def write_dogs(root, classes=(2, 7, 120)):
    """Image 0 of each class trains, and image 1 tests."""
    for index, split in enumerate(("train", "test")):
        labels = {f"n{label:08}-Dog_{label}/n{label:08}_{index}.jpg": label for label in classes}
        for name, label in labels.items():
            write(root / "Images" / name, jpeg(10 * label + index))
            write(root / "Annotation" / name.removesuffix(".jpg"), dogs_xml((10, 0, 59, 39)))
        write_dogs_list(root / f"{split}_list.mat", labels)
    return root


def write_tfds(folder, dataset):
    import tensorflow_datasets as tfds

    class Prepared(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        name, VERSION = "prepared", tfds.core.Version("1.0.0")

        def _info(self):
            label = tfds.features.ClassLabel(names=dataset.class_names)
            features = tfds.features.FeaturesDict({"image": tfds.features.Image(), "label": label})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, _):
            splits = {name: getattr(dataset, name) for name in ("train", "validation", "test")}
            return {name: self._generate_examples(examples) for name, examples in splits.items() if examples}

        def _generate_examples(self, examples):
            for example in examples:
                yield example.name, {"image": example.image.read(), "label": example.label}

    offline = tfds.download.DownloadConfig(try_download_gcs=False)
    Prepared(data_dir=folder, file_format="array_record").download_and_prepare(download_config=offline)
    return folder / "prepared"


def write_photos(root, names):
    for seed, name in enumerate(names):
        write(root / name, jpeg(seed))
    return root


def write_attributes(root):
    """Of four attributes, every class has the first and none has the last."""
    write(
        root.parent / "attributes.txt",
        "1 has_wings::yes\n2 has_crown::red\n3 has_bill::=long\n4 has_fins::yes\n",
    )
    rows = [f"90.0 {20 * label}.0 {100 - 20 * label}.0 0.0\n" for label in range(1, 6)]
    write(root / "attributes/class_attribute_labels_continuous.txt", "".join(rows))
    return root
