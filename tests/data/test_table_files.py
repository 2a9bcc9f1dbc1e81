"""Tables in folders, without a header, with odd columns; and large ones, whose numbers are read by a quicker way."""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import config_of, data_of
from hypothesis import given, strategies as st

from simulator.data.files import cache
from simulator.data.tables import delimited, profile
from simulator.data.tables.table import Chunk
from simulator.errors import ConfigError


@pytest.fixture
def files(tmp_path):
    def files(contents, path=""):
        for name, content in contents.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)
        return f"data=csv data.path={tmp_path / path} data.label=y"

    return files


@pytest.fixture
def read(files):
    return lambda content, more="": config_of(f"{files({'t.csv': content}, 't.csv')} {more}").data.read()


def warnings(source):
    return [note for note in source.notes if note.startswith("warning")]


def test_each_file_of_a_folder_is_a_client_and_columns_are_matched_by_name(files, tmp_path):
    pq.write_table(pa.table({"b": [8.0], "a": [7], "y": ["u"]}), tmp_path / "west.parquet")
    overrides = files({"north.csv": "a,b,y\n1,2,u\n3,4,v\n", "south.tsv": "Y\tB\tA\nv\t6\t5\n", "README.txt": "Hello"})
    data, log = data_of(*overrides.split(), "data.test_fraction=0")
    assert (data.names.tolist(), np.diff(data.offsets).tolist()) == (["north", "south", "west"], [2, 1, 1])
    assert (data.x.tolist(), data.y.tolist()) == ([[1, 2], [3, 4], [5, 6], [7, 8]], [0, 1, 1, 0])
    assert "1 files are not tables" in log


@pytest.mark.parametrize("pattern", ["{site}/{split}.csv", "{split}/{site}.csv", "{site}_{split}.csv"])
def test_paths_may_name_the_splits(files, pattern):
    cells = [("a", "train", 1), ("a", "test", 2), ("b", "train", 3), ("b", "test", 4)]
    config = config_of(files({pattern.format(site=site, split=split): f"x,y\n{x},0\n" for site, split, x in cells}))
    found = {name: (s.client.tolist(), s.x.ravel().tolist()) for name, s in config.data.read().splits.items()}
    assert found == {"train": (["a", "b"], [1, 3]), "test": (["a", "b"], [2, 4])}


def test_a_folder_of_splits_alone_has_no_clients(files):
    config = config_of(files({"train.csv": "x,y\n1,0\n", "test.csv": "x,y\n2,0\n"}))
    test = config.data.read().splits["test"]
    assert (test.client, test.x.tolist()) == (None, [[2]])


def test_a_site_without_rows_is_named(files):
    source = config_of(files({"a.csv": "x,y\n1,0\n", "b.csv": "x,y\n"})).data.read()
    assert [note[-5:] for note in warnings(source)] == ["b.csv"]


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ({"b.csv": "x,y\n1,0\n2kg,1\n"}, r"b.csv, line 3, column x: '2kg' is not a number"),
        ({"b.csv": "x,z,y\n1,2,0\n"}, r"a.csv: has no column z, as .*b.csv has. Add it, or name it in data.ignore"),
        ({"a.tsv": "x\ty\n1\t0\n"}, "a.csv is also for the client a"),
    ],
)
def test_a_folders_fault_names_the_file(files, others, message):
    with pytest.raises(ConfigError, match=message):
        config_of(files({"a.csv": "x,y\n1,0\n2,1\n", **others})).data.read()


@pytest.mark.parametrize(
    ("content", "label"),
    [
        ("-0.31,1.5,oak\n0.2,2.5,elm\n0.7,3.5,oak\n", "oak"),
        ("-0.31,1.5,0.4,oak\n0.2,2.5,0.1,elm\n", "oak"),
        ("5.1,3.5,oak\n0.2,2.5,oak\n", "kind"),
        ("5.1,7.5,1\n0.2,2.5,0\n", "1"),
        ("p,x,s\ne,x,s\np,b,y\n", "p"),
        ("5.1 7.5 oak\n0.2 2.5 oak\n", "oak"),
    ],
)
def test_a_first_row_that_looks_like_data_is_refused(read, content, label):
    with pytest.raises(ConfigError, match=r"line 1: looks like data.*data.header=false"):
        read(content, f"data.label={label}")
    if label != "kind":
        assert len(read(content, f"data.label={label} data.header=true").splits["train"].y) == content.count("\n") - 1


@pytest.mark.parametrize("header", ["0,1,2", "2021,2020,2", "400.5,401.5,y", "7157,1956,y", "a,b,2"])
def test_numbers_can_be_names(read, header):
    assert read(f"{header}\n1,0,2\n0,1,1\n", f"data.label={header[-1]}").splits["train"].y.tolist() == [2, 1]


@pytest.mark.parametrize("content", ["a,y\nu,y\nv,n\n", "a,x,y\n1,x,y\n2,o,n\n"])
def test_a_label_can_be_named_as_one_of_its_values(read, content):
    assert read(content).splits["train"].y.tolist() == ["y", "n"]


def test_a_title_above_rows_without_a_header_is_named(read):
    with pytest.raises(ConfigError, match="line 1: has 1 cells, and most rows have 2"):
        read("Trees\n1,oak\n2,elm\n", "data.header=false data.label=2")


