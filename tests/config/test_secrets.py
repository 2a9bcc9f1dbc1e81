"""Text from environment variables reaches the user's code, and nothing that is written."""

import json

import pytest
import torch
from conftest import Run, config_of

import simulator
from simulator.cli.main import main
from simulator.config.environment import hashes_of_secrets
from simulator.errors import ConfigError, RunError

KEY, ASKED = "sk-4f1c9a7e22", "${oc.env:MY_LOGIN}"
SMALL = "device=cpu partition.clients=2 rounds=1 local.steps=1"
MODEL = f"model=custom model._target_={__name__}.gated +model.token={ASKED}"
TRACKER = f"+callbacks.log._target_={__name__}.Tracker +callbacks.log.api_key={ASKED}"


def gated(token):
    assert token == KEY
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))


class Tracker:
    """Like the usual ones, it keeps the config that it is given."""

    def __init__(self, api_key, fails=False):
        assert api_key == KEY
        self.api_key, self.fails = api_key, fails

    def on_start(self, config, run_dir):
        (run_dir / "tracked.json").write_text(json.dumps(config))
        if self.fails:
            raise PermissionError(f"{self.api_key} has expired")


@pytest.fixture(autouse=True)
def logged_in(monkeypatch, tmp_path):
    monkeypatch.setenv("MY_LOGIN", KEY)
    monkeypatch.chdir(tmp_path)


def leaks(folder):
    files = [file for file in folder.rglob("*") if file.is_file()]
    assert files
    return [file for file in files if KEY.encode() in file.read_bytes()]


def test_no_command_writes_a_secret_and_all_of_them_still_get_it(tmp_path, capsys, monkeypatch):
    first = f"{SMALL} nprocs=1 {MODEL} {TRACKER} run_dir=a"
    for command in (f"--cfg job {first}", first, "run_dir=a resume=true rounds=2", "eval a", "repeat a run_dir=b"):
        assert main(command.split()) == 0
    assert Run(tmp_path / "a").config["callbacks"]["log"]["api_key"] == ASKED
    assert Run(tmp_path / "a").model_bytes == Run(tmp_path / "b").model_bytes
    monkeypatch.delenv("MY_LOGIN")
    assert main(["report", "a", "--out", "report"]) == 0
    assert not leaks(tmp_path)
    assert KEY not in "".join(capsys.readouterr())
    assert main(["run_dir=a", "resume=true", "rounds=3"]) == 2
    assert "MY_LOGIN" in capsys.readouterr().err


def test_an_error_that_quotes_a_secret_is_saved_without_it(tmp_path):
    with pytest.raises(RunError):
        simulator.run(f"{SMALL} {TRACKER} +callbacks.log.fails=true +model.token={ASKED} run_dir=a", model=gated)
    assert f"{ASKED} has expired" in Run(tmp_path / "a").summary["error"]
    assert not leaks(tmp_path)


def test_an_objects_secret_is_not_written(tmp_path):
    simulator.run(f"{SMALL} run_dir=a", callbacks=[Tracker(KEY)])
    assert not leaks(tmp_path)


@pytest.mark.parametrize(
    ("typed", "kept"),
    [
        ("'https://me:${oc.env:MY_LOGIN}@host/${seed}'", "https://me:${oc.env:MY_LOGIN}@host/0"),
        ("{headers:['${oc.env:MY_LOGIN,none}']}", {"headers": ["${oc.env:MY_LOGIN,none}"]}),
        ("${.token}", ASKED),
        ("'Bearer-${model.token}'", f"Bearer-{ASKED}"),
        ("'${oc.decode:${oc.env:MY_WIDTH}}'", 32),
        ("${algorithm.name}", "fedavg"),
    ],
)
def test_only_the_variables_text_stays_open(typed, kept, monkeypatch):
    monkeypatch.setenv("MY_WIDTH", "32")
    config = config_of(f"{MODEL} +model.more={typed} run_dir=out/${{oc.env:MY_WIDTH}}")
    assert (config.model.arguments["more"], config.run_dir) == (kept, "out/32")


def test_a_variable_that_is_not_set_is_refused_at_once():
    with pytest.raises(ConfigError, match=r"callbacks\.log\.api_key.*NOT_SET"):
        config_of(f"{TRACKER} +callbacks.log.api_key=${{oc.env:NOT_SET}}")


def test_another_value_for_a_model_is_another_run_but_not_for_a_callback(monkeypatch):
    config = config_of(f"{MODEL} {TRACKER}")
    before = hashes_of_secrets(config)
    monkeypatch.setenv("MY_LOGIN", "another")
    assert list(before) == ["model.token"]
    assert hashes_of_secrets(config) != before
