"""A run's page, `fedstack report` and `fedstack list`."""

import csv
import json
import shutil
import statistics
from html.parser import HTMLParser

import nets
import numpy as np
import pytest
import yaml
from conftest import Run, clients_of, config_of, contents
from matplotlib.figure import Figure

import simulator
from simulator.cli.main import main
from simulator.config import catalog
from simulator.config.config import to_dict
from simulator.errors import Diverged
from simulator.reports import figures
from simulator.reports.charts import Chart, Series
from simulator.runtime.spawn import LocalRanks

pytestmark = pytest.mark.usefixtures("with_charts")
HOSTILE = "<script>alert(1)</script>&$_x$"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.words = [], set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.words.append(data.strip())


def inert_page(path):
    page = Page(path.read_text())
    assert not {"script", "link", "img", "iframe"} & set(page.tags)
    assert not {"src", "href", "onload", "onerror"} & page.attributes
    return page


def test_a_runs_page_has_every_part_and_keeps_users_text_as_text(run, npz, tmp_path):
    arrays = clients_of([9, 7, 8])
    arrays |= {
        "y": np.array([HOSTILE, "b", "c"])[arrays["y"]],
        "client": np.array(["<i>", "=2", "z"])[arrays["client"]],
    }
    result = run(npz(**arrays), "rounds=3 data.test_fraction=0.3", folder=tmp_path / "<b>run")
    page = inert_page(result.path / "report.html")
    assert page.tags.count("figure") == 6
    assert not {"i", "b"} & set(page.tags)
    wanted = {HOSTILE, "<i>", "Learning curves: accuracy", "The split, by class", "aggregate", "bytes/up"}
    assert wanted | {f"{result.summary['test/accuracy']:.4f}"} <= set(page.words)
    assert any("\nlocal.lr=0.05\n" in words for words in page.words)


def test_a_diverged_run_has_a_page_that_says_so(run, tmp_path):
    with pytest.raises(Diverged):
        run("local.lr=1e30 local.epochs=3", folder=tmp_path / "run")
    text = " ".join(inert_page(tmp_path / "run/report.html").words)
    assert "Diverged after 0 of 100 rounds" in text
    assert Run(tmp_path / "run").summary["error"] in text


def test_bars_are_stacked_and_centred_on_their_places():
    series = [Series("a", np.arange(3), np.array([2, 0, 1])), Series("b", np.arange(3), np.array([3, 4, 0]))]
    marks = figures._bars(Figure().subplots(), Chart("", "", "", series, 1))
    boxes = [[path.get_extents().extents.round(2).tolist() for path in mark.get_paths()] for mark in marks]
    assert boxes == [[[-0.45, 0, 0.45, 2], [1.55, 0, 2.45, 1]], [[-0.45, 2, 0.45, 5], [0.55, 0, 1.45, 4]]]


