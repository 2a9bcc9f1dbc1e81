"""No setting is ignored in silence: it changes the result or the output, is refused, or is warned about."""

import contextlib
import inspect
import io
import itertools
import json
import shutil
import typing
from dataclasses import is_dataclass

import language_models
import numpy as np
import pytest
import safetensors.torch
import torch
from cases import WITH_ADAPTERS
from conftest import Run, clients_of, custom
from PIL import Image

from simulator import Selection, Task
from simulator.choices import settings_of
from simulator.cli.main import configure, main
from simulator.config.config import GROUPS, Config, to_dict
from simulator.reports.reading import flattened

RIGHTLY_IDLE = {
    "experiment": "it only names the preset, whose keys are tried here",
    "label": "it only names the run in reports",
    "note": "it is only kept",
    "run_dir": "every run here has its own",
    "resume": "auto starts a run where there is none",
    "accept_changes": "a consent, which a new run doesn't need",
    "data.merge": "a rule for unlike spellings, which clean data doesn't have",
    "data.distinct": "a rule for unlike spellings, which clean data doesn't have",
    "nprocs": "the promise is that it changes nothing",
    "threads": "it changes the speed, and at most the rounding",
    "kernels": "it changes the speed, and at most the rounding",
    "deterministic": "the CPU always is",
    "state_memory": "it only moves state to the disk",
    "timeout": "a limit, which a sound run doesn't reach",
    "code_dir": "a place to search, where nothing needs to be",
    "checkpoint.keep": "a limit, which a short run doesn't reach",
    "system.partial_work": "a rule for stragglers, which a study may give for settings with and without them",
    "model.gradient_checkpointing": "it changes the speed and the memory",
    "model.packing": "it changes the speed, and at most the rounding",
    "eval.answer_tokens": "a limit on generated answers",
    "data.alpha": "as the FedProx paper defines it, it shifts all of a client's logits alike",
}

