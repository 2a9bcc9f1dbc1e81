"""The readers of LEAF, picture folders, text, Hugging Face data sets and the user's own; and saved partitions."""

import csv
import json

import numpy as np
import pytest
from conftest import clients_of, config_of, data_of
from hypothesis import given, strategies as st
from PIL import Image

from simulator.cli.main import main
from simulator.data.files import cache
from simulator.data.lazy import Lazy
from simulator.data.sources import image_folder
from simulator.errors import ConfigError


def source_of(overrides):
    return config_of(overrides).data.read()


def leaf(users):
    records = {user: {"x": x, "y": y} for user, (x, y) in users.items()}
    return {"users": list(users), "num_samples": [len(y) for _, y in users.values()], "user_data": records}


users = st.dictionaries(
    st.text("aé1 ", min_size=1, max_size=3),
    st.lists(
        st.tuples(st.lists(st.floats(-9, 9, width=32), min_size=2, max_size=2), st.integers(0, 5)),
        min_size=1,
        max_size=3,
    ),
    min_size=1,
    max_size=4,
)


@given(users, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]), st.sampled_from([None, 2]), st.booleans())
def test_leaf_reads_the_same_however_it_is_saved(tmp_path_factory, users, encoding, indent, floats):
    content = leaf(
        {user: ([x for x, _ in own], [y * 1.0 if floats else y for _, y in own]) for user, own in users.items()}
    )
    text = json.dumps(content, indent=indent, ensure_ascii=floats, sort_keys=floats).replace("\n", "\r\n")
    (file := tmp_path_factory.getbasetemp() / "leaf.json").write_bytes(text.encode(encoding))
    data, _ = data_of("data=leaf", f"data.path={file}", "data.test_fraction=0", "data.distinct=client")
    assert data.names.tolist() == sorted(users)
    found = list(zip(data.x[data.rows].tolist(), data.labels[data.y[data.rows]].tolist(), strict=True))
    assert found == [sample for user in sorted(users) for sample in users[user]]


def test_leafs_folders_are_taken_as_given_and_femnist_as_images(tmp_path):
    for name, user in [("train/a.json", "u"), ("train/b.json", "v"), ("test/a.json", "v"), ("all_data/a.json", "w")]:
        (file := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(leaf({user: ([[1.0] * 784] * 2, [3, 61])})))
    (tmp_path / "data/train/._a.json").write_bytes(b"\0")
    data, _ = data_of("data=leaf", f"data.path={tmp_path}")
    assert (data.x.shape, data.names.tolist(), data.held_out["test"].owner.tolist()) == (
        (4, 1, 28, 28),
        ["u", "v"],
        [1, 1],
    )
    assert source_of(f"data=leaf data.path={tmp_path} data.shape=[784]").splits["test"].x.shape == (2, 784)


def test_leafs_shakespeare_predicts_the_character_after_each_window(run, tmp_path):
    (tmp_path / "s.json").write_text(json.dumps(leaf({"u": (["abca", "bcab"] * 5, ["b", "c"] * 5)})))
    overrides = f"data=leaf data.path={tmp_path / 's.json'}"
    samples = source_of(overrides).splits["train"]
    assert (samples.x[1].tolist(), samples.target[1].tolist()) == ([1, 2, 0, 1], [-100, -100, -100, 2])
    result = run(overrides, "model=char_lstm model.width=8 model.layers=1 rounds=15 local.lr=1")
    assert result.summary["test/accuracy"] == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"users": [', "line 1, column 12: not valid JSON"),
        ("[]", "no list under the key 'users'"),
        (leaf({"u": ([[1], [2]], [0])}), "user u: has 2 of x and 1 of y"),
        (leaf({"u": ([[1], [2, 3]], [0, 1])}), "user u: x of sample 1 must be finite numbers"),
        (leaf({"u": ([[1], [2]], [0, "1"])}), "user u: y of sample 1"),
        (leaf({"u": ([[1], [float("nan")]], [0, 1])}), "user u: x of sample 1"),
        (leaf({"u": ([[1]], [0]), "v": ([[1, 2]], [0])}), "user v: has x of shape (2,)"),
        (leaf({"u": (["good"], [0])}), "user u: sample 0: where x is text"),
        (leaf({"u": ([[1]], [0])}) | {"users": ["v"]}, "user u: is in only one of"),
        ('{"users": [], "users": ["a"]}', "the key 'users' stands twice"),
        pytest.param("[" * 10**6, "nested too deeply", id="deep"),
    ],
)
def test_a_broken_leaf_file_is_refused_with_its_place(tmp_path, content, message):
    (tmp_path / "f.json").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(ConfigError, match=r"f\.json") as caught:
        source_of(f"data=leaf data.path={tmp_path / 'f.json'}")
    assert message in str(caught.value)


