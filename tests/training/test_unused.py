import pytest

from pdisco_jax.training.unused import unused_settings
from tests.helpers import tiny_method


@pytest.mark.parametrize(
    ("config", "settings", "idle"),
    [
        ("cub", {}, ""),
        ("cub:frozen", {}, ""),
        ("cub:fast", {}, "background concentration entropy equivariance presence total_variation"),
        ("prototypes_cub", {}, "concepts"),
        ("prototypes_cub", {"model.inserted_blocks": 0}, "concepts contrast"),
        ("baselines/tesnet", {"model.inserted_blocks": 1}, ""),
        ("baselines/protopnet", {"model.inserted_blocks": 1, "train.project_after": 0}, "sparsity"),
    ],
)
def test_tracing_finds_the_idle_losses_and_no_others(config, settings, idle):
    method, params = tiny_method(config, settings)
    reasons = unused_settings(method, params, [f"loss.{name}" for name in method.config.loss])
    assert sorted(key[5:] for key in reasons if key.startswith("loss.")) == idle.split()
