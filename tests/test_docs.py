"""The manual against the product: its keys, its defaults, its links and its commands."""

import functools
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import yaml
from cases import NEEDS, PRESETS
from conftest import config_of

from simulator.cli.main import configure, main
from simulator.config.config import GROUPS, to_dict
from simulator.reports.reading import flattened

ROOT = Path(__file__).parents[1]
PAGES = {page: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
MANUAL = "\n".join(PAGES.values())
WORDS = set(re.findall(r"[\w.]+", " ".join(re.findall(r"`([^`\n]+)`", MANUAL))))


@functools.cache
def defaults():
    """For each key, its default under each choice that has it."""
    found = {}
    choices = [f"{group}={name}" for group, options in GROUPS.items() for name in options]
    for choice in [*choices, "privacy=gaussian privacy.noise_multiplier=1"]:
        for key, value in flattened(to_dict(config_of(f"{choice} {NEEDS.get(choice, '')}"))):
            found.setdefault(key, []).append(value)
    return found


def test_the_manual_names_every_key_and_choice():
    assert {*PRESETS, *defaults(), *(name for options in GROUPS.values() for name in options)} - WORDS == set()


def test_every_key_in_the_manual_exists():
    sections = {key.partition(".")[0] for key in defaults() if "." in key}
    keys = {word for word in WORDS if re.fullmatch(rf"({'|'.join(sections)})\.[a-z_.]*[a-z]", word)}
    files = {word for word in keys if word.endswith((".json", ".safetensors", ".png"))}
    assert {key for key in keys - files if not any(f"{known}.".startswith(f"{key}.") for known in defaults())} == set()


def test_the_manuals_defaults_are_the_real_ones():
    stated = re.findall(r"`([a-z_.]+)` \(`?(\[\d*]|-?\d[\d.e-]*|null|true|false)`?[);,:]", MANUAL)
    for table in re.findall(r"^\| Key \| Default \|.*\n.*\n((?:\|.*\n)+)", MANUAL, re.MULTILINE):
        for row in table.splitlines():
            keys, values = (cell.split(";")[0].replace("`", "").strip().split(", ") for cell in row.split("|")[1:3])
            stated += zip(keys, values * len(keys) if len(values) == 1 else values, strict=True)
    stated = [(key, text) for key, text in stated if key in defaults() and text]
    assert len(stated) > 150

    def read(text):
        return float(text) if re.fullmatch(r"[\d.]+e-?\d+", text) else yaml.safe_load(text)

    assert [(key, text) for key, text in stated if read(text) not in defaults()[key]] == []


def test_every_link_leads_somewhere():
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            assert target.exists(), f"{page.name}: {file}"
            headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
            assert anchor in ["", *(re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings)], (
                anchor
            )


def commands(text):
    for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL):
        small = re.search(r'small="(.*)"', text)
        for line in block.replace("\\\n", "").replace("$small", small[1] if small else "").splitlines():
            if (words := shlex.split(line, comments=True))[:1] in (["fedstack"], ["python"]):
                yield words


# These need a download, a file that the reader brings, or minutes. Only their settings are checked.
NOT_QUICK = r"fashion_mnist|torchvision|mine\.npz|shakespeare|lora|street\.jpg|OVERRIDES|doctor"


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if any(commands(text))], ids=lambda p: p.name)
def test_the_commands_of_a_page_run_in_their_order(page, run, tmp_path, monkeypatch):
    """Training is cut to two rounds, in one process."""
    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    if "runs/mine" in PAGES[page]:
        run("+experiment=fedprox rounds=1", folder=tmp_path / "runs/mine")
    for program, *words in commands(PAGES[page].replace(" [OVERRIDES]", "")):
        line = " ".join(words)
        if program == "python":
            runpy.run_path(words[0], run_name="__main__")
        elif not re.search(NOT_QUICK, line):
            trains = "=" in words[0] or words[0] in ("-m", "--config-dir", "repeat")
            shorter = ["rounds=2", "nprocs=1", *["data.scenes=20"] * ("ctpn" in line)]
            assert main(words + shorter * trains) == 0, line
        elif "=" in words[0]:
            assert configure(words)
