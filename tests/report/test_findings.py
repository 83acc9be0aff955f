import numpy as np
import pytest
from PIL import Image

from pdisco_jax.data.crops import ObjectCrop
from pdisco_jax.data.dataset import Example
from pdisco_jax.data.images.photos import Decoded
from pdisco_jax.methods.head import Outputs, Summary
from pdisco_jax.pipeline.model import Parts
from pdisco_jax.pipeline.results import FoundObject, PhotoResult
from pdisco_jax.report import findings as findings_module
from pdisco_jax.report.findings import Findings
from tests.helpers import tiny_model


def findings_of(cells, count=30):
    """Image n is of class n % 3. Class 0 always wins, and by more as n grows."""
    examples = [Example(str(n), n % 3, Decoded(Image.new("RGB", (8, 8))), index=n) for n in range(count)]
    findings = Findings(examples, tiny_model().replace(parts=Parts(("beak", "", "tail"))))
    maps = np.eye(4, dtype=np.float32)[np.array(cells)]

    def result_of(example):
        part_logits = (example.index + 1.0) * np.tile([1, 0, 0], (3, 1))
        outputs = Outputs(
            maps, None, part_logits, part_logits.mean(axis=0), summary=Summary(*np.ones((3, 2)))
        )
        return PhotoResult(example, [FoundObject(ObjectCrop((0, 0, 1, 1), 8), maps[None], False, outputs)])

    assert len(list(findings.observe(map(result_of, examples)))) == count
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
