"""Refusing YAML whose aliases would swell or recur for ever, before anything is built from it."""

from pathlib import Path

import yaml

from simulator.errors import ConfigError

MOST_REPEATED = 10_000


def checked_yaml(file: Path) -> bytes:
    """The file's content. Without aliases, it has fewer values than bytes. A long text counts as several."""
    content, size = file.read_bytes(), 0
    nodes = [yaml.compose(content, yaml.SafeLoader)] if b"*" in content else []
    for node in filter(None, nodes):
        is_text = isinstance(node, yaml.ScalarNode)
        if (size := size + len(node.value) // (100 if is_text else 1)) > len(content) + MOST_REPEATED:
            raise ConfigError(f"{file}: its aliases recur, or repeat more than {MOST_REPEATED:,} values")
        if not is_text:
            nodes += [each for item in node.value for each in (item if isinstance(item, tuple) else [item])]
    return content