COMMON = "device=cpu rounds=3 local.batch_size=3 data=npz data.path=flat.npz partition.clients=4 model.hidden=[4]"
PICTURES = "data.path=pictures.npz rounds=1"
SCENES = "model=ctpn model.width=2 model.hidden=2 partition.clients=2 rounds=1 local.lr=0.001"
RENDERED = f"data=rendered_text data.scenes=6 data.height=64 data.width=64 {SCENES}"
TEXT = "data=text data.path=play.txt data.length=4 partition=natural rounds=1 model=char_lstm model.width=4"
SHAPES = "data=shapes data.pictures=10 partition.clients=2 model=unet model.width=2 rounds=1"
TABLE = "data.label=kind data.normalize=false"
CONTRASTIVE = f"{PICTURES} task.width=4 probe.epochs=0 local.batch_size=8"
TALKS = "data=word_games model=random_llama partition.clients=2 rounds=1 local.steps=2"
# What a choice needs in order to run, and a key in order to be put to the test.
CONTEXTS = {
    "algorithm=custom": "algorithm._target_=methods.Remembering",
    "algorithm=fedbuff": "system.speed_spread=1 algorithm.buffer=2",
    "algorithm=feddct": "algorithm.split=2",
    "algorithm=fedgc": CONTRASTIVE,
    "algorithm=feddf": "data.server_fraction=0.25 algorithm.server_steps=2 algorithm.server_batch_size=4",
    "algorithm=hierarchical": "algorithm.edges=2",
    "algorithm=replay": "stream=time stream.stages=3 stream.window=1 algorithm.memory=2",
    "algorithm=pseudo_label": "partition.unlabelled=0.5 algorithm.warmup=1 algorithm.threshold=0.6",
    **{f"stream={name}": "stream.stages=2" for name in ("classes", "time")},
    "stream=labels": "stream.rounds=[2]",
    "stream=custom": "stream._target_=a.B",
    "forget": "forget.clients=[1] local.epochs=4",
    "forget=ascent": "forget.distance=0.01 local.lr=0.01",
    "privacy=ftrl": "privacy.noise_multiplier=1 clients_per_round=1 rounds=6",
    "model=recommender": f"data=csv data.path=table/rows.csv {TABLE} data.ids=site",
    "aggregator=secure_sum": "partition.clients=8 system.client_dropout=0.2",
    "aggregator.threshold": "aggregator.threshold=1",
    "aggregator.neighbours": "aggregator.threshold=0.7",
    "local.run_on": "local.steps=2",
    "early_stop.target": "early_stop.metric=train/loss early_stop.mode=max",
    "partition=pfllib": "partition.min_size=2 partition.alpha=1",
    "data=pfedme_synthetic": "partition=natural local.batch_size=30000 rounds=1",
    "algorithm.label_mask": "partition=shards",
    "algorithm.edge_chance": "algorithm.topology=random",
    "selection": "clients_per_round=1",
    "selection=custom": f"selection._target_={__name__}.First",
    "algorithm=fedgkt": "algorithm.server_blocks=1 algorithm.server_batch_size=8",
    "aggregator=mean": "partition=quantity",
    "aggregator=trimmed_mean": "partition.clients=8",
    "aggregator=krum": "partition.clients=8 aggregator=multi_krum",
    "aggregator=median": "partition.clients=8",
    "aggregator=bulyan": "partition.clients=12",
    "aggregator=centered_clipping": "aggregator.radius=0.01",
    "aggregator=fltrust": "data.server_fraction=0.2",
    "aggregator=geometric_median": "aggregator.iterations=1",
    "aggregator=custom": "aggregator._target_=own_components.Remembering",
    "attack": "attack.fraction=0.25",
    "attack=alie": "attack.z=1.5",
    "attack=backdoor": PICTURES,
    "attack=custom": "attack._target_=own_components.Everything",
    "compression=custom": "compression._target_=own_components.Threshold",
    "server=custom": "server._target_=own_components.Heavy",
    "privacy": "data.public=true",  # Otherwise any two runs differ.
    "data.public": "privacy=dp_sgd",
    "privacy.clip_lr": "privacy.quantile=0.5 privacy.noise_multiplier=0.1",
    "privacy.count_noise": "privacy.quantile=0.5 privacy.noise_multiplier=0.1",
    "privacy.quantile": "privacy.noise_multiplier=0.1",
    "data=csv": f"data.path=table/rows.csv {TABLE}",
    "data=huggingface": f"data.path=table {TABLE}",
    "data=custom": f"data._target_={__name__}.arrays",
    "data=icdar": f"data.path=scenes data.short_side=64 data.long_side=96 {SCENES}",
    "data=image_folder": "data.path=classes",
    "data=leaf": "data.path=leaf.json partition=natural",
    "data=mnist": "data.path=nowhere",
    "data=cifar10": "data.path=nowhere",
    "data=rendered_text": RENDERED,
    "data=synthetic": "data.clients=2 partition=natural local.batch_size=500 rounds=1",
    "data=text": TEXT,
    "model": PICTURES,
    "model=char_lstm": TEXT,
    "model=transformer": f"{TEXT} model=transformer model.heads=1",
    "model=ctpn": RENDERED,
    **dict.fromkeys(("data=word_games", "model=random_llama"), TALKS),
    "data=instructions": f"{TALKS} data=instructions data.path=chats.jsonl",
    "model=huggingface": f"{TALKS} model=huggingface model.pretrained=llama",
    "task=dpo": f"{TALKS} data=instructions data.path=pairs.jsonl",
    **{f"algorithm={name}": custom("Adapted +model.inputs=6 +model.classes=3") for name in WITH_ADAPTERS},
    "model=unet": f"{SHAPES} model.groups=1",
    "data=shapes": SHAPES,
    "task=segmentation": SHAPES,
    "task=custom": f"task._target_={__name__}.Squares",
    "model=custom": "data.path=flat.npz model._target_=nets.Plain",
    "model=resnet18": "model=resnet20 model.width=2",
    "model=wide_resnet": "model.depth=10 model.factor=1",
    "partition=dominant": "partition.classes=1 partition.groups=2",
    "partition=file": "partition.path=nowhere",
    "partition=custom": "partition._target_=own_components.InTurn",
    "precision=apex": "",
    "privacy=gaussian": "privacy.noise_multiplier=1 privacy.clip=0.01",
    "schedule=step": "schedule.every=1",
    "task=next_token": TEXT,
    "task=simclr": CONTRASTIVE,
    "task=simsiam": f"{CONTRASTIVE} task.predictor=4",
    "task=text_detection": RENDERED,
    "task.neighbours": "task.neighbours=1 data.test_fraction=0.5 model.hidden=[32]",
    "partition.min_size": "partition.alpha=0.1",
    "eval.finetune.epochs": "local.lr=1",
    "algorithm.server_optimizer": "algorithm.server_weight_decay=0.1",
    "data.shape": "data.normalize=true",
    "partition.capped": "partition.clients=2",
    "task.bank": "data.test_fraction=0.5",
}
# Where one more, half as much or the next option wouldn't do.
VALUES = {
    "clients_per_round": 2, "init_weights": "first.safetensors", "device": "cuda", "device_list": "[0]",
    "engine": "serial", "pack_size": 1, "capture": "true", "callbacks": "{count:{_target_:methods.Counter}}",
    "checkpoint.every": 1, "early_stop.metric": "val/loss", "eval.metrics": "[f1]", "eval.finetune.lr": 0.1,
    "local.steps": 1, "local.clip": 0.01, "system.deadline": 0.05, "system.trace": "trace.csv", "schedule.rounds": 7,
    "system.stragglers": 0.5, "system.client_dropout": 0.5, "probe.augment": "flip", "data.augment": "mixup",
    "algorithm._target_": "methods.OwnStep", "algorithm.head": "body", "algorithm.cut": "head", "algorithm.buffer": 3,
    "algorithm.personal_epochs": 2, "algorithm.server_target": "nets.Plain", "aggregator.byzantine": 1,
    "aggregator.keep": 2, "attack.fraction": 0.5, "compression.bucket": 4, "privacy.epsilon": 1,
    "precision.loss_scale": 2, "schedule.floor": 0.01, "task.loss": "torch.nn.functional.multi_margin_loss",
    "task.class_weights": "[1,2,3]", "task.head": "none", "task.augment": "[flip]", "task.neighbours": 20,
    "task.bank": 2, "data.split_by": "a",
    "task._target_": "a.B", "selection._target_": "a.B", "selection.candidates": 1, "algorithm.widths": "[1,0.7]",
    "algorithm.topology": "complete", "algorithm.edge_chance": 1,
    **{f"{group}._target_": "a.B" for group in ("aggregator", "attack", "compression", "server", "partition")},
    "aggregator.mixing": 2, "aggregator.bucketing": 2, "aggregator.smoothing": 1, "aggregator.steps": 7,
    "attack.z": 1, "attack.scale": 3, "attack.rounds": "[2]", "privacy.quantile": 0.5, "privacy.count_noise": 1,
    "model.hidden": 3, "model.depth": 16, "model.pretrained": "nowhere.safetensors", "model._target_": "nets.Normed",
    "partition.seed": 5, "partition.unseen": "[1]", "partition.min_size": 8, "partition.samples": 4,
    "partition.test_samples": 5, "partition.path": "elsewhere", "data.path": "elsewhere", "data._target_": "a.B",
    "data.label": "site", "data.client": "site", "data.features": "[a]", "data.ignore": "a", "data.categorical": "site",
    "data.numeric": "kind", "data.group": "site", "data.split": "site", "data.positive": 1,
    "data.size": 4, "data.channels": 1, "data.text": "kind", "data.tokenizer": "./nowhere", "data.shape": "[2,3]",
    "data.test": "{seed:1}", "data.height": 80, "data.width": 80, "data.short_side": 48, "data.long_side": 64,
    "model.projection": 4, "data.unlabelled": 1, "task.ignore_label": "none",
    "sweep.parallel": 2, "data.decimal": "comma", "data.by": "file",
    "data.classes": "[0,1,2,3]",
    "data.categories": "{site:[other]}", "data.scaling": "{a:[3,2]}",
    "algorithm.ranks": "[1,2]", "model.revision": "other", "model.lora.rank": 2, "model.lora.alpha": 3,
    "model.lora.targets": "[q_proj]", "model.packing": "false", "data.prompt": "completion", "data.response": "prompt",
    "early_stop.target": 0.1, "data.resplit": 0.5, "aggregator.levels": 99, "aggregator.clip": 1e-3,
    "data.collate": f"{__name__}.doubled", "data.subset": "other",
    "data.ids": "site", "data.window": 2, "data.rotations": "[0,30]", "partition.held_out": 1, "stream.column": "a",
    "stream.window": 1, "stream.pairs": "[[1,2]]", "stream._target_": "c.D", "aggregator.bits": 8,
    "aggregator.neighbours": 3, "privacy.min_separation": 1, "privacy.max_participations": 1, "algorithm.width": 2,
    "data.header": "false", "data.length": 5, "data.scenes": 9, "compression.fraction": 0.5,
}  # fmt: skip


