import numpy as np
import pytest
from PIL import Image

from pdisco_jax.data.dataset import Example
from pdisco_jax.data.images.colours import oklab, part_colours
from pdisco_jax.masks.pixels import photo_mask
from pdisco_jax.methods.head import Head, Outputs, Summary
from pdisco_jax.metrics.trust import Trust
from pdisco_jax.report import findings as findings_module
from pdisco_jax.report.explanations import Explainer
from pdisco_jax.report.findings import Findings
from pdisco_jax.report.overlays import overlay


def findings_of(cells, count=30):
    """Image n is of class n % 3. Class 0 always wins, and by more as n grows."""
    findings = Findings(
        [Example(str(n), n % 3, None) for n in range(count)],
        Explainer(Head(3, 3), ["beak", "part 2", "tail"], "abc"),
        Trust(),
        None,
    )
    for start in range(0, count, 8):  # the last batch is padded
        maps = np.eye(4, dtype=np.float32)[np.tile(cells, (8, 1, 1))]
        part_logits = (start + 1.0 + np.arange(8))[:, None, None] * np.tile([1, 0, 0], (3, 1))
        findings(
            Outputs(maps, None, part_logits, part_logits.mean(axis=1), summary=Summary(*np.ones((3, 8, 2))))
        )
    return findings


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([[0, 1], [2, 3]], []),
        ([[0, 2], [3, 3]], ["Under 2% of the images show part 2."]),
        ([[0, 1], [2, 2]], ["background has collapsed: it covers 0.0%"]),
        ([[3, 3], [3, 3]], ["show beak, part 2, tail", "background has collapsed: it covers 100.0%"]),
    ],
)
def test_warnings(cells, expected):
    warnings = findings_of(cells).warnings()
    assert len(warnings) == len(expected)
    assert all(part in warning for part, warning in zip(expected, warnings, strict=True))


def test_every_image_is_counted_though_few_are_kept(monkeypatch):
    monkeypatch.setattr(findings_module, "MAX_IMAGES", 10)
    findings = findings_of([[0, 1], [2, 3]])
    assert [row.answers for _, row in sorted(findings.by_class.items())] == [{0: 10}] * 3
    assert len(findings.shown) == 10
    assert all(x.verdict.leads.sum() == pytest.approx(int(x.example.name) + 1) for x in findings.shown)
    assert sorted(finding.example.label for finding in findings.gallery(1, 3)) == [0, 1, 2]


def test_fifty_colours_are_distinct_and_do_not_depend_on_k():
    looks = oklab(part_colours(50))
    assert np.sort(np.linalg.norm(looks[:, None] - looks, axis=-1))[:, 1].min() > 0.07  # 0.02 is just visible
    np.testing.assert_array_equal(part_colours(5), part_colours(50)[:5])


def test_an_overlay_has_its_masks_colours_and_leaves_the_background_alone():
    mask = photo_mask(np.eye(3, dtype=np.float32)[np.array([[1, 2]])], (400, 200))
    drawn = overlay(Image.new("RGB", (400, 200), (0, 0, 4)), mask)
    assert (mask.getpixel((5, 5)), mask.getpixel((350, 5)), drawn.getpixel((350, 5))) == (2, 0, (0, 0, 4))
    np.testing.assert_allclose(drawn.getpixel((5, 5)), 0.62 * part_colours(2)[1], atol=1)
