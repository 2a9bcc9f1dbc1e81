"""Published language models: their losses and gradients beside those of `transformers`, and what a run leaves."""

import copy
import csv
import json
import math
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from conftest import after, config_of
from hypothesis import given, strategies as st
from language_models import WORDS, encoded, mean_loss, samples, summed_loss, write_lines

import simulator
from simulator.cli.main import main
from simulator.errors import ConfigError, printable
from simulator.models.language.packing import _pack
from simulator.tasks.text_scores import exact_match, rouge_l

ROWS = samples()
TRAIN, TEST = ROWS[:36], ROWS[36:]
PAIRS = [row | {"chosen": row["completion"], "rejected": "moon moon moon"} for row in ROWS]
SGD = "local.optimizer=sgd local.lr=0.2 local.shuffle=false"


@pytest.fixture(scope="session")
def chats(published, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    paths = {False: write_lines(folder / "chats.jsonl", ROWS), True: write_lines(folder / "pairs.jsonl", PAIRS)}

    def chats(kind="llama", pairs=False, rank=4):
        data = f"data=instructions data.path={paths[pairs]} data.client=user data.split=split"
        return f"{data} model=huggingface model.pretrained={published(kind)} model.lora.rank={rank}"

    return chats


def loaded(base, adapter=None, dtype=torch.float32):
    """As a user would."""
    kind = transformers.AutoModelForSeq2SeqLM if base.name == "t5" else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(base, dtype=dtype)
    model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model
    return model.eval(), transformers.AutoTokenizer.from_pretrained(base)


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("llama", "model.packing=true"),
        ("llama", "model.packing=true local.batch_size=2 local.accumulate=4 model.gradient_checkpointing=true"),
        ("llama", "engine=serial local.batch_size=4 local.accumulate=2"),
        ("llama", "engine=stacked pack_size=3 local.batch_size=4 local.accumulate=2"),
    ],
)
def test_a_round_is_that_of_a_plain_peft_loop(shared_run, run, chats, published, kind, more):
    first = shared_run(chats(kind), "rounds=0")
    model, tokenizer = loaded(published(kind), first.path / "adapter")
    assert first.summary["test/loss"] == pytest.approx(mean_loss(model, tokenizer, TEST).item(), rel=1e-5)
    mean = 0
    for user in ("u0", "u1", "u2"):
        local, rows = copy.deepcopy(model), [row for row in TRAIN if row["user"] == user]
        optimizer = torch.optim.SGD(trained := [p for p in local.parameters() if p.requires_grad], 0.2)
        for batch in (rows[:8], rows[8:]):
            optimizer.zero_grad()
            mean_loss(local, tokenizer, batch).backward()
            optimizer.step()
        mean += torch.nn.utils.parameters_to_vector(trained) / 3
    found = run(chats(kind), SGD, more, "rounds=1")
    trained = [p for p in loaded(published(kind), found.path / "adapter")[0].parameters() if p.requires_grad]
    torch.testing.assert_close(torch.nn.utils.parameters_to_vector(trained), mean, atol=2e-6, rtol=0)
    assert ("packed end to end" in found.log) == ("packing" in more)


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("llama", "model.packing=true algorithm=hetlora algorithm.ranks=[1,4] server=adam"),
        ("llama", "model.packing=true algorithm=flora algorithm.ranks=[1,2] algorithm.scale=by_rank"),
        ("llama", "algorithm=flexlora algorithm.ranks=[1,4] engine=stacked pack_size=3"),
        ("gpt2", "model.packing=true algorithm=fedex_lora"),
        ("gpt2", "model.packing=true algorithm=ffa_lora"),
        ("t5", "engine=serial"),
    ],
)
def test_the_adapter_gives_the_runs_own_loss(chats, published, tmp_path, kind, more):
    result = simulator.run(f"{chats(kind)} {more} local.lr=0.01 rounds=2 device=cpu run_dir={tmp_path}/run")
    result.model.save_pretrained(tmp_path / "again")
    before = mean_loss(*loaded(published(kind)), TEST).item()
    for folder in ("run/adapter", "again"):
        loss = mean_loss(*loaded(published(kind), tmp_path / folder), TEST).item()
        assert loss == pytest.approx(result.summary["test/loss"], rel=2e-5)
        assert loss < before - 0.005
    assert result.summary["test/perplexity"] == pytest.approx(math.exp(loss), rel=1e-3)
    if "flora" in more:  # Two rounds of the ranks 1, 2 and 1.
        assert json.loads((tmp_path / "again/adapter_config.json").read_text())["r"] == 8