class Squares(Task):
    def loss(self, output, y):
        return output.square().mean(1)


class First(Selection):
    def select(self, fed, count, context):
        return fed.online()[:count]


def doubled(samples):
    return 2 * torch.stack(samples)


def arrays(seed=0):
    found = clients_of([48], seed=seed)
    return found["x"], found["y"]


def keys_of(kind, prefix=""):
    hints = typing.get_type_hints(kind)
    for name in (field.name for field in settings_of(kind) if field.name not in ("name", "arguments")):
        if not prefix and name in GROUPS:
            continue
        yield from (
            keys_of(hints[name], f"{prefix}{name}.") if is_dataclass(hints[name]) else [(prefix + name, hints[name])]
        )


def every_key():
    """With the choice that has it and its type. A key that several choices inherit is tried on the first."""
    found = {key: ("", key, hint) for key, hint in keys_of(Config)}
    for group, options in GROUPS.items():
        for name, kind in options.items():
            for key, hint in keys_of(kind, f"{group}."):
                owner = next(each for each in kind.__mro__ if key.split(".")[1] in inspect.get_annotations(each))
                found.setdefault((owner, key), (f"{group}={name}", key, hint))
    return list(found.values())


def another(key, hint, value):
    if (key, value) == ("algorithm.threshold", 0.1):  # FedALA's, which ends its passes.
        return 99
    if key in VALUES and not (key == "model.hidden" and isinstance(value, list)):
        return VALUES[key]
    if isinstance(value, list):
        return f"[{value[0] + 1}]"
    if typing.get_origin(hint) is typing.Literal:
        return [option for option in typing.get_args(hint) if option != value][-1]
    return (
        str(not value).lower()
        if isinstance(value, bool)
        else value + 1
        if isinstance(value, int)
        else value / 2 or 0.25
    )


