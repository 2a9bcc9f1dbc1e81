"""Shipped algorithms call only what the manual shows, so that a user can copy any of them."""

import ast
import re
from pathlib import Path

import pytest

import simulator

ROOT = Path(simulator.__file__).parent
MANUAL = "".join((ROOT.parent / f"docs/{page}-api.md").read_text() for page in ("algorithm", "component"))
# The names under which the algorithms hold our objects, and those that the manual uses.
OBJECTS = {name: name for name in ("fed", "pack", "context", "batch", "step", "cohort", "uploads")} | {"main": "pack"}
FILES = sorted(set(ROOT.glob("algorithms/*.py")) - {ROOT / "algorithms/__init__.py"})


def undocumented(source):
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "simulator":
            is_public = node.module == "simulator" and {each.name for each in node.names} <= set(simulator.__all__)
            found |= set() if is_public or node.module.startswith("simulator.algorithms.") else {node.module}
        elif isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
            found |= set() if ast.unparse(node.value) == "self" else {ast.unparse(node)}
        elif isinstance(node, ast.Attribute):
            first, *rest = ast.unparse(node).split(".")
            # Below these, a name is a setting or belongs to a module, a tensor or a dictionary.
            depth = 3 if rest[0] == "trainer" else 2 if rest[0] in ("central", "state") else 1
            call = ".".join([OBJECTS.get(first, ""), *(re.match(r"\w*", name)[0] for name in rest[:depth])])
            if first in OBJECTS and not re.search(rf"\b{re.escape(call)}\b", MANUAL):
                found.add(call)
    return found


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_an_algorithm_uses_only_what_the_manual_shows(file):
    assert undocumented(file.read_text()) == set()


def test_a_reach_into_the_engine_would_be_seen():
    source = "from simulator.engine import plan\nfed.trainer.layout.zeros(pack.resources, fed.parameters)"
    assert undocumented(source) == {"simulator.engine", "fed.trainer.layout.zeros", "pack.resources"}
