"""Reading a study's file. Its values mean what they would on the command line, so YAML gives only their text."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from simulator.config import backend, catalog, overrides, plugins, schema
from simulator.config.config import GROUPS
from simulator.config.overrides import Override
from simulator.config.study import Axis, Method, Study, folder_of, keys_of
from simulator.errors import ConfigError, nearest
from simulator.runs.yaml_files import checked_yaml

SECTIONS = ("settings", "axes", "grid", "methods", "tune", "report", "published")
SWITCHES = ("peak", "rounds")
NULL, MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"


class _Fault(Exception):
    def __init__(self, node: Node, text: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {text}")


def read_study(name: str) -> Study:
    """`name` is a file, or one of those under study/."""
    known = catalog.options(catalog.STUDY)
    file = catalog.file_of(catalog.STUDY, name) if name in known else Path(name).expanduser()
    if not os.path.isfile(file):
        raise ConfigError(f"study {name}: no such file, and no study of that name. {nearest(name, known)}")
    defaults = {"run_dir": str(Path("studies", file.stem)), "resume": "auto"}
    if not file.is_relative_to(catalog.CONF):
        defaults["code_dir"] = str(file.parent)
    try:
        with backend.reading(file):
            root = yaml.compose(checked_yaml(file), yaml.SafeLoader)
            if not isinstance(root, MappingNode):
                raise ConfigError(f"{file}: must hold sections such as `methods:` and `axes:`")
            return _study(str(file), root, [Override("", key, text, text) for key, text in defaults.items()])
    except _Fault as fault:
        raise ConfigError(f"{file}, {fault}") from None


def _study(name: str, root: Node, defaults: list[Override]) -> Study:
    sections = _entries(root, "the file")
    for key, node in sections.items():
        if key not in SECTIONS:
            advice = nearest(key, SECTIONS, otherwise=()) or "A run's keys go under `settings:`"
            raise _Fault(node, f"{key} is no section of a study. {advice}")
    typed = dict(_dotted(_entries(sections.get("settings"), "settings")))
    launcher = [f"{key}={_text(typed.pop(key))}" for key in list(typed) if plugins.is_for_launcher(f"{key}=")]
    settings = [_setting(key, node) for key, node in typed.items()]
    axes, shared = _axes(sections.get("axes"), "axes"), _axes(sections.get("grid"), "grid")
    methods: dict[str, Method] = {}
    for label, node in _entries(sections.get("methods"), "methods").items():
        method = _method(label, node, shared)
        if (other := methods.setdefault(folder_of(label).casefold(), method)) is not method:
            raise _Fault(node, f"{label} and {other.label} would share a folder. Give one another label")
        for key in {each.key for each in method.settings} & set(keys_of(axes)):
            raise _Fault(node, f"{label} sets {key}, which is an axis for all methods")
        for key in set(keys_of(method.grid)) & set(keys_of(axes)):
            raise _Fault(node, f"{key} is both an axis and in the grid of {label}")
    if not methods:
        raise _Fault(sections.get("methods", root), "a study needs `methods:`, with a label for each")
    tune = sections.get("tune")
    if tune is not None and not isinstance(tune, ScalarNode):
        raise _Fault(tune, "tune must be a validation score, as in `tune: val/accuracy`")
    score = None if tune is None or tune.tag == NULL else tune.value
    report = {key: _plain(node) for key, node in _entries(sections.get("report"), "report").items()}
    published = _published(sections.get("published"), [method.label for method in methods.values()])
    return Study(name, [*defaults, *settings], axes, list(methods.values()), score, report, launcher, published)


def _published(section: Node | None, labels: list[str]) -> dict[str, Any]:
    """Its `figures` become a number for each label and condition. A method's only figure has an empty condition."""
    if not (entries := _entries(section, "published")) or section is None:
        return {}
    if {"source", "figures"} - entries.keys() or entries.keys() - {"source", "figures", *SWITCHES}:
        raise _Fault(section, "published needs `source:` and `figures:`, and may have `peak:` or `rounds:`")
    switches = {name: name in entries and _plain(entries[name]) for name in SWITCHES}
    for name in (name for name, value in switches.items() if not isinstance(value, bool)):
        raise _Fault(entries[name], f"{name} must be true or false")
    figures = {}
    for label, node in _entries(entries["figures"], "figures").items():
        if label not in labels:
            raise _Fault(node, f"{label} has a published figure, and is no method here. {nearest(label, labels)}")
        for condition, figure in (_entries(node, label) if isinstance(node, MappingNode) else {"": node}).items():
            if type(value := _plain(figure)) not in (int, float) or not math.isfinite(value):
                raise _Fault(figure, f"the published figure of {label} must be a number")
            figures[label, condition] = value
    return {"source": _text(entries["source"]), "figures": figures, **switches}


