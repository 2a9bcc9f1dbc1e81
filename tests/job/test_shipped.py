"""No preset, example or study that needs no download warns about itself."""

import runpy
import shutil
from pathlib import Path

import pytest
import yaml
from cases import PRESETS
from conftest import config_of

from simulator.cli.main import main
from simulator.config import catalog
from simulator.job.prepare import prepare

EXAMPLES = Path(__file__).parents[2] / "examples"
DOWNLOADS = "mnist", "fashion_mnist", "cifar10", "cifar100", "icdar", "heart"


def needs_download(preset):
    defaults = yaml.safe_load(catalog.file_of("experiment", preset).read_text())["defaults"]
    return any(each.get("override /data") in DOWNLOADS for each in defaults if isinstance(each, dict))


OFFLINE = [preset for preset in PRESETS if not needs_download(preset)]


@pytest.fixture
def warnings_of(tmp_path, monkeypatch, capsys):
    """Of a command or a script, run beside the examples."""
    monkeypatch.chdir(shutil.copytree(EXAMPLES, tmp_path / "examples"))
    monkeypatch.syspath_prepend(".")

    def warnings_of(*commands):
        for command in commands:
            if command.endswith(".py"):
                runpy.run_path(command, run_name="__main__")
            else:
                assert main(command.split()) == 0
        logs = [log.read_text() for log in Path().rglob("run.log")]
        assert logs
        return sorted(
            {line for text in (*logs, *capsys.readouterr()) for line in text.splitlines() if "warning" in line}
        )

    return warnings_of


@pytest.mark.parametrize("preset", [preset for preset in OFFLINE if "ctpn" not in preset])
def test_a_preset_starts_without_a_warning(preset):
    assert prepare(config_of(f"+experiment={preset} device=cpu engine=serial")).notes.warnings == []


@pytest.mark.slow
@pytest.mark.parametrize("preset", OFFLINE)
def test_a_preset_runs_without_a_warning(warnings_of, preset):
    more = "data.scenes=20" * ("ctpn" in preset)
    more += " schedule.rounds=40" * config_of(f"+experiment={preset}").stream.changes  # Its stages need their rounds.
    assert warnings_of(f"+experiment={preset} device=cpu nprocs=1 rounds=1 {more}") == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "commands",
    [
        ["study study.yaml seed=0 device=cpu nprocs=1 sweep.parallel=1"],
        ["study drift seed=0 device=cpu nprocs=1 sweep.parallel=1"],
        ["study fedprox rounds=50 local.epochs=2 seed=0 device=cpu nprocs=1 sweep.parallel=1"],
        ["sites.py", "--config-dir conf +experiment=sites device=cpu nprocs=1"],
        [
            "tables.py",
            *(f"--config-dir conf +experiment={name} device=cpu nprocs=1" for name in ("forecast", "ratings")),
        ],
        ["from_python.py"],
    ],
    ids=lambda commands: commands[0].removeprefix("study ").split()[0],
)
def test_a_study_or_an_example_runs_without_a_warning(warnings_of, commands):
    assert warnings_of(*commands) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("study", "shorter"),
    [
        ("flamby_heart", "local.steps=5"),
        ("dp_sgd", "local.batch_size=40"),
        ("bucketing", "model=linear"),
        ("heterofl", "local.epochs=1"),
        ("pfedme", "local.steps=2"),
        ("pfllib", "partition.clients=4 model=mlp"),
        ("mcmahan", "partition=iid local.lr=0.1 early_stop.target=0"),
    ],
)
def test_a_reproduction_has_a_figure_for_each_published_one(made_up_downloads, tmp_path, study, shorter):
    words = f"study {study} {shorter} seed=0 rounds=1 device=cpu nprocs=1 sweep.parallel=1 run_dir={tmp_path}"
    assert main(words.split()) == 0
    lines = (tmp_path / "published.txt").read_text().splitlines()
    assert len(lines) > 5
    assert [line for line in lines if ("not run" in line or "never" in line) and "shards" not in line] == []
