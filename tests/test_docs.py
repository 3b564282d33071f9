"""Runs every Python example in the documentation, and checks its relative links."""

import re
from pathlib import Path

import pytest

import surecall.registry
from tests.tiny_models import SMOLLM2_MODEL_ID

REPOSITORY_ROOT = Path(__file__).parents[1]
PAGES = [
    REPOSITORY_ROOT / "README.md",
    REPOSITORY_ROOT / "models.md",
    *sorted((REPOSITORY_ROOT / "docs").glob("*.md")),
]
# Captures an optional HTML comment on the line before a Python code block, and the code.
PYTHON_BLOCK_PATTERN = re.compile(r"(?:<!-- (.*) -->\n)?```python\n((?s:.*?))```")
# Captures the path of a Markdown link that is neither a URL nor an anchor in the same page.
RELATIVE_LINK_PATTERN = re.compile(r"\]\((?!https?:|#)([^)#]+)")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Substitute a small real model for whichever model an example names.
    get_engine = surecall.registry._get_engine
    monkeypatch.setattr(
        surecall.registry, "_get_engine", lambda model_name, options: get_engine(SMOLLM2_MODEL_ID, options)
    )
    namespace = {"__name__": "__main__"}
    for annotation, code in PYTHON_BLOCK_PATTERN.findall(page.read_text()):
        program = compile(code, page.name, "exec")
        if not annotation.startswith("not run"):
            exec(program, namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_link_targets_exist(page):
    for target in RELATIVE_LINK_PATTERN.findall(page.read_text()):
        assert (page.parent / target).exists(), target