def save(root, name, picture, **options):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    picture.save(root / name, **options)


pictures = st.lists(
    st.tuples(st.sampled_from(["RGB", "L", "RGBA", "P", "LA", "I;16", "CMYK"]), st.integers(1, 9), st.integers(0, 5)),
    min_size=1,
    max_size=4,
)


@given(pictures, st.sampled_from(["{c}", "{s}/{c}", "{k}/{c}", "{k}/{s}/{c}", "{s}/{k}/{c}"]))
def test_picture_folders_of_any_layout_size_and_mode(tmp_path_factory, pictures, layout):
    root = tmp_path_factory.mktemp("pictures")
    for number, (mode, side, level) in enumerate(pictures):
        grey = Image.new("L", (side, 5), 51 * level)
        picture = Image.new(mode, grey.size, 257 * 51 * level) if mode == "I;16" else grey.convert(mode)
        name = layout.format(c=f"c{level}", s="Train", k=f"k{level % 2}")
        save(root, f"{name}/{number}.{'TIF' if mode == 'CMYK' else 'png'}", picture)
        (root / name / ".DS_Store").write_bytes(b"\0"), (root / name / "Thumbs.db").touch()
    source = source_of(f"data=image_folder data.path={root} data.size=[3,4]")
    samples = source.splits["train"]
    assert (samples.x.shape[0], samples.x.shape[2:], source.notes) == (len(pictures), (3, 4), ())
    assert [set(x.ravel().tolist()) for x in samples.x] == [{51 * int(y[1])} for y in samples.y]
    assert ("{k}" not in layout and samples.client is None) or samples.client.tolist() == [
        f"k{int(y[1]) % 2}" for y in samples.y
    ]


def test_pictures_are_upright_and_decoded_once_until_one_changes(tmp_path, monkeypatch):
    (exif := Image.Exif())[0x0112] = 6
    save(tmp_path, "train/10/a.png", Image.fromarray(np.array([[0, 50, 100]], np.uint8)), exif=exif)
    save(tmp_path, "test/9/b.png", Image.new("L", (1, 3), 7))
    (tmp_path / "train/10/c.heic").touch()
    overrides = f"data=image_folder data.path={tmp_path}"
    first = source_of(overrides)
    assert (first.splits["train"].x.tolist(), first.splits["test"].y.tolist()) == ([[[[0], [50], [100]]]], [9])
    assert "1 files are not pictures and are left out" in first.notes[0]
    with monkeypatch.context() as patch:
        patch.setattr(image_folder, "opened", None)
        patch.setattr(cache, "IN_MEMORY", 2)
        assert np.array_equal(source_of(overrides).splits["train"].x, first.splits["train"].x)
    (tmp_path / "test/9/b.png").write_bytes(b"damaged")
    with pytest.raises(ConfigError, match=r"b\.png: not a whole picture"):
        source_of(overrides)
    save(tmp_path, "test/b.png", Image.new("L", (1, 3)))
    with pytest.raises(ConfigError, match=r"test/b\.png: every picture must lie in a folder for its class"):
        source_of(overrides)


def decoded(source):
    characters, samples, texts = source.encoding["characters"], source.splits["train"], {}
    for x, target, client in zip(samples.x, samples.target, samples.client.tolist(), strict=True):
        assert (x[1:] == target[:-1])[target[1:] >= 0].all()
        texts[client] = texts.get(client, characters[x[0]]) + "".join(characters[k] for k in target if k >= 0)
    return texts


