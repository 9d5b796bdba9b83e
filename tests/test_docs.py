"""Runs the examples in the manual and in the docstrings."""

import doctest
import importlib
import pkgutil
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import feedline as fl
import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^( *)```python *\n(?P<code>.*?)^\1```", re.MULTILINE | re.DOTALL)
SUBMODULES = [module.name for module in pkgutil.walk_packages(fl.__path__, "feedline.")]
MODULES = ["feedline", *(name for name in SUBMODULES if not name.endswith(".__main__"))]


def script(page):
    """The page's Python blocks, each on the lines that it has in the page."""
    text, code = page.read_text("utf-8"), ""
    for block in BLOCK.finditer(text):
        code += "\n" * (text.count("\n", 0, block.start("code")) - code.count("\n"))
        code += textwrap.dedent(block["code"])
    return code


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path):
    # As a script of its own, since fingerprints and pickles depend on where a function is defined.
    program, folder = tmp_path / f"{page.name}.py", tmp_path / "empty"
    program.write_text(script(page), "utf-8")
    folder.mkdir()
    done = subprocess.run([sys.executable, program], cwd=folder, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


def test_blocks_keep_their_order_and_lines(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# Title\n```python\na = 1\n```\n```sh\nls\n```\n- item\n  ```python\n  b = a\n  ```\n")
    assert script(page) == "\n\na = 1" + "\n" * 7 + "b = a\n"


def test_the_tf_data_table_says_which_methods_exist():
    text = (ROOT / "docs/coming-from-tf-data.md").read_text("utf-8")
    rows = re.findall(r"^\| `(\w+)` \| (\w*)", text.partition("## Every method")[2], re.MULTILINE)
    assert rows
    for method, verdict in rows:
        assert hasattr(fl.Dataset, method) == (verdict != "Absent"), method


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Public classes give `feedline` as their module, so that is where their examples are found.
    results = doctest.testmod(importlib.import_module(name), globs={"fl": fl, "np": np}, verbose=False)
    assert results.failed == 0
