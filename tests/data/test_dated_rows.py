"""Dates in a table, and `data.split_by`."""

from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import data_of

from simulator.errors import ConfigError

# Ten days across a new year, for two sites, out of order.
ORDER = np.random.default_rng(0).permutation(20) // 2
DAYS = [datetime(2023, 12, 26) + timedelta(days=int(day)) for day in ORDER]


@pytest.fixture
def dated(tmp_path):
    def dated(times, *more, name="date"):
        rows = "".join(f"s{k % 2};{time};{k % 7};{k / 8}\n" for k, time in enumerate(times))
        (tmp_path / "t.csv").write_text(f"site;{name};wind;y\n{rows}")
        overrides = ["data=csv", f"data.path={tmp_path / 't.csv'}", "data.label=y", "data.decimal=point"]
        return data_of(*overrides, "data.client=site", *more)

    return dated


FORMS = ["%Y-%m-%d", "%Y/%m/%d %H:%M", "%d.%m.%Y", "%d.%m.%y", "%m/%d/%Y %I:%M:%S %p", "%d/%m/%Y", "%d-%b-%y"]
FORMS += ["%B %d, %Y", "%Y%m%d", "%Y-%m-%dT%H:%M:%S.%fZ"]


@pytest.mark.parametrize("form", FORMS)
def test_dates_are_refused_with_an_offer_that_tests_on_the_latest_rows(dated, form):
    times = [day.strftime(form) for day in DAYS]
    with pytest.raises(ConfigError, match=r"say data\.split_by=date"):
        dated(times)
    data, log = dated(times, "data.split_by=date", "data.val_fraction=0.25")
    days = {name: sorted(ORDER[(split.target[:, 0] * 8).astype(int)]) for name, split in data.held_out.items()}
    assert days == {"test": [8, 8, 9, 9], "val": [6, 6, 7, 7]}
    assert (len(data.rows), data.encoding["features"]) == (12, ["wind"])
    assert "warning" not in log


@pytest.mark.parametrize(
    "times",
    [
        ["9", "10", "-3", "9.5"],
        ["2024-01-01 09:00+02:00", "2024-01-01 05:00-03:30", "2024-01-01", "2024-01-01T08:15Z"],
        ["1/1/24 12:30 PM", "1/1/24 1:00 PM", "1/1/24 12:45 AM", "1/1/24 11:00 AM"],
    ],
)
def test_the_latest_is_by_time_not_by_text(dated, times):
    data, _ = dated(times, "data.split_by=date", "data.test_fraction=0.25")
    assert data.held_out["test"].target.tolist() == [[1 / 8]]


def test_parquets_timestamps_are_dates(tmp_path):
    pq.write_table(pa.table({"t": DAYS, "a": np.arange(20) % 3, "y": ORDER + 0.5}), tmp_path / "t.parquet")
    overrides = f"data=csv data.path={tmp_path}/t.parquet data.label=y partition.clients=2 data.split_by=t"
    assert sorted(data_of(*overrides.split())[0].held_out["test"].target[:, 0]) == [8.5, 8.5, 9.5, 9.5]


@pytest.mark.parametrize(
    ("times", "more", "message"),
    [
        (["01/02/2024", "02/01/2024", "03/01/2024"], [], "line 2, column date: '01/02/2024' may have its day, month"),
        (["2024-01-01", "", "2024-01-03"], [], "line 3, column date: '' is no time"),
        (["2024-01-01", "2024-13-01", "2024-01-03"], [], "line 3, column date: '2024-13-01' is not a date"),
        (["1", "soon", "3"], [], "line 3, column date: 'soon' is not a number"),
        (["spring", "summer"], [], "line 2, column date: 'spring' is not a date"),
        (["2024-01-01"] * 3, [], "too few different times"),
        (["1", "2", "3"], ["data.group=site"], "since data.split_by cuts through it"),
        (["1", "2", "3"], ["data.split=site"], "null with data.split_by"),
        (["1", "2", "3"], ["data.test_fraction=0"], "above 0 with data.split_by"),
    ],
)
def test_times_that_give_no_sure_order_are_refused(dated, times, more, message):
    with pytest.raises(ConfigError) as caught:
        dated(times, "data.split_by=date", *more)
    assert message in str(caught.value)


def test_what_is_no_date_or_has_been_seen_to_gets_no_warning(dated):
    iso = [day.date() for day in DAYS]
    logs = [dated(iso, more)[1] for more in ("data.ignore=date", "data.group=date", "data.test_fraction=0")]
    logs += [dated([f"1.{k % 4}.10" for k in ORDER], name="version")[1], dated(20240101 + ORDER, name="price")[1]]
    assert not any("split_by" in log for log in logs)


@pytest.mark.slow
def test_a_hugging_face_sets_own_splits_give_way(tmp_path):
    pytest.importorskip("datasets")
    for split, days in (("train", (1, 5, 3)), ("test", (2, 4))):
        (tmp_path / f"{split}.csv").write_text("t,a,y\n" + "".join(f"2024-01-0{d},{d % 2},{d}.5\n" for d in days))
    overrides = f"data=huggingface data.path={tmp_path} data.label=y partition.clients=2 data.split_by=t"
    data, log = data_of(*overrides.split())
    assert (data.held_out["test"].target.tolist(), len(data.rows)) == ([[5.5]], 4)
    assert "whose rows are pooled" in log
