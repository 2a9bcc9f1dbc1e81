"""A table's ids, groups, dates, totals and gaps are mended where one answer is right, or else asked about."""

import shlex

import numpy as np
import pytest
from conftest import data_of

from simulator.data.checks import leaks as judge
from simulator.data.tables import delimited, scan as survey
from simulator.data.tables.totals import subtotals
from simulator.errors import ConfigError
from simulator.notes import typed

ROWS = 600


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def table(tmp_path, rng):
    """With two columns of noise."""

    def table(**columns):
        columns = {name: rng.normal(size=len(columns["y"])).round(3) for name in "ab"} | columns
        rows = [columns, *zip(*columns.values(), strict=True)]
        (tmp_path / "t.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows), "utf-8")
        return f"data=csv data.path={tmp_path / 't.csv'} data.label=y partition.clients=2"

    return table


def read(overrides):
    data, log = data_of(*shlex.split(overrides))
    assert "warning" not in log
    return data


def features(overrides):
    return read(overrides).encoding["features"]


def refusal(overrides):
    with pytest.raises(ConfigError) as caught:
        read(overrides)
    return str(caught.value)


SORTED = np.arange(ROWS) // (ROWS // 2)
DAYS = np.datetime64("2020-01-01") + np.arange(ROWS)


@pytest.mark.parametrize("first", [0, 1, 1001, 10**12])
def test_a_counter_is_left_out_whatever_its_name(table, first):
    overrides = table(height=first + np.arange(ROWS), y=SORTED)
    assert features(overrides) == ["a", "b"]
    assert features(f"{overrides} data.numeric=[height]") == ["a", "b", "height"]


def test_a_counter_may_start_afresh_at_each_site_but_a_visit_or_an_hour_is_a_feature(table, rng):
    rows = np.arange(ROWS)
    overrides = table(site=rows // 200, n=rows % 200, visit=rows % 5, hour=rows % 24, y=rng.integers(2, size=ROWS))
    assert features(f"{overrides} data.client=site") == ["a", "b", "visit", "hour"]


def test_a_counter_of_each_site_is_left_out_where_the_sites_take_turns(table, rng):
    site = rng.integers(4, size=ROWS)
    count = (site[:, None] == np.arange(4)).cumsum(0)[np.arange(ROWS), site]
    assert features(table(site=site, n=count, y=SORTED) + " data.client=site") == ["a", "b"]


@pytest.mark.parametrize("words", [("dead", "alive"), ("4.5", "7")])
@pytest.mark.parametrize("empty", [0.05, 0.3])
def test_a_repeated_label_is_found_among_gaps(table, rng, words, empty):
    y, gaps = rng.integers(2, size=ROWS), rng.choice(["", "NA"], ROWS)
    is_empty = rng.random(ROWS) < empty
    assert "column status repeats" in refusal(table(status=np.where(is_empty, gaps, np.take(words, y)), y=y))
    predictor = np.take(words, y ^ (rng.random(ROWS) < 0.1))
    assert len(features(table(status=np.where(is_empty, gaps, predictor), y=y))) > 2


@pytest.mark.parametrize("others", [("N", "Y"), ("0", "1"), ("FALSE", "TRUE")])
def test_two_ways_to_say_yes_and_no_are_asked_about(table, rng, others):
    y = rng.integers(2, size=ROWS)
    overrides = table(y=np.where(np.arange(ROWS) % 3 == 0, np.take(others, y), np.take(("no", "yes"), y)))
    assert "data.merge=[y]" in refusal(overrides)
    assert len(read(f"{overrides} data.merge=[y]").class_names) == 2


@pytest.mark.parametrize("has_grand_total", [False, True])
def test_the_totals_of_blocks_are_left_out(table, rng, has_grand_total):
    blocks = [rng.normal((0, 3, 10), 1, (size, 3)) for size in (20, 90, 7)]
    rows = [row for block in blocks for row in (*block, block.sum(0))]
    rows += [sum(block.sum(0) for block in blocks)] * has_grand_total
    data = read(table(**dict(zip("aby", np.round(rows, 2).T, strict=True))) + " data.test_fraction=0")
    assert len(data.rows) == 117


def test_noise_has_no_totals(rng):
    assert not any(subtotals(rng.normal(size=(rng.integers(12, 200), 1 + k % 2))) for k in range(2000))


@pytest.mark.parametrize("kind", ["rising", "shuffled"])
def test_what_may_be_an_id_or_an_income_is_asked_about(table, rng, kind):
    record = rng.integers(1, 900, ROWS).cumsum() if kind == "rising" else rng.permutation(2 * ROWS)[:ROWS]
    overrides = table(record=record, y=SORTED)
    assert "say 'data.ignore=[record]'. If it is a feature, say 'data.numeric=[record]'" in refusal(overrides)
    assert features(f"{overrides} data.ignore=[record]") == ["a", "b"]
    assert features(f"{overrides} data.features=[record]") == ["record"]


def test_years_are_no_counter():
    years, rows = np.arange(1950, 2020), np.arange(70)
    assert not judge.is_counter(years, rows, 0 * rows)
    assert judge.may_be_id(years)


def test_names_do_not_make_an_id_nor_does_a_strong_predictor_make_a_group(table, rng):
    age = rng.integers(20, 80, ROWS)
    columns = {"body_mass_index": rng.normal(25, 4, ROWS).round(1), "no_of_children": rng.integers(5, size=ROWS)}
    columns |= {"NO": rng.integers(300, size=ROWS), "key_rate": rng.random(ROWS).round(2), "age_at_index": age}
    columns |= {"income": rng.integers(10**6, size=ROWS), "birth_date": rng.choice(DAYS[0] - np.arange(20000), ROWS)}
    assert features(table(**columns, y=1 * (age + rng.normal(0, 3, ROWS) > 50))) == ["a", "b", *list(columns)[:-1]]


@pytest.mark.parametrize("form", ["{}", "p{}"])
@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("target", ["class", "number"])
def test_a_patients_rows_are_asked_about(table, rng, form, is_sorted, target):
    labels = rng.integers(2, size=ROWS // 5) if target == "class" else rng.normal(size=ROWS // 5).round(3)
    patient = np.arange(ROWS) // 5 if is_sorted else rng.permutation(ROWS) // 5
    labels = np.sort(labels) if is_sorted and target == "class" else labels
    weight = rng.integers(500, 1200, ROWS // 5)[patient]
    overrides = table(patient=[form.format(k) for k in patient], weight=weight, y=labels[patient])
    assert "say data.group=patient. To leave it out, say 'data.ignore=[patient]'" in refusal(overrides)
    data = read(f"{overrides} data.group=patient")
    assert not set(patient[data.index[data.rows]]) & set(patient[data.held_out["test"].index])


def test_a_large_table_is_judged_by_a_sample_from_all_over_it(table, rng, monkeypatch):
    monkeypatch.setattr(delimited, "CELLS_A_CHUNK", 1000)
    monkeypatch.setattr(survey, "SAMPLED_ROWS", 600)
    overrides = table(n=np.arange(4000), patient=[f"p{k // 8}" for k in range(4000)], y=np.arange(4000) // 2000)
    assert "data.group=patient" in refusal(overrides)
    assert features(f"{overrides} data.group=patient") == ["a", "b"]


@pytest.mark.parametrize("rows_a_day", [1, 6])
def test_dates_with_a_drifting_target_are_asked_about(table, rng, rows_a_day):
    overrides = table(day=DAYS[np.arange(ROWS) // rows_a_day], y=rng.normal(size=ROWS).cumsum().round(2))
    assert "To test on the latest rows, say data.split_by=day" in refusal(overrides)
    assert features(f"{overrides} data.split_by=day") == features(f"{overrides} data.ignore=day") == ["a", "b"]


def test_one_refusal_names_all_that_is_needed(table, rng):
    y = rng.integers(2, size=ROWS // 5).repeat(5)
    columns = {"record": rng.integers(1, 9, ROWS).cumsum(), "the patient": np.arange(ROWS) // 5}
    columns |= {"day": rng.choice(DAYS[:50], ROWS), "gene": rng.choice(["AA", "Aa"], ROWS)}
    overrides = table(**columns, verdict=np.array(["fine", "ill"])[y], y=y)
    answers = "'data.group=the patient' 'data.distinct=[gene]'"
    found = refusal(overrides)
    for words in (*shlex.split(answers), "data.ignore=[record]", "data.ignore=[day]", "data.ignore=[verdict]"):
        assert words in found
    assert features(f"{overrides} {answers} data.ignore=[record,day,verdict]") == ["a", "b", "gene=AA", "gene=Aa"]


def test_the_words_to_type_stay_text(table, rng):
    name = "$(rm x) 'n' [1]"
    overrides = table(**{name: rng.integers(1, 9, ROWS).cumsum()}, y=SORTED)
    assert (words := typed("data.ignore", [name])) in refusal(overrides)
    assert features(f"{overrides} {words}") == ["a", "b"]


@pytest.mark.parametrize("site", ["Total", ""])
def test_a_last_row_of_totals_is_left_out(table, rng, site):
    numbers = {name: rng.normal(mean, 1, 50) for name, mean in (("a", 0), ("b", 3), ("y", 10))}
    columns = {name: np.append(own, own.sum()).round(2) for name, own in numbers.items()}
    data = read(table(site=[*"uv" * 25, site], **columns) + " data.client=site data.test_fraction=0")
    np.testing.assert_allclose(data.target[:, 0], numbers["y"], atol=0.006)


def test_an_ordinary_last_row_stays(table, rng):
    for _ in range(20):
        overrides = table(count=rng.poisson(0.3, 12), y=rng.normal(size=12).round(2))
        assert len(read(f"{overrides} data.test_fraction=0").y) == 12


def test_rows_without_a_label_are_left_out_and_a_word_that_may_be_a_class_is_asked_about(table, rng):
    overrides = table(y=["NA" if row % 20 == 0 else row / 7 for row in range(200)]) + " data.test_fraction=0"
    assert len(read(overrides).y) == 190
    overrides = table(y=["EU", "NA", "", "AS"] * 3) + " data.test_fraction=0"
    assert "say data.unlabelled=NA. If it is a class, say data.unlabelled=none" in refusal(overrides)
    assert read(f"{overrides} data.unlabelled=NA").class_names == ["AS", "EU"]
    assert read(f"{overrides} data.unlabelled=none").class_names == ["AS", "EU", "NA"]


def test_copies_stay_in_one_split_with_their_groups(table, rng):
    columns = {name: rng.normal(size=200).round(3).repeat(3) for name in "abcd"}
    columns |= {"count": rng.integers(1000, size=200).repeat(3), "y": rng.integers(2, size=200).repeat(3)}
    for more, together in (("", 3), (" data.group=pair", 6)):
        data = read(table(**columns, **({"pair": np.arange(ROWS) // 2} if more else {})) + more)
        test = data.held_out["test"].index
        assert not set(data.index[data.rows] // together) & set(test // together)
        assert (len(test), len(data.rows)) == (120, 480)


def test_words_that_clearly_mean_one_thing_are_merged(table):
    data = read(
        table(colour=["red", "RED", "Blue", "blue"] * 3, y=["yes", "Yes", "no", "NO"] * 3) + " data.positive=Yes"
    )
    assert (data.class_names, data.positive) == (["no", "yes"], "yes")
    assert data.encoding["features"][2:] == ["colour=blue", "colour=red"]
    assert (data.x[:, 2:].sum(1) == 1).all()


@pytest.mark.parametrize("names", [["AA", "Aa"], ["AABB", "aabb"], ["M", "m"], [">50K", ">50K."], ["Co", "CO"]])
def test_other_look_alikes_are_asked_about(table, names):
    overrides = table(y=[*names, "other"] * 4)
    assert "say 'data.merge=[y]'. If they differ, say 'data.distinct=[y]'" in refusal(overrides)
    assert [len(read(f"{overrides} data.{key}=[y]").class_names) for key in ("merge", "distinct")] == [2, 3]


PRIVATE = "privacy=gaussian privacy.noise_multiplier=1"


@pytest.fixture
def outlier(table, rng):
    """Overrides with and without a client who has a rare category, a huge income and a gap."""

    def outlier(is_there):
        rng.bit_generator.state = np.random.default_rng(0).bit_generator.state
        columns = {"site": [*np.arange(200) // 20, 10, 10], "job": [*["cook", "nurse"] * 100, "king", "king"]}
        columns |= {"income": [*rng.normal(50, 9, 200).round(2), 1e9, ""], "y": [0, 0, 1] * 67 + [1]}
        overrides = table(**{name: own[: 200 + 2 * is_there] for name, own in columns.items()})
        return f"{overrides} data.ignore=[a,b] data.client=site partition=natural {PRIVATE}".replace(
            " partition.clients=2", ""
        )

    return outlier


def test_under_privacy_the_form_of_the_model_tells_nothing_of_a_client(outlier):
    found = refusal(outlier(True))
    for words in ("data.categories={job:", "data.scaling={income:", "data.server_fraction", "data.public=true"):
        assert words in found
    assert "job=king" in features(f"{outlier(True)} data.public=true")
    for is_there in (True, False):
        data = read(outlier(is_there) + " data.categories={job:[cook,nurse]} data.scaling={income:[40,10]}")
        assert data.encoding["features"] == ["job=cook", "job=nurse", "income", "income is missing"]
        assert data.plain_scaling() == {"shift": [0, 0, 40, 0], "divisor": [1, 1, 10, 1]}


def test_under_privacy_the_servers_samples_may_give_that_form(outlier):
    data = read(f"{outlier(True)} data.server_fraction=0.1")
    assert data.encoding["features"] == ["job=cook", "job=nurse", "income", "income is missing"]
    assert data.scaling.shift[2] == pytest.approx(data.x[data.server_rows, 2].mean())
    assert data.held_out["test"].x.shape[1] == 4


def test_under_privacy_a_class_of_one_client_must_be_listed(npz, rng):
    overrides = f"{npz(x=rng.normal(size=(9, 2)), y=[0, 1, 0, 1, 0, 1, 0, 1, 2], client=np.arange(9) // 3)} {PRIVATE}"
    assert "the label 2 can't come from one client alone" in refusal(overrides)
    assert read(f"{overrides} data.classes=[0,1,2,3]").class_names == [0, 1, 2, 3]
    assert "the data has the label 2, but data.classes has only 0, 1" in refusal(f"{overrides} data.classes=[0,1]")
