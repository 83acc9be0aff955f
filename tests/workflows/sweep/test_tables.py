"""The tables, and which results they take, from runs whose scores are made up."""

import csv
from pathlib import Path

import filelock
import pytest

from pdisco_jax.runtime.escaping import latex_text, markdown_text
from pdisco_jax.workflows.sweep import runner
from pdisco_jax.workflows.sweep.records import Record
from tests.helpers import squeezed
from tests.layouts import write

GRID = r"""
paper = "Table 9 of A & B"
config = "cub"
parts = [4]
seeds = [0, 1, 2]
datasets.birds = { label = "Birds", metrics = ["nmi", "top1"] }
datasets.fish = { metrics = ["nmi"] }
rows.odd = { label = '=A|B_1 <i> 5% \x', on.birds.published.4 = { top1 = 88.7 } }
rows.kmeans = {}
"""


@pytest.fixture
def trained(monkeypatch, tmp_path):
    """The runs that the command has started."""
    names = []

    def train(run):
        names.append(run.name)
        seed = run.settings["seed"]
        scores = {"nmi": 10.0 + seed**2} | ({"top1": 80.0 + 2 * seed} if run.row.name == "odd" else {})
        write(run.folder / "metrics.json", "{}")
        Record(60.0 * (seed + 1), run.settings, scores).save(run)

    monkeypatch.setattr(runner, "train", train)
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "grid.toml", GRID)
    return names


def test_the_three_tables(trained, pdisco):
    pdisco("sweep", "grid.toml", "--rows=odd", "--datasets=birds")
    markdown = squeezed(pdisco("sweep", "grid.toml", "--rows=kmeans", "--datasets=birds", "--seeds=1"))
    assert "| kmeans | 4 | 11.00 | - | - | 1 of 1 | 2.0 |" in markdown
    markdown = squeezed(pdisco("sweep", "grid.toml", "--tables"))
    assert len(trained) == 4
    assert markdown == squeezed(Path("runs/grid/grid.md").read_text())
    assert markdown.splitlines()[4:8] == [
        "| Method | K | NMI ↑ | Top-1 ↑ | Top-1 (paper) | Seeds | Minutes |",
        "|:-|-:|-:|-:|-:|-:|-:|",
        r"| =A\|B\_1 \<i\> 5% \\x | 4 | 11.67 ± 2.08 | 82.00 ± 2.00 | 88.70 | 3 of 3 | 2.0 |",
        "| kmeans | 4 | 11.00 | - | - | 1 of 3 | 2.0 |",
    ]
    assert "| kmeans | 4 | - | 0 of 3 | - |" in markdown

    latex = Path("runs/grid/grid.tex").read_text()
    assert (
        r"=A\textbar{}B\_1 \textless{}i\textgreater{} 5\% \textbackslash{}x & 4 & 11.67 $\pm$ 2.08 & "
        r"82.00 $\pm$ 2.00 & 88.70 & 3 of 3 & 2.0 \\"
    ) in latex.splitlines()
    assert r"copied from Table 9 of A \& B. They were not measured here" in latex

    odd, kmeans, *_ = csv.DictReader(Path("runs/grid/grid.csv").read_text().splitlines())
    assert (odd["label"], odd["paper"]) == (r"'=A|B_1 <i> 5% \x", "Table 9 of A & B")
    assert [odd[f"top1_{column}"] for column in ("mean", "std", "paper")] == ["82.0", "2.0", "88.7"]
    assert [kmeans[key] for key in ("nmi_mean", "nmi_std", "top1_mean", "seeds")] == ["11.0", "", "", "1"]
    assert "birds,odd,4,2,finished,180.0,14.0,84.0" in Path("runs/grid/grid_runs.csv").read_text()


@pytest.mark.parametrize(
    ("word", "is_reused"),
    [
        ("--config.train.remat=true", True),
        ("--config.train.epochs=3", False),
        ("--config.model.backbone=other", False),
        ("--data=birds=.", False),
    ],
)
def test_only_a_result_of_the_same_settings_is_reused(trained, pdisco, word, is_reused):
    command = "sweep", "grid.toml", "--rows=kmeans", "--datasets=birds", "--seeds=0"
    pdisco(*command)
    assert ("10.00" in pdisco(*command, word, "--tables")) == is_reused
    pdisco(*command, word)
    assert len(trained) == (1 if is_reused else 2)


def test_a_deleted_run_is_trained_again(trained, pdisco):
    pdisco("sweep", "grid.toml", "--seeds=0")
    Path("runs/grid/fish/odd_k4_seed0/metrics.json").unlink()
    pdisco("sweep", "grid.toml", "--seeds=0")
    assert trained[4:] == ["fish/odd_k4_seed0"]


def test_data_folders_are_remembered_and_overrides_are_stated(trained, pdisco):
    for name in ("birds", "fish"):
        words = f"--datasets={name}", f"--data={name}=.", "--config.train.epochs=3"
        markdown = squeezed(pdisco("sweep", "grid.toml", *words))
    assert markdown.count("3 of 3") == 4
    assert "runs had train.epochs=3." in markdown


def test_a_second_live_sweep_is_refused(trained, refusal):
    with filelock.FileLock("runs/grid/.lock"):
        assert "Another sweep is using" in refusal("sweep", "grid.toml")


def test_text_cannot_start_markup():
    texts = "- a", "1. b", "1.5", "c\n# d"
    assert list(map(markdown_text, texts)) == [r"\- a", r"1\. b", "1.5", r"c \# d"]
    assert latex_text("[1] --x {$}") == r"{[}1{]} -{}-x \{\$\}"
