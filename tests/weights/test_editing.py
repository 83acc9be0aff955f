import pytest

import pdisco_jax
from pdisco_jax.weights.editing import edited
from tests.helpers import DATA, assert_close, tiny_model

PHOTOS = sorted(DATA.glob("format_1/photos/*/0.png"))


def test_an_edited_model_sums_maps_and_contributions(tmp_path, pdisco, refusal):
    assert (
        pdisco("edit", DATA / "format_1/model", tmp_path / "m", "--name=3,1=wing", "--drop=2") == "1 wing\n"
    )
    before, after = (pdisco_jax.load(x).predict(PHOTOS) for x in (DATA / "format_1/model", tmp_path / "m"))
    assert_close(after.part_maps, before.part_maps @ [[1, 0], [0, 1], [1, 0], [0, 1]], 1e-5)
    assert_close(after.contributions[:, 0], before.without(2).logits, 1e-5)
    assert "cannot merge or drop" in refusal(
        "convert", tmp_path / "m", tmp_path / "x.safetensors", "--to=torch"
    )
    assert "but not merged" in refusal("edit", DATA / "format_1/prototypes", tmp_path / "p", "--drop=1")


def test_edits_follow_one_another_by_name_or_number():
    first = edited(tiny_model(), ["2=body"], ["1"])
    assert (first.part_names, first.parts.merged) == (("body", "part 2"), (0, 1, 2))
    for naming in ("2=body", "Body,part 2"):
        assert (edited(first, [naming]).part_names, edited(first, [naming]).parts.merged) == (
            ("body",),
            (0, 1, 1),
        )


@pytest.mark.parametrize(
    ("names", "drops", "message"),
    [
        (["4=a"], [], "no part '4'"),
        (["1=a"], ["1"], "given twice"),
        ([], ["1,2,3"], "Every part"),
        (["1=Background"], [], "cannot be called"),
        (["1="], [], "cannot be called"),
    ],
)
def test_a_wrong_edit_is_refused(names, drops, message):
    with pytest.raises(pdisco_jax.UserError, match=message):
        edited(tiny_model(), names, drops)
