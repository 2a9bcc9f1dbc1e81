"""`fedstack study`."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import Run, contents
from sweeping import SMALL, jobs_in

from simulator.cli.main import configure, main
from simulator.cli.sweeps import study
from simulator.config.config import to_dict
from simulator.config.study_file import read_study
from simulator.reports.options import conditions_in
from simulator.reports.reading import flattened

ROOT = Path(__file__).parents[2]
STUDY = """
settings: {data.val_fraction: 0.3}
axes:
  seed: [0, 1]
methods:
  Tuned:
    grid:
      local.lr: [1e-6, 0.5, 1e30]
  Fixed: {algorithm: scaffold}
tune: val/loss
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def reported(monkeypatch):
    """The runs and options of each report, which takes longer to draw than these jobs to run."""
    calls = []
    monkeypatch.setattr(study, "write_report", lambda folders, options, out: calls.append((folders, options)))
    return calls


def fedstack(text, overrides=""):
    Path("mine.yaml").write_text(text)
    return main(["study", "mine.yaml", *f"{SMALL} nprocs=1 {overrides}".split()])


def test_it_tunes_on_one_seed_runs_the_winners_on_all_and_does_nothing_twice(shared_run, reported, capsys):
    assert fedstack(STUDY) == 0  # The setting that diverged has merely lost.
    root = Path("studies/mine/runs")
    tuned = [f"Tuned/local.lr={lr},seed={seed}" for lr, seed in [(0.5, 0), (0.5, 1), ("1e-6", 0), ("1e30", 0)]]
    assert jobs_in(root) == ["Fixed/seed=0", "Fixed/seed=1", *tuned]
    assert "warning" not in capsys.readouterr().out
    winner = Run(root / tuned[1])
    assert winner.summary["label"] == "Tuned"
    assert winner.outcome == shared_run(SMALL, "data.val_fraction=0.3 local.lr=0.5 seed=1").outcome
    ((folders, options),) = reported
    assert (len(folders), options.select, options.over) == (6, "val/loss", ("local.lr",))

    before = contents(winner.path)
    assert fedstack(STUDY.replace("[0, 1]", "[0, 1, 2]")) == 0
    assert (len(jobs_in(root)), contents(winner.path)) == (8, before)
    assert fedstack(STUDY.replace("scaffold", "fedprox")) == 2
    assert "job Fixed/seed=0: can't resume" in capsys.readouterr().err


def test_a_method_without_a_result_fails_the_study_and_stops_no_other(reported):
    assert fedstack(STUDY.replace("1e-6, 0.5, ", "1e31, ")) == 1
    assert Run(Path("studies/mine/runs/Fixed/seed=1")).summary["status"] == "finished"
    assert len(reported) == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("val/loss", "test/loss", "never one on test data"),
        ("0.3", "0", "val/loss needs validation data"),
        ("scaffold}", "scaffold, local.lrr: 1}", "job Fixed/seed=0: local.lrr: unknown key"),
        ("axes:", "grid:", "seed belongs under `axes:`"),
        ("tune:", "report: {decimal: 2}\ntune:", "Did you mean decimals?"),
        ("tune:", "report: {baseline: Fixd}\ntune:", "Did you mean Fixed?"),
        ("tune:", "report: {over: local.lr}\ntune:", "Leave out `select` and `over`"),
    ],
)
def test_a_bad_study_starts_no_job(old, new, message, capsys):
    assert fedstack(STUDY.replace(old, new)) == 2
    assert message in capsys.readouterr().err
    assert not Path("studies").exists()


@pytest.mark.slow
def test_the_shipped_study_gives_a_table_in_the_order_of_its_file():
    """On two seeds, with few rounds and no choice."""
    assert (ROOT / "examples/study.yaml").read_text() in (ROOT / "docs/sweeps.md").read_text()
    shorter = "rounds=2 local.epochs=1 local.lr=0.2 algorithm.mu=0.1 seed=0,1 device=cpu --out here"
    assert main(["study", str(ROOT / "examples/study.yaml"), *shorter.split()]) == 0
    assert len(jobs_in(Path("studies/study/runs"))) == 4 * 3 * 2
    lines = Path("here/paper/table.md").read_text().replace("\\", "").splitlines()
    heading, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|"))
    assert heading == ["Method", "IID", "Dir(0.5)", "Dir(0.1)"]
    assert [row[0] for row in rows] == ["FedAvg", "FedProx", "SCAFFOLD", "EF-signSGD"]
    assert all("±" in cell for row in rows for cell in row[1:])


