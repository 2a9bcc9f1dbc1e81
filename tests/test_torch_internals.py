"""torch's private names stand in one file, so that a new version of torch is checked in one place."""

import ast
import re
from pathlib import Path

import simulator

ROOT = Path(simulator.__file__).parent
TREES = {file.relative_to(ROOT).as_posix(): ast.parse(file.read_bytes()) for file in ROOT.rglob("*.py")}


def private_names(tree):
    """Those that begin with one underscore, in an import from torch or after a dot."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            yield from re.findall(r"\b_[A-Za-z]\w*", ast.unparse(node))
        # An operator of aten's is named as records show it.
        elif isinstance(node, ast.Attribute) and not ast.unparse(node.value).endswith(("self", "aten")):
            yield from re.findall(r"^_[A-Za-z]\w*", node.attr)


def test_no_other_file_has_one():
    nodes = [node for tree in TREES.values() for node in ast.walk(tree)]
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"}
    of_other_libraries = {"_exit", "_fields", "_lru_cache_wrapper", "_rand", "_return_value"}
    found = {file: set(private_names(tree)) - ours - of_other_libraries for file, tree in TREES.items()}
    assert [file for file, names in found.items() if names] == ["torch_internals.py"], found
