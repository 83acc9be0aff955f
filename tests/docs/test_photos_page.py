"""The commands of docs/your-photos.md, on drawn creatures with no labels."""

import contextlib
import csv
import json
import re
import shlex
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

import pdisco_jax
from pdisco_jax import cli
from pdisco_jax.data.benchmarks.creatures import PARTS, Creature
from pdisco_jax.data.images.colours import part_colours, to_cielab
from tests.helpers import assert_close
from tests.layouts import write

pytestmark = [pytest.mark.optimised, pytest.mark.slow]

PAGE = (Path(__file__).parents[2] / "docs/your-photos.md").read_text()
LINES = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.S)).splitlines()
CREATURES = [Creature(n % 8, (0, n)) for n in range(15)]
NAMES = ("forewing", "body", "part 3", "part 4", "part 5", "part 6")


def correct_a_mask(path):
    """Gives the head to the body, and saves colours and not numbers, as an image editor may."""
    mask = np.where(CREATURES[0].part_mask() == len(PARTS), 2, Image.open(path))
    Image.fromarray(np.insert(part_colours(6), 0, 0, axis=0)[mask]).save(path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("walk")
    for n, creature in enumerate(CREATURES):
        for name, image in (
            ("PHOTOS", creature.example("").image.decode()),
            ("MASKS", Image.fromarray(creature.part_mask())),
        ):
            (folder / name).mkdir(exist_ok=True)
            image.save(folder / f"{name}/{n}.png")
    write(
        folder / "specimens.csv", "file;label;lat\n" + "".join(f"{n}.png;=a{n};-1.{n}0\n" for n in range(14))
    )
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "devices", jax.devices()[:1].copy)  # as on a laptop
        for line in LINES:
            if line.startswith("#"):
                correct_a_mask("found/masks/0.png.png")
                continue
            assert cli.main(shlex.split(line)[1:]) == 0, line
    return folder


def test_a_correction_holds_and_parts_keep_their_numbers_and_names(folder):
    after = np.asarray(Image.open(folder / "measured/masks/0.png.png"))
    is_head = CREATURES[0].part_mask() == len(PARTS)
    assert np.mean(after[is_head] == 2) > 0.9
    others = [
        [np.asarray(Image.open(folder / f"{x}/masks/{n}.png.png")) for n in range(1, 15)]
        for x in ("found", "measured")
    ]
    is_rest = np.array([x.part_mask() % len(PARTS) > 0 for x in CREATURES[1:]])
    assert np.mean(np.equal(*others)[is_rest]) > 0.8
    assert json.loads((folder / "runs/taught/model/config.json").read_text())["parts"]["names"][:2] == [
        "forewing",
        "body",
    ]


def test_the_table_and_the_coco_file_hold_the_masks(folder):
    with (folder / "measured/predictions.csv").open(newline="") as file:
        rows = {Path(row["path"]).name: row for row in csv.DictReader(file)}
    coco = COCO(folder / "measured/annotations.json")
    assert tuple(category["name"] for category in coco.cats.values()) == NAMES
    for number, image in coco.imgs.items():
        row = rows[image["file_name"]]
        mask = np.asarray(Image.open(folder / "measured" / row["mask"]))
        np.testing.assert_array_equal(
            sum(coco.annToMask(x) * x["category_id"] for x in coco.imgToAnns[number]), mask
        )
        assert [(row[f"part{n}_name"], int(row[f"part{n}_pixels"])) for n in range(1, 7)] == [
            (x, np.sum(mask == n)) for n, x in enumerate(NAMES, 1)
        ]
    assert [(rows[x]["label"], rows[x]["given_label"], rows[x]["lat"]) for x in ("3.png", "14.png")] == [
        ("", "'=a3", "-1.30"),
        ("", "", ""),
    ]
    assert len(rows) == len(coco.imgs) == 15


def test_similar_ranks_by_the_embeddings_and_a_blank_frame_is_flagged(folder):
    photos = [folder / f"PHOTOS/{n}.png" for n in range(15)]
    result = pdisco_jax.load(folder / "runs/taught", num_devices=1).predict(
        [*photos, Image.new("RGB", (99, 99))]
    )
    cosines = result.embeddings[1:15, 0] @ result.embeddings[0, 0]
    with (folder / "alike/similar.csv").open(newline="") as file:
        ranked = list(csv.DictReader(file))
    assert [row["path"] for row in ranked] == [f"PHOTOS/{n + 1}.png" for n in np.argsort(-cosines)]
    assert_close([float(row["similarity"]) for row in ranked], np.sort(cosines)[::-1], 1e-3)
    assert (np.isnan(result.embeddings[15]).all(), result.flags[15], result.flags[0]) == (
        True,
        ("no_object", "unfamiliar"),
        (),
    )


def test_taught_parts_are_measured_as_they_were_drawn(folder):
    config = pdisco_jax.get_config("folder", {"data.teach": folder / "MASKS", "train.num_devices": 1})
    unseen = [Creature(n, (1, n)) for n in range(4)]
    images = [creature.example("").image.decode() for creature in unseen]
    data = pdisco_jax.dataset([*sorted(folder.glob("PHOTOS/?.png"))[:8], *images])
    result = pdisco_jax.train(config, folder / "drawn", data).predict(images, masks=True)
    for creature, image, pixels, colours in zip(unseen, images, result.pixels, result.colours, strict=True):
        for index in [n for n, name in enumerate(PARTS) if name != "legs"]:  # which are thinner than a patch
            true = to_cielab(np.asarray(image)[creature.part_mask() == index + 1])
            assert pixels[index] == pytest.approx(len(true), rel=0.1)
            assert np.linalg.norm(to_cielab(colours[index].round().astype(np.uint8)) - true.mean(axis=0)) < 5
