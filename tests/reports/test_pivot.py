"""The paper's tables: what stands in each cell, against numbers worked by hand or by SciPy."""

import numpy as np
import pytest
from saved_runs import save, scores
from scipy import stats

import simulator
from simulator.cli.main import main
from simulator.reports.names import is_fraction
from simulator.reports.options import ReportOptions
from simulator.reports.report import write_report

DIRICHLET = "partition=dirichlet"
PROX = "algorithm=fedprox"


@pytest.fixture
def table(tmp_path, capsys):
    """A table's Markdown as cells, its notes, and the warnings."""

    def table(name="table", root=tmp_path, **options):
        text = write_report([root], ReportOptions.from_dict(options))[name].as_markdown()
        grid, _, notes = text.partition("\n\n")
        header, _, *rows = (line[2:-2].split(" | ") for line in grid.splitlines())
        return [header, *rows], notes, capsys.readouterr().err

    return table


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    root = tmp_path_factory.mktemp("study")
    save(root, PROX, [0.91, 0.93, 0.95], split_hash="iid")
    save(root, "", [0.90, 0.92, 0.94], split_hash="iid")
    for alpha, plain, prox in [(10, [0.8, 0.8, 0.8], [0.7, 0.75, 0.8]), (0.5, [0.5, 0.6, 0.7], [0.6, 0.6, 0.6])]:
        save(root, DIRICHLET, plain, {"partition.alpha": alpha}, split_hash=alpha)
        save(root, f"{PROX} {DIRICHLET}", prox, {"partition.alpha": alpha}, split_hash=alpha)
    return root


def test_methods_stand_against_splits_with_the_best_in_bold_and_no_banner(table, study):
    rows, notes, warnings = table(root=study)
    assert rows == [
        ["Method", "IID", "Dir(0.5)", "Dir(10)"],
        ["FedAvg", "92.0 ± 2.0", "**60.0 ± 10.0**", "**80.0 ± 0.0**"],
        ["FedProx", "**93.0 ± 2.0**", "**60.0 ± 0.0**", "75.0 ± 5.0"],
    ]
    assert notes.startswith("Test accuracy (%). Mean ± standard deviation over 3 seeds")
    assert warnings == ""


def test_methods_as_columns_are_ranked_along_the_row_in_the_users_words(table, study):
    headings = {"fedprox": "Ours", "partition.alpha=0.5": "Hard", "partition": "Clients"}
    options = {"columns": "method", "order": ["fedprox", "Dir(10)"], "percent": False, "decimals": 2}
    assert table(root=study, headings=headings, **options)[0] == [
        ["Clients", "Ours", "FedAvg"],
        ["Dir(10)", "0.75 ± 0.05", "**0.80 ± 0.00**"],
        ["IID", "**0.93 ± 0.02**", "0.92 ± 0.02"],
        ["Hard", "**0.60 ± 0.00**", "**0.60 ± 0.10**"],
    ]


@pytest.mark.parametrize(
    ("where", "count"),
    [
        ("partition=iid", 6),
        ("partition.alpha<1", 6),
        ("partition.alpha=0.50,1e1 seed!=0", 8),
        (["method=FedProx", "seed>=1"], 6),
        ({"algorithm": "fedavg", "seed": [0, 2]}, 6),
    ],
)
def test_filters(study, where, count):
    assert len(simulator.load_runs(study, where=where)) == count


def test_a_users_methods_are_named_by_label_or_class(table, tmp_path):
    for target, label, score in [("my.Sign", None, 0.5), ("my.Lion", None, 0.6), ("my.Lion", "lion (ours)", 0.7)]:
        save(tmp_path, "", [score], {"algorithm": {"name": "custom", "_target_": target}, "label": label})
    assert table()[0][1:] == [["Lion", "60.0"], ["lion (ours)", "**70.0**"], ["Sign", "50.0"]]


def test_built_in_methods_are_spelt_as_in_their_papers(table, tmp_path):
    for name in ("pfedme", "qfedavg", "centralized"):
        save(tmp_path, f"algorithm={name}", [0.5])
    assert [row[0] for row in table()[0][1:]] == ["Centralized", "pFedMe", "q-FedAvg"]


