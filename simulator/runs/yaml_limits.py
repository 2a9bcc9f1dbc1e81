"""Refusing YAML that would swell or recur for ever, before anything is built from it."""

import contextlib
from pathlib import Path
from typing import Any

import yaml

from simulator.errors import ConfigError

MOST_REPEATED = 10_000
"""The values that aliases may add to a file. A long text counts as one for every 100 characters."""
MOST_SECTIONS = 100
FAST = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def read_yaml(file: Path) -> Any:
    """Plain files go through libyaml, which is much faster, but has no limit on depth and refuses some escapes."""
    content = file.read_bytes()
    with contextlib.suppress(yaml.YAMLError):
        if _is_plain(content):
            return yaml.load(content, FAST)
    return yaml.safe_load(checked_yaml(file))


def _is_plain(content: bytes) -> bool:
    sections = 0
    for event in yaml.parse(content, FAST):
        sections += isinstance(event, yaml.CollectionStartEvent)
        if sections > MOST_SECTIONS or isinstance(event, yaml.AliasEvent):
            return False
    return True


def checked_yaml(file: Path) -> bytes:
    """The file's content. Its graph of nodes is measured, where an alias is only a reference."""
    content, sizes, repeated = file.read_bytes(), dict[yaml.Node, int | None](), 0

    def size(node: yaml.Node) -> int:
        nonlocal repeated
        if node in sizes:
            if (known := sizes[node]) is None:
                raise ConfigError(f"{file}: the anchor on line {node.start_mark.line + 1} holds an alias of itself")
            if (repeated := repeated + known) > MOST_REPEATED:
                raise ConfigError(f"{file}: its aliases repeat more than {MOST_REPEATED:,} values")
            return known
        sizes[node] = None
        if isinstance(node, yaml.ScalarNode):
            inside = len(node.value) // 100
        elif isinstance(node, yaml.MappingNode):
            inside = sum(size(key) + size(value) for key, value in node.value)
        else:
            inside = sum(map(size, node.value))
        sizes[node] = 1 + inside
        return 1 + inside

    try:
        if root := yaml.compose(content, yaml.SafeLoader):
            size(root)
    except RecursionError:
        raise ConfigError(f"{file}: is nested too deeply") from None
    return content
