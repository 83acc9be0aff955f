import csv
import functools
import io
import json
import multiprocessing
import operator
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pillow_heif
import pytest
from etils import epath
from PIL import Image

import pdisco_jax
from pdisco_jax import cli
from pdisco_jax.data import workers
from pdisco_jax.runtime.outputs import OutputFolder
from pdisco_jax.runtime.threads import in_threads
from tests.helpers import DATA, TINY
from tests.layouts import jpeg, write, write_photos


def rows_of(out):
    with (out / "predictions.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_table_and_the_pictures_agree_in_the_photos_own_coordinates(tmp_path, pdisco):
    exif = Image.Exif()
    exif[0x0112] = 6
    write(path := tmp_path / "photo.jpg", jpeg(size=(300, 140)))
    Image.open(path).save(path, exif=exif)
    pdisco("predict", TINY, path, "--out", tmp_path / "out")

    (row,), expected = rows_of(tmp_path / "out"), pdisco_jax.load(TINY).predict(path, masks=True)
    assert list(row)[:3] == ["path", "label", "probability"]
    assert (row["path"], row["label"]) == (str(path), expected.labels[0])
    assert float(row["probability"]) == pytest.approx(expected.probabilities.max(), abs=1e-5)
    assert sum(float(row[f"part{n}_logit"]) for n in (1, 2, 3)) == pytest.approx(
        expected.logits.max(), abs=1e-4
    )
    assert sum(float(row[f"part{n}_share"]) for n in (1, 2, 3)) == pytest.approx(1, abs=1e-4)

    mask, overlay = (Image.open(tmp_path / "out" / row[kind]) for kind in ("mask", "overlay"))
    assert (mask.mode, mask.size, overlay.width, overlay.height > 300) == ("P", (140, 300), 140, True)
    np.testing.assert_array_equal(mask, expected.masks[0])
    assert np.asarray(mask)[:60].any() or np.asarray(mask)[-60:].any()  # beyond the centre square
    for part in set(np.unique(mask)) - {0}:
        y, x = np.argwhere(np.asarray(mask) == part).mean(axis=0) + 0.5
        found = [float(row[f"part{part}_{column}"]) for column in ("x", "y", "area")]
        assert found == pytest.approx([x, y, np.mean(np.asarray(mask) == part)], rel=1e-4)


def test_files_with_one_name_keep_their_own_outputs_and_a_second_run_ignores_the_first(tmp_path, pdisco):
    write_photos(tmp_path, ["a/1.jpg", "b/1.jpg", "b/1.png", "b/.hidden.jpg", "b/notes.txt"])
    for _ in range(2):
        pdisco("predict", TINY, tmp_path, tmp_path / "a/1.jpg", "--out", tmp_path / "out")
        masks = [row["mask"] for row in rows_of(tmp_path / "out")]
        assert masks == ["masks/a/1.jpg.png", "masks/b/1.jpg.png", "masks/b/1.png.png"]
    assert len({(tmp_path / "out" / mask).read_bytes() for mask in masks}) == 3


def test_processes_write_what_threads_do(tmp_path, monkeypatch):
    photos = write_photos(tmp_path / "photos", ["1.jpg", "4.png"])
    write(photos / "2.jpg", b"damaged")
    pillow_heif.from_pillow(Image.open(photos / "1.jpg").resize((1400, 900))).save(photos / "3.heic")

    def written(processes):
        monkeypatch.setattr(workers, "count_for_drawing", lambda _: processes)
        out = tmp_path / str(processes)
        assert cli.main(["predict", str(DATA / "format_3/model"), str(photos), f"--out={out}"]) == 1
        return {x.relative_to(out): x.read_bytes() for x in out.rglob("[!.]*.*")}

    assert len(expected := written(0)) == 8
    assert (written(2), multiprocessing.active_children()) == (expected, [])


def test_a_worker_that_dies_ends_the_others_with_one_error():
    jobs = [signal.pause, functools.partial(os._exit, 1), int]
    with (
        pytest.raises(pdisco_jax.UserError, match="worker process was killed"),
        workers.in_processes(operator.call, 2) as call,
    ):
        list(in_threads(call, jobs, 3))


def test_an_unreadable_photo_is_named_and_the_rest_are_finished(tmp_path, capsys):
    photos = write_photos(tmp_path / "photos", ["1.jpg", "3.jpg"])
    write(photos / "2.jpg", jpeg()[:700])
    write(photos / "4.heic", b"not a photo")
    (photos / "5.jpg").symlink_to("nowhere")
    assert cli.main(["predict", str(TINY), str(photos), "--out", str(tmp_path / "out")]) == 1
    assert "3 of 5 photos could not be read" in (errors := capsys.readouterr().err)
    assert all(name in errors for name in ("2.jpg", "4.heic", "5.jpg"))
    assert [row["path"][-5:] for row in rows_of(tmp_path / "out")] == ["1.jpg", "3.jpg"]


def test_names_stay_text(tmp_path, pdisco, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_photos(tmp_path / "classes", [f"={n}+1/0.jpg" for n in range(5)])
    pdisco("convert", TINY, "model", "--data", "classes")
    names = ["=SUM(1).jpg", 'm\u00e9sange, "bleue"\n<script>.jpg', "latin\udce9.jpg"]
    write_photos(tmp_path, names)
    pdisco("predict", "model", *names, "--out=out", "--table-only")
    assert [row["path"] for row in rows_of(tmp_path / "out")] == ["'=SUM(1).jpg", names[1], "latin\\xe9.jpg"]
    assert all(row["label"].startswith("'=") for row in rows_of(tmp_path / "out"))
    assert [path.name for path in (tmp_path / "out").glob("[!.]*")] == ["predictions.csv"]


def test_every_real_format_is_predicted(real_data, tmp_path, pdisco):
    pdisco("predict", TINY, real_data / "image_formats", "--out", tmp_path)
    assert len(rows_of(tmp_path)) == 15


def test_the_users_own_masks_folder_is_left_alone(tmp_path, capsys):
    write_photos(tmp_path, ["masks/1.jpg", "pots/1.jpg"])
    assert cli.main(["predict", str(TINY), str(tmp_path), "--out", str(tmp_path)]) == 1
    assert "masks exists already" in capsys.readouterr().err


def test_only_our_own_unchanged_outputs_are_replaced_and_never_by_half(tmp_path, pdisco, capsys, monkeypatch):
    Image.open(io.BytesIO(jpeg())).save(photo := tmp_path / "a.jpg", comment="a secret place")
    pdisco(*(words := ["predict", str(TINY), str(photo), "--out", str(out := tmp_path / "out")]))
    written = {path: path.read_bytes() for path in out.rglob("[!.]*.*")}
    assert not any(b"secret" in content for content in written.values())
    for path, content in written.items():
        path.write_bytes(b"edited")
        assert (cli.main(words), path.read_bytes()) == (1, b"edited")
        assert f"Not replacing {path.relative_to(out)}" in capsys.readouterr().err
        path.write_bytes(content)
    monkeypatch.setattr("pdisco_jax.workflows.predict.draw_and_measure", lambda *_, **__: sys.exit())
    with pytest.raises(SystemExit):
        cli.main(words)
    assert {path: path.read_bytes() for path in out.rglob("[!.]*.*")} == written


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("head", "num_parts", 3.0),
        ("head", "temperature", "1"),
        ("backbone", "patch_size", 0),
        ("preprocessing", "std", [1, 0, 1]),
    ],
)
def test_a_mistyped_number_in_a_model_is_one_line(tmp_path, refusal, section, key, value):
    model = shutil.copytree(DATA / "format_1/model", tmp_path / "m")
    description = json.loads((model / "config.json").read_text())
    description[section][key] = value
    write(model / "config.json", json.dumps(description))
    assert "describes no model" in refusal("export", model, tmp_path / "x")


