"""The bundled grids, a grid's levels, and mistakes in a grid or its options."""

from pathlib import Path

import pytest

from pdisco_jax import UserError
from pdisco_jax.workflows.sweep.grid import BUNDLED, load_grid
from pdisco_jax.workflows.sweep.plan import plan_runs
from tests.layouts import write

GRID = """
paper = "Table 9"
config = "cub:no_gumbel"
settings = { train.epochs = 1, "train.log_every" = 1, train.review_every = 1, data.threads = 1 }

[datasets.birds]
metrics = ["top1"]
parts = [4, 8]
settings = { train.log_every = 2, train.review_every = 2, data.threads = 2 }

[datasets.things]
metrics = ["nmi"]
config = "partimagenet_ood"

[rows.plain]

[rows.frozen]
variants = ["frozen"]
settings = { train.review_every = 3, data.threads = 3 }
[rows.frozen.on.birds]
parts = [16]
settings.data.threads = 4
published.16 = { top1 = 85 }
"""


@pytest.fixture
def grid(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "grid.toml", GRID)
    return tmp_path / "grid.toml"


def runs_of(source, **overrides):
    return {run.name: run.settings for run in plan_runs(load_grid(str(source)), Path(), {}, overrides)}


@pytest.mark.parametrize("name", sorted(path.stem for path in BUNDLED.glob("*.toml")))
def test_a_bundled_grids_configs_load(name):
    for settings in runs_of(name).values():
        assert settings["train.batch_size"] % settings["train.group_size"] == 0


@pytest.mark.parametrize("other", ["pdiscoformer_table2", "pdiscoformer_table5"])
def test_the_papers_tables_can_share_their_runs(other):
    first, second = runs_of("pdiscoformer_table1"), runs_of(other)
    shared = first.keys() & second.keys()
    assert shared
    assert all(first[name] == second[name] for name in shared)


def test_the_narrowest_level_wins_and_variants_add_up(grid):
    keys = "train.epochs", "train.log_every", "train.review_every", "data.threads"
    settings = runs_of(grid)["birds/frozen_k16_seed0"]
    assert [settings[key] for key in keys] == [1, 2, 3, 4]
    assert (settings["model.gumbel"], settings["model.backbone_mode"]) == (False, "frozen")
    assert {run["data.threads"] for run in runs_of(grid, **{"data.threads": "5"}).values()} == {5}


def test_a_config_file_is_found_beside_its_grid(grid, tmp_path):
    write(tmp_path / "own/mine.py", "def get_config(): return {'model': {'num_parts': 11}}")
    write(tmp_path / "own/grid.toml", GRID.replace("partimagenet_ood", "mine.py"))
    assert "things/plain_k11_seed0" in runs_of("own/grid.toml")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--datasets=birds"], ["birds/plain_k4_seed0", "birds/plain_k8_seed0", "birds/frozen_k16_seed0"]),
        (
            ["--rows=frozen", "--datasets=things", "--seeds=3,1,3"],
            ["things/frozen_k25_seed3", "things/frozen_k25_seed1"],
        ),
        (["--rows=plain", "--config.model.num_parts=2"], ["birds/plain_k2_seed0", "things/plain_k2_seed0"]),
    ],
)
def test_listing_writes_nothing(grid, pdisco, words, expected):
    lines = pdisco("sweep", grid, "--list", *words).splitlines()
    assert [line.split(maxsplit=1) for line in lines] == [[name, "to run"] for name in expected]
    assert list(grid.parent.iterdir()) == [grid]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[rows.plain]", "[rows.plain", "not valid TOML"),
        ("[rows.plain]", '[rows."../up"]', "rows.../up.[key]: String should match"),
        ("variants", "variant", "rows.frozen.variant: Extra inputs are not permitted"),
        ('["frozen"]', '"frozen"', "rows.frozen.variants: Input should be a valid list"),
        ('["frozen"]', '["thawed"]', "Row frozen on birds: pdiscoformer has no variant 'thawed'"),
        ("on.birds", "on.fish", "no 'fish' among the keys of rows.frozen.on"),
        ("published.16", "published.8", "no '8' among the keys of rows.frozen.on.birds.published"),
        ("top1 = 85", "nmi = 85", "no 'nmi' among"),
        ("top1 = 85", 'top1 = "85"', "published.16.top1: Input should be a valid number"),
        ('["nmi"]', '["nim"]', "no 'nim' among the metrics"),
        ('metrics = ["nmi"]', "", "datasets.things.metrics: Field required"),
        ('paper = "Table 9"', "", "needs a source"),
        ('config = "cub:no_gumbel"', "", "rows.plain has no config for birds"),
        ("data.threads = 4", "seed = 4", "Write seeds = "),
        ("data.threads = 4", "data.treads = 4", "Did you mean data.threads?"),
    ],
)
def test_a_mistake_in_a_grid_is_one_line_before_any_run(grid, refusal, old, new, message):
    write(grid, GRID.replace(old, new))
    assert message in refusal("sweep", grid)
    assert list(grid.parent.iterdir()) == [grid]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Give its folder with --data things=DIR"),
        (["--data=photos"], "NAME is one of birds, things"),
        (["--data=things=nowhere"], "There is no data folder"),
        (["--rows=melted"], "Choose from plain, frozen"),
        (["--seeds=0,x"], "x is not a whole number"),
        (["--config.seed=1"], "Use --seeds"),
        (["--config.train.batch_size=0"], "train.batch_size is 0"),
    ],
)
def test_a_mistake_in_the_options_is_one_line_before_any_run(grid, refusal, words, message):
    assert message in refusal("sweep", grid, *words)
    assert list(grid.parent.iterdir()) == [grid]


def test_an_unknown_grid_lists_the_bundled_ones(refusal):
    assert "pdiscoformer_table1" in refusal("sweep", "table1")


def test_the_ten_class_grid_asks_for_its_folder(refusal, tmp_path):
    assert "--data cub10=DIR" in refusal("sweep", "cub10", "--out", tmp_path)


def test_a_setting_for_all_runs_passes_over_the_methods_that_cannot_use_it():
    runs = runs_of("cub10", **{"train.log_every": 3, "optimizer.weight_decay": 0.1, "loss.shaping": 2})
    huang, kmeans = runs["cub10/huang_k5_seed0"], runs["cub10/dino_kmeans_k5_seed0"]
    assert (huang["loss.shaping"], huang["optimizer.weight_decay"]) == (2, 0.1)
    assert (kmeans["train.log_every"], kmeans["optimizer.weight_decay"]) == (3, 0)
    with pytest.raises(UserError, match=r"loss.shaping can change nothing"):
        runs_of("prototypes_table3", **{"loss.shaping": 2})