def test_settings_that_differ_never_share_a_cell_and_attacks_are_columns(table, tmp_path):
    for attack, drop in [("", 0), ("attack=sign_flip", 0.5)]:
        for rate in (0.1, 0.2):
            save(tmp_path, attack, [0.7 + rate - drop], {"local.lr": rate})
    assert table()[0] == [
        ["Method", "No attack", "Sign flip"],
        ["FedAvg, learning rate = 0.1", "80.0", "30.0"],
        ["FedAvg, learning rate = 0.2", "**90.0**", "**40.0**"],
    ]


@pytest.mark.parametrize(
    ("options", "cell"),
    [({}, "50.0 ± 14.1"), ({"last": 2}, "60.0 ± 7.1"), ({"best": "val/accuracy"}, "45.0 ± 35.4")],
)
def test_a_run_is_scored_at_its_end_over_its_last_rounds_or_where_validation_is_best(table, tmp_path, options, cell):
    """The first run's best test score is in round 2, and its validation score ties in rounds 1 and 3."""
    save(tmp_path, "", [scores([0.8, 0.1, 0.8], [0.2, 0.7, 0.4]), scores([0.1, 0.9, 0.5], [0.9, 0.7, 0.6])])
    assert table(**options)[0][1] == ["FedAvg", cell]


def test_the_lowest_loss_is_best_and_is_no_per_cent(table, tmp_path):
    save(tmp_path, "", [{"test/accuracy": 0.9, "test/loss": 0.5}])
    save(tmp_path, PROX, [{"test/accuracy": 0.8, "test/loss": 0.25}])
    assert table(metric="test/accuracy,test/loss")[0] == [
        ["Method", "Test accuracy (%)", "Test loss"],
        ["FedAvg", "**90.0**", "0.500"],
        ["FedProx", "80.0", "**0.250**"],
    ]


def test_survivors_are_marked_and_never_best(table, tmp_path):
    save(tmp_path, "", [0.5, 0.5])
    save(tmp_path, PROX, [0.9])
    save(tmp_path, PROX, [0.1], status="diverged", first_seed=1)
    save(tmp_path, "algorithm=scaffold", [0.99], status="diverged")
    rows, notes, _ = table()
    assert [row[1] for row in rows[1:]] == ["**50.0 ± 0.0**", "90.0 (1 of 2; 1 diverged)", "diverged"]
    assert "over the finished runs of 2 seeds" in notes
    assert table("paired", baseline="fedavg")[0][1][1] == "+40.0 (1 of 2; 1 diverged)"


def test_each_column_is_tuned_on_the_shared_seed_and_an_edge_is_warned_of(table, tmp_path):
    for split, vals in {"": [0.5, 0.7, 0.6], DIRICHLET: [0.5, 0.6, 0.7]}.items():
        for rate, val in zip((0.01, 0.1, 1.0), vals, strict=True):
            # The winner's second seed would lose it its place, and the test scores favour the losers.
            by_seed = [scores(val, 0.3), scores(0.1, 0.5)] if val == 0.7 else [scores(val, 0.9)]
            save(tmp_path, split, by_seed, {"local.lr": rate})
    rows, _, warnings = table(select="val/accuracy")
    assert rows[1] == ["FedAvg", "40.0 ± 14.1", "40.0 ± 14.1"]
    assert warnings.count("\n") == 1
    assert "local.lr=1 is on the edge of its grid (0.01 to 1)" in warnings
    assert "partition=dirichlet" in warnings
    chosen = simulator.load_runs(tmp_path, select="val/accuracy").groupby("split")["local.lr"].agg(list)
    assert chosen.to_dict() == {"IID": [0.1, 0.1], "Dir(0.5)": [1, 1]}


@pytest.mark.parametrize("key", ["rounds", "clients_per_round", "system.deadline"])
def test_what_a_method_is_up_against_is_chosen_only_if_asked(table, tmp_path, key):
    for value in (2, 5):
        save(tmp_path, "", [scores(value / 10, value / 10)], {key: value})
    assert [len(table(select="val/accuracy", over=over)[0]) - 1 for over in (None, key)] == [2, 1]