def test_each_client_gets_its_own_adapter_and_answers(run, chats, published, capsys):
    more = "algorithm=fedsa_lora local.lr=0.02 rounds=2 model.packing=true eval.metrics=[rouge_l] eval.answer_tokens=4"
    found = run(chats(), more)
    assert not (found.path / "adapter/adapter_config.json").exists()
    for row in csv.DictReader((found.path / "clients.csv").read_text().splitlines()):
        own = loaded(published("llama"), found.path / "adapter/clients" / row["client"])
        loss = mean_loss(*own, [each for each in TEST if each["user"] == row["client"]]).item()
        assert loss == pytest.approx(float(row["personal/loss"]), rel=2e-5)
    last = json.loads((found.path / "answers.jsonl").read_text().splitlines()[-1])
    capsys.readouterr()
    assert main(["predict", str(found.path), "--client", "u2", "--prompt", TEST[-1]["prompt"]]) == 0
    assert capsys.readouterr().out == printable(last["answer"], "\n") + "\n"


@pytest.mark.parametrize(("kind", "rank"), [("llama", 4), ("gpt2", "null"), ("t5", 4)])
def test_answers_are_those_of_greedy_decoding_one_by_one(chats, published, tmp_path, kind, rank):
    more = "local.lr=0.02 rounds=4 eval.every=0 eval.metrics=[rouge_l,exact_match] eval.answer_tokens=6 engine=serial"
    result = simulator.run(f"{chats(kind, rank=rank)} {more} device=cpu run_dir={tmp_path}/run")
    lines = list(map(json.loads, (result.run_dir / "answers.jsonl").read_text().splitlines()))
    tokenizer, expected = loaded(published(kind))[1], []
    for row in TEST:
        prompt, answer = encoded(tokenizer, row["prompt"], "")[0], []
        while len(answer) < 6 and 0 not in answer:
            ids = (
                {"input_ids": [*prompt, 0], "decoder_input_ids": [1, *answer]}
                if kind == "t5"
                else {"input_ids": prompt + answer}
            )
            answer.append(
                int(result.model(**{key: torch.tensor([own]) for key, own in ids.items()}).logits[0, -1].argmax())
            )
        expected.append(tokenizer.decode(answer, skip_special_tokens=True).strip())
    assert [(each["answer"], each["reference"]) for each in lines] == [
        (a, row["completion"]) for a, row in zip(expected, TEST, strict=True)
    ]
    assert result.summary["test/rouge_l"] == pytest.approx(sum(each["rouge_l"] for each in lines) / len(TEST))
    assert result.predict([row["prompt"] for row in TEST]).tolist() == expected
    assert result.predict(write_lines(tmp_path / "new.jsonl", TEST)).tolist() == expected


@pytest.mark.parametrize(
    "more", ["model.packing=true model.lora.dropout=0.1 algorithm=flora", "engine=stacked pack_size=2"]
)
def test_the_bits_are_the_same_on_two_ranks_and_after_a_resume(run, chats, more):
    pairs = "stacked" in more
    common = (
        chats(pairs=pairs),
        more,
        "local.lr=0.01",
        "" if pairs else "eval.metrics=[exact_match] eval.answer_tokens=3",
    )
    part, whole = run(*common, "rounds=1", nprocs=2), run(*common, "rounds=2")
    assert run("resume=true rounds=2", folder=part.path, nprocs=2).outcome == whole.outcome
    for name in ("adapter/adapter_model.safetensors", "answers.jsonl")[: 2 - pairs]:
        assert (part.path / name).read_bytes() == (whole.path / name).read_bytes()


