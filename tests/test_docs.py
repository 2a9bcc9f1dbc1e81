"""The manual against the product: its keys, its defaults, its links and its commands."""

import functools
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import generate
import made_up
import pytest
import yaml
from cases import NEEDS, PRESETS
from conftest import config_of

import simulator
from simulator.cli.main import main
from simulator.config import schema
from simulator.config.config import GROUPS, to_dict
from simulator.reports.reading import flattened

ROOT = Path(__file__).parents[1]
PAGES = {page: page.read_text() for page in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]}
MANUAL = "\n".join(text for text in PAGES.values() if not text.startswith(generate.NOTICE))
KEYS = PAGES[ROOT / "docs/keys.md"]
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


def test_defaults_stand_in_the_reference_alone():
    assert re.findall(r"^\| Key \| Default|`[a-z_]+\.[a-z_.]+` \(`?(?:-?\d|true\b|false\b)", MANUAL, re.MULTILINE) == []


def test_the_references_defaults_are_the_real_ones():
    def read(text):
        return float(text) if re.fullmatch(r"[\d.]+e-?\d+", text) else yaml.safe_load(text)

    rows = re.findall(r"^\| `([\w.]+)` \|(?: ([\w, ]+) \|)? [^|]* \| `(.*)` \| \[", KEYS, re.MULTILINE)
    assert len(rows) > 300
    for key, owners, text in rows:
        real = defaults().get(key, {})
        assert all(
            own == read(text) for name, own in real.items() if owners in ("", "all") or name in owners.split(", ")
        )


@pytest.mark.parametrize(
    ("key", "owner", "section"),
    [
        ("server.lr", "sgd", "components.md#server-optimisers"),
        ("model.hidden", "mlp", "configuration.md#model"),
        ("model.hidden", "ctpn", "text-detection.md#model-and-task"),
        ("attack.scale", "sign_flip", "attacks.md#attacks"),
        ("attack.scale", "backdoor", "attacks.md#a-backdoor"),
        ("algorithm.mu", "pfedme", "algorithms.md#other-local-training"),
    ],
)
def test_a_key_leads_to_the_section_of_its_own_choice(key, owner, section):
    assert re.findall(rf"^\| `{key}` \|[^|]*\b{owner}\b.*\((.*)\) \|$", KEYS, re.MULTILINE) == [section]


def test_every_link_leads_somewhere():
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            assert target.exists(), f"{page.name}: {file}"
            headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
            assert anchor in ["", *(re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings)], (
                anchor
            )


def steps(text):
    """The commands of a page as lists of words, and its scripts as text. Python without an import is a fragment."""
    small = re.search(r'small="(.*)"', text)
    for kind, block in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
        if kind == "python":
            yield from [block] if block.startswith("import ") else []
        else:
            lines = block.replace("\\\n", "").replace("$small", small[1] if small else "").splitlines()
            yield from filter(None, (shlex.split(line, comments=True) for line in lines if "small=" not in line))


# test_install.py runs the tutorial and pip, and make runs these tests. No Docker engine is at hand.
WITH_COMMANDS = [page for page, text in PAGES.items() if any(steps(text)) and page.stem != "tutorial"]
NOT_RUN = "pip", "make", "docker", "NPUS=0,1"
# Where a command has the first words, it gets the others too, or in place of its own.
SHORTER = {
    "": "rounds=2 device=cpu",
    "^-m |^study": "sweep.parallel=1",
    "seed=(0,1,2|range)|^study [a-z_]+$": "seed=0,1",
    "study examples": "seed=0 rounds=1 local.lr=0.1",
    "study domains": "seed=0",
    "study flamby_heart": "seed=0 local.steps=5",
    "experiment=ctpn": "rounds=1 model.width=4",
    "experiment=ctpn ": "data.scenes=20",
    "icdar2013": "data.short_side=64 data.long_side=96 model.pretrained=null local.batch_size=4 partition.clients=2",
    "partition.samples=400": "partition.samples=20 partition.test_samples=10 rounds=1",
    "simclr_fashion": "local.steps=2 probe.epochs=1",
    "continual|replay|drift": "schedule.rounds=40",
    "submitit_slurm": "hydra/launcher=submitit_local",
}
ONLY_FOR_SLURM = "hydra.launcher.partition", "hydra.launcher.max_num_timeout", "hydra.launcher.gpus_per_node"
ON_THIS_MACHINE = "--nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"


def shortened(words):
    line = " ".join(words)
    if not ("=" in words[0] or words[0] in ("-m", "--config-dir", "repeat", "study")) or "--cfg" in words:
        return words
    more = " ".join(more for pattern, more in SHORTER.items() if re.search(pattern, line)).split()
    more = {word.partition("=")[0]: word for word in more} | dict.fromkeys(ONLY_FOR_SLURM, "")
    return [*(word for word in words if word.partition("=")[0] not in more), *filter(None, more.values())]


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_COMMANDS, ids=lambda page: page.name)
def test_the_commands_of_a_page_run_in_their_order(page, made_up_downloads, published, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    made_up.readers_files(tmp_path, text := PAGES[page].replace("/shared/", "shared/"), published)
    monkeypatch.chdir(tmp_path)
    try:
        for step in steps(text):
            if isinstance(step, str):
                exec(step, {})
            elif step[0] == "python":
                runpy.run_path(step[1], run_name="__main__")
            elif step[0] == "torchrun":
                words = ["-m", "launch", *shortened(step[step.index("launch") + 1 :])]
                subprocess.run(
                    [sys.executable, "-m", "torch.distributed.run", *ON_THIS_MACHINE.split(), *words], check=True
                )
            elif step[0] not in NOT_RUN:
                words = shortened(step[1:])
                alone = ["nprocs=1"] * (words != step[1:] and not any("nprocs=" in word for word in words))
                assert (step[0], main(words + alone)) == ("fedstack", 0), step
    finally:
        for name in ("torchvision", "torchvision.datasets"):
            sys.modules.pop(name, None)