def test_the_paired_interval_is_scipys_over_the_seeds_that_both_have(table, tmp_path):
    rng = np.random.default_rng(0)
    base = rng.uniform(0.4, 0.8, 6)
    others = {"FedProx": base + rng.normal(0.02, 0.005, 6), "SCAFFOLD": base + rng.normal(0, 0.05, 6)}
    save(tmp_path, "", base[:5].tolist())
    save(tmp_path, PROX, others["FedProx"][:5].tolist())
    save(tmp_path, "algorithm=scaffold", others["SCAFFOLD"][2:].tolist(), first_seed=2)
    found = simulator.report(tmp_path, baseline="fedavg")
    for name, seeds in {"FedProx": slice(0, 5), "SCAFFOLD": slice(2, 5)}.items():
        own, theirs = 100 * others[name][seeds], 100 * base[seeds]
        expected = [(own - theirs).mean(), *stats.ttest_rel(own, theirs).confidence_interval(0.95), len(own)]
        assert found.loc[name].tolist()[3:] == pytest.approx(expected)
    assert found.loc["FedAvg"].tolist()[:3] == pytest.approx([100 * base[:5].mean(), 100 * base[:5].std(ddof=1), 5])
    rows = table("paired", baseline="FedAvg")[0][1:]
    assert [(name, "**" in cell, "†" in cell) for name, cell in rows] == [
        ("FedProx", True, False),
        ("SCAFFOLD", False, True),
    ]


def test_each_column_has_its_own_baseline(table, study):
    """Under Dir(10) the differences are -10, -5 and 0, and t is 4.303, so the half width is 4.303 * 5 / sqrt(3)."""
    assert table("paired", study, baseline="fedavg")[0][1] == [
        "FedProx",
        "**+1.0 [1.0, 1.0]**",
        "+0.0 [-24.8, 24.8]",
        "-5.0 [-17.4, 7.4]",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--baseline fedavh", "names no method. Choose from: FedAvg, FedProx"),
        ("--columns partition.alfa", "Did you mean partition.alpha?"),
        ("--columns seed", "seeds are averaged"),
        ("--rows method --columns method", "no key of --rows"),
        ("--where partition=shards", "leaves no run"),
        ("--where sed=0", "Did you mean seed?"),
        ("--where test/accuracy>0.5", "filtered only by their settings"),
        ("--best test/accuracy", "never a score on test data"),
        ("--best val/accuracy", "Set data.val_fraction"),
        ("--best val/accuracy --last 2", "Give one of them"),
        ("--decimals -1", "from 0 to 10"),
    ],
)
def test_a_wrong_option_is_explained(study, capsys, options, message):
    assert main(["report", str(study / "000"), str(study / "003"), str(study / "006"), *options.split()]) == 2
    assert message in capsys.readouterr().err


def test_runs_as_a_pandas_table(run, tmp_path):
    real = run("rounds=2 partition.clients=4 label=Mine note=first", folder=tmp_path / "real")
    save(tmp_path / "more", PROX, [[0.1, 0.2, 0.3]], status="diverged")
    frame = simulator.load_runs(tmp_path / "more", str(tmp_path / "real")).set_index("method")
    mine = frame.loc["Mine", ["run_dir", "note", "partition.clients", "round", "test/accuracy"]]
    assert mine.tolist() == [str(real.path), "first", 4, 2, real.summary["test/accuracy"]]
    assert frame.loc["FedProx", "status"] == "diverged"
    assert np.isnan(frame.loc["FedProx", "test/accuracy"])
    curves = simulator.load_runs(tmp_path.glob("m*"), by_round=True)
    assert curves[["round", "test/accuracy"]].values.tolist() == [[1, 0.1], [2, 0.2], [3, 0.3]]
    with pytest.raises(simulator.ConfigError, match="one or more paths"):
        simulator.load_runs()
    with pytest.raises(simulator.ConfigError, match="Did you mean decimals"):
        simulator.report(tmp_path, decimal=2)


def test_the_best_defence_is_the_one_with_the_least_attack_success():
    assert (ReportOptions().sign("test/attack_success"), is_fraction("test/attack_success")) == (-1, True)
