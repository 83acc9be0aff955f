"""From class folders to a model and a report."""

import json
import shlex
import shutil

import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import pdisco_jax
from pdisco_jax import cli
from pdisco_jax.data.sources import open_dataset
from tests.helpers import as_flags, tiny_settings
from tests.layouts import jpeg, write, write_photos

HOSTILE = "<script>alert(1)<\\script><img src=x onerror=alert(1)>"
SIZES = {"m\u00e9sange": 10, HOSTILE: 5, "=rare": 1}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    names = [f'{name}/"><b>{n}.jpg' for name, size in SIZES.items() for n in range(size)]
    return write_photos(tmp_path_factory.mktemp("photos"), names)


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    settings = tiny_settings(tmp_path_factory.mktemp("backbone")) | {
        "train.num_devices": 1,
        "train.log_every": 2,
    }
    return ["train", "--config=folder", *as_flags(settings)]


@pytest.fixture(scope="module")
def compared(command, photos, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("runs")
    assert (
        cli.main([*command, f"--data={photos}", f"--workdir={workdir}", "--config.model.num_parts=2,3"]) == 0
    )
    return workdir


def test_tiny_unequal_classes_train_and_are_scored_on_held_out_photos(compared, photos, pdisco):
    scores = json.loads((compared / "k3/metrics.json").read_text())
    assert (scores["split"], scores["images"]) == ("validation", 3)
    again = json.loads(pdisco("evaluate", compared / "k3", "--data", photos, "--json"))
    assert again == pytest.approx(scores, abs=0.01)


def test_a_new_folder_is_scored_whole(compared, photos, tmp_path, pdisco):
    for n in range(10):
        write(tmp_path / f"me\u0301sange/{n}.jpg", jpeg(100 + n))
    scores = json.loads(pdisco("evaluate", compared / "k3", "--data", tmp_path, "--json"))
    assert (scores["split"], scores["images"]) == ("test", 10)


def test_photos_that_were_trained_on_are_never_scored(compared, photos, tmp_path, pdisco):
    model, changed = (
        shutil.copytree(compared / "k3/model", tmp_path / "m"),
        shutil.copytree(photos, tmp_path / "p"),
    )
    write(changed / "=rare/new.jpg", jpeg(99))
    scores = json.loads(pdisco("evaluate", model, "--data", changed, "--json"))
    assert (scores["split"], scores["images"]) == ("validation", 4)


def test_training_photos_that_were_sorted_into_test_are_not_scored(compared, photos, tmp_path, pdisco):
    for n, path in enumerate(sorted(photos.glob("m*/*"))):
        write(resaved := tmp_path / f"{'train' if n < 2 else 'test'}/m\u00e9sange/{n}.png", b"")
        Image.open(path).save(resaved)
    held = {path.name for path in photos.glob("m*/*")} - {
        name.partition("/")[2]
        for name in json.loads((compared / "k3/training_images.json").read_text())
        if name[0] == "m"
    }
    expected = len(held - {path.name for path in sorted(photos.glob("m*/*"))[:2]})
    assert json.loads(pdisco("evaluate", compared / "k3", "--data", tmp_path, "--json"))["images"] == expected


def test_models_side_by_side_meet_the_same_photos(compared, photos, tmp_path, pdisco):
    other = shutil.copytree(compared / "k3/model", tmp_path / "other")
    description = json.loads((other / "config.json").read_text())
    write(
        other / "config.json", json.dumps(description | {"trained_on": description["trained_on"].split()[0]})
    )
    pdisco("report", other, compared / "k3", "--data", photos, "--out", tmp_path / "both.html")
    assert (tmp_path / "both.html").read_text().count("<td>3</td><td>3</td>") == 2


def test_a_run_is_scored_by_the_model_on_disk(compared, command, photos, tmp_path, pdisco):
    run = shutil.copytree(compared / "k3", tmp_path / "run")
    words, weights = [*command, "--data", photos, "--workdir", run], run / "model/model.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:999])
    pdisco(*words)
    assert weights.read_bytes() == whole
    shutil.rmtree(run / "checkpoints")
    save_file(load_file(weights) | {"head/prototypes": 0 * load_file(weights)["head/prototypes"]}, weights)
    pdisco(*words)
    scores = json.loads((run / "metrics.json").read_text())
    assert scores == pytest.approx(json.loads(pdisco("evaluate", run, "--data", photos, "--json")))
    assert scores != pytest.approx(json.loads((compared / "k3/metrics.json").read_text()), abs=0.01)


def test_no_file_of_the_users_is_replaced(compared, command, photos, tmp_path, refusal):
    write(mine := tmp_path / "report.html", "mine")
    assert "is no run, and holds report.html" in refusal(*command, "--data", photos, "--workdir", tmp_path)
    assert "Not replacing report.html" in refusal("report", compared / "k3", "--data", photos, "--out", mine)
    assert (list(tmp_path.iterdir()), mine.read_text()) == ([mine], "mine")


def test_a_run_inside_the_photos_is_no_class_and_a_failed_start_blocks_nothing(
    command, photos, tmp_path, pdisco
):
    inside = shutil.copytree(photos, tmp_path / "photos")
    words = [*command, f"--data={inside}", f"--workdir={inside}/runs/first"]
    write(inside / "=rare/damaged.jpg", b"")
    assert cli.main(words) == 1
    (inside / "=rare/damaged.jpg").unlink()
    pdisco(*words)
    pdisco("predict", inside / "runs/first", inside / "=rare", "--out", inside / "found")
    assert set(open_dataset(str(inside)).class_names) == SIZES.keys()


def test_several_k_are_compared_without_annotations(compared):
    table = json.loads((compared / "comparison.json").read_text())
    assert [row["num_parts"] for row in table] == [2, 3]
    assert table[1]["validation_top1"] == json.loads((compared / "k3/metrics.json").read_text())["top1"]
    assert all(0 < row["equivariance"] < 100 and row["least_usage"] <= row["mean_usage"] for row in table)


def test_nothing_to_score_is_one_line(command, tmp_path, refusal):
    flags = [*command, "--workdir", tmp_path / "run", "--data"]
    assert "No image is left" in refusal(*flags, write_photos(tmp_path / "two", ["owl/1.jpg", "jay/1.jpg"]))


def test_the_comparison_opens_offline_with_no_errors(compared, open_page):
    page = open_page(compared / "report.html", 360)
    assert page.evaluate(
        "document.images.length > 5 && [...document.images].every(x => x.naturalWidth == 224)"
    )


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    """New photos, of which the model gets several wrong."""
    folder = tmp_path_factory.mktemp("others")
    for n, name in enumerate([*SIZES] * 3 + ["m\u00e9sange"]):
        write(folder / f'{name}/"><b>{n}.jpg', jpeg(200 + n))
    return folder


@pytest.fixture(scope="module")
def report(compared, others):
    assert (
        cli.main(["report", str(compared / "k3/model"), f"--data={others}", f"--out={compared}/new.html"])
        == 0
    )
    return compared / "new.html"


@pytest.mark.parametrize("width", [360, 1400])
def test_a_report_keeps_names_as_text_and_works_by_keyboard(report, open_page, width):
    page = open_page(report, width)
    text = page.inner_text("body")
    assert all(
        part in text
        for part in (HOSTILE, "m\u00e9sange", '"><b>', "Total loss", "part 3", "Higher is better")
    )
    assert all(page.locator(link.get_attribute("href")).count() for link in page.locator("nav a").all())

    page.locator("#photo-list .card").first.press("Enter")
    assert page.locator("header .key").bounding_box()["y"] == 0
    assert page.locator("dialog canvas").bounding_box()["width"] > min(0.8 * width, 800)
    first, pictures = page.inner_text("#viewer-name"), set()
    for mode in ("none", "2", "all"):
        page.locator(f'dialog [data-show="{mode}"]').press("Space")
        pictures.add(page.wait_for_selector(f'dialog [data-drawn="{mode}"]').evaluate("x => x.toDataURL()"))
    page.keyboard.press("ArrowRight")
    assert (len(pictures), page.inner_text("#viewer-name") != first) == (3, True)
    page.keyboard.press("Escape")
    assert not page.locator("dialog").is_visible()


def test_a_report_filters_and_names_the_part_behind_each_mistake(report, compared, others, open_page):
    page, model = open_page(report, 1400), pdisco_jax.load(compared / "k3")
    names = [str(path.relative_to(others)) for path in others.glob("*/*")]
    result = model.predict([others / name for name in names])
    truths = [model.class_names.index(name.partition("/")[0]) for name in names]
    leads = {
        name: x[:, x.sum(axis=0).argmax()] - x[:, truth]
        for name, x, truth in zip(names, result.contributions, truths, strict=True)
        if x.sum(axis=0).argmax() != truth
    }
    assert page.locator("#mistake-list .card").count() == len(leads) > 1
    page.locator("#mistake-list .card").first.click()
    for name in sorted(leads, key=lambda name: -leads[name].sum()):
        assert (page.inner_text("#viewer-name"), page.inner_text("dialog .decider .swatch")) == (
            name,
            str(leads[name].argmax() + 1),
        )
        page.click("#next")
    page.click("#close")

    def count_with(field, value):
        page.evaluate("document.forms.filters.reset()")
        control = page.locator(f'#filters [name="{field}"]')
        control.check() if value is True else control.fill(
            value
        ) if field == "text" else control.select_option(value)
        return page.locator("#photo-list .card").count()

    assert [count_with(*x) for x in (("text", "MESANGE"), ("label", "1"), ("wrong", True))] == [
        4,
        3,
        len(leads),
    ]
    assert count_with("flag", "any") == sum(map(bool, result.flags))
    assert (
        count_with("part", "2")
        == len(names) - count_with("part", "-2")
        == sum((x.argmax(-1) == 1).any() for x in result.part_maps)
    )


def test_the_pages_command_edits_the_model(report, open_page, pdisco):
    page = open_page(report, 360)
    page.fill('[data-part="3"] input', name := "it's $(a) wing")
    page.select_option('[data-part="1"] select', "3")
    page.select_option('[data-part="2"] select', "drop")
    _, *words = shlex.split(page.inner_text("#command"))
    assert words[3:] == ["--drop", "2", "--name", f"1,3={name}"]
    assert pdisco(*words) == f"1 {name}\n"
