"""From instruction data in its usual forms to tokens, of which the answers are scored."""

import json

import numpy as np
import pandas as pd
import pytest
from conftest import config_of, data_of
from hypothesis import given, strategies as st
from language_models import encoded, samples, tokenizer, write_lines

from simulator.cli.main import main
from simulator.data.sources.conversations import Template, cut, marked
from simulator.data.tables.records import read_records
from simulator.errors import ConfigError

USER, ASSISTANT = {"role": "user", "content": "red cat"}, {"role": "assistant", "content": "blue"}
TEXT = "<|start|>user\nred cat<|end|>\n<|start|>assistant\n[[blue<|end|>]]"


@pytest.fixture
def read(published, tmp_path):
    """The data of some records, or of a path, and the log."""

    def read(rows, more="", kind="llama"):
        path = write_lines(tmp_path / "chats.jsonl", rows) if isinstance(rows, list) else rows
        given = f"data=instructions data.path={path} model=huggingface model.pretrained={published(kind)}"
        return data_of(*f"{given} data.test_fraction=0 {more or 'partition.clients=1'}".split())

    return read


@pytest.fixture
def texts(read, published):
    def texts(rows, more="", kind="llama"):
        data, _ = read(rows, f"partition.clients=1 {more}", kind)
        return [marked(str(published(kind)), x, y) for x, y in zip(data.x, data.target, strict=True)]

    return texts


def test_the_usual_forms_give_the_same_sample(texts):
    forms = [
        {"messages": [USER, ASSISTANT]},
        {"messages": [USER | {"content": [{"type": "text", "text": "red cat"}], "name": None}, ASSISTANT, USER]},
        {"conversations": [{"from": "human", "value": "red cat"}, {"from": "gpt", "value": "blue"}]},
        {"prompt": "red cat", "completion": "blue"},
        {"prompt": [USER], "completion": [ASSISTANT]},
        {"instruction": "red", "input": "cat", "output": "blue", "text": "all of it"},
        {"Instruction": "red cat", "Input": "", "Output": "blue"},
        {"instruction": "red", "context": "cat", "response": "blue", "category": "qa"},
    ]
    assert texts(forms) == [TEXT] * len(forms)
    assert texts([{"a": "red", "b": "cat", "c": "blue", "output": "no"}], "data.prompt=[a,b] data.response=c") == [TEXT]


def test_the_forms_of_a_pair_give_the_same_two_texts(texts):
    worse = ASSISTANT | {"content": "green dog sun"}
    forms = [
        {"prompt": "red cat", "chosen": "blue", "rejected": "green dog sun"},
        {"prompt": "red cat", "chosen": [USER, ASSISTANT], "rejected": [USER, worse]},
        {"conversations": [USER], "chosen": ASSISTANT, "rejected": worse},
        {
            key: f"\n\nHuman: red cat\n\nAssistant: {text}"
            for key, text in (("chosen", "blue"), ("rejected", "green dog sun"))
        },
    ]
    assert texts(forms) == [f"{TEXT}\n\nand the rejected text:\n{TEXT.replace('blue', 'green dog sun')}"] * len(forms)
    assert texts(forms, "task=next_token") == [TEXT] * len(forms)


def test_every_answer_of_a_chat_is_scored_and_nothing_else(texts):
    chat = [{"role": "system", "content": "blue"}, USER, ASSISTANT | {"content": " blue "}, USER, ASSISTANT]
    earlier = {"system": "blue", "history": [["red cat", "blue"]], "instruction": "red cat", "output": "blue"}
    assert texts([{"messages": chat}, earlier]) == [f"<|start|>system\nblue<|end|>\n{TEXT}\n{TEXT}"] * 2


def test_without_a_chat_template_the_text_is_alpacas(read, texts):
    (text,) = texts([{"prompt": "red cat", "completion": "blue"}], kind="gpt2")
    assert text.endswith("request.\n\n### Instruction:\nred cat \n\n### Response:[[ blue<|end|>]]")
    data, _ = read([{"prompt": "red cat", "completion": "blue"}], kind="gpt2")
    prompt, answer = encoded(tokenizer(), "red cat", "blue")
    assert next(iter(data.x))["input_ids"].tolist() == prompt + answer[:-1]
    assert next(iter(data.target)).tolist() == [-100] * (len(prompt) - 1) + answer
    assert texts([{"prompt": "red ", "completion": "blue"}], "data.template=none") == ["red [[blue<|end|>]]"]


def test_a_template_without_an_end_token_or_that_rewrites_earlier_turns(tmp_path):
    plain = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant: ' * add_generation_prompt }}"
    )
    thinks = (
        "{% for m in messages %}{{ m.role }}:{{ '?' * (loop.last and m.role == 'assistant') }}{{ m.content }}<|end|>"
        "{% endfor %}{{ 'assistant:?' * add_generation_prompt }}"
    )
    found = []
    for number, template in enumerate((plain, thinks)):
        tokenizer(template).save_pretrained(tmp_path / str(number))
        found.append(Template(str(tmp_path / str(number)), "auto", False).texts([USER, ASSISTANT] * 2))
    assert found == [
        ["user: red cat\nassistant: ", "blue", "\nuser: red cat\nassistant: ", "blue\n<|end|>"],
        ["user:red cat<|end|>assistant:", "blue<|end|>", "user:red cat<|end|>assistant:?", "blue<|end|>"],
    ]


