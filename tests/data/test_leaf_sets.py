"""Small files in the forms that LEAF's scripts write, and that Flower has put on Hugging Face."""

import json
import string

import numpy as np
import pytest
from conftest import config_of, data_of
from PIL import Image

from simulator.data.files import cache
from simulator.data.lazy import Lazy
from simulator.errors import ConfigError

LINE = "the quick brown fox, it jumps. "


@pytest.fixture
def leaf(tmp_path):
    def leaf(surplus=0, **splits):
        for split, users in splits.items():
            counts = [len(x) + surplus * (split == "test") for x, _ in users.values()]
            data = {name: {"x": x, "y": y} for name, (x, y) in users.items()}
            (folder := tmp_path / "data" / split).mkdir(parents=True, exist_ok=True)
            (folder / "all.json").write_text(
                json.dumps({"users": list(users), "num_samples": counts, "user_data": data})
            )
        return f"data=leaf data.path={tmp_path}"

    return leaf


def source_of(overrides):
    return config_of(overrides).data.read()


def test_shakespeares_rows_count_and_not_num_samples(leaf):
    source = source_of(leaf(79, train={"u": (["ab", "b "], [" ", "a"])}, test={"u": (["ba"], ["b"])}))
    test, (note,) = source.splits["test"], source.notes
    assert (test.x.tolist(), test.target.tolist()) == ([[2, 1]], [[-100, 2]])
    assert note.startswith("warning: num_samples disagrees with the rows of 1 user")
    assert "has 1, not 80" in note


def posts(*texts, origin=("training",)):
    return [["14", "Mon Apr 06 22:19:45 PDT 2009", "NO_QUERY", "u", text, *origin] for text in texts]


@pytest.mark.parametrize("origin", [(), ("training",)])
def test_sent140s_posts_are_bags_of_the_training_words_or_their_ids(leaf, origin):
    train, test = posts("Good, good day", "bad day isn't good", origin=origin), posts("new new day", origin=origin)
    overrides = leaf(train={"u": (train, [1, 0])}, test={"u": (test, [1])}) + " data.vocabulary=5"
    bags, ids = source_of(overrides), source_of(f"{overrides} data.length=5")
    assert bags.encoding["words"] == ["<PAD>", "<UNK>", "good", "day", ","]
    assert bags.splits["train"].x.tolist() == [[0, 0, 2, 1, 1], [0, 2, 1, 1, 0]]
    assert (bags.splits["test"].x.tolist(), bags.splits["train"].y.tolist()) == ([[0, 2, 0, 1, 0]], [1, 0])
    assert ids.splits["train"].x.tolist() == [[2, 4, 2, 3, 0], [1, 3, 1, 2, 0]]
    assert source_of(f"{overrides} data.length=2").splits["train"].x.tolist() == [[2, 4], [1, 3]]


def test_an_accent_may_stand_apart_from_its_letter(leaf):
    assert source_of(leaf(train={"u": (posts("caf\xe9 Cafe\u0301"), [1])})).encoding["words"][2:] == ["caf\xe9"]


