import io

import jax
import numpy as np
import pytest
from PIL import Image

import pdisco_jax
from pdisco_jax.backbones import compute
from pdisco_jax.pipeline import programs
from pdisco_jax.runtime.batching import compile_program
from tests.helpers import DATA, TINY, assert_close
from tests.layouts import jpeg, write

ORACLE = np.load(DATA / "pdiscoformer_step.npz")


@pytest.fixture(scope="module")
def model():
    return pdisco_jax.load(TINY, "float32")


@pytest.fixture(scope="module")
def result(model):
    return model.predict(ORACLE["images"])


def test_predictions_are_the_authors(result):
    assert_close(result.part_maps, ORACLE["eval/maps"], 5e-5)
    assert_close(result.part_logits, ORACLE["eval/part_logits"], 5e-5)
    assert_close(result.probabilities, jax.nn.softmax(ORACLE["eval/logits"]), 1e-5)
    assert result.labels == [str(label) for label in ORACLE["eval/logits"].argmax(-1)]


def test_contributions_add_up_and_a_part_can_be_left_out(result):
    assert_close(result.contributions.sum(axis=1), ORACLE["eval/logits"], 5e-5)
    assert_close(result.without(2).logits, ORACLE["eval/part_logits"][:, [0, 2]].sum(axis=1) / 3, 5e-5)
    assert_close(result.without(1, 2, 3).probabilities, 0.2, 1e-6)
    with pytest.raises(pdisco_jax.UserError, match="numbered from 1 to 3"):
        result.without(0)


def test_paths_images_and_arrays_agree_alone_or_together(model, tmp_path):
    write(path := tmp_path / "photo.jpg", jpeg(size=(150, 110)))
    sources = [path, str(path), Image.open(path), np.asarray(Image.open(path))]
    together = model.predict(iter(sources)).probabilities
    for source in sources:
        assert_close(together, model.predict(source).probabilities.repeat(4, axis=0), 1e-6)


def test_one_unloaded_image_can_be_listed_many_times(model):
    probabilities = model.predict([Image.open(io.BytesIO(jpeg(size=(1500, 1100))))] * 6).probabilities
    assert_close(probabilities, probabilities[:1].repeat(6, axis=0), 1e-6)


def test_any_count_and_any_sizes_share_two_programs(model, result):
    images = [Image.open(io.BytesIO(jpeg(n, (30 + 7 * n, 200 - 3 * n)))) for n in range(50)]
    program = compile_program(programs.segment, model.runner.batcher.mesh)
    model.predict(images[:1]), model.predict(images[:40])  # a small batch, and a full one
    compiled = program._cache_size()
    whole = model.predict(images, masks=True)
    assert [mask.size for mask in whole.masks] == [image.size for image in images]
    assert_close(model.predict(images[47:]).probabilities, whole.probabilities[47:], 1e-6)
    assert model.predict([]).part_maps.shape == (0, 7, 7, 4)
    assert program._cache_size() == compiled


def test_a_result_shows_as_a_picture(result):
    assert Image.open(io.BytesIO(result._repr_png_())).size == (4 * 224, 2 * 224 + 25)  # with its legend


def test_the_pure_function_under_jit_vmap_and_grad(model):
    pixels = model.preprocess(ORACLE["images"])
    mapped = jax.jit(jax.vmap(model.apply, in_axes=(None, 0)))(model.params, pixels)
    assert_close(mapped.logits, ORACLE["eval/logits"], 5e-5)

    logit = jax.jit(lambda shift: model.apply(model.params, pixels[0] + shift).logits[0])
    assert float(jax.grad(logit)(0.0)) == pytest.approx(float(logit(0.25) - logit(-0.25)) / 0.5, rel=0.02)


@pytest.mark.parametrize("images", [np.zeros((2, 9, 9, 3)), np.zeros((3, 9, 9), np.uint8), [7]])
def test_a_wrong_array_is_refused(model, images):
    with pytest.raises(pdisco_jax.UserError, match="uint8 arrays of shape"):
        model.predict(images)


def test_other_mistakes_are_user_errors_too(model):
    with pytest.raises(pdisco_jax.UserError, match="Cannot read absent"):
        model.predict("absent.jpg")
    with pytest.raises(pdisco_jax.UserError, match="Choose from auto, bfloat16"):
        pdisco_jax.load(TINY, precision="bf16")


def test_the_pure_function_lowers_for_a_tpu_with_several_chips(monkeypatch):
    monkeypatch.setattr(compute, "find_fault", lambda *_: None)
    model = pdisco_jax.load(TINY, "bfloat16", "pallas")
    lowered = jax.jit(model.apply).trace(model.params, ORACLE["images"]).lower(lowering_platforms=("tpu",))
    assert "num_partitions = 4" in lowered.as_text()