def test_the_base_is_kept_by_name_and_hash_and_is_mapped_from_one_file(run, chats, published, tmp_path):
    base = shutil.copytree(published("llama"), tmp_path / "base")
    found = run(given := f"{chats()} model.pretrained={base} engine=serial", "rounds=1")
    assert all("lora_" in name for name in found.weights)
    assert not list(found.path.rglob("frozen*"))
    module = after(0, given)[0].trainer.module
    mapped = [
        line.split()[0].split("-")
        for line in Path("/proc/self/maps").read_text().splitlines()
        if ".safetensors" in line
    ]
    for weight in (each for each in module.parameters() if not each.requires_grad):
        assert any(int(start, 16) <= weight.data_ptr() < int(end, 16) for start, end in mapped)
    (model := loaded(base)[0]).model.norm.weight.data += 1
    model.save_pretrained(base)
    with pytest.raises(ConfigError, match="the content of the pretrained model has changed"):
        run("resume=true rounds=2", folder=found.path)


@pytest.mark.parametrize("dtype", ["bfloat16", "4bit"])
def test_a_smaller_base_trains(run, chats, published, dtype):
    found = run(chats(), f"model.dtype={dtype} model.packing=true local.lr=0.02 rounds=2")
    assert found.metrics[1]["test/loss"] < found.metrics[0]["test/loss"]
    assert all(weight.dtype == torch.float32 and "lora_" in name for name, weight in found.weights.items())
    settings = {"dtype": torch.bfloat16}
    if dtype == "4bit":
        small = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        settings = {"dtype": torch.float32, "quantization_config": small, "device_map": "cpu"}
    base = transformers.AutoModelForCausalLM.from_pretrained(published("llama"), **settings)
    loss = mean_loss(peft.PeftModel.from_pretrained(base, found.path / "adapter"), loaded(published("llama"))[1], TEST)
    assert found.summary["test/loss"] == pytest.approx(loss.item(), rel=0.005)


@pytest.mark.parametrize(
    ("kind", "reason"), [("windowed", "attends within a window"), ("scaled", "would change the model's output")]
)
def test_a_model_that_packing_would_change_is_padded(run, chats, published, monkeypatch, kind, reason):
    monkeypatch.setattr("simulator.job.language.LEAST_TO_PACK", 0)
    found = run(chats(kind), "rounds=0 engine=serial model.lora.targets=all")
    assert reason in found.log
    assert found.summary["test/loss"] == pytest.approx(mean_loss(*loaded(published(kind)), TEST).item(), rel=1e-5)
    with pytest.raises(ConfigError, match=f"model.packing=true: .*{reason}"):
        run(chats(kind), "model.packing=true model.lora.targets=all")


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=5), min_size=1, max_size=6), st.booleans())
def test_a_packed_row_has_each_beginning_once(texts, shares):
    ids, positions, places, _ = _pack(texts, shares)
    assert [[(ids[place], positions[place]) for place in own] for own in places] == [
        [(t, k) for k, t in enumerate(own)] for own in texts
    ]
    beginnings = [tuple(own[: k + 1]) for own in texts for k in range(len(own))]
    assert len(ids) == len(set(beginnings) if shares else beginnings)


