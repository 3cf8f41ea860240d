"""The manual's examples run, and its links lead somewhere."""

import dataclasses
import re
import runpy
from pathlib import Path

import pytest

import recomputed

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples_in, PAGES)), ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in examples_in(page):
        exec(compile(example, page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_name_and_report_field_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    names = [*recomputed.__all__, *(field.name for field in dataclasses.fields(recomputed.Report))]
    assert [name for name in names if not re.search(rf"\b{name}\b", manual)] == []


def test_the_async_example_trains(capsys):
    runpy.run_path(str(ROOT / "examples/async_loop.py"), run_name="__main__")
    out = capsys.readouterr().out
    first, last = map(float, re.search(r"from (\S+) to (\S+)\.\n", out).groups())
    assert last > first and re.search(r"saves -?\d+ ms", out)
