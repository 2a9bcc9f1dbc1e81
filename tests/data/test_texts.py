"""Texts to classify, from one local file. And PFLlib's folders, which are not read."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import config_of, data_of
from torch import nn

import simulator
from simulator.errors import ConfigError
from simulator.job.prepare import prepare

rng = np.random.default_rng(0)
FILLERS, MOODS = ["the", "a", "film", "was", "quite"], ["awful", "great"]
TEXTS = [" ".join(rng.permutation([*rng.choice(FILLERS, 3 + row % 4), MOODS[row % 2]])) for row in range(40)]
LABELS = np.arange(40) % 2


@pytest.fixture
def moods(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"title": "Seen", "none": "", "text": text, "label": row % 2} for row, text in enumerate(TEXTS)]
    Path("moods.json").write_text(json.dumps(rows, indent=1))
    return "device=cpu data=huggingface data.path=moods.json data.text=text data.label=label partition.clients=2"


def test_a_model_without_an_embedding_gets_counts_of_words(moods):
    result = simulator.run(f"{moods} model=linear local.lr=1 rounds=10 run_dir=run")
    assert result.summary["test/accuracy"] == 1
    assert list(result.predict(["A great new film", "awful"])) == [1, 0]


def test_several_columns_are_joined(moods):
    data, _ = data_of(*moods.split(), "data.text=[title,none,text]", "data.test_fraction=0", "model=char_lstm")
    characters = np.array(data.encoding["characters"])
    assert "".join(characters[data.x[0][data.x[0] >= 0]]) == f"Seen\n{TEXTS[0]}"


class Characters(nn.Module):
    def __init__(self):
        super().__init__()
        self.characters, self.head = nn.Embedding(20, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.characters(x).mean(1))


def test_characters_are_scored_and_predicted_without_their_padding(moods):
    result = simulator.run(f"{moods} data.test_fraction=0 rounds=1 local.lr=0 run_dir=run", model=Characters())
    characters = sorted(set("".join(TEXTS)))
    logits = torch.cat([result.model(torch.tensor([list(map(characters.index, text))])) for text in TEXTS])
    assert result.summary["train/loss"] == pytest.approx(F.cross_entropy(logits, torch.from_numpy(LABELS)).item())
    assert list(result.predict(TEXTS)) == logits.argmax(1).tolist()


def test_texts_are_cut_only_if_the_user_says_so(moods):
    Path("long.jsonl").write_text("\n".join(json.dumps({"text": "ab" * n, "label": n % 2}) for n in range(30, 46)))
    common = *moods.split(), "data.path=long.jsonl", "model=char_lstm"
    with pytest.raises(ConfigError, match=r"5 of the texts have over 80 tokens.*data\.length=90"):
        data_of(*common)
    assert data_of(*common, "data.length=80")[0].x.shape[1] == 80


def test_a_missing_file_is_not_sought_on_the_hub(moods):
    with pytest.raises(ConfigError, match="no such file"):
        data_of(*moods.split(), "data.path=mood.json")


def test_pfllibs_folder_is_named_and_the_manual_converts_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for split in ("train", "test"):
        Path(split).mkdir()
        for client in (0, 1):
            np.savez(f"{split}/{client}", data={"x": rng.normal(size=(4 + client, 3)), "y": np.arange(4 + client) % 2})
    for path in (".", "train/0.npz"):
        with pytest.raises(ConfigError, match="In PFLlib's form"):
            data_of("data=npz", f"data.path={path}")
    manual = (Path(__file__).parents[2] / "docs/formats.md").read_text()
    exec(re.search(r"PFLlib's folders.*?```python(.*?)```", manual, re.DOTALL)[1], {"numpy": np, "Path": Path})
    assert np.diff(data_of("data=npz", "data.path=all.npz")[0].offsets).tolist() == [4, 5]


def test_a_class_label_keeps_its_numbers_and_minus_one_is_none(moods):
    import datasets

    kinds = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["worse", "better"]))
    labels = np.where(np.arange(40) % 13, LABELS, -1)
    datasets.Dataset.from_dict({"text": TEXTS, "label": labels}, kinds).save_to_disk("set")
    data = prepare(config_of(f"{moods} data.path=set data.test_fraction=0")).data
    assert (data.class_names, data.y.tolist()) == (["worse", "better"], labels[labels >= 0].tolist())