@pytest.fixture
def written(tmp_path):
    """Write a run folder whose test accuracies are given, round by round."""

    def written(overrides, accuracies, status="finished", split="abc", **last):
        path = tmp_path / "runs" / str(len(list(tmp_path.glob("runs/*"))))
        path.mkdir(parents=True)
        costs = {"clock/seconds": 2.0, "bytes/up": 10**6, "bytes/down": 0}
        rows = [
            {"round": t, "test/accuracy": value} | {key: t * cost for key, cost in costs.items()}
            for t, value in enumerate(accuracies, 1)
        ]
        summary = {"format": 1, "status": status, "split_hash": split, "versions": {"fedstack": "0"}, **rows[-1]}
        (path / "summary.json").write_text(json.dumps(summary | {key.replace("_", "/"): v for key, v in last.items()}))
        (path / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        (path / "config.yaml").write_text(yaml.safe_dump(to_dict(config_of(f"partition=iid {overrides}"))))
        return path

    return written


@pytest.fixture
def report(tmp_path, capsys):
    """The printed table's rows, the lines below it, and the warnings."""

    def report(*options, status=0):
        capsys.readouterr()
        assert main(["report", str(tmp_path / "runs"), *map(str, options)]) == status
        out, err = capsys.readouterr()
        table, _, below = out.partition("Mean ±")
        return [[cell.strip() for cell in line.split("  ") if cell] for line in table.splitlines()], below, err

    return report


def test_runs_are_grouped_by_what_differs_with_the_sample_deviation(written, report, tmp_path):
    for seed, end in enumerate([0.5, 0.7, 0.9]):
        written(f"algorithm=fedprox algorithm.mu=10 seed={seed} nprocs={seed + 1}", [0.1, 0.95 * (seed == 0), end])
    written("algorithm=fedprox algorithm.mu=2", [0.1, 0.2, 0.3])
    written("algorithm=fedprox algorithm.mu=2 seed=1", [0.99], "diverged")
    written("algorithm=fedavg system.partial_work=drop", [0.8], "running")
    before = contents(tmp_path / "runs")
    rows, below, warnings = report("--target", 0.7, "--out", tmp_path / "out")
    assert rows == [
        ["algorithm", "algorithm.mu", "runs", "test/accuracy", "rounds to 0.7"],
        ["fedavg", "-", "0 (+1 unfinished)", "-", "-"],
        ["fedprox", "2", "1 (+1 diverged)", "0.300", "never"],
        ["fedprox", "10", "3", "0.700 ± 0.200", "2.7 ± 0.6"],
    ]
    assert "diverged after round 1" in below
    assert (warnings, contents(tmp_path / "runs")) == ("", before)
    last = list(csv.DictReader((tmp_path / "out/table.csv").read_text().splitlines()))[-1]
    costs = [float(last[f"{unit} to 0.7 mean"]) for unit in ("rounds", "simulated seconds", "megabytes")]
    assert costs == pytest.approx([8 / 3, 16 / 3, 8 / 3])
    assert r"fedprox & 10 & 3 & 0.700 $\pm$ 0.200 & 2.7 $\pm$ 0.6 \\" in (tmp_path / "out/table.tex").read_text()
    assert [file.read_bytes()[:4] for file in (tmp_path / "out").glob("*.pdf")] == [b"%PDF"] * 3
    assert "FedAvg (1 unfinished)" in inert_page(tmp_path / "out/report.html").words


def test_selection_reads_only_validation_scores_and_distrusts_survivors(written, report):
    for name, scores in {"fedavg": [(0.6, 0.9), (0.7, 0.5)], "scaffold": [(0.8, 0.6), (0.7, 0.9)]}.items():
        for lr, (val, test) in zip((0.1, 0.2), scores, strict=True):
            written(f"algorithm={name} local.lr={lr}", [test], val_accuracy=val, val_loss=val)
    written("local.lr=0.3", [1.0], val_accuracy=1.0, val_loss=0.0)
    written("local.lr=0.3 seed=1", [0.1], "diverged")
    rows, below, _ = report("--select", "val/accuracy", "--over", "local.lr")
    assert sorted(row[:4] for row in rows[1:]) == [["0.1", "scaffold", "1", "0.600"], ["0.2", "fedavg", "1", "0.500"]]
    assert "diverged" in below
    assert [row[3] for row in report("--select", "val/loss", "--over", "local.lr")[0][1:]] == ["0.900", "0.900"]


@pytest.mark.parametrize(
    ("one", "other", "split", "warning"),
    [
        ("", "local.lr=1", "xyz", "different splits"),
        (
            "system.stragglers=0.5 system.partial_work=drop",
            "system.stragglers=0.5 system.partial_work=keep",
            "abc",
            "",
        ),
        ("system.stragglers=0.5", "algorithm=fedprox system.deadline=3", "abc", "rules"),
        ("system.partial_work=drop", "algorithm=fedprox system.partial_work=keep", "abc", ""),
        ("", "nprocs=2", "abc", "repeats the settings and seeds"),
    ],
)
def test_an_unfair_comparison_gets_a_warning(written, report, one, other, split, warning):
    written(one, [0.5])
    written(other, [0.6], split=split)
    found = report()[2]
    assert warning in found
    assert found.count("\n") == bool(warning)


def test_the_rule_for_stragglers_is_shown_and_warned_of_if_nobody_typed_it(written, report):
    written("system.stragglers=0.5 system.partial_work=drop", [0.5], start={"automatic": ["system.partial_work"]})
    keeping = "algorithm=fedprox system.stragglers=0.5 system.partial_work=keep"
    written(keeping, [0.6], start={"automatic": ["system.partial_work"]})
    rows, _, warnings = report()
    assert [row[0] for row in rows] == ["system.partial_work", "drop", "keep"]
    assert "different straggler rules" in warnings


def test_only_what_bears_on_the_result_divides_the_groups(written, report):
    written("schedule.rounds=2 partition.clients=5", [0.5, 0.5])
    written("schedule.rounds=4 partition.clients=5 seed=1", [0.7, 0.7])
    written("partition=dirichlet eval.every=2", [0.1, 0.1])
    rows, _, warnings = report()
    assert [row[:3] for row in rows] == [
        ["partition", "partition.clients", "runs"],
        ["dirichlet", "100", "1"],
        ["iid", "5", "2"],
    ]
    assert "differ in eval.every" in warnings


def test_groups_that_differ_in_a_setting_without_effect_get_their_runs_warning(run, npz, report, tmp_path):
    data = npz(**clients_of([6, 6])), "rounds=1 local.batch_size=6"
    run(*data, "local.momentum=0.9", folder=tmp_path / "runs/with")
    assert "no effect" not in report()[2]
    run(*data, folder=tmp_path / "runs/without")
    assert "in local.momentum=0.9, local.momentum has no effect, since each client takes one step" in report()[2]


def test_data_is_known_by_its_content_and_objects_by_what_they_are(run, npz, report, tmp_path):
    arrays = clients_of([6, 6])
    first, copy, other = npz(**arrays), npz(**arrays), npz(**arrays | {"x": -arrays["x"]})
    for seed, data in enumerate([first, copy]):
        run(data, f"rounds=1 seed={seed}", folder=tmp_path / f"runs/{seed}")
    assert [row[1] for row in report()[0]] == ["runs", "2"]
    shutil.copy(*(data.split()[1].partition("=")[2] for data in (other, first)))
    run(first, "rounds=1 seed=2", folder=tmp_path / "runs/2")
    rows, _, warnings = report()
    assert rows[0][0] == "data_hash" and sorted(row[1] for row in rows[1:]) == ["1", "2"]
    assert "read different data" in warnings
    assert simulator.report(tmp_path / "runs").shape == (2, 3)

    shutil.rmtree(tmp_path / "runs")
    for seed, width in enumerate([4, 4, 5]):
        simulator.run(f"rounds=0 seed={seed} run_dir={tmp_path}/runs/{seed}", model=nets.Plain(width, 64, 10))
    assert sorted((row[0][:6], row[1]) for row in report()[0][1:]) == [("Plain(", "1"), ("Plain(", "2")]


def test_a_users_metric_can_be_one_to_lower(written, report):
    for lr in (0.1, 0.2):
        written(f"local.lr={lr}", [0.5], val_brier=lr)
    for options, lr, word in (([], "0.2", "highest"), (["--lower", "brier"], "0.1", "lowest")):
        rows, below, _ = report("--select", "val/brier", "--over", "local.lr", *options)
        assert (rows[1][0], f"the {word} val/brier" in below) == (lr, True)


def test_lines_of_very_unlike_lengths_get_a_logarithmic_axis():
    lines = [Series("", np.array([0.002, end]), np.ones(2)) for end in (0.05, 30.0)]
    figures._ticks(axes := Figure().subplots(), Chart("", "", "", lines), "auto")
    assert axes.get_xscale() == "log"


def test_users_settings_stay_text_in_every_file(written, report, tmp_path):
    for path in ("=1+1", HOSTILE):
        written(f"init_weights={path}", [0.5, 0.6])
    report("--out", tmp_path / "out")
    assert [row[0] for row in csv.reader((tmp_path / "out/table.csv").read_text().splitlines())][1:] == [
        HOSTILE,
        "'=1+1",
    ]
    assert r"\textgreater{}\&\$\_x\$ & 1" in (tmp_path / "out/table.tex").read_text()
    assert HOSTILE in inert_page(tmp_path / "out/report.html").words


def test_a_report_replaces_only_an_earlier_reports_untouched_files(written, report, tmp_path):
    written("", [0.5, 0.6])
    report("--out", tmp_path / "out")
    report("--out", tmp_path / "out", "--target", 0.1)
    (tmp_path / "out/table.tex").write_text("my edits")
    before = contents(tmp_path / "out")
    assert "never overwritten" in report("--out", tmp_path / "out", status=2)[2]
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--select test/accuracy --over local.lr", "never a score on test data"),
        ("--select personal/accuracy --over local.lr", "never a score on test data"),
        ("--select val/accuracy --over local.lr", "Set data.val_fraction"),
        ("--select val/accuracy --over local.rl", "Did you mean local.lr?"),
        ("--target 90", "is a fraction"),
        ("--over local.lr", "go together"),
        ("--metric test/acuracy", "Did you mean test/accuracy?"),
        ("nowhere", "nowhere: no such folder"),
    ],
)
def test_a_wrong_option_is_explained(written, report, options, message):
    written("", [0.5])
    assert message in report(*options.split(), status=2)[2]


