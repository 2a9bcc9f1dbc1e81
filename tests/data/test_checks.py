"""Data that flatters or spoils a score is named, and clean data is not."""

import json

import numpy as np
import pytest
from conftest import data_of
from PIL import Image

from simulator.cli.main import main
from simulator.data.files import cache
from simulator.data.partitions.file import saved
from simulator.errors import ConfigError


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def table(tmp_path):
    def table(**columns):
        rows = [columns, *zip(*columns.values(), strict=True)]
        (tmp_path / "t.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows), "utf-8")
        return f"data=csv data.path={tmp_path / 't.csv'} data.label=y" + " data.client=site" * ("site" in columns)

    return table


def read(overrides):
    if "natural" not in overrides and "data.client" not in overrides:
        overrides += " partition.clients=2"
    return data_of(*overrides.split())


def warnings_of(overrides):
    """And the lines on samples that are not scored."""
    return "\n".join(line for line in read(overrides)[1].splitlines() if line.startswith("warning") or "scored" in line)


@pytest.mark.parametrize("is_mapped", [False, True])
@pytest.mark.parametrize(("split", "copies"), [("test", 20), ("val", 1)])
def test_copies_of_training_samples_are_not_scored(npz, rng, monkeypatch, split, copies, is_mapped):
    monkeypatch.setattr(cache, "IN_MEMORY", 100 if is_mapped else 2**30)
    x, y = rng.integers(256, size=(260, 3, 3), dtype=np.uint8), rng.integers(2, size=260)
    held_out = {f"x_{split}": x[180:], f"y_{split}": y[180:]}
    data, log = read(npz(x=x[: 180 + copies], y=y[: 180 + copies], **held_out))
    assert f"{copies} of the 80 {split} samples are also in training, so they are not scored" in log
    np.testing.assert_array_equal(data.held_out[split].x, x[180 + copies :])
    assert not warnings_of(npz(x=x[:180], y=y[:180], **held_out))


@pytest.mark.parametrize(("rows", "values", "columns"), [(40, 2, 2), (300, 3, 4), (2000, 4, 6), (900, 30, 2)])
def test_rows_that_are_equal_by_chance_are_no_copies(npz, rng, rows, values, columns):
    for _ in range(5):
        x = np.eye(values)[rng.integers(values, size=(rows, columns))].reshape(rows, -1)
        assert not warnings_of(npz(x=x, y=rng.integers(2, size=rows)) + " data.test_fraction=0.2")


def test_a_copied_test_file_of_categories_is_refused(npz, rng):
    x, y = rng.integers(4, size=(500, 6)), rng.integers(2, size=500)
    with pytest.raises(ConfigError, match="every test sample is also a training sample"):
        read(npz(x=x, y=y, x_test=x, y_test=y))


@pytest.mark.parametrize("more", ["", "partition=dominant partition.samples=2000 data.val_fraction=0.2"])
def test_the_digits_are_clean_even_where_clients_share_them(more):
    assert "also in training" not in warnings_of(f"data=digits {more}")


LEAKS = {
    "code": lambda y: 7 - 3 * y,
    "text": lambda y: np.array(["u", "v", "w"])[y],
    "nearly": lambda y: np.where(np.arange(len(y)) == 5, 9, y),
}


@pytest.mark.parametrize("kind", LEAKS)
def test_a_column_that_repeats_the_class_is_refused_until_it_is_named(table, rng, kind):
    y = rng.integers(3, size=300)
    overrides = table(a=rng.normal(size=300), status=LEAKS[kind](y), y=np.array(["oak", "elm", "ash"])[y])
    with pytest.raises(ConfigError, match="column status repeats the label"):
        read(overrides)
    assert not warnings_of(f"{overrides} data.features=[a,status]")
    assert not warnings_of(f"{overrides} data.ignore=status")


def test_a_leak_is_found_in_arrays_in_a_rare_class_and_in_other_units(npz, table, rng):
    x, y = rng.normal(size=(3000, 3)), np.arange(3000) < 15
    assert "feature 3 repeats the label" in warnings_of(npz(x=np.c_[x, y], y=y))
    price = np.exp(x[:200, 0])
    with pytest.raises(ConfigError, match="column log repeats the label"):
        read(table(a=x[:200, 1], log=-np.log(price).round(3), y=price))


def test_a_strong_predictor_is_no_leak(npz, rng):
    y, noise = rng.integers(4, size=600), rng.normal(size=600)
    mostly = np.where(rng.random(600) < 0.9, y, 0)
    assert not warnings_of(npz(x=np.c_[y + noise / 100, mostly, y == 0, y < 2, np.ones(600)], y=y))
    walk = noise.cumsum()
    assert not warnings_of(npz(x=np.c_[walk[:-1], walk[1:] > 0], y=walk[1:]))
    assert not warnings_of(npz(x=rng.integers(2, size=(40, 10_000)), y=np.arange(40) % 2))


@pytest.mark.parametrize(
    ("other", "shown"),
    [
        ("type\xa0A", r"'type\xa0A'"),
        ("type \uff21", r"'type \uff21'"),
        ("type \u0410", r"'type \u0410'"),
        ("ty\u200bpe A", r"'ty\u200bpe A'"),
        ("Type A", "'Type A'"),
        ("type  A", "'type  A'"),
    ],
)
def test_names_that_are_drawn_alike_are_merged_and_their_difference_is_shown(npz, table, rng, other, shown):
    names, x = np.array(["type A", other, "type B"] * 4), rng.normal(size=12)
    arrays, found = read(npz(x=x, y=names, client=np.roll(names, 1)))
    rows, more = read(table(kind=names, family=names, y=x) + " data.group=family data.test_fraction=0")
    assert arrays.class_names == arrays.names.tolist() == ["type A", "type B"]
    assert rows.encoding["features"] == ["kind=type A", "kind=type B"]
    for what in ("labels", "clients", "groups", "categories of column kind"):
        line = (found + more).partition(f"these {what} are spelled")[2].partition("so they are merged")[0]
        assert shown in line
        assert "'type A'" in line
        assert "type B" not in line


def test_class_folders_that_are_drawn_alike_are_one_class(tmp_path):
    for number, name in enumerate(["red fox", "red\xa0fox", "owl"] * 3):
        (tmp_path / name).mkdir(exist_ok=True)
        Image.new("L", (2, 2), number).save(tmp_path / name / f"{number}.png")
    assert read(f"data=image_folder data.path={tmp_path}")[0].class_names == ["owl", "red fox"]


def test_an_alphabet_stays_as_it_is(npz, rng):
    letters = list("aAbBcCdDeE.,")
    assert read(npz(x=rng.normal(size=24), y=letters * 2))[0].class_names == sorted(letters)


def test_a_split_with_no_label_of_training_is_refused_with_the_near_match(table, npz):
    overrides = table(a=range(4), y=["<=50K", ">50K", "<=50K.", ">50K."], s=["train"] * 2 + ["test"] * 2)
    with pytest.raises(ConfigError, match=r"data.merge=\[y\].* no label of the test split .* \(training has '<=50K'\)"):
        warnings_of(f"{overrides} data.split=s")
    assert read(f"{overrides} data.split=s data.merge=y")[0].held_out["test"].y.tolist() == [0, 1]
    x = np.arange(4.0)
    found = warnings_of(npz(x=x[:2], y=["beech", "oak"], x_val=x[2:], y_val=["beach", "oak"]))
    assert "the val split has labels that training lacks: 'beach' (training has 'beech')" in found


@pytest.fixture
def by_user(tmp_path, rng):
    for split, users in (("train", "abcd"), ("val", "e"), ("test", "fghi")):
        data = {user: {"x": rng.normal(size=(6, 2)).tolist(), "y": [0, 1] * 3} for user in users}
        (tmp_path / "leaf" / split).mkdir(parents=True)
        (tmp_path / "leaf" / split / "all.json").write_text(json.dumps({"users": list(users), "user_data": data}))
    return f"data=leaf data.path={tmp_path / 'leaf'}"


def test_users_with_held_out_samples_only_are_unseen(run, by_user, tmp_path, capsys):
    result = run(by_user, "clients_per_round=3 rounds=4 system.speed_spread=1")
    assert [row["train/clients"] for row in result.metrics] == [3] * 4
    last = result.metrics[-1]
    assert {"unseen/accuracy", "val/accuracy"} <= last.keys()
    assert "personal/accuracy" not in last
    finished = next(line for line in result.log.splitlines() if line.startswith("finished"))
    assert f"unseen/accuracy {last['unseen/accuracy']:.4f}" in finished
    capsys.readouterr()
    assert main(["report", str(result.path), "--out", str(tmp_path / "report")]) == 0
    assert "unseen/accuracy" in capsys.readouterr().out


def test_a_split_by_user_survives_a_partition_file(by_user, tmp_path):
    data, _ = data_of(*by_user.split())
    assert data.names[data.unseen].tolist() == list("efghi")
    (tmp_path / "p.json").write_text(saved(data, {"train": 24, "val": 6, "test": 24}))
    assert (
        data_of(*by_user.split(), "partition=file", f"partition.path={tmp_path}/p.json")[0].split_hash
        == data.split_hash
    )


@pytest.mark.parametrize(("delta", "warns"), [(0.1, True), (0.099, False)])
def test_a_delta_of_one_in_all_clients_gets_a_warning(run, delta, warns):
    result = run(f"privacy=gaussian privacy.noise_multiplier=1 privacy.delta={delta} partition.clients=10 rounds=0")
    assert ("to be given away whole" in result.log) == warns
