import re
from pathlib import Path

import pytest

from pdisco_jax.config import default_config
from pdisco_jax.config.files import default_workdir, get_config
from pdisco_jax.config.registry import METHODS
from pdisco_jax.config.settings import flatten

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("name", "size", "batch", "group"),
    [
        ("cub", 518, 32, 8),
        ("nabirds", 518, 32, 8),
        ("flowers", 224, 128, 32),
        ("partimagenet_ood", 224, 128, 32),
        ("partimagenet_seg", 224, 128, 32),
    ],
)
def test_a_plain_config_is_the_papers_recipe(name, size, batch, group):
    config = get_config(name)
    assert (config.data.image_size, config.train.batch_size, config.train.group_size) == (size, batch, group)
    assert (config.train.epochs, config.model.backbone_mode, config.model.enlargement) == (28, "tokens", 1)
    assert get_config(str(ROOT / f"configs/{name}.py")) == config


@pytest.mark.parametrize(
    "variant", [name for name in default_config().known_variants() if name not in ("fast", "cached")]
)
def test_an_ablation_changes_one_setting(variant):
    assert len(set(flatten(get_config(f"cub:{variant}"))) - set(flatten(get_config("cub")))) == 1


def test_overrides_come_after_variants_and_name_the_run():
    config = get_config(
        "cub:frozen,no_entropy", {"loss.entropy": "0.5", "model.num_parts": "16", "seed": "3"}
    )
    assert (config.loss.entropy, config.model.backbone_mode) == (0.5, "frozen")
    assert default_workdir("configs/cub.py:frozen", config) == "runs/cub_frozen_k16_seed3"


def test_the_docs_list_every_setting_and_variant():
    documented = set(re.findall(r"`([\w.]+)`", (ROOT / "docs/configuration.md").read_text()))
    variants = {name for method in METHODS for name in default_config(method).known_variants()}
    assert {
        key for method in METHODS for key in default_config(method).declared()
    } | variants | METHODS.keys() <= documented
