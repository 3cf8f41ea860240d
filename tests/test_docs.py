"""The manual's examples run, and its links lead somewhere."""

import dataclasses
import os
import re
import runpy
from pathlib import Path

import accelerate
import pytest
import torch

import recomputed
from examples.integrations.ranks import run_on_ranks
from tests.integrations.test_data_parallel import local_weights
from tests.pretrained import save_small_llama
from tests.support import assert_identical

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RECIPES = ROOT / "docs/recipes.md"


def examples_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture
def with_a_model(tmp_path, monkeypatch):
    """`from_pretrained` prefers a folder to a download. Returns the working directory."""
    monkeypatch.chdir(tmp_path)
    save_small_llama(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct", layers=2)
    yield tmp_path
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("page", [p for p in PAGES if examples_in(p) and p != RECIPES], ids=lambda p: p.name)
def test_a_pages_examples_run_in_order(page, with_a_model):
    namespace = {"__name__": "__main__"}
    for example in examples_in(page):
        exec(compile(example, page, "exec"), namespace)


def trained_by(recipe, folder, activations):
    """The weights, with this limit on top of the recipe's own."""
    os.chdir(folder)
    Path("state.pt").unlink(missing_ok=True)
    torch.manual_seed(0)
    limited = f'RecomputeScheduler(MemoryBudget(total="90%", activations={activations!r}))'
    recipe, count = re.subn(r"RecomputeScheduler\(.*\)", limited, recipe)
    assert count == 1
    exec(recipe, namespace := {"MemoryBudget": recomputed.MemoryBudget})
    return local_weights(namespace["model"]), namespace["scheduler"].report()


def check_recipe(recipe, folder):
    (expected, roomy), (weights, tight) = (trained_by(recipe, folder, size) for size in ("1GiB", "1MiB"))
    assert_identical(weights, expected)
    assert roomy.recomputed_bytes == 0 < tight.recomputed_bytes
    exec(recipe, {})


@pytest.mark.parametrize("title", re.findall(r"^## (.*)", RECIPES.read_text(), re.MULTILINE))
def test_a_recipe_runs_and_trains_the_same_weights_under_a_tight_budget(title, with_a_model, monkeypatch):
    recipe = RECIPES.read_text().split(f"## {title}\n")[1].split("```python\n")[1].split("```")[0]
    if "WORLD_SIZE" in recipe:
        monkeypatch.setenv("WORLD_SIZE", "2")
        run_on_ranks(check_recipe, recipe, with_a_model)
    else:
        check_recipe(recipe, with_a_model)


def anchors_in(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors_in(target), f"{name}#{anchor}"


def test_every_public_name_and_report_field_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    names = [*recomputed.__all__, *(field.name for field in dataclasses.fields(recomputed.Report))]
    assert [name for name in names if not re.search(rf"\b{name}\b", manual)] == []


def test_the_async_example_trains(capsys):
    runpy.run_path(str(ROOT / "examples/async_loop.py"), run_name="__main__")
    out = capsys.readouterr().out
    first, last = map(float, re.search(r"from (\S+) to (\S+)\.\n", out).groups())
    assert last > first and re.search(r"saves -?\d+ ms", out)
