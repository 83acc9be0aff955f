import re
from pathlib import Path

import pytest

from pdisco_jax.config import METHODS, default_config, flatten
from pdisco_jax.config_files import default_workdir, load_config, variants_of

ROOT = Path(__file__).parents[1]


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
    config = load_config(name)
    assert (config.data.image_size, config.train.batch_size, config.train.group_size) == (size, batch, group)
    assert (config.train.epochs, config.model.backbone_mode, config.model.enlargement) == (28, "tokens", 1)
    assert load_config(str(ROOT / f"configs/{name}.py")) == config


@pytest.mark.parametrize(
    "variant", [name for name in variants_of("pdiscoformer") if name not in ("fast", "cached")]
)
def test_an_ablation_changes_one_setting(variant):
    assert len(set(flatten(load_config(f"cub:{variant}"))) - set(flatten(load_config("cub")))) == 1


def test_overrides_come_after_variants_and_name_the_run():
    config = load_config(
        "cub:frozen,no_entropy", {"loss.entropy": "0.5", "model.num_parts": "16", "seed": "3"}
    )
    assert (config.loss.entropy, config.model.backbone_mode) == (0.5, "frozen")
    assert default_workdir("configs/cub.py:frozen", config) == "runs/cub_frozen_k16_seed3"


def test_the_docs_list_every_setting_and_variant():
    documented = set(re.findall(r"`([\w.]+)`", (ROOT / "docs/configuration.md").read_text()))
    variants = {name for method in METHODS for name in variants_of(method)}
    assert {key for key, _ in flatten(default_config())} | variants | METHODS.keys() <= documented
