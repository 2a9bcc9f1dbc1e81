"""The manual against the product: its keys, its defaults, its links and its commands."""

import functools
import re
import runpy
import shlex
import shutil
from pathlib import Path

import generate
import pytest
import yaml
from cases import NEEDS, PRESETS
from conftest import config_of

import simulator
from simulator.cli.main import configure, main
from simulator.config import schema
from simulator.config.config import GROUPS, to_dict
from simulator.reports.reading import flattened

ROOT = Path(__file__).parents[1]
PAGES = {page: page.read_text() for page in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]}
MANUAL = "\n".join(text for text in PAGES.values() if not text.startswith(generate.NOTICE))
WORDS = set(re.findall(r"[\w.]+", " ".join(re.findall(r"`([^`\n]+)`", MANUAL))))


@functools.cache
def usual():
    return dict(flattened(to_dict(config_of())))


@functools.cache
def defaults():
    """For each key, its default under each option of its group that has it, or else under None."""
    found = {}
    choices = [(group, name, NEEDS.get(f"{group}={name}", "")) for group, options in GROUPS.items() for name in options]
    for group, name, needs in [*choices, ("privacy", "gaussian", "privacy.noise_multiplier=1")]:
        for key, value in flattened(to_dict(config_of(f"{group}={name} {needs}"))):
            section, own = key.partition(".")[0], found.setdefault(key, {})
            if key in GROUPS or section not in GROUPS:
                own[None] = usual()[key]
            elif section == group and f"{key}=" not in needs:
                own[name] = value
    return found


def test_the_manual_names_every_key_and_choice():
    assert {*PRESETS, *defaults(), *(name for options in GROUPS.values() for name in options)} - WORDS == set()


def test_every_key_in_the_manual_exists():
    sections = {key.partition(".")[0] for key in defaults() if "." in key}
    keys = {word for word in WORDS if re.fullmatch(rf"({'|'.join(sections)})\.[a-z_.]*[a-z]", word)}
    files = {word for word in keys if word.endswith((".json", ".safetensors", ".png", ".secret"))}
    keys -= {key for key, _, _ in schema.every_key()}
    assert {key for key in keys - files if not any(f"{known}.".startswith(f"{key}.") for known in defaults())} == set()


@pytest.mark.parametrize("name", generate.FILES)
def test_a_generated_file_is_up_to_date(name):
    assert (ROOT / name).read_text() == generate.FILES[name](), "run python docs/tools/generate.py"


def test_the_reference_has_every_key_and_public_name_and_leads_to_its_explanation():
    rows = re.findall(r"^\| `([\w.]+)` .*\| (.*) \|$", PAGES[ROOT / "docs/keys.md"], re.MULTILINE)
    assert {key for key, _ in rows} == defaults().keys() - GROUPS.keys() | {
        "callbacks",
        "data.test",
    }  # Those are empty.
    assert [key for key, links in rows if ".md#" not in links] == []
    explained = re.findall(r"^### `(\w+)`\n[^#]*\[Details]", PAGES[ROOT / "docs/api.md"], re.MULTILINE)
    assert sorted(explained) == sorted(simulator.__all__)


def stated_defaults(page):
    """Each key with the default that a page gives it, the line that does, and the headings so far, latest first."""
    headings, in_table = [], False
    for line in page.splitlines():
        if line.startswith("#"):
            headings = [line, *headings]
        stated = re.findall(r"`([a-z_.]+)` \(`?(\[\d*]|-?\d[\d.e-]*|null|true|false)`?[);,:]", line)
        in_table = line.startswith("| Key | Default |") or (in_table and line.startswith("|"))
        if in_table and line.startswith("| `"):
            keys, values = (cell.split(";")[0].replace("`", "").strip().split(", ") for cell in line.split("|")[1:3])
            stated += zip(keys, values * len(keys) if len(values) == 1 else values, strict=True)
        yield from ((key, text, line, headings) for key, text in stated if defaults().get(key) and text)


def options_meant(key, line, headings):
    """Of those with all the row's keys: any in its first cell, or in the nearest heading, or the default, or all."""
    options, first_cell = list(defaults()[key]), line.split("|")[1] if line.startswith("|") else ""
    if len({repr(value) for value in defaults()[key].values()}) == 1:
        return options
    for other in re.findall(rf"`({key.partition('.')[0]}\.\w+)`", first_cell):
        options = [option for option in options if option in defaults()[other]]
    for words in [re.findall(r"`(\w+)`", first_cell), *(re.findall(r"\w+", each.lower()) for each in headings)]:
        if named := [option for option in options if option in words]:
            return named
    default = usual()[key.partition(".")[0]]
    return [default] if default in options else options


def test_the_manuals_defaults_are_the_real_ones():
    def read(text):
        return float(text) if re.fullmatch(r"[\d.]+e-?\d+", text) else yaml.safe_load(text)

    stated, wrong = [each for page in PAGES.values() for each in stated_defaults(page)], []
    assert len(stated) > 150
    for key, text, line, headings in stated:
        expected = dict.fromkeys(options_meant(key, line, headings), text)
        # An exception follows the rule: "(0.9; for `adagrad` 0)", or "512, 2; for SimSiam 2048, 3".
        if exception := re.search(rf"`{key}` \([^)]*; for `(\w+)` `?([\w.]+)", line):
            expected[exception[1]] = exception[2]
        elif exception := re.match(r"\| ([^|]*) \| [^|]*; for `?(\w+)`? ([\d., ]+) \|", line):
            place = exception[1].replace("`", "").split(", ").index(key)
            expected[exception[2].lower()] = exception[3].split(", ")[place]
        wrong += [(key, option, text) for option, text in expected.items() if read(text) != defaults()[key][option]]
    assert wrong == []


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
NOT_QUICK = (
    r"fashion_mnist|torchvision|mine\.npz|shakespeare|lora|chats?\b|street\.jpg|OVERRIDES|doctor|^study|launcher=|draws"
)
# test_install.py runs the tutorial.
WITH_COMMANDS = [page for page, text in PAGES.items() if any(commands(text)) and page.stem != "tutorial"]


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_COMMANDS, ids=lambda page: page.name)
def test_the_commands_of_a_page_run_in_their_order(page, run, tmp_path, monkeypatch):
    """Training is cut to two rounds, in one process."""
    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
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
            shorter += ["schedule.rounds=40"] * (page.stem == "changing-data")  # Stages need their rounds.
            assert main(words + shorter * trains) == 0, line
        elif words[0] in ("study", "-m"):
            assert main([*words, "--cfg", "job"]) == 0, line
        elif "=" in words[0]:
            assert configure(words)
