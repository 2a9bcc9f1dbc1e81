"""Windows over a dated table, and columns of ids."""

import numpy as np
import pytest
from conftest import data_of

import simulator
from simulator.errors import ConfigError

SERIES = (
    "data=csv data.label=load data.client=site data.split_by=day data.window=3 data.horizon=2 data.test_fraction=0.4"
)


@pytest.fixture
def loads(tmp_path):
    """Site s has the load 100 s + day, and a temperature of minus that. The rows are shuffled."""

    def loads(days=range(1, 21), gap=None):
        rows = [f"s{s},2024-01-{d:02},{-100 * s - d},{'' if d == gap else 100 * s + d}" for s in (1, 2) for d in days]
        (path := tmp_path / "loads.csv").write_text(
            "\n".join(["site,day,heat,load", *np.random.default_rng(0).permutation(rows)])
        )
        return f"{SERIES} data.numeric=heat data.path={path}"

    return loads


def test_a_window_has_one_series_past_and_lies_in_one_split(loads):
    data, _ = data_of(*loads().split())
    for samples, firsts in ((data, range(1, 9)), (data.held_out["test"], range(13, 17))):
        starts = np.array([100 * site + day for site in (1, 2) for day in firsts])[:, None]
        assert samples.x.tolist() == np.stack([-starts - np.arange(3), starts + np.arange(3)], 2).tolist()
        assert samples.target.tolist() == (starts + np.arange(3, 5)).tolist()
    assert data.scaling.shift.tolist() == [[-155.5, 155.5]]


def test_a_missing_label_is_a_gap_in_a_window_and_never_a_target(loads):
    data, _ = data_of(*loads(gap=6).split())
    assert (data.x[: len(data.x) // 2, 0, 0] == -100 - np.array([1, 4, 5, 6, 7, 8])).all()
    assert data.encoding["features"] == ["heat", "load", "load is missing"]


def test_a_forecast_is_trained_and_predicts_from_one_window(loads, tmp_path):
    result = simulator.run(f"{loads()} model=linear rounds=300 local.lr=0.1 eval.every=0 run_dir={tmp_path}/run")
    rows = [{"heat": -load, "load": load} for load in (104, 105, 106)]
    assert result.predict(rows) == pytest.approx(np.array([[107, 108]]), abs=0.1)
    with pytest.raises(ConfigError, match="from 3 rows of one series, oldest first, not 2"):
        result.predict(rows[:2])


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("data.client=null data.ignore=site", "takes one row for each time"),
        ("data.window=7", "no series has 9 rows in the test split"),
        ("data.split_by=null", "given with data.split_by"),
        ("task=classification", "null unless the task is regression"),
    ],
)
def test_a_window_that_cant_be_cut_is_refused(loads, more, message):
    with pytest.raises(ConfigError, match=message):
        data_of(*f"{loads()} {more}".split())


@pytest.fixture
def ratings(tmp_path):
    """Half the users like what the others don't."""
    rng = np.random.default_rng(0)
    tastes = rng.choice([-1.5, 1.5], 1200)
    rows = [
        f"u{user},{7 * item},{3 + (-1) ** user * tastes[item] + rng.normal(0, 0.1):.2f}"
        for user in range(20)
        for item in [*rng.choice(40, 30, replace=False), *range(40 + 58 * user, 98 + 58 * user)]
    ]
    (path := tmp_path / "ratings.csv").write_text("\n".join(["user,item,stars", *rows]))
    return f"data=csv data.path={path} data.label=stars data.client=user data.ids=item device=cpu"


def test_a_ratings_file_trains_a_recommender_whose_user_vectors_stay_private(ratings, tmp_path):
    common = (
        f"{ratings} model=recommender model.width=4 rounds=30 local.lr=0.3 server.lr=10 local.batch_size=8 eval.every=0"
    )
    result = simulator.run(f"{common} algorithm=fedper run_dir={tmp_path}/run")
    assert result.summary["bytes/up"] == 30 * 20 * 4 * 1201 * 5  # The table alone.
    asked = {"item": [7 * item for item in range(40)]}
    one, other = (result.predict(asked, client=client) for client in ("u0", "u1"))
    assert np.corrcoef(one, other)[0, 1] < -0.7
    assert len(set(result.predict({"item": [1, 2]}, client="u0"))) == 1  # Unknown items are alike.


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("", "take ids for magnitudes"),
        ("model=recommender privacy=gaussian privacy.epsilon=1", "listed in data.categories"),
    ],
)
def test_ids_are_refused_where_they_would_mislead_or_leak(ratings, more, message):
    with pytest.raises(ConfigError, match=message):
        data_of(*f"{ratings} {more}".split())


def test_a_site_in_another_letter_case_leaves_no_hole_in_its_series(loads, tmp_path):
    overrides, path = loads().split(), tmp_path / "loads.csv"
    path.write_text(text := path.read_text().replace("s1,", "north,"))
    clean = data_of(*overrides)[0]
    path.write_text(text.replace("north,2024-01-05", "North,2024-01-05"))
    assert data_of(*overrides)[0].x.tolist() == clean.x.tolist()