def _method(label: str, node: Node, shared: list[Axis]) -> Method:
    """Its own value or grid for a key takes the place of the shared grid."""
    entries = _entries(node, f"the method {label}")
    grid = _axes(entries.pop("grid", None), f"the grid of {label}")
    settings = [_setting(key, value) for key, value in _dotted(entries)]
    fixed = {each.key for each in settings}
    for key in fixed & set(keys_of(grid)):
        raise _Fault(node, f"{label} has both a value and a grid for {key}")
    inherited = [axis for axis in shared if not set(keys_of([axis])) & {*fixed, *keys_of(grid)}]
    return Method(label, settings, [*inherited, *grid])


def _axes(section: Node | None, what: str) -> list[Axis]:
    axes: list[Axis] = []
    for key, node in _dotted(_entries(section, what)):
        if isinstance(node, SequenceNode):
            axis = [
                [_setting(*each) for each in _dotted(_entries(item, key))]
                if isinstance(item, MappingNode)
                else [_setting(key, item)]
                for item in node.value
            ]
        else:
            with _at(node):  # Hydra's own ways, such as range(5).
                axis = [[each] for each in overrides.alternatives(f"{key}={_text(node)}", sweep=True)]
        if not axis or not node.value:
            raise _Fault(node, f"{key} has no values; list them in brackets")
        for twice in set(keys_of([axis])) & set(keys_of(axes)):
            raise _Fault(node, f"{twice} is varied twice in {what}")
        axes.append(axis)
    return axes


def _setting(key: str, node: Node) -> Override:
    if key == "label":
        raise _Fault(node, "a method's label is the name that it stands under")
    if key.startswith("hydra"):
        raise _Fault(node, f"{key}: of Hydra's own settings a study takes the launcher's, under `settings:`")
    text, bare = _text(node), key.lstrip("+")
    is_quoted = isinstance(node, ScalarNode) and node.style and key != bare
    if isinstance(node, ScalarNode) and node.tag != NULL and (schema.is_text(bare) or is_quoted):
        return Override(key.removesuffix(bare), bare, node.value, node.value)
    with _at(node):
        first, *others = overrides.alternatives(f"{key}={text}", sweep=True)
    if others:
        raise _Fault(node, f"{key} has several values here. They go under `grid:` or `axes:`, in brackets")
    return first


def _entries(node: Node | None, what: str) -> dict[str, Node]:
    if node is None or node.tag == NULL:
        return {}
    if not isinstance(node, MappingNode):
        raise _Fault(node, f"{what} must be lines of `KEY: VALUE`, with a space after the colon and no dash")
    merged, own = dict[str, Node](), dict[str, Node]()
    for key, value in node.value:
        if key.tag == MERGE:
            for each in value.value if isinstance(value, SequenceNode) else [value]:
                merged = _entries(each, "what << names") | merged
        elif not isinstance(key, ScalarNode) or not key.value.strip():
            raise _Fault(key, f"a name in {what} must be text")
        elif key.value in own:
            raise _Fault(key, f"{key.value} stands twice in {what}")
        else:
            own[key.value] = value
    return merged | own


def _dotted(entries: dict[str, Node], section: str = "") -> Iterator[tuple[str, Node]]:
    """With sections opened. A group's `name` is its choice, as in a run's config.yaml."""
    for name, node in entries.items():
        prefix = "+" * (name.startswith("+") or section.startswith("+"))
        key = prefix + ".".join(filter(None, (section.lstrip("+"), name.lstrip("+"))))
        if isinstance(node, MappingNode) and node.value:
            yield from _dotted(_entries(node, key), key)
        else:
            yield key.removesuffix(".name") if key.removesuffix(".name") in GROUPS else key, node


def _text(node: Node, is_inner: bool = False) -> str:
    """A value in the grammar of overrides."""
    if isinstance(node, SequenceNode):
        return f"[{','.join(_text(each, True) for each in node.value)}]"
    if isinstance(node, MappingNode):
        return f"{{{','.join(f'{key}:{_text(each, True)}' for key, each in _entries(node, 'a value').items())}}}"
    if node.tag == NULL:
        return "null"
    return backend.quoted(node.value) if is_inner and isinstance(node, ScalarNode) and node.style else str(node.value)


def _plain(node: Node) -> Any:
    return yaml.SafeLoader("").construct_document(node)


@contextlib.contextmanager
def _at(node: Node) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise _Fault(node, str(error)) from None
