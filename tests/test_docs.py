"""Runs each page's `python` samples from top to bottom, as a reader would."""

import re
import sys
import types
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def text_of(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [p for p in PAGES if SAMPLE.search(text_of(p))], ids=lambda page: page.name)
def test_samples_run(page, tmp_path, monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("the samples are written for eight CPU devices")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    module, text = types.ModuleType("sample"), text_of(page)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for sample in SAMPLE.finditer(text):
        at_its_own_line = "\n" * text.count("\n", 0, sample.start(1)) + sample[1]
        exec(compile(at_its_own_line, page, "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", text_of(page), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