def test_sent140_is_learnt_and_many_bags_are_made_batch_by_batch(run, leaf, monkeypatch):
    def users(first, count):
        texts = [f"day {k} was {('dull', 'fine')[k % 2]}" for k in range(first, first + count)]
        return dict.fromkeys("uv", (posts(*texts), [0, 1] * (count // 2)))

    overrides = leaf(train=users(0, 20), test=users(20, 6)) + " model=linear local.lr=1 rounds=5"
    whole = run(overrides)
    monkeypatch.setattr(cache, "IN_MEMORY", 100)
    assert isinstance(source_of(overrides).splits["train"].x, Lazy)
    assert (whole.summary["test/accuracy"], run(overrides).outcome) == (1, whole.outcome)


def test_celebas_names_are_pictures_under_raw(leaf, tmp_path):
    overrides = leaf(train={"7": (["1.jpg", "2.png"], [1.0, 0.0])}, test={"7": (["2.png"], [0.0])})
    with pytest.raises(ConfigError, match=r"names the picture 2.png, which is not in .*data/raw/img_align_celeba"):
        source_of(overrides)
    (folder := tmp_path / "data/raw/img_align_celeba").mkdir(parents=True)
    for name, colour in (("1.jpg", "white"), ("2.png", "red")):
        Image.new("RGB", (178, 218), colour).save(folder / name)
    data, _ = data_of(*overrides.split())
    assert (data.x.shape, data.y.tolist()) == ((2, 3, 84, 84), [1, 0])
    assert data.x[:, :, 0, 0].tolist() == [[255, 255, 255], [255, 0, 0]]
    assert source_of(f"{overrides} data.size=[6,4]").splits["test"].x.shape == (1, 3, 6, 4)
    with pytest.raises(ConfigError, match="x of sample 1 must be a picture's name within"):
        source_of(leaf(train={"7": (["1.jpg", "../../2.png"], [1, 0])}))


def test_reddits_rows_of_words_are_predicted_without_their_padding(run, leaf):
    x = [["<BOS>", "so", "so"], ["good", "<PAD>", "<PAD>"]]
    y = {"target_tokens": [["so", "so", "good"], ["<EOS>", "so", "<PAD>"]], "count_tokens": [[1, 1, 1], [1, 0, 0]]}
    users = {"u": ([x], [y | {"subreddit": "cats"}])}
    overrides = leaf(train=users, val=users, test=users)
    source = source_of(overrides)
    assert source.encoding["words"] == ["<PAD>", "<UNK>", "so", "good", "<BOS>", "<EOS>"]
    assert source.splits["val"].x.tolist() == [[4, 2, 2], [3, 0, 0]]
    assert source.splits["val"].target.tolist() == [[2, 2, 3], [5, -100, -100]]
    result = run(overrides, "model=transformer model.width=8 model.heads=1 local.epochs=30 local.lr=0.3 rounds=2")
    assert result.summary["test/accuracy"] == 1


def test_reddits_whole_comments_are_cut_into_rows(leaf):
    users = {"u": (["So so good"], [{"subreddit": "cats"}]), "v": (["so"], [{"subreddit": "dogs"}])}
    source = source_of(leaf(train=users) + " data.length=3")
    train = source.splits["train"]
    assert source.encoding["words"] == ["<PAD>", "<UNK>", "so", "<BOS>", "<EOS>", "good"]
    assert (train.x.tolist(), train.client.tolist()) == ([[3, 2, 2], [5, 0, 0], [3, 2, 0]], ["u", "u", "v"])
    assert train.target.tolist() == [[2, 2, 5], [4, -100, -100], [2, 4, -100]]


def saved(tmp_path, columns, **features):
    import datasets

    dataset = datasets.Dataset.from_dict(columns)
    for name, feature in features.items():
        dataset = dataset.cast_column(name, feature)
    dataset.save_to_disk(tmp_path / "set")
    return f"data=huggingface data.path={tmp_path / 'set'} data.test_fraction=0"


def test_flowers_shakespeare_keeps_a_space_as_a_label(tmp_path):
    x, y = [(LINE * 2)[k : k + 8] for k in range(len(LINE))], list((LINE * 2)[8 : 8 + len(LINE)])
    overrides = saved(tmp_path, {"character_id": ["a"] * len(x), "x": x, "y": y})
    overrides += " data.text=x data.label=y data.client=character_id"
    data, log = data_of(*overrides.split())
    assert (data.labels[data.y].tolist(), "warning" in log) == (y, False)
    data, log = data_of(*overrides.split(), "task=next_token")
    characters = np.array(data.encoding["characters"])
    assert (list(map("".join, characters[data.x])), characters[data.target[:, -1]].tolist()) == (x, y)
    assert (data.target[:, :-1] == -100).all()


def test_a_blank_among_a_few_letters_is_still_no_label(tmp_path):
    source = source_of(saved(tmp_path, {"a": [1, 2, 3], "y": ["Y", " ", "N"]}) + " data.label=y")
    assert source.splits["train"].y.tolist() == ["Y", "N"]


@pytest.mark.parametrize("y", [[*range(62), *[1] * 70], [0, 1, 1, 1, 10, 37]])
def test_flowers_femnist_has_digits_and_letters_for_classes(tmp_path, y):
    import datasets

    names = list(string.digits + string.ascii_uppercase + string.ascii_lowercase)
    columns = {"image": [Image.new("L", (28, 28), k) for k in range(len(y))], "writer_id": ["f0"] * len(y)}
    overrides = saved(
        tmp_path, columns | {"hsf_id": [0] * len(y), "character": y}, character=datasets.ClassLabel(names=names)
    )
    data, log = data_of(*overrides.split(), "data.label=character", "data.client=writer_id")
    assert (data.labels[data.y].tolist(), data.x.shape[1:]) == ([names[k] for k in y], (1, 28, 28))
    assert "warning" not in log
