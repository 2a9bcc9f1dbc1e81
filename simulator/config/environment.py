"""Text from environment variables, on its way to the user's own code. It may be a secret, such as an API key.

It stays `${oc.env:NAME}` in the config, and so in all that is saved or shown, until the user's class is made.
Our own keys and all numbers are resolved at once, since they say what is trained.
"""

import functools
import hashlib
import re
from collections.abc import Iterator
from typing import Any

from simulator.choices import Custom, settings_of
from simulator.config import backend
from simulator.config.config import GROUPS, Config, to_dict

RESOLVER = "oc.env"
REFERENCE = re.compile(r"\$\{\s*(\.*)([^${}:\s]+)\s*}")
"""An interpolation that names another key."""
Key = tuple[str, ...]


def nodes_of(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    yield key, value
    for name, inner in value.items() if isinstance(value, dict) else enumerate(value if type(value) is list else ()):
        yield from nodes_of(inner, (*key, str(name)))


def referred_to(reference: re.Match[str], key: Key) -> Key:
    """By a `REFERENCE` in the value of `key`."""
    dots, path = reference.groups()
    return (*(key[: -len(dots)] if dots else ()), *re.findall(r"[^.\[\]]+", path))


def resolved_but_secrets(values: dict[str, Any]) -> Any:
    """A variable that is not set is refused all the same."""
    resolved = backend.resolved(values)
    if RESOLVER not in repr(values):
        return resolved
    typed, final = dict(nodes_of(values)), dict(nodes_of(resolved))

    def kept(key: Key) -> Any:
        text, value = typed.get(key), final.get(key)
        if isinstance(text, dict):
            return {name: kept((*key, str(name))) for name in text}
        if isinstance(text, list):
            return [kept((*key, str(place))) for place in range(len(text))]
        if not isinstance(text, str) or isinstance(value, int | float) or not _is_passed_on(key, resolved):
            return value
        # The class will get its own arguments alone, so what they refer to is filled in now.
        if whole := REFERENCE.fullmatch(text):
            return kept(referred_to(whole, key))
        if "\\${" not in text:
            text = REFERENCE.sub(lambda found: str(kept(referred_to(found, key))), text)
        return text if RESOLVER in text else value

    return kept(())


def hashes_of_secrets(config: Config) -> dict[str, str]:
    """By key, a mark of each such value that may bear on the result, as the name of a model would."""
    values = {group: to_dict(choice) for group, choice in vars(config).items() if isinstance(choice, Custom)}
    hidden = {".".join(key): text for key, text in nodes_of(values) if isinstance(text, str) and RESOLVER in text}
    return {key: _mark(repr(value)) for key, value in backend.resolved(hidden).items()}


def _is_passed_on(key: Key, values: dict[str, Any]) -> bool:
    if len(key) < 2:
        return False
    if (group := key[0]) == "callbacks":
        return key[2:] != ("_target_",)
    kind = GROUPS[group][values[group]["name"]] if group in GROUPS else object
    if not issubclass(kind, Custom):
        return False
    return len(key) > 2 or key[1] not in {field.name for field in settings_of(kind)}


@functools.cache
def _mark(value: str) -> str:
    """Short and slow to work out, so that it tells two values apart and gives neither away."""
    return hashlib.pbkdf2_hmac("sha256", value.encode(), b"fedstack", 200_000, 3).hex()
