"""The user's modules as a command first read them. Its processes import those, whatever the files say by then."""

import contextlib
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

Sources = dict[str, tuple[Path, bytes]]
"""By the module's name, its file and that file's content."""


class _Loader(SourceFileLoader):
    source: bytes

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.source, self.path)


class _Finder:
    def __init__(self, sources: Sources) -> None:
        self.sources = sources

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.sources:
            return None
        others = (each for each in sys.meta_path if not isinstance(each, _Finder))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        file, source = self.sources[name]
        if spec and spec.origin and type(spec.loader) is SourceFileLoader and Path(spec.origin).resolve() == file:
            spec.loader = loader = _Loader(name, spec.origin)
            loader.source = source
        return spec


@contextlib.contextmanager
def pinning(sources: Sources) -> Iterator[None]:
    sys.meta_path.insert(0, finder := _Finder(sources))
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


def pinned() -> Sources:
    """What is added to it stays for as long as `pinning` does."""
    return next((each.sources for each in sys.meta_path if isinstance(each, _Finder)), {})