@given(
    st.lists(st.text("ab é\n", min_size=2, max_size=20), min_size=1, max_size=3),
    st.integers(1, 6),
    st.sampled_from(["utf-8", "utf-16", "cp1252"]),
)
def test_every_character_of_a_file_is_a_target_once(tmp_path_factory, texts, length, encoding):
    root = tmp_path_factory.mktemp("texts")
    for number, text in enumerate(texts):
        (root / f"k{number}.txt").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    source = source_of(f"data=text data.path={root} data.length={length}")
    assert decoded(source) == {f"k{number}": text for number, text in enumerate(texts)}


def test_a_play_is_split_by_speaker(tmp_path):
    play = "A title\n\nFirst Lord:\nHear: me.\n\nMore.\n \nALL. Speak.\n\nGhost:\n\nFirst Lord:\nNo.\n"
    (tmp_path / "p.txt").write_text(play)
    source = source_of(f"data=text data.path={tmp_path / 'p.txt'} data.length=4")
    assert decoded(source) == {"First Lord": "Hear: me.\nMore.\nNo.\n", "ALL": "Speak.\n"}
    assert "7 characters stand before the first speaker" in source.notes[0]
    assert "such as Ghost" in source.notes[1]
    (tmp_path / "p.txt").write_text("Only prose, and no speaker.")
    with pytest.raises(ConfigError, match=r"not a play.*data\.by=file"):
        source_of(f"data=text data.path={tmp_path / 'p.txt'}")


def test_hugging_face_data_sets_of_pictures_tables_arrays_and_text(tmp_path):
    import datasets

    def part(count):
        columns = {"image": [Image.new("L", (4, 4), k) for k in range(count)], "label": [k % 2 for k in range(count)]}
        columns |= {"writer": [f"w{k % 3}" for k in range(count)], "size": [k / 2 for k in range(count)]}
        columns |= {"vector": [[k, 0.5] for k in range(count)], "words": ["abc"[: 2 + k % 2] for k in range(count)]}
        return datasets.Dataset.from_dict(columns).cast_column("label", datasets.ClassLabel(names=["dog", "cat"]))

    datasets.DatasetDict(train=part(6), test=part(3)).save_to_disk(tmp_path / "saved")
    common = f"data=huggingface data.path={tmp_path / 'saved'} data.client=writer"
    expected = {"features=image": [[[5] * 4] * 4], "features=vector": [5, 0.5], "features=size": [2.5]}
    for key, last in (expected | {"text=words data.length=4": [0, 1, 2, -1]}).items():
        source = source_of(f"{common} data.label=label data.{key}")
        train = source.splits["train"]
        assert (train.x[5].tolist(), train.y[5], train.client[5], len(source.splits["test"].y)) == (
            last,
            "cat",
            "w2",
            3,
        )
    assert decoded(source_of(f"{common} data.text=words")) == {"w0": "abbc", "w1": "abcb", "w2": "abbc"}
    both = source_of(f"{common} data.label=label")
    assert [(leaf.path, leaf.kind) for leaf in both.inputs.leaves] == [(("image",), "pixels"), (("vector",), "float")]
    sample = list(both.splits["train"].x)[5]
    assert (sample["image"].ravel().tolist(), sample["vector"].tolist()) == ([5] * 16, [5, 0.5])

    (tmp_path / "files").mkdir()
    part(6).select_columns(["size", "writer"]).to_csv(tmp_path / "files/train.csv")
    data, _ = data_of("data=huggingface", f"data.path={tmp_path / 'files'}", "data.label=size", "partition.clients=2")
    assert (data.x.shape, data.target.shape) == ((5, 3), (5, 1))


class Digits:
    """Like one of torchvision's."""

    def __init__(self, train=True, noisy=False, odd=False):
        self.count, self.noisy, self.odd = 12 if train else 4, noisy, odd

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        size = (3, 2 + (self.odd and number == 5))
        return Image.new("RGB", size, (number, np.random.randint(256) * self.noisy, 9)), "ab"[number % 2]


