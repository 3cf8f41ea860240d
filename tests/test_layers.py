"""The structure of the code: layers import downwards, and the residency table has one writer."""

import ast
import dataclasses
import importlib.util
import sys
from pathlib import Path

import pytest
from recomputed._memory.values import ABSENT, HELD, Value

from recomputed._memory import invariants
from tests.engine.programs import CASES, assert_step_is_exact
from tests.models import Stack, train
from tests.support import assert_exact, scheduler_with

ROOT = Path(__file__).parents[1]
PACKAGES = ("offload", "recomputed")
TABLE = "recomputed/_memory/table.py"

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
    ["_async_backward", "_exclusion"],
    ["_scheduler"],
    ["_estimate"],
    ["__init__"],
    ["integrations", "_demo"],
    ["__main__"],
]
LEVELS = {layer: level for level, line in enumerate(LAYERS) for layer in line}

FIELDS = {field.name for field in dataclasses.fields(Value)}
#: Fields of other classes that are named like those of `Value`, and that are assigned from outside.
NAMESAKES = {
    "call.recipe",
    "infos[index].nbytes",
    "own.nbytes",
    "recipe.index",
    "recipe.info",
    "tracked.storage",
}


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


def writes_to_fields(tree):
    """Each assignment to what may be a field of a `Value`. `self` is one only in that class or a subclass."""
    classes = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    in_value = {
        node
        for each in classes
        if "Value" in (each.name, *(ast.unparse(base).split(".")[-1] for base in each.bases))
        for node in ast.walk(each)
    }
    return [
        (node.lineno, ast.unparse(node))
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and not isinstance(node.ctx, ast.Load)
        and node.attr in FIELDS
        and (ast.unparse(node.value) != "self" or node in in_value)
    ]


def test_only_the_table_assigns_to_a_value(trees):
    writes = [(path, *write) for path in trees if path != TABLE for write in writes_to_fields(trees[path])]
    assert [f"{path}:{line} {target}" for path, line, target in writes if target not in NAMESAKES] == []
    assert {target for _, _, target in writes} == NAMESAKES


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("value.state = HELD", ["value.state"]),
        ("self.value.locks += 1", ["self.value.locks"]),
        ("a, (b.saves, *c) = d", ["b.saves"]),
        ("del values[0].storage", ["values[0].storage"]),
        ("class Value:\n  def f(self): self.uses = 1", ["self.uses"]),
        ("class Other(values.Value):\n  def f(self): self.uses = 1", ["self.uses"]),
        ("class Other:\n  def f(self): self.uses = value.uses", []),
    ],
)
def test_an_assignment_to_a_value_is_found(source, expected):
    assert [target for _, target in writes_to_fields(ast.parse(source))] == expected


def test_only_the_table_writes_a_value_in_real_steps(monkeypatch, path):
    """This sees what the source does not show: `setattr`, and a `Value` that goes by a namesake's name."""
    writers = set()

    def set_field(value, name, content):
        code = sys._getframe(1).f_code
        if code is not Value.__init__.__code__:
            writers.add(Path(code.co_filename).name)
        object.__setattr__(value, name, content)

    monkeypatch.setattr(Value, "__setattr__", set_field)
    for case in (CASES["writes and disk"], CASES["regions"]):
        with case.settled("cpu") as (model, scheduler):
            assert_step_is_exact(model, case.step, scheduler)
    assert writers == {"table.py"}


CORRUPTIONS = {
    "used bytes": lambda table, value: (table, "used_bytes", table.used_bytes + 1),
    "leaving bytes": lambda table, value: (table, "leaving_bytes", 1),
    "arriving bytes": lambda table, value: (table, "arriving_bytes", 1),
    "held but absent": lambda table, value: (value, "state", ABSENT),
    "held and shared": lambda table, value: (table, "shared", {**table.shared, value: 0}),
    "arriving from nowhere": lambda table, value: (table, "arriving", {value: False}),
    "in a tier without a parcel": lambda table, value: (table, "in_tier", {value: None}),
    "a stray transfer": lambda table, value: (value, "transfer", object()),
    "held without a storage": lambda table, value: (value, "storage", None),
    "a claim that nothing makes": lambda table, value: (value, "claims", 1),
    "a lock left behind": lambda table, value: (value, "locks", 1),
    "a wait left behind": lambda table, value: (value, "awaited", 1),
    "held for nothing": lambda table, value: (value, "saves", 0),
}


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_the_invariants_notice_a_corrupted_table(name):
    with scheduler_with() as scheduler:
        loss = Stack(2)()
        (runtime,) = scheduler._steps._runtimes.values()
        table = runtime.ledger.table
        value = next(value for value in table.held if value.state is HELD and not value.anchored)
        invariants.check(table, [])
        with pytest.MonkeyPatch.context() as patch, pytest.raises(AssertionError):
            patch.setattr(*CORRUPTIONS[name](table, value))
            invariants.check(table, [])
        loss.backward()


def test_the_suite_checks_the_invariants_in_every_step(monkeypatch, path):
    checked = []
    monkeypatch.setattr(invariants, "check", lambda table, saved: checked.append(table))
    model, scheduler = Stack(2), scheduler_with()
    for _ in range(3):
        checked.clear()
        report = assert_exact(model, train(16), scheduler)
        assert checked
    assert report.path == path