def test_a_missing_path_or_an_empty_folder_is_one_line(tmp_path, refusal):
    assert "no file or folder absent" in refusal("predict", TINY, "absent", "--out", tmp_path / "out")
    assert "no photos in" in refusal("predict", TINY, tmp_path, "--out", tmp_path / "out")


def test_help_needs_no_jax():
    code = "import sys; sys.modules['jax'] = sys.modules['numpy'] = None; import pdisco_jax.__main__"
    assert b"predict" in subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True).stdout


@pytest.fixture
def two_models(tmp_path, pdisco):
    """A model and its edit, after the first has predicted `photos` into `out`."""
    pdisco("edit", first := DATA / "format_1/model", edited := tmp_path / "edited", "--drop=1")
    pdisco("predict", first, write_photos(tmp_path / "photos", ["1.jpg", "2.jpg"]), "--out", tmp_path / "out")
    return first, edited


def names_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("[!.]*.*"))


def test_one_models_masks_never_lie_beside_anothers_table(two_models, tmp_path, pdisco, monkeypatch):
    (first, edited), photos, out = two_models, tmp_path / "photos", tmp_path / "out"
    pdisco("predict", first, photos / "1.jpg", "--out", out, "--table-only")
    assert "masks/2.jpg.png" in names_in(out)
    pdisco("predict", edited, photos, "--out", out, "--table-only")
    assert names_in(out) == ["predictions.csv"]

    monkeypatch.setattr("pdisco_jax.workflows.predict.coco_file", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        pdisco("predict", first, photos / "1.jpg", "--out", out)
    assert names_in(out) == ["masks/1.jpg.png", "overlays/1.jpg.jpg"]


def test_a_corrected_mask_is_never_removed_for_another_model(two_models, tmp_path, capsys):
    write(tmp_path / "out/masks/2.jpg.png", b"corrected")
    before = names_in(tmp_path / "out")
    assert cli.main(
        ["predict", str(two_models[1]), str(tmp_path / "photos"), f"--out={tmp_path}/out", "--table-only"]
    )
    assert ("Not replacing masks/2.jpg.png" in capsys.readouterr().err, names_in(tmp_path / "out")) == (
        True,
        before,
    )


def test_outputs_of_an_unknown_model_are_kept_unless_all_are_replaced(two_models, tmp_path, pdisco, capsys):
    (first, _), photos, out = two_models, tmp_path / "photos", tmp_path / "out"
    (out / ".pdisco_model").unlink()
    before = names_in(out)
    assert cli.main(["predict", str(first), str(photos / "1.jpg"), f"--out={out}"]) == 1
    assert "does not say which model made masks/2.jpg.png" in capsys.readouterr().err
    assert names_in(out) == before
    pdisco("predict", first, photos, "--out", out)
    assert names_in(out) == before


def test_a_second_call_is_kept_out_of_a_folder_in_use(tmp_path, capsys):
    photos = write_photos(tmp_path / "photos", ["1.jpg"])
    with OutputFolder(epath.Path(tmp_path / "out")).locked():
        assert cli.main(["predict", str(TINY), str(photos), f"--out={tmp_path}/out"]) == 1
    assert ("Another run is using" in capsys.readouterr().err, names_in(tmp_path / "out")) == (True, [])
