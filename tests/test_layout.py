import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_a_folder_imports_only_from_those_listed_above_it():
    table = (ROOT / "docs/development.md").read_text()
    rows = [
        re.findall(r"`(\w+)(?:/|\.py)`", line.split("|")[1])
        for line in table.splitlines()
        if line[:3] == "| `"
    ]
    ranks = {name: rank for rank, names in enumerate(rows) for name in names}
    assert {"data", "methods", "run", "cli"} <= ranks.keys()
    for file in (ROOT / "pdisco_jax").rglob("*.py"):
        own = file.relative_to(ROOT / "pdisco_jax").parts[0].removesuffix(".py")
        imported = re.findall(r"from pdisco_jax\.(\w+)", file.read_text())
        if own not in ("__init__", "__main__", "main"):
            assert max((ranks.get(name, -1) for name in imported), default=-1) <= ranks.get(own, -1), file
