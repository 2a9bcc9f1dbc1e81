"""Run folders that release 61ec109 wrote, each stopped by SIGTERM after 3 of its 6 rounds. They are never made again.

`expected/` has what that release itself scored them at, and what it got by resuming them.
"""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from conftest import Run

from simulator.cli.main import main

STORED = Path(__file__).parents[1] / "fixtures/61ec109"
SCORES = json.loads((STORED / "expected/scores.json").read_text())
SWEEP = (
    "-m data=npz data.path=rows.npz partition=natural model.hidden=[5] local.batch_size=5 algorithm=fedprox "
    "algorithm.mu=0,1 seed=0,1 sweep.parallel=1 rounds=6 nprocs=1 checkpoint.keep=1 run_dir=sweep"
)
every_run = pytest.mark.parametrize("name", ["table", "text", "tensors", "personal", "privacy"])


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


def assert_ends_as_it_did(result, name):
    expected = safetensors.torch.load_file(STORED / f"expected/{name}.safetensors")
    torch.testing.assert_close(result.weights, expected, atol=1e-5, rtol=0)
    assert (result.summary["status"], [row["round"] for row in result.metrics]) == ("finished", [1, 2, 3, 4, 5, 6])


@every_run
def test_it_scores_as_it_did(name, capsys):
    assert main(["eval", name]) == 0
    found, expected = json.loads(capsys.readouterr().out), SCORES[name]["stopped"]
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-5)


@every_run
def test_it_resumes_and_is_reported(name, capsys, monkeypatch):
    # That release weighed windows alike, and not tokens. With its arithmetic, a run must end as it did there.
    monkeypatch.setattr("simulator.job.data._weights", lambda *_: None)
    result = Run(Path(name))
    rows = result.metrics
    assert main([f"run_dir={name}", "resume=true"]) == 0
    assert result.metrics[:3] == rows
    assert "warning" not in result.log
    assert_ends_as_it_did(result, name)
    expected = SCORES[name]["finished"]
    assert {key: result.metrics[-1][key] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert main(["report", name, "--out", "report"]) == 0
    assert list(Path("report").glob("*.html"))


@every_run
def test_it_is_reported_while_stopped(name, capsys):
    assert main(["report", name, "--out", "report"]) == 0
    assert "interrupted" in "".join(capsys.readouterr())


def test_a_sweep_keeps_its_finished_job_and_carries_on_with_the_rest(capsys):
    finished = Run(Path("sweep/algorithm.mu=0,seed=0"))
    before = finished.metrics, finished.model_bytes
    assert main(["eval", str(finished.path)]) == 0
    assert json.loads(capsys.readouterr().out)["test/loss"] == pytest.approx(finished.summary["test/loss"], rel=1e-5)
    assert main(["report", "sweep", "--out", "before"]) == 0
    assert main([*SWEEP.split(), "resume=auto"]) == 0
    assert (finished.metrics, finished.model_bytes) == before
    jobs = sorted(Path("sweep").glob("algorithm.mu=*"))
    assert len(jobs) == 4
    for job in jobs:
        assert_ends_as_it_did(Run(job), f"sweep-{job.name}")
    assert main(["report", "sweep", "--out", "after"]) == 0
