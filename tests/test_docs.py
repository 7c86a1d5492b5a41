"""The docs' examples run, their links lead somewhere, and generated files are current."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    """A page's examples are one program, which is also searched for tests."""
    script = tmp_path / "page.py"
    script.write_text("\n".join(examples(page)))
    if re.search(r"^(def test_|class Test)", script.read_text(), re.M):
        command = ["-m", "pytest", "-q", script]
    else:
        command = [script]
    result = subprocess.run(
        [sys.executable, *command], cwd=tmp_path, capture_output=True, text=True
    )
    if missing := re.search(r"No module named '(torch)'", result.stdout + result.stderr):
        pytest.skip(f"{missing[1]} is optional, and not installed")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)", re.sub(r"`[^`]*`", "", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_generated_files_are_current():
    subprocess.run([sys.executable, ROOT / "tools/generate.py", "--check"], check=True)


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/reference/api/*.md")), ids=lambda x: x.name)
def test_every_public_name_has_a_docstring(page):
    for name in re.findall(r"^::: (\S+)", page.read_text(), re.M):
        module = pytest.importorskip(name)
        public = {key: getattr(module, key) for key in module.__all__}
        assert [key for key, value in public.items() if callable(value) and not value.__doc__] == []
