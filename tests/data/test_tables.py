"""`data=csv`: tables as people save them."""

import csv
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from conftest import data_of
from hypothesis import given, strategies as st

from simulator.cli.main import configure, main
from simulator.data.files import cache
from simulator.data.lazy import Lazy
from simulator.data.tables import delimited
from simulator.engine.batches.loader import Loader
from simulator.errors import ConfigError

NAN = float("nan")


@pytest.fixture
def table(tmp_path):
    def table(content, *more):
        (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return "data=csv", f"data.path={tmp_path / 't.csv'}", "data.label=y", *more

    return table


def source_of(overrides):
    return configure(list(overrides))["job"].data.read()


def test_numbers_with_leading_zeros_are_asked_about(table):
    content = "dose,y\n" + "".join(f"{dose:02},{'ab'[dose % 2]}\n" for dose in range(8, 20)) + "162,Total\n"
    with pytest.raises(ConfigError, match=r"line 2, column dose: '08' .* 'data.numeric=\[dose\]'"):
        data_of(*table(content, "partition.clients=2"))
    assert source_of(table(content, "data.numeric=dose")).splits["train"].x[:, 0].tolist() == list(range(8, 20))
    with pytest.raises(ConfigError, match="'<5' is not a number"):
        source_of(table("crp,y\n<5,a\n<5,b\n7,a\n", "data.numeric=crp"))


rows = st.lists(
    st.tuples(
        st.sampled_from(["Köln", "a;b", 'say "x"', "c,d", "NA"]),
        st.none() | st.integers(-(10**6), 10**6).map(lambda cents: cents / 100),
        st.sampled_from(["red", "two\nlines", "", "None"]),
        st.integers(-3, 3),
    ),
    max_size=6,
).map(lambda rows: [("Köln", 1.25, "red", 1), *rows])
habits = st.fixed_dictionaries(
    {
        "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]),
        "end": st.sampled_from(["\n", "\r\n", "\r"]),
        "delimiter": st.sampled_from(",;\t|"),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        "title": st.sampled_from(["", "Export of 2024, by site\n\n", 'Y; "draft\n', "sep=;\n", ";;;\n"]),
        "header": st.sampled_from([str, str.upper, " {}  ".format]),
        **dict.fromkeys(["comma", "thousands", "blanks", "spare column"], st.booleans()),
        "missing": st.sampled_from(["", "NA", "n/a", "?"]),
    }
)


@given(rows, habits)
def test_a_table_reads_the_same_however_it_is_saved(tmp_path_factory, rows, how):
    def number(value):
        text = how["missing"] if value is None else f"{value:{',' * how['thousands']}.2f}"
        return text.translate(str.maketrans(",.", ".,")) if how["comma"] else text

    writer = csv.writer(text := io.StringIO(), delimiter=how["delimiter"], quoting=how["quoting"], lineterminator="\n")
    spare = [""] * how["spare column"]
    writer.writerow([*map(how["header"], ["site", "höhe", "colour", "y"]), *spare])
    for site, size, colour, y in rows:
        writer.writerows([[site, number(size), colour, y, *spare], *[[], [""] * 4] * how["blanks"]])
    file = tmp_path_factory.getbasetemp() / "habits.csv"
    file.write_bytes((how["title"] + text.getvalue()).replace("\n", how["end"]).encode(how["encoding"]))
    found = source_of(["data=csv", f"data.path={file}", "data.label=y", "data.client=Site"]).splits["train"]

    sites, sizes, colours, y = zip(*rows, strict=True)
    columns = [[NAN if size is None else size for size in sizes], *[[size is None for size in sizes]] * (None in sizes)]
    columns += [[colour == each for colour in colours] for each in sorted(set(colours))]
    np.testing.assert_array_equal(found.x, np.array(columns, np.float32).T)
    assert (found.y.tolist(), found.client.tolist()) == (list(y), list(sites))


@given(st.binary(max_size=40) | st.text('y,;"\n 1.e-%é', max_size=30).map(str.encode))
def test_any_bytes_are_read_or_refused_with_a_message(tmp_path_factory, noise):
    (file := tmp_path_factory.getbasetemp() / "noise.csv").write_bytes(b"a,y\n1,2\n" + noise)
    try:
        assert source_of(["data=csv", f"data.path={file}", "data.label=y"]).splits["train"].y[0] in (2, "2")
    except ConfigError as error:
        assert str(file) in str(error)


@pytest.mark.parametrize(
    ("content", "more", "expected"),
    [
        ("a;y\n1,234;0\n", [], [1.234]),
        ("a,y\n1.234,0\n", [], [1.234]),
        ("a;b;y\n1.234;0,5;0\n", [], [1234, 0.5]),
        ('a,b,y\n"1,234",0.5,0\n', [], [1234, 0.5]),
        ("a;y\n1.234;0\n", ["data.decimal=comma"], [1234]),
        ("a,b,c,d,e,y\n12%,-$3,\u22124,1 000,1E-2,0\n", [], [0.12, -3, -4, 1000, 0.01]),
        ("zip,y\n01067,0\n80331,1\n", [], [1, 0]),
        ("a,y\n3,0\n7,1\n", ["data.categorical=a"], [1, 0]),
        ("a,Maß b,c,y\n1,2,3,0\n", ["data.features=[c, Maß b]"], [3, 2]),
        ("a,b,c,y\n1,2,3,0\n", ["data.ignore=[A,'c']"], [2]),
        (",a,y\n0,5,0\n1,6,1\n", [], [5]),
    ],
)
def test_the_first_rows_features(table, content, more, expected):
    assert source_of(table(content, *more)).splits["train"].x[0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("content", "more", "message"),
    [
        ("a,y\n1,0\n\n2,1\n12kg,0\n", [], "t.csv, line 5, column a: '12kg' is not a number"),
        ("a,y\n1,0\n2\n", [], "line 3: has 1 cells, and the header has 2"),
        ("a,y\n1,0\n1,5,0\n", [], "line 3: has 3 cells"),
        ('a,y\n"1,0\n2,1\n', [], "line 2: unexpected end of data. Is a quote left open"),
        ("a,y\n1,0\na,y\n", [], "line 3: repeats the header"),
        ("a,y\n1,\n2,NA\n", [], "column y: no row has a label"),
        ("a;y\n1.234;0\n", [], "line 2, column a: '1.234' may hold a decimal mark or thousands"),
        ("a;y\n1,5;0\n2.5;1\n", [], "line 3, column a: '2.5' doesn't have a decimal comma"),
        ("a,y\n1e39,0\n", [], "'1e39' is too large for float32"),
        ("age,y\n1,0\n", ["data.ignore=agee"], "has no such column. Did you mean age?"),
        ("age,outcome\n1,0\n", ["data.label=outcom"], "Did you mean outcome?"),
        ("a,y\n1,0\n", ["data.features=[a,y]"], "includes the label"),
        ("a,s,y\n1,tran,0\n", ["data.split=s"], "line 2, column s: 'tran' is not a split. Did you mean train?"),
        ("a,s,y\n1,,0\n", ["data.client=s"], "line 2, column s: has no client"),
        (
            "a,s,g,y\n1,train,7,0\n2,test,7,1\n",
            ["data.split=s", "data.group=g"],
            "line 3: group 7 is in the test split",
        ),
        ("a,y\n1,é\n".encode() + b"2,\xe9\n", [], "line 3: is not valid utf-8"),
        (b"PK\3\4", [], "If it is an archive or a spreadsheet"),
        (b"PAR1 cut short", [], "not a whole Parquet file"),
        ("a,y\n1,0.5\n2,1\n", ["task=classification"], "the labels include 0.5, so they are not classes"),
        pytest.param(
            "a,y\n" + "".join(f"k{n % 1001},0\n" for n in range(3000)), [], "over 1,000 categories", id="many"
        ),
        pytest.param("y," + "x" * 2**24, [], "line 1: is longer than the limit", id="long"),
    ],
)
def test_a_broken_table_is_refused_with_its_place(table, content, more, message):
    with pytest.raises(ConfigError) as caught:
        data_of(*table(content, *more))
    assert message in str(caught.value)


def test_parquet_gives_what_csv_does(table, tmp_path):
    columns = {"n": [1.5, None, 1e-7], "flag": [True, False, True], "site": [10, 9, 10], "y": ["b", "a", "b"]}
    columns["kind"] = pa.array(["u", None, "v"]).dictionary_encode()
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    overrides = table("n,flag,site,y,kind\n1.5,true,10,b,u\n,false,9,a,\n1e-7,true,10,b,v\n", "data.client=site")
    expected, found = source_of(overrides), source_of([*overrides, f"data.path={tmp_path / 't.parquet'}"])
    np.testing.assert_equal(vars(found.splits["train"]), vars(expected.splits["train"]))
    assert found.encoding["features"] == ["n", "n is missing", "flag=false", "flag=true", "kind=", "kind=u", "kind=v"]


def patients(count=300):
    rng = np.random.default_rng(0)
    ages = ["" if k % 7 == 0 else rng.normal(50, 9) for k in range(count)]
    lines = [
        f"s{k // 3 % 4},p{k // 3},{k},u{k},{ages[k]},{'ab'[k % 2]},{20 if k // 3 % 5 else 30}" for k in range(count)
    ]
    return "\n".join(["site,patient,number,note,age,kind,y", *lines])


def test_splits_keep_groups_whole_and_follow_clients_and_labels(table):
    data, log = data_of(*table(patients(), "data.client=site", "data.group=patient", "data.val_fraction=0.25"))
    parts = [data.index[data.rows], *(split.index for split in data.held_out.values())]
    assert sorted(np.concatenate(parts)) == list(range(300))
    assert sum(len(set(part // 3)) for part in parts) == 100
    test = data.held_out["test"]
    assert (data.names.tolist(), np.bincount(test.owner).tolist(), test.y.sum()) == (
        ["s0", "s1", "s2", "s3"],
        [15] * 4,
        12,
    )
    assert data.class_names == [20, 30]
    assert "column number only counts the rows, so it is left out" in log
    assert "column note is text that differs in nearly every row, like an id, so it is left out" in log
    assert "warning" not in log


def test_numbers_are_standardised_by_the_training_rows_and_a_missing_one_becomes_their_mean(table):
    content = "a,k,s,y\n1,u,train,0\n3,v,TRAIN,1\n,u,train,0\n102,v,test,1\nNA,v,valid,1\n"
    data, _ = data_of(*table(content, "data.split=s", "partition.clients=1"))
    found = [Loader(data, torch.device("cpu"), split).fetch(torch.tensor([0]))[0] for split in ("train", "test", "val")]
    assert torch.cat(found).tolist() == [[-1, 0, 1, 0], [100, 0, 0, 1], [0, 1, 0, 1]]


def test_a_large_table_is_mapped_and_trains_alike(run, table, monkeypatch):
    overrides = table(patients(), "data.client=site", "data.group=patient", "data.ignore=[number,note]", "rounds=2")
    small = run(*overrides)
    monkeypatch.setattr(cache, "IN_MEMORY", 500)
    monkeypatch.setattr(delimited, "CELLS_A_CHUNK", 200)
    assert isinstance(data_of(*overrides)[0].x, Lazy)
    assert run(*overrides, nprocs=2).outcome == small.outcome
    assert '"age is missing"' in (small.path / "encoding.json").read_text()


def test_a_run_refuses_to_score_other_columns_or_classes(run, table, capsys):
    result = run(*table("a,y\n" + "u,0\nv,1\n" * 5), "rounds=1 partition.clients=2")
    for content, message in (("b,y\nu,0\nv,1\n", "has no column a"), ("a,y\nu,0\nv,2\n", "has the label 2")):
        table(content)
        assert main(["eval", str(result.path)]) == 2
        assert message in capsys.readouterr().err


def test_the_datas_own_clients_are_kept_unless_a_partition_is_asked_for(table, npz):
    def clients(*overrides):
        return data_of(*overrides)[0].clients

    overrides = table("a,s,y\n" + "".join(f"{k / 7},{k % 3},{k % 2}\n" for k in range(150)))
    assert (clients(*overrides), clients(*overrides, "data.client=s")) == (100, 3)
    more = ("partition.unseen=0.5", "partition=iid", "partition.clients=5")
    assert [clients(*overrides, "data.client=s", each) for each in more] == [3, 100, 5]
    arrays = npz(x=np.arange(6.0), y=[0, 1] * 3, client=[4, 4, 4, 9, 9, 9]).removesuffix(" partition=natural")
    assert (clients(*arrays.split()), clients("data=synthetic", "data.clients=7")) == (2, 7)