@pytest.fixture(scope="module")
def outcome_of(tmp_path_factory):
    """Runs overrides once, beside a small file for each source. Gives the status, the output and the results."""
    folder, numbers, known, rng = tmp_path_factory.mktemp("keys"), itertools.count(), {}, np.random.default_rng(0)
    x, y = arrays()
    shutil.copytree(language_models.published("llama", tmp_path_factory.mktemp("llama")), folder / "llama")
    np.savez(folder / "flat", x=x, y=y)
    np.savez(folder / "pictures", x=rng.random((60, 3, 8, 8), np.float32), y=np.arange(60) % 3)
    weights = {"body.1.weight": (4, 6), "body.1.bias": (4,), "head.weight": (3, 4), "head.bias": (3,)}
    safetensors.torch.save_file(
        {name: torch.ones(shape) for name, shape in weights.items()}, folder / "first.safetensors"
    )
    rows = "".join(
        f"{a:.2f},{b:.2f},{'pqr'[kind]},{k % 8}\n" for k, ((a, b, *_), kind) in enumerate(zip(x, y, strict=True))
    )
    users = {name: {"x": x[k::2].tolist(), "y": y[k::2].tolist()} for k, name in enumerate("uv")}
    texts = {
        "table/rows.csv": f"a,b,kind,site\n{rows}",
        "chats.jsonl": "\n".join(map(json.dumps, language_models.samples())),
        "pairs.jsonl": "\n".join(json.dumps({"prompt": f"q{k}", "chosen": "yes", "rejected": "no"}) for k in range(20)),
        "trace.csv": "client,speed\n0,1\n1,2\n2,3\n3,4\n",
        "play.txt": "".join(f"{who}:\n{'to be or not, ' * 3}{who.lower()}\n\n" for who in ("Anna", "Bert") * 3),
        "leaf.json": str({"users": ["u", "v"], "num_samples": [24, 24], "user_data": users}).replace("'", '"'),
        **{f"scenes/gt_img_{k}.txt": '8, 8, 60, 30, "word"\n' for k in range(6)},
    }
    pictures = [f"scenes/img_{k}.png" for k in range(6)] + [f"classes/{k % 2}/{k}.png" for k in range(20)]
    for name in (*texts, *pictures):
        (file := folder / name).parent.mkdir(exist_ok=True, parents=True)
        size = (64, 96, 3) if name.startswith("scenes") else (8, 8, 3)
        file.write_text(texts[name]) if name in texts else Image.fromarray(
            rng.integers(255, size=size, dtype="u1")
        ).save(file)

    def outcome_of(overrides):
        if overrides not in known:
            path, output = folder / f"run{next(numbers)}", io.StringIO()
            with (
                pytest.MonkeyPatch.context() as patch,
                contextlib.redirect_stdout(output),
                contextlib.redirect_stderr(output),
            ):
                patch.chdir(folder)
                status = main([*overrides.split(), "nprocs=1", f"run_dir={path}"])
            files = sorted(each.name for pattern in ("*", "checkpoints/*") for each in path.glob(pattern))
            run = Run(path)
            results = status or (run.outcome, files, run.summary["engine"], run.summary["pack_size"])
            known[overrides] = status, output.getvalue(), results
        return known[overrides]

    return outcome_of