@pytest.mark.parametrize("more", ["algorithm=fedavg", "model.dtype=bfloat16 algorithm=flexlora"])
def test_a_classifier_gets_a_new_head_which_its_adapter_keeps(published, tmp_path, more):
    rows = [{"text": row["prompt"], "kind": row["user"], "split": row["split"]} for row in ROWS]
    data = f"data=huggingface data.path={write_lines(tmp_path / 'texts.jsonl', rows)} data.text=text data.label=kind"
    model = f"model=huggingface model.pretrained={published('bert')} model.lora.rank=2 {more} local.lr=0.01"
    result = simulator.run(
        f"{data} data.split=split {model} partition.clients=2 rounds=2 engine=serial run_dir={tmp_path}/run"
    )
    dtype = torch.bfloat16 if "bfloat16" in more else torch.float32
    base = transformers.AutoModelForSequenceClassification.from_pretrained(published("bert"), num_labels=3, dtype=dtype)
    model, tokenizer = peft.PeftModel.from_pretrained(base, result.run_dir / "adapter"), loaded(published("gpt2"))[1]
    logits = torch.cat([model(input_ids=torch.tensor([tokenizer(row["prompt"]).input_ids])).logits for row in TEST])
    loss = torch.nn.functional.cross_entropy(logits.float(), torch.tensor([int(row["user"][1]) for row in TEST]))
    assert result.summary["test/loss"] == pytest.approx(loss.item(), rel=0.01 if "bfloat16" in more else 1e-5)
    chances = result.predict([row["prompt"] for row in TEST], probabilities=True)
    torch.testing.assert_close(torch.tensor(chances), logits.float().softmax(1), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("model.pretrained=./nowhere", "is no folder with a model's config.json"),
        ("model.pretrained=nobody/nothing", "no such folder, and the hub doesn't give it"),
        ("model.pretrained={bert}", "sees the tokens after each"),
        ("model.lora.targets=[nothing]", "model.lora.targets: can't get adapters"),
        ("model.lora.rank=null model.dtype=bfloat16", r"float32 without model\.lora\.rank"),
        ("model.dtype=4bit algorithm=flora", "which is quantised"),
        ("algorithm=flora algorithm.ranks=[8]", "at most the adapters' rank, which is 4"),
        ("task=dpo", "line 1: has no chosen and rejected"),
        ("data=digits", "takes texts or token ids"),
    ],
)
def test_what_cannot_work_is_refused(run, chats, published, more, message):
    given = [word for word in chats().split() if "digits" not in more or not word.startswith("data")]
    with pytest.raises(ConfigError, match=message):
        run(*given, more.format(bert=published("bert")))


def test_dpo_has_the_hand_worked_loss():
    task = config_of("task=dpo").task
    chances = torch.tensor([[-1.0], [-3.0]]).exp()
    y = {"tokens": torch.zeros(1, 2, 1, dtype=torch.long), "reference": torch.tensor([[-2.0, -2.0]])}
    assert task.losses(torch.stack([chances, 1 - chances], 2).log(), y).item() == pytest.approx(0.598139, abs=1e-6)


@pytest.mark.parametrize(("kind", "more"), [("gpt2", "model.packing=true"), ("t5", "engine=serial")])
def test_dpo_compares_with_the_first_model_without_dropout(run, chats, published, kind, more):
    found = run(chats(kind, pairs=True), more, "local.batch_size=12 local.lr=0.01 rounds=3 model.lora.dropout=0.5")
    assert found.metrics[0]["train/loss"] == pytest.approx(math.log(2), abs=1e-5)

    def margin(model, tokenizer, row):
        chosen, rejected = (summed_loss(model, tokenizer, row["prompt"], row[key])[0] for key in ("chosen", "rejected"))
        return rejected - chosen

    trained, first = loaded(published(kind), found.path / "adapter"), loaded(published(kind))
    margins = torch.stack([margin(*trained, row) - margin(*first, row) for row in PAIRS[36:]])
    assert found.summary["test/loss"] == pytest.approx(
        -torch.nn.functional.logsigmoid(0.1 * margins).mean().item(), rel=1e-4
    )
    assert found.summary["test/accuracy"] == pytest.approx((margins > 0).float().mean().item())
    assert found.summary["test/loss"] < math.log(2) - 0.01


@given(*[st.lists(st.sampled_from([*WORDS[:4], "Red,", "3.5", "it's"]), min_size=1, max_size=9).map(" ".join)] * 2)
def test_rouge_l_is_that_of_googles_package(answer, reference):
    from rouge_score.rouge_scorer import RougeScorer

    assert rouge_l(answer, reference) == pytest.approx(
        RougeScorer(["rougeL"]).score(reference, answer)["rougeL"].fmeasure
    )


def test_text_scores_serve_other_scripts_and_keep_signs():
    assert [rouge_l(*pair) for pair in [("猫が好き", "猫が"), ("день", "День"), ("", "a"), ("+", "+")]] == [
        2 / 3,
        1,
        0,
        1,
    ]
    assert [exact_match(*pair) for pair in [(" The  cat", "the cat"), ("-5", "5")]] == [1, 0]
