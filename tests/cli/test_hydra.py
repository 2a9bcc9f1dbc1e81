"""Hydra's launchers, and its own flags."""

from pathlib import Path

import pytest
import yaml
from commands import LAUNCH, PYTHONPATH, Command
from conftest import Run
from sweeping import SMALL, mishaps

from simulator.cli.main import main
from simulator.config.plugins import Plugin

PAPER = """
defaults:
  - config
  - override /algorithm: fedprox
  - override hydra/launcher: submitit_slurm
  - _self_
algorithm: {mu: 0.5}
hydra: {launcher: {partition: long}}
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", PYTHONPATH)
    Path("mine").mkdir()
    Path("mine/paper.yaml").write_text(PAPER)
    Path("plain.yaml").write_text("rounds: 7\nlocal: {lr: 0.2}\n")


@pytest.mark.slow
def test_joblib_gives_the_same_bytes_and_reports_a_failed_job(shared_run, tmp_path):
    overrides = f"-m {SMALL} {mishaps('raise', 'none')} hydra/launcher=joblib hydra.launcher.n_jobs=1 run_dir=all"
    with Command(LAUNCH, overrides, tmp_path) as command:
        assert command.finish() == 1, command.err
    assert "failed: callbacks.m.how=raise\n1 of 2 jobs finished" in command.out
    assert "the callback's own fault" in command.err
    assert Run(Path("all/callbacks.m.how=none")).outcome == shared_run(SMALL).outcome


@pytest.mark.slow
def test_a_job_that_submitit_requeues_resumes(shared_run):
    """SIGUSR2 is Slurm's warning of the time limit, and SIGTERM comes before a pre-emption."""
    overrides = f"-m {SMALL} {mishaps('SIGUSR2', 'SIGTERM')} hydra/launcher=submitit_local run_dir=all"
    assert main(overrides.split()) == 0
    for name in ("SIGUSR2", "SIGTERM"):
        found = Run(Path(f"all/callbacks.m.how={name}"))
        assert f"stopped by {name}" in found.log
        assert "resuming after round 2" in found.log
        assert found.outcome == shared_run(SMALL).outcome
    starts = [file.read_text().count("Starting with") for file in Path("all/.launcher").rglob("*_log.out")]
    assert sorted(starts) == [1, 2]


def test_slurm_gets_the_settings_of_the_primary_config_and_only_jobs_that_are_not_done(run, tmp_path, monkeypatch):
    handed = []

    def launch(plugin, task, tickets, folder):
        handed.append((plugin.settings["partition"], plugin.settings["timeout_min"], len(tickets)))
        return [task(ticket) for ticket in tickets]

    monkeypatch.setattr(Plugin, "launch", launch)
    monkeypatch.setattr("multiprocessing.set_start_method", lambda *_, **__: None)
    done = run(SMALL, "algorithm=fedprox algorithm.mu=0.5", folder=tmp_path / "all/seed=0")
    command = f"-m -cd mine -cn paper {SMALL} seed=0,1 hydra.launcher.timeout_min=5 run_dir=all resume=auto"
    assert main(command.split()) == 0
    assert handed == [("long", 5, 1)]
    assert Run(Path("all/seed=1")).config["algorithm"] == done.config["algorithm"]


def test_a_primary_config_of_the_users(capsys):
    def config(words):
        assert main([*words.split(), "--cfg", "job"]) == 0
        return yaml.safe_load(capsys.readouterr().out)

    usual = config("")
    assert config("--config-name plain.yaml") == usual | {"rounds": 7, "local": usual["local"] | {"lr": 0.2}}
    assert config("--config-dir mine --config-name paper")["algorithm"]["mu"] == 0.5
    assert config("-cn mine/paper algorithm=moon")["algorithm"] == config("algorithm=moon")["algorithm"]


@pytest.mark.parametrize(
    ("words", "parts"),
    [
        ("--info plugins", ["JoblibLauncher", "SlurmLauncher"]),
        ("--info defaults -cn mine/paper", ["algorithm/fedprox", "hydra/launcher/submitit_slurm"]),
        ("--info rounds=7", ["Config search path", "Defaults Tree", "\nrounds: 7\n"]),
    ],
)
def test_info_prints_and_runs_nothing(words, parts, capsys):
    assert main(words.split()) == 0
    out = capsys.readouterr().out
    assert [part for part in parts if part not in out] == []
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("hydra/launcher=joblib", "add -m"),
        ("-m hydra/launcher=jobli", "Did you mean joblib?"),
        ("-m hydra/launcher=joblib hydra.launcher.njobs=2", "Key 'njobs' not in"),
        ("-m hydra/launcher=submitit_slurm hydra.launcher.nodes=2", "nodes and tasks_per_node must be 1"),
        ("-m hydra/sweeper=optuna", "Optuna from Python"),
        ("-cd mine -cn papr", "Did you mean paper?"),
    ],
)
def test_what_hydra_cannot_do_here_is_refused(words, message, capsys):
    assert main([*words.split(), "nprocs=1"]) == 2
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()