def context_of(choice, key):
    """COMMON's keys are left out where the context chooses an option that lacks them."""
    needed = (CONTEXTS.get(each, "") for each in (choice.partition("=")[0], choice, key))
    words = " ".join([choice, *needed]).split()
    chosen = dict(word.split("=", 1) for word in ["partition=iid", "model=mlp", "data=npz", *words])
    owners = {"data.path": chosen["data"] == "npz", "model.hidden": chosen["model"] == "mlp"}
    owners["partition.clients"] = chosen["partition"] not in ("natural", "file")
    common = [word for word in COMMON.split() if owners.get(word.partition("=")[0], True)]
    return " ".join(
        common + [word for word in words if not word.startswith("data.path=pictures") or owners["data.path"]]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("choice", "key", "hint"),
    [pytest.param(*each, id=" ".join(each[:2])) for each in every_key() if each[1] not in RIGHTLY_IDLE],
)
def test_every_key_acts_or_is_refused_or_warned_about(outcome_of, choice, key, hint):
    context = context_of(choice, key)
    value = dict(flattened(to_dict(configure(context.split())["job"]))).get(key)
    status, output, results = outcome_of(f"{context} {key}={another(key, hint, value)}")
    if status:
        assert status == 2, output
        # Only what needs a download or another device may be refused whatever the key is.
        assert (
            choice in ("data=mnist", "data=cifar10", "partition=file", "precision=apex", "stream=custom")
            or not outcome_of(context)[0]
        )
    elif not any(key in line for line in output.splitlines() if line.startswith("warning")):
        assert results != outcome_of(context)[2]


def test_the_keys_that_may_be_idle_exist():
    assert RIGHTLY_IDLE.keys() <= {key for _, key, _ in every_key()}


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        ("local.steps=2 local.epochs=3", "local.epochs has no effect, since local.steps takes its place"),
        ("algorithm=fedprox local.batch_size=99", "algorithm=fedprox has no effect, since each client takes one step"),
        ("local.momentum=0.9 local.steps=1", "local.momentum has no effect"),
        ("algorithm=scaffold system.stragglers=0.5 local.steps=1", "system.stragglers has no effect"),
        (
            "algorithm=fedbuff algorithm.staleness=1 aggregator=fltrust data.server_fraction=0.2",
            "algorithm.staleness has no effect",
        ),
        ("schedule=step", "schedule=step has no effect, since the run ends before"),
        ("algorithm=fedbuff aggregator.weighting=uniform", "aggregator.weighting has no effect"),
        ("system.trace=trace.csv system.speed=5", "system.speed has no effect, since system.trace gives the speed"),
        ("algorithm=centralized local.steps=2 system.speed=1", "local.steps and system.speed have no effect"),
        ("data.test_fraction=0 eval.finetune.epochs=1", "there is no test or validation data"),
        ("algorithm=fedprox local.momentum=0.9 system.stragglers=0.5 data.augment=mixup data.mixup_alpha=1", None),
        ("algorithm=ditto local.momentum=0.9 local.nesterov=true local.steps=1", None),
    ],
)
def test_a_setting_that_needs_another_says_so(outcome_of, overrides, warning):
    status, output, _ = outcome_of(f"{COMMON} {overrides}")
    found = {line for line in output.splitlines() if line.startswith("warning")}
    assert (status, [warning in line for line in found]) == (0, [True] if warning else [])


@pytest.mark.parametrize("body", ["defaults:\n  - override /partition: iid\n", "partition:\n  clients: 100\n"])
def test_a_presets_partition_holds_for_data_with_clients(tmp_path, capsys, body):
    (tmp_path / "experiment").mkdir()
    presets = {"pooled": body, "including": "defaults:\n  - pooled\n  - _self_\n", "open": "rounds: 3\n"}
    for name, text in presets.items():
        (tmp_path / f"experiment/{name}.yaml").write_text(f"# @package _global_\n{text}")
    (tmp_path / "a.csv").write_text("site,x,y\n" + "".join(f"s{k % 3},{np.sin(k)},{k % 2}\n" for k in range(200)))
    table = f"data=csv data.path={tmp_path}/a.csv data.label=y data.client=site rounds=0 nprocs=1".split()
    for name, partition in (("pooled", "iid"), ("including", "iid"), ("open", "natural")):
        assert main([f"--config-dir={tmp_path}", f"+experiment={name}", *table, f"run_dir={tmp_path / name}"]) == 0
        assert f"clients ({partition})" in capsys.readouterr().out
