"""Starting from a run folder: eval, repeat, and resuming from elsewhere."""

import json
from pathlib import Path

import numpy as np
import pytest
from commands import LAUNCH, Command
from conftest import STATEFUL, Run, clients_of, contents

from simulator.cli.main import main

SMALL = "partition.clients=20 clients_per_round=6 checkpoint.every=1"


def test_eval_scores_the_latest_checkpoint_and_changes_nothing(run, capsys):
    result = run(SMALL, STATEFUL, "rounds=2 data.val_fraction=0.1")
    before = contents(result.path)
    capsys.readouterr()
    assert main(["eval", str(result.path), "eval.metrics=[dissimilarity]"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores.pop("train/dissimilarity") > 0
    assert {"round", "test/accuracy", "val/loss", "personal/accuracy"} <= set(scores)
    assert scores.items() <= result.summary.items()
    assert main(["eval", str(result.path), "data.seed=1"]) == 0
    assert "were trained on, so they are not scored" in capsys.readouterr().err
    assert main(["eval", str(result.path), "model=linear"]) == 2
    assert "doesn't fit the model. unexpected: body." in capsys.readouterr().err
    assert contents(result.path) == before


@pytest.mark.parametrize("command", ["eval", "repeat"])
def test_a_folder_without_a_run_is_refused(command, tmp_path, capsys):
    assert main([command, str(tmp_path)]) == 2
    assert "not a run folder" in capsys.readouterr().err


def test_repeat_gives_the_same_run_or_what_the_longer_command_would(run, tmp_path):
    command = "+experiment=fedprox local.epochs=2 schedule=cosine rounds=2"
    first = run(command)
    run("resume=true rounds=3 accept_changes=true", folder=first.path)
    assert main(["repeat", str(first.path), f"run_dir={tmp_path / 'same'}"]) == 0
    assert Run(tmp_path / "same").outcome == first.outcome
    changes = "seed=1 algorithm=fedavg rounds=4"
    assert main(["repeat", str(first.path), f"run_dir={tmp_path / 'other'}", *changes.split()]) == 0
    assert Run(tmp_path / "other").outcome == run(command, changes).outcome


def test_a_run_resumes_from_another_working_directory(run, tmp_path, monkeypatch):
    project = tmp_path / "project"
    project.mkdir()
    monkeypatch.chdir(project)
    np.savez("data.npz", **clients_of([9, 12]))
    (project / "far_nets.py").write_text("from nets import Plain")
    command = "data=npz data.path=data.npz partition=natural model=custom model._target_=far_nets.Plain"
    whole = run(command, "rounds=2")
    run(command, "rounds=1", folder=Path("run"))
    monkeypatch.chdir(tmp_path)
    # Ranks that were started elsewhere have never seen the module.
    assert run("resume=true rounds=2", folder=Path("project/run"), nprocs=2).outcome == whole.outcome


@pytest.mark.slow
def test_a_module_of_the_same_name_in_the_new_working_directory_is_not_taken(tmp_path):
    for name, activation in (("first", "ReLU"), ("second", "Tanh")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "net.py").write_text(
            f"from torch import nn\nN = lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 10), nn.{activation}())"
        )
    for name, overrides, is_refused in [
        ("first", "model=custom model._target_=net.N rounds=1", False),
        ("second", "resume=true rounds=2", False),
        ("second", "resume=true rounds=3 code_dir=.", True),
    ]:
        with Command(LAUNCH, f"{overrides} run_dir=../first/run", tmp_path / name) as command:
            assert command.finish() == 2 * is_refused
        assert ("the code of net.N has changed" in command.err) == is_refused


def test_eval_scales_other_data_as_the_training_data_was(run, npz, capsys):
    x = np.random.default_rng(0).normal(50, 5, (300, 2)).astype(np.float32)
    y = (x[:, 0] > 50).astype(int)
    test = {"x_test": x + 0.5, "y_test": y}
    result = run(npz(x=x, y=y, **test), "data.normalize=true partition.clients=2 model=linear rounds=2")
    scaling = json.loads((result.path / "scaling.json").read_text())
    assert (scaling["shift"], scaling["divisor"]) == (pytest.approx(x.mean(0)), pytest.approx(x.std(0), rel=1e-5))
    capsys.readouterr()
    assert main(["eval", str(result.path), npz(x=x + 20, y=y, **test).split()[1]]) == 0
    assert json.loads(capsys.readouterr().out)["test/loss"] == result.summary["test/loss"]


def test_a_damaged_config_file_is_not_filled_with_defaults(run, tmp_path, capsys):
    result = run(SMALL, "rounds=1 local.lr=0.3")
    whole = (file := result.path / "config.yaml").read_text()
    file.write_text(whole[: whole.index("local:")])
    assert main(["repeat", str(result.path), f"run_dir={tmp_path / 'again'}"]) == 0
    assert Run(tmp_path / "again").outcome == result.outcome
    file.write_text(f"{whole}system: 1\n")
    assert main(["repeat", str(result.path)]) == 2
    assert "the saved config is damaged" in capsys.readouterr().err
