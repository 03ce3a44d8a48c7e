"""The manual's examples run as written."""

import re
import shlex
import sys

import pytest

from qmix.cli.main import main
from tests.support import EXAMPLES, ROOT

PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text()
]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    text, scope = page.read_text(), {"__name__": __name__}
    for block in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(compile(block, str(page), "exec"), scope)
    for command in re.findall(r"^qmix .*examples/.*", text, re.M):
        monkeypatch.setattr(sys, "argv", shlex.split(command))
        with pytest.raises(SystemExit) as stop:
            main()
        assert not stop.value.code
        for output in re.findall(r"--(?:plot|out) (\S+)", command):
            assert (tmp_path / output).stat().st_size > 0
