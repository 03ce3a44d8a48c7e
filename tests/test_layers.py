import re

from tests.support import ROOT

LAYERS = ["special", "solvers", "data", "integrate", "families", "ecm", "estimation", "models"]


def test_each_folder_imports_only_from_those_above_it():
    for depth, layer in enumerate(LAYERS):
        for path in (ROOT / "qmix" / layer).rglob("*.py"):
            used = set(
                re.findall(
                    r"^\s*(?:from|import) qmix(?:\.| import |$)(\w*)", path.read_text(), re.M
                )
            )
            assert used <= {*LAYERS[: depth + 1], "storage"}, path