@given(st.lists(st.integers(1, 30), min_size=2, max_size=6), st.integers(4, 40), st.booleans())
def test_a_cut_keeps_an_answer_and_its_end_token(lengths, length, is_pair):
    parts = [[*range(100 * k + 1, 100 * k + n), -k] for k, n in enumerate(lengths[: len(lengths) // 2 * 2])]
    whole = [parts[:2], [parts[0], [7, -1]]] if is_pair else [parts]
    short = cut(whole, length, False)
    assert short[0][0] == short[-1][0]
    for own, before in zip(short, whole, strict=True):
        assert sum(map(len, own)) <= length
        assert own == before or sum(map(len, before)) > length or is_pair
        assert (own[0][-1], own[1][0], own[-1][-1]) == (0, before[1][0], before[len(own) - 1][-1])


def test_files_folders_and_data_sets_give_the_same_data(read, tmp_path):
    import datasets

    rows, roles = samples(), "data.client=user data.split=split"
    expected = read(rows, roles)[0].fingerprint()
    assert (expected["clients"], expected["training samples"], expected["test samples"]) == (3, 36, 12)
    (tmp_path / "all.json").write_text(json.dumps(rows, indent=2), encoding="utf-16")
    pd.DataFrame(rows).to_parquet(tmp_path / "all.parquet")
    (folder := tmp_path / "folder").mkdir()
    write_lines(folder / "train.jsonl", rows[:36])
    write_lines(folder / "test-0001.jsonl", rows[36:])
    parts = {"train": datasets.Dataset.from_list(rows[:36]), "test": datasets.Dataset.from_list(rows[36:])}
    datasets.DatasetDict(parts).save_to_disk(tmp_path / "saved")
    for name in ("all.json", "all.parquet", "folder", "saved"):
        assert read(tmp_path / name, roles if "." in name else "data.client=user")[0].fingerprint() == expected


def test_a_column_skews_the_partition_and_a_group_stays_in_one_split(read):
    rows = [row | {"topic": f"t{number // 6}"} for number, row in enumerate(samples())]
    more = "partition=dirichlet partition.alpha=0.01 partition.clients=3 partition.min_size=1"
    data, _ = read(rows, f"{more} data.label=user data.group=topic data.test_fraction=0.25")
    held = np.stack([np.bincount(data.y[own], minlength=3) for own in np.split(data.rows, data.offsets[1:-1])])
    assert held.max(0).sum() > 0.9 * len(data.rows)
    assert not set(data.index // 6) & set(data.held_out["test"].index // 6)
    with pytest.raises(ConfigError, match=r"name a column to skew by in data\.label"):
        read(rows, more)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a", "completion": "b"', "is not valid JSON"),
        ("[1]", "holds a list"),
        ('{"prompt": "a"}', "has the keys prompt, and a sample needs messages"),
        ('{"prompt": "a", "completion": {"a": 1}}', "message 1 has the role None"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "has no answer of the assistant's"),
        ('{"messages": [{"role": "assistant", "content": "a"}]}', "has no prompt"),
        ('{"messages": [{"role": "user"}]}', "its message 1 is missing"),
        ('{"messages": "hello"}', "its messages is not a list"),
        ('{"prompt": "a", "chosen": "b"}', "has no rejected"),
        ('{"prompt": "\\ud83d", "completion": "b"}', "its prompt holds half of a Unicode character"),
    ],
)
def test_a_bad_line_is_refused_with_its_number(read, tmp_path, line, message):
    good = json.dumps(samples()[0])
    (path := tmp_path / "bad.jsonl").write_text(f"{good}\n\n{line}\n{good}\n")
    with pytest.raises(ConfigError, match=f"bad.jsonl, line 3: {message}"):
        read(path)


def test_a_list_that_is_cut_short_and_other_doubts_are_named(read, tmp_path):
    (path := tmp_path / "cut.json").write_text(json.dumps(samples(2))[:-1])
    with pytest.raises(ConfigError, match="its list is never closed"):
        read_records(path)
    with pytest.raises(ConfigError, match="line 2: has no chosen and rejected"):
        read([{"prompt": "a", "chosen": "b", "rejected": "c"}, samples()[0]])
    with pytest.raises(ConfigError, match=r"data\.response=competion: .* Did you mean completion"):
        read(samples(), "data.response=competion")
    with pytest.raises(ConfigError, match="needs a tokenizer"):
        data_of("data=instructions", f"data.path={path}")
    data, log = read([*samples(4), {"prompt": "a", "completion": " "}])
    assert len(data.rows) == 4
    assert "left out for an empty answer, 1 sample" in log
    assert "chats.jsonl, line 5" in log


def test_the_data_command_marks_the_scored_tokens(published, tmp_path, capsys):
    path = write_lines(tmp_path / "chats.jsonl", [{"messages": [USER, ASSISTANT]}])
    words = f"data=instructions data.path={path} data.tokenizer={published('llama')} data.test_fraction=0"
    assert main(["data", *words.split(), "partition.clients=1", "--out", str(tmp_path / "out")]) == 0
    assert TEXT in capsys.readouterr().out


def test_a_language_model_brings_its_own_local_defaults():
    def local(more):
        found = config_of(f"model=huggingface model.pretrained=any {more}").local
        return found.optimizer, found.lr, found.batch_size

    assert local("model.lora.rank=8") == ("adamw", 3e-4, 8)
    assert local("local.batch_size=2") == ("adamw", 2e-5, 2)
    assert local("local.optimizer=sgd") == local("local.momentum=0.9") == ("sgd", 0.05, 8)
    assert local("+experiment=fedprox") == ("sgd", 0.05, 10)
