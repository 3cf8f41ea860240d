"""The structure of the code: layers import downwards."""

import ast
import importlib.util
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ("offload", "recomputed")

#: A layer imports from the lines above its own.
LAYERS = [
    ["offload"],
    ["_errors"],
    ["_compat"],
    ["_graph"],
    ["_plan"],
    ["_budget"],
    ["_memory"],
    ["_record"],
    ["_native"],
    ["_state"],
    ["_step"],
    ["_checkpoint"],
    ["_report"],
    ["_async_backward", "_exclusion", "_queue"],
    ["_scheduler"],
    ["_estimate"],
    ["__init__"],
    ["integrations", "_demo", "_modelled"],
    ["_forecast"],
    ["__main__"],
]
LEVELS = {layer: level for level, line in enumerate(LAYERS) for layer in line}


@pytest.fixture(scope="module")
def trees():
    paths = sorted(path for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
    return {path.relative_to(ROOT).as_posix(): ast.parse(path.read_bytes()) for path in paths}


def layer_of(module):
    package, *rest = module.split(".")
    return package if package == "offload" else rest[0] if rest else "__init__"


def imports_of(path, tree):
    """Wherever they stand: at the top, in a function or under `TYPE_CHECKING`."""
    package = ".".join(Path(path).parent.parts)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            if module != "recomputed":
                yield node.lineno, module
                continue
            # `from recomputed import _compat` names a layer, and `from recomputed import Report` does not.
            for alias in node.names:
                yield node.lineno, f"{module}.{alias.name}" if alias.name in LEVELS else module


def import_violations(path, tree):
    own = layer_of(path.removesuffix(".py").replace("/", "."))
    if own not in LEVELS:
        return [f"{path} is in no layer"]
    return [
        f"{path}:{line} imports {module}"
        for line, module in imports_of(path, tree)
        if module.split(".")[0] in PACKAGES
        and layer_of(module) != own
        and LEVELS.get(layer_of(module), len(LAYERS)) >= LEVELS[own]
    ]


def test_a_layer_imports_only_from_earlier_layers(trees):
    assert [found for path, tree in trees.items() for found in import_violations(path, tree)] == []


def test_the_layers_are_those_that_exist(trees):
    assert {layer_of(path.removesuffix(".py").replace("/", ".")) for path in trees} == set(LEVELS)


@pytest.mark.parametrize(
    ("path", "source", "expected"),
    [
        ("recomputed/_plan/a.py", "import recomputed._step.step as s", ":1 imports recomputed._step.step"),
        (
            "recomputed/_plan/a.py",
            "def f():\n  from recomputed._step import s",
            ":2 imports recomputed._step",
        ),
        ("recomputed/_plan/a.py", "if TYPE_CHECKING:\n  import recomputed", ":2 imports recomputed"),
        ("recomputed/_plan/a.py", "from recomputed import _compat, _step", ":1 imports recomputed._step"),
        ("recomputed/_plan/a.py", "from recomputed import Report", ":1 imports recomputed"),
        ("recomputed/_plan/__init__.py", "from .._step import step", ":1 imports recomputed._step"),
        ("recomputed/_errors.py", "from . import _compat", ":1 imports recomputed._compat"),
        ("recomputed/__init__.py", "from . import integrations", ":1 imports recomputed.integrations"),
        ("recomputed/_demo/a.py", "import recomputed.integrations", ":1 imports recomputed.integrations"),
        ("offload/a.py", "import recomputed._errors", ":1 imports recomputed._errors"),
        ("recomputed/_step/a.py", "import recomputed._new", ":1 imports recomputed._new"),
        ("recomputed/_new/a.py", "", " is in no layer"),
    ],
)
def test_a_wrong_import_is_found(path, source, expected):
    assert import_violations(path, ast.parse(source)) == [path + expected]
