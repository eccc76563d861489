"""The manual's examples run, and its links and generated reference are true."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "examples" / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text())


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, start_server, tmp_path):
    program = "\n".join(examples(page))
    for needed in re.findall(r"(?m)^(?:import|from) (torch|jax|pyarrow|onnx|tensorflow)\b", program):
        if importlib.util.find_spec(needed) is None:
            pytest.skip(f"the page uses {needed}, which is not installed")
    server = start_server("--state-dir", tmp_path / "state")
    (tmp_path / "page.py").write_text(program.replace("localhost:8470", server.target))
    finished = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!\w+://|#)([^)#\s]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_reference_is_current():
    fresh = subprocess.check_output([sys.executable, ROOT / "scripts" / "generate-api-page", "--print"], text=True)
    assert (ROOT / "docs" / "api.md").read_text() == fresh, "run scripts/generate-api-page"
