"""Hugging Face classifiers get what transformers' own tokenizer would give them."""

import copy
import csv
import json
import random

import pytest
import records
import torch
import torch.nn.functional as F
from conftest import config_of, data_of

from simulator.cli import commands
from simulator.cli.main import main
from simulator.data.sources.text_rows import encode_texts
from simulator.errors import ConfigError
from simulator.job import loop

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"abcdefghijklmnop"]
TRAINING = "local.shuffle=false local.batch_size=4 local.lr=0.01 rounds=1"


@pytest.fixture(scope="module")
def texts():
    """Of 1 to 9 words, with a label and a site."""
    rng = random.Random(0)
    rows = [(" ".join(rng.choices(WORDS[4:], k=rng.randint(1, 9))), k % 2, k % 5 % 3) for k in range(50)]
    return {"train": rows[:30], "test": rows[30:]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, texts):
    from transformers import BertTokenizer

    folder = tmp_path_factory.mktemp("texts")
    BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)}).save_pretrained(folder / "tokenizer")
    (folder / "set").mkdir()
    for name, rows in texts.items():
        with (folder / "set" / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("text", "label", "site"), *rows])
    return folder


@pytest.fixture
def bert(folder):
    return (
        f"data=huggingface data.path={folder}/set data.text=text data.label=label data.client=site partition=natural "
        f"data.tokenizer={folder}/tokenizer model=custom model._target_=records.bert"
    )


def encoded(folder, rows, length):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
    batch = tokenizer([text for text, *_ in rows], padding=True, truncation=True, max_length=length)
    return {key: torch.tensor(value) for key, value in batch.items()}, torch.tensor([row[1] for row in rows])


def model_of(result):
    model = records.bert()
    model.load_state_dict({name.removeprefix("inner."): w for name, w in result.weights.items()})
    return model


@pytest.mark.parametrize(("length", "kind"), [(5, "bert"), (11, "bert"), (40, "bert"), (40, "wrapped")])
def test_scores_are_those_of_transformers(run, bert, folder, texts, length, kind):
    result = run(bert, f"rounds=0 data.length={length} +model.kind={kind}")
    batch, labels = encoded(folder, texts["test"], length)
    logits = model_of(result).eval()(**batch).logits
    assert result.summary["test/loss"] == pytest.approx(F.cross_entropy(logits, labels).item(), rel=1e-5)
    assert result.summary["test/accuracy"] == pytest.approx((logits.argmax(1) == labels).float().mean().item())
    assert ("texts short" in result.log) == (length == 5)


def test_every_engine_agrees_with_a_plain_loop(run, on_gpu, bert, folder, texts):
    from transformers import masking_utils

    common, is_tracing = (bert, "data.length=12", TRAINING), masking_utils.is_tracing
    start, mean = model_of(run(*common, "rounds=0")), {}
    for site in range(3):
        model, rows = copy.deepcopy(start), [row for row in texts["train"] if row[2] == site]
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for first in range(0, len(rows), 4):
            batch, labels = encoded(folder, rows[first : first + 4], 12)
            optimizer.zero_grad()
            model(**batch, labels=labels).loss.backward()
            optimizer.step()
        mean = {name: mean.get(name, 0) + w * len(rows) / 30 for name, w in model.state_dict().items()}
    stacked = run(*common, "engine=stacked pack_size=2")
    for found in (run(*common, "engine=serial"), stacked, on_gpu(*common, "engine=stacked capture=true")):
        torch.testing.assert_close(found.weights, mean, atol=2e-5, rtol=0)
    assert run(*common, "engine=stacked pack_size=2", nprocs=2).outcome == stacked.outcome
    assert masking_utils.is_tracing is is_tracing


def test_dropout_inside_attention_does_not_stop_padding(run, bert):
    assert "equal size" not in run(bert, "data.length=12 rounds=0 +model.dropout=0.1 engine=stacked").log


def test_columns_that_are_tokenised_already_are_the_models_keywords(run, bert, folder, texts, tmp_path):
    import datasets
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
    loaded = datasets.load_dataset(str(folder / "set")).map(lambda row: tokenizer(row["text"]))
    expected = run(bert, "data.length=11", TRAINING).weights
    for name, unused in (("all", []), ("ids", ["attention_mask", "token_type_ids"])):
        loaded.remove_columns(unused).save_to_disk(tmp_path / name)
        found = run(bert, f"data.path={tmp_path / name} data.text=null data.tokenizer=null", TRAINING)
        torch.testing.assert_close(found.weights, expected, atol=2e-5, rtol=0)
        assert "warning" not in found.log


@pytest.mark.parametrize(
    ("template", "expected", "prompt"),
    [("<s> $A </s>", [0, 2, 3, 1], [0, 2]), ("<s> $A", [0, 2, 3, 1], [0, 2]), ("$A", [2, 3, 1], [2])],
)
def test_a_language_model_sees_where_a_text_ends_and_a_prompt_only_opens(tmp_path, template, expected, prompt):
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<s>": 0, "</s>": 1, "a": 2, "b": 3}))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    marks = [("<s>", 0), ("</s>", 1)]
    inner.post_processor = tokenizers.processors.TemplateProcessing(single=template, special_tokens=marks)
    PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>").save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "texts.jsonl").write_text('{"text": "a b"}\n')
    keys = f"data.path={tmp_path}/texts.jsonl data.text=text data.tokenizer={tmp_path}/tokenizer data.length=4"
    source = (reader := config_of(f"data=huggingface {keys}").data).read()
    train, targets = source.splits["train"], len(expected) - 1
    assert train.x[0, :targets].tolist() == expected[:-1]
    assert train.target[0].tolist() == [*expected[1:], *[-100] * (4 - targets)]
    ids, last = encode_texts(reader, ["a"], source.encoding, (4,))
    assert ids[0, : last[0] + 1].tolist() == prompt


def test_a_tokenizer_without_a_padding_token_pads_with_its_end_of_text(bert, folder, tmp_path):
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(folder / "tokenizer", pad_token=None, eos_token="[UNK]").save_pretrained(tmp_path)
    data, _ = data_of(*bert.split(), f"data.tokenizer={tmp_path}", "data.length=12")
    assert data.padding == 1
    assert (data.x[:, -1] == 1).all()


def test_a_run_of_the_first_revision_is_scored_and_does_not_go_on(run, bert, monkeypatch, capsys):
    common = bert, "data.length=11 +model.dropout=0.1 engine=stacked", TRAINING
    with monkeypatch.context() as patch:
        patch.setattr(loop, "REVISION", 1)
        patch.setattr(commands, "REVISION", 1)
        old = run(*common, "rounds=0")
    with pytest.raises(ConfigError, match="trained it wrongly, since its texts had no attention masks"):
        run("resume=true rounds=1 local.lr=0.01", folder=old.path)
    capsys.readouterr()
    assert main(["eval", str(old.path)]) == 0
    assert json.loads(capsys.readouterr().out)["test/loss"] == pytest.approx(old.summary["test/loss"])
