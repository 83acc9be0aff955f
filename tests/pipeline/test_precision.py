"""An accelerator rounds a float32 matmul to fewer bits unless it is told not to."""

import functools
import re

import jax
import numpy as np
import pytest

from pdisco_jax.pipeline import programs
from pdisco_jax.pipeline.encoder import encode_batch
from pdisco_jax.weights.loading import load_model
from tests.helpers import DATA, tiny_method


def assert_all_in_float32(function, weights, side):
    batch = {"image": np.zeros((2, side, side, 3), np.uint8), "index": np.arange(2)}
    lowered = jax.jit(function).trace(weights, batch).lower(lowering_platforms=("cuda",)).as_text()
    matmuls = re.findall(r"stablehlo\.dot_general.*", lowered)
    assert matmuls
    assert [line for line in matmuls if "precision = [HIGHEST, HIGHEST]" not in line] == []


@pytest.mark.parametrize("config", ["cub:fast", "cub:cached", "prototypes_cub:rollout"])
def test_features_in_float32_are_float32(config):
    method, params = tiny_method(config)
    assert_all_in_float32(
        functools.partial(
            encode_batch, network=method.network, with_colours=True, extra_features=method.extra_features
        ),
        params,
        56,
    )


@pytest.mark.parametrize("program", [programs.localize, programs.segment])
def test_predictions_in_float32_are_float32(program):
    assert_all_in_float32(program, load_model(str(DATA / "format_3/model")).for_programs(), 112)