@pytest.mark.parametrize("content", ["1.5,7,oak\n2.5,8,elm\n", "1,5;7;oak\n2,5;8;elm", "\n 1.5  7 oak\n2.5\t8 elm \n"])
def test_without_a_header_columns_go_by_number(read, content):
    train = read(content, "data.header=false data.label=3 data.features=[2,1]").splits["train"]
    assert (train.x.tolist(), train.y.tolist()) == ([[7, 1.5], [8, 2.5]], ["oak", "elm"])
    with pytest.raises(ConfigError, match="are 1 to 3"):
        read(content, "data.header=false")


@pytest.mark.parametrize("content", ["a b y\n1 2 u\n3 4 v\n", '  a    b  y \n  1    2  u\n  3\t4  "v"\n'])
def test_spaces_divide_columns_where_nothing_else_does(read, content):
    train = read(content).splits["train"]
    assert (train.x.tolist(), train.y.tolist()) == ([[1, 2], [3, 4]], ["u", "v"])
    with pytest.raises(ConfigError, match="Choose from: a, b, y"):
        read(content, "data.label=kind")


def test_a_repeated_name_is_read_once_if_the_cells_agree_and_numbered_if_not(read):
    source = read("a,b,a,b,b_2,y\n1,2,1.0,2,0,u\n3,4,3,5,0,v\n")
    assert source.encoding["features"] == ["a", "b", "b_3", "b_2"]
    assert source.splits["train"].x.tolist() == [[1, 2, 2, 0], [3, 4, 5, 0]]
    assert "repeats the column a with the same cells" in (log := "\n".join(source.notes))
    assert "column 4 (b) is b_3" in log


def test_infinity_is_missing_among_numbers_and_a_word_among_words(read):
    source = read("rate,kind,y\n1.5,inf,inf\nInfinity,sup,well\n-inf,sup,inf\n")
    assert source.encoding["features"] == ["rate", "rate is missing", "kind=inf", "kind=sup"]
    np.testing.assert_array_equal(source.splits["train"].x[:, :2], [[1.5, 0], [np.nan, 1], [np.nan, 1]])
    assert "line 3, column rate: 'Infinity' counts as missing, in 2 rows" in "\n".join(source.notes)
    with pytest.raises(ConfigError, match="line 3, column y: 'inf' is no label"):
        read("a,y\n1,0.5\n2,inf\n")


def outcome(reader):
    try:
        source = reader.read()
    except ConfigError as error:
        return str(error)
    train = source.splits["train"]
    return train.x.tobytes(), train.y.tolist(), source.encoding, source.notes


def by_pythons_reader(file, wanted):
    with file.path.open(encoding=file.encoding) as text:
        lines = itertools.islice(file._lines(text), file.skipped, None)
        rows = {n: file._cells(n, itertools.chain([line], (more for _, more in lines))) for n, line in lines}
    rows = {number: cells for number, cells in rows.items() if cells}
    yield Chunk(np.array(list(rows)), [pa.array([cells[k] for cells in rows.values()]) for k in wanted])


ODD = ["", "NA", "nan", "inf", "007", "1.234", '"1,234"', '"1,5"', "2.5", "1e39", "1e3", "+3", " 4 ", "5%", "x", "-0"]
ODD += ['"6"', '"a""b"', 'a"b', '"a"b', '"a\nb"', '"', ' "7"', "1,2", "\n", "\n,,\n", "\na,b,y\n", "e\u0301", "0x10"]


@given(
    st.lists(st.sampled_from(["{}", "{}.25", "1.23{}", "k{}"]), min_size=3, max_size=3),
    st.lists(st.tuples(st.integers(0, 39), st.integers(0, 2), st.sampled_from(ODD)), max_size=3),
    st.sampled_from(",,;"),
    st.booleans(),
)
def test_the_quick_ways_give_what_reading_cell_by_cell_does(tmp_path_factory, forms, odd, delimiter, is_kept):
    rows = [[form.format((row + column) % 4) for column, form in enumerate(forms)] for row in range(40)]
    for row, column, cell in odd:
        rows[row][column] = cell
    file = tmp_path_factory.getbasetemp() / "quick.csv"
    file.write_text("\n".join(map(delimiter.join, [["a", "b", "y"], *rows])), "utf-8")
    reader = config_of(f"data=csv data.path={file} data.label=y").data
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited._File, "chunks", by_pythons_reader)
        patch.setattr(profile.numbers, "plain", lambda _: None)
        expected = outcome(reader)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "CELLS_A_CHUNK", 30)
        patch.setattr(profile, "LEAST_SKIMMED", 5)
        patch.setattr(profile, "FIRST_ROWS", 3)
        patch.setattr(cache, "IN_MEMORY", 2**30 if is_kept else 0)
        patch.setattr("simulator.data.tables.encoding.joined", lambda chunks: np.concatenate(list(chunks)))
        assert outcome(reader) == expected


def test_a_clean_table_is_read_once_by_arrow_and_few_of_its_cells_are_matched(read, monkeypatch):
    matched, matching = [], profile.numbers.matching
    monkeypatch.setattr(
        profile.numbers, "matching", lambda cells, form: matched.append(len(cells)) or matching(cells, form)
    )
    monkeypatch.setattr(delimited._File, "_cells", None)
    x = np.random.default_rng(0).normal(size=20_000)
    source = read(
        '"x","count","kind",y\n' + "".join(f'{v},{k // 2 % 97},"a {k % 2}",{v * v}\n' for k, v in enumerate(x))
    )
    np.testing.assert_array_equal(source.splits["train"].x[:, :2].T, np.float32([x, np.arange(len(x)) // 2 % 97]))
    assert max(matched) <= profile.FIRST_ROWS
    assert not warnings(source)
