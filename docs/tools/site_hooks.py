"""MkDocs hooks. Links are written for the repository, so the files that they name outside docs/ become pages."""

import os
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[2]
PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md", "CHANGELOG.md": "changelog.md"}
LINK = re.compile(r"(?<=]\()(?!https?:)[^)#\s]+")


def on_files(files: Files, config: Any) -> Files:
    texts = {file: file.read_text() for file in [*(ROOT / name for name in PAGES), *ROOT.glob("docs/*.md")]}
    for name, page in PAGES.items():
        files.append(File.generated(config, page, content=texts[ROOT / name]))
    for name in {_in_repository(file.parent, link) for file, text in texts.items() for link in LINK.findall(text)}:
        if (page := _page_of(name)).startswith("source/") and (ROOT / name).is_file():
            source = (ROOT / name).read_text()
            if page.endswith(".md"):
                source = f"# {name}\n\n````{Path(name).suffix[1:]}\n{source}\n````\n"
            files.append(File.generated(config, page, content=source))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri.startswith("source/"):
        return markdown
    folder = ROOT if page.file.src_uri in PAGES.values() else ROOT / "docs"
    return LINK.sub(lambda link: _page_of(_in_repository(folder, link[0])), markdown)


def _in_repository(folder: Path, link: str) -> str:
    return os.path.relpath(folder / link, ROOT)


def _page_of(name: str) -> str:
    if name.endswith(".ipynb"):  # To download, not to read.
        return f"source/{name}"
    return name.removeprefix("docs/") if name.startswith("docs/") else PAGES.get(name, f"source/{name}.md")