def test_a_users_dataset_and_its_test_split():
    common = "data=custom data._target_=test_sources.Digits"
    source = source_of(f"{common} +data.test.train=false")
    assert (source.splits["train"].x[7, :, 1, 2].tolist(), source.splits["test"].y.tolist()) == (
        [7, 0, 9],
        list("abab"),
    )
    with pytest.raises(ConfigError, match="as with a random transform"):
        source_of(f"{common} +data.noisy=true")
    (uneven,) = source_of(f"{common} +data.odd=true").inputs.leaves
    assert (uneven.shape, uneven.kind, uneven.ragged) == ((3, 3, 3), "pixels", (1,))


def test_a_large_npz_file_is_mapped_and_trains_alike(run, npz, monkeypatch):
    overrides = *npz(**clients_of([9, 14, 8], (2, 4, 4))).split(), "data.test_fraction=0.2", "data.normalize=true"
    small = run(*overrides, "rounds=2")
    monkeypatch.setattr(cache, "IN_MEMORY", 500)
    assert isinstance(data_of(*overrides)[0].x, Lazy)
    assert run(*overrides, "rounds=2", nprocs=2).outcome == small.outcome


@pytest.mark.parametrize("data", ["data=digits", "data=synthetic data.clients=3"])
def test_a_saved_partition_gives_the_same_run(run, tmp_path, capsys, data):
    drawn = f"{data} partition=dirichlet partition.clients=7 data.val_fraction=0.1 partition.unseen=[3]"
    assert main(["data", *drawn.split(), "--out", str(tmp_path / "split")]) == 0
    assert "7 clients" in capsys.readouterr().out
    one = run(drawn, "rounds=2")
    other = run(data, f"partition=file partition.path={tmp_path / 'split/partition.json'} rounds=2")
    assert (one.outcome, one.summary["split_hash"]) == (other.outcome, other.summary["split_hash"])

    labels = source_of(data).splits["train"].y
    listed = json.loads((tmp_path / "split/partition.json").read_text())["train"]
    for row in csv.DictReader((tmp_path / "split/counts.csv").read_text().splitlines()):
        assert [int(row[f"class {k}"]) for k in range(10)] == np.bincount(
            labels[listed[row["client"]]], minlength=10
        ).tolist()
    assert main(["data", *drawn.split(), "partition.unlabelled=0.5", "--out", str(tmp_path / "half")]) == 0
    assert "these are the true labels" in capsys.readouterr().out
    assert (tmp_path / "half/counts.csv").read_text() == (tmp_path / "split/counts.csv").read_text()
    with Image.open(tmp_path / "split/partition.png") as picture:
        assert len(picture.getcolors(10**6)) > 10
    assert main(["data", *drawn.split(), "--out", str(tmp_path / "split")]) == 2


def test_another_tools_lists_of_rows_are_a_partition(tmp_path):
    def split(content):
        (tmp_path / "p.json").write_text(json.dumps(content))
        return data_of("partition=file", f"partition.path={tmp_path / 'p.json'}")

    data, log = split([list(range(10)), list(range(100, 120))])
    assert (np.diff(data.offsets).tolist(), np.bincount(data.held_out["test"].owner).tolist()) == ([8, 16], [2, 4])
    assert sorted([*data.index[data.rows], *data.held_out["test"].index]) == [*range(10), *range(100, 120)]
    assert "leaves out 1,767 of the 1,797 samples" in log
    for content, message in [
        ({"a": [1797]}, "train, client a: must be a list of rows from 0 to 1796"),
        ({"train": {"a": [1, 2]}, "test": {"a": [2]}}, "row 2 is under both test and train"),
        ({"train": [[1]], "source": {"train": 5}}, "is for a source with the rows"),
        ({"train": [[1]], "tst": [[2]]}, "Did you mean test"),
    ]:
        with pytest.raises(ConfigError, match=message):
            split(content)