@pytest.mark.parametrize("name", ["summary.json", "metrics.jsonl", "config.yaml"])
@pytest.mark.parametrize("damage", [lambda text: text[: len(text) // 2], lambda _: b"", lambda _: b"\xff[1]"])
def test_a_damaged_run_is_never_counted_wrongly(written, report, name, damage):
    written("", [0.2, 0.4])
    (path := written("seed=1", [0.6, 0.8])).joinpath("run.log").touch()
    (path / name).write_bytes(damage((path / name).read_bytes()))
    rows, below, warnings = report()
    assert "0.600 ± 0.283" in rows[1] or ("0.400" in rows[1] and str(path) in below + warnings)


def test_a_real_sweep_starts_its_ranks_once_skips_what_is_done_and_is_reported(tmp_path, report, monkeypatch):
    starts, start = [], LocalRanks._start
    monkeypatch.setattr(LocalRanks, "_start", lambda self, size, *more: [starts.append(size), start(self, size, *more)])
    sweep = f"-m +experiment=fedprox rounds=3 local.epochs=2 local.lr=1e30,0.1 seed=0,1,2 run_dir={tmp_path}/runs"
    assert (main([*sweep.split(), "nprocs=2"]), starts) == (1, [2])
    done, cut, lost = (Run(tmp_path / f"runs/local.lr=0.1,seed={seed}") for seed in range(3))
    before, expected = contents(done.path), [cut.outcome, lost.outcome]
    shutil.rmtree(lost.path)
    (cut.path / "summary.json").write_text(json.dumps(cut.summary | {"status": "running"}))
    assert main([*sweep.split(), "nprocs=1", "resume=auto"]) == 1
    assert (contents(done.path), [cut.outcome, lost.outcome]) == (before, expected)
    scores = [each.summary["test/accuracy"] for each in (done, cut, lost)]
    rows = report()[0]
    assert rows[1][:3] == ["0.1", "3", f"{statistics.mean(scores):.3f} ± {statistics.stdev(scores):.3f}"]
    assert rows[2][:3] == ["1e+30", "0 (+3 diverged)", "-"]


def test_list_has_a_line_for_every_choice(capsys):
    assert main(["list"]) == 0
    lines = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines() if line.startswith(" ")]
    names = [name for group in (*catalog.groups(), catalog.STUDY) for name in catalog.options(group)]
    assert sorted(name for name, _ in lines) == sorted(names)
    assert main(["list", "models"]) == 2
    assert "Did you mean model?" in capsys.readouterr().err