PUBLISHED = """
settings: {rounds: 4, partition.clients: 4, local.lr: 2}
axes: {partition: [iid, dirichlet], seed: [0, 1]}
methods: {Plain: {}, Prox: {algorithm: fedprox}}
published:
  source: a table
  peak: PEAK
  figures: {Plain: {partition=iid: 50}, Prox: 60}
"""


@pytest.mark.parametrize("peak", [True, False])
def test_a_study_ends_with_its_figures_beside_the_published_ones(tmp_path, peak):
    (file := tmp_path / "paper.yaml").write_text(PUBLISHED.replace("PEAK", str(peak)))
    assert main(["study", str(file), "methods=Plain", "device=cpu", "nprocs=1", "rounds=5", f"run_dir={tmp_path}"]) == 0
    runs = [Run(path) for path in tmp_path.glob("runs/Plain/partition=iid*")]
    curves = [[100 * row["test/accuracy"] for row in run.metrics] for run in runs]
    assert any(max(curve) != curve[-1] for curve in curves)
    one, other = (max(curve) if peak else curve[-1] for curve in curves)
    _, plain, prox, _, departure = (tmp_path / "published.txt").read_text().splitlines()
    mean, deviation = (one + other) / 2, abs(one - other) / 2**0.5
    assert plain.split()[:-1] == f"Plain partition=iid 50 {mean:.1f} ± {deviation:.1f} {mean - 50:+.1f} 2".split()
    assert prox.split() == ["Prox", "60", "not", "run", "0"]
    assert departure.endswith("by rounds=5.")


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("Prox: 60", "Prax: 60", "is no method here"),
        ("60", "high", "must be a number"),
        ("partition=iid", "iid", "must be a condition"),
        ("source", "sauce", "needs `source:`"),
        ("peak: true", "peak: 1", "true or false"),
    ],
)
def test_a_faulty_published_figure_is_refused_before_any_run(tmp_path, capsys, old, new, said):
    (file := tmp_path / "paper.yaml").write_text(PUBLISHED.replace("PEAK", "true").replace(old, new))
    assert main(["study", str(file), f"run_dir={tmp_path}"]) == 2
    assert said in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("name", ["fedprox", "fedpac", "niid_bench", "moon", "bucketing"])
def test_each_published_figure_is_for_one_setting_of_its_study(name):
    configs = configure(["study", name], sweep=True).values()
    runs = [SimpleNamespace(settings=dict(flattened(to_dict(config)))) for config in configs if config.seed == 0]
    for label, condition in read_study(name).published["figures"]:
        own = [run for run in runs if run.settings["label"] == label]
        assert sum(all(each.holds(run) for each in conditions_in(condition)) for run in own) == 1, (label, condition)


def test_published_rounds_are_those_of_the_grids_best_setting(tmp_path):
    text = """
settings: {rounds: 30, partition.clients: 4, early_stop: {metric: test/accuracy, target: 0.8}}
methods: {Plain: {grid: {local.lr: [0.0001, 0.1, 0.3, 1e30]}}, Slow: {local.lr: 0.0001}}
published: {source: a table, rounds: true, figures: {Plain: 9, Slow: 5}}
"""
    (file := tmp_path / "paper.yaml").write_text(text)
    assert main(["study", str(file), "device=cpu", "nprocs=1", f"run_dir={tmp_path}"]) == 0
    slower, faster = (len(Run(tmp_path / f"runs/Plain/local.lr={lr}").metrics) for lr in (0.1, 0.3))
    _, plain, slow, _ = (tmp_path / "published.txt").read_text().splitlines()
    assert faster < slower < 30
    assert plain.split()[:5] == ["Plain", "local.lr=0.3", "9", str(faster), f"{faster - 9:+}"]
    assert slow.split() == ["Slow", "5", "never", "0"]


def test_a_published_figure_may_name_its_score(tmp_path):
    (file := tmp_path / "paper.yaml").write_text(
        PUBLISHED.replace("PEAK", "false").replace("{partition=", "{test/loss partition=")
    )
    assert main(["study", str(file), "methods=Plain", "seed=0", "device=cpu", "nprocs=1", f"run_dir={tmp_path}"]) == 0
    loss = Run(tmp_path / "runs/Plain/partition=iid,seed=0").summary["test/loss"]
    assert (tmp_path / "published.txt").read_text().splitlines()[1].split()[3:5] == ["50", f"{loss:.3f}"]
