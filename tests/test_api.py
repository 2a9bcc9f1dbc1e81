"""`simulator.run`, callbacks, early stopping, a user's config folder, and the examples."""

import json
import pickle
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import nets
import numpy as np
import pytest
import safetensors.torch
import torch
from conftest import Run, clients_of
from sweeping import SMALL, mishaps

import simulator
from simulator.cli.main import main
from simulator.runs.callbacks import CallbackFailed

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """An empty folder, and then the examples."""
    shutil.copytree(ROOT / "examples", tmp_path / "work")
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_the_public_names_are_documented():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    for name in simulator.__all__:
        assert getattr(simulator, name).__doc__
        assert f"`{name}" in manual or f"`simulator.{name}" in manual


class Watcher(simulator.Callback):
    def __init__(self):
        self.seen = []

    def on_start(self, config, run_dir):
        self.seen.append((config["rounds"], run_dir.name))

    def on_round(self, metrics):
        self.seen.append(metrics.pop("round"))

    def on_end(self, summary):
        self.seen.append(summary["status"])


def test_arrays_may_come_as_a_list_or_by_split():
    x, y = clients_of([9])["x"], clients_of([9])["y"]
    forms = {"x": x, "y": y, "x_test": -x[:4], "y_test": y[:4]}, {"train": [x, y], "test": (-x[:4], y[:4])}
    one, other = (simulator.run("rounds=1 partition.clients=2", data=data).summary for data in forms)
    assert (one["test/loss"], one["source_hash"]) == (other["test/loss"], other["source_hash"])


def test_a_run_keeps_the_callers_settings_of_determinism(npz, monkeypatch):
    """Also a precision that was set in torch's newer way, after which it refuses to tell `allow_tf32`."""
    cudnn = torch.backends.cudnn
    cudnn.conv.fp32_precision = "ieee"
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        simulator.run(f"{npz(**clients_of([4, 4]))} device=cpu rounds=1 deterministic=false")
        assert torch.are_deterministic_algorithms_enabled() and torch.is_deterministic_algorithms_warn_only_enabled()
        assert torch.utils.deterministic.fill_uninitialized_memory
        assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == ("ieee", "tf32")
    finally:
        torch.use_deterministic_algorithms(False)
        cudnn.allow_tf32 = True


def test_live_objects_give_what_the_command_does_and_are_left_alone(run, npz, tmp_path):
    arrays, model, watcher = clients_of([9, 14, 6]), nets.Plain(), Watcher()
    before, state = {name: w.clone() for name, w in model.state_dict().items()}, torch.get_rng_state()
    extras = {
        "metrics": {"count": lambda outputs, y: len(y)},
        "callbacks": [watcher],
        "loss": torch.nn.CrossEntropyLoss(),
    }
    result = simulator.run(
        "partition=natural rounds=3 device=cpu run_dir=a", model=model, data=tuple(arrays.values()), **extras
    )
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(state, torch.get_rng_state())
    assert watcher.seen == [(3, "a"), 1, 2, 3, "finished"]
    assert ([row["round"] for row in result.metrics], result.summary["test/count"]) == ([1, 2, 3], 6)

    safetensors.torch.save_file(before, tmp_path / "first")
    expected = run(
        npz(**arrays),
        f"data.test_fraction=0.2 model=custom model._target_=nets.Plain rounds=3 init_weights={tmp_path / 'first'}",
    )
    assert type(result.model) is nets.Plain
    torch.testing.assert_close(dict(result.model.state_dict()), expected.weights)
    dataset = torch.utils.data.TensorDataset(*map(torch.from_numpy, arrays.values()))
    longer = simulator.run(["run_dir=a", "resume=true", "rounds=4"], model=model, data=dataset, **extras)
    assert watcher.seen[5:] == [(4, "a"), 4, "finished"]
    assert len(longer.metrics) == 4


def test_classes_of_a_notebook_run_on_several_processes():
    cell = {"__name__": "__main__"}
    exec((ROOT / "examples/ef_sign.py").read_text(), cell)
    exec("class Net(torch.nn.Linear):\n  def forward(self, x): return super().forward(x.flatten(1)), None", cell)
    model = cell["Net"](64, 10)
    one, two = (
        simulator.run(
            f"rounds=6 partition.clients=8 local.lr=0.5 device=cpu {more}", model=model, algorithm=cell["EfSign"]()
        )
        for more in ("", "nprocs=2")
    )
    assert [each.summary["world_size"] for each in (one, two)] == [1, 2]
    assert Run(one.run_dir).outcome == Run(two.run_dir).outcome
    assert two.summary["test/accuracy"] > 0.8
    assert isinstance(two.model(torch.zeros(1, 64)), tuple)


def test_errors_are_raised_and_reach_the_callbacks():
    with pytest.raises(simulator.ConfigError, match="Did you mean rounds"):
        simulator.run("round=3")
    with pytest.raises(simulator.ConfigError, match="on_round_end would never be called"):
        simulator.run(callbacks=[type("Typo", (), {"on_round_end": print})()])
    with pytest.raises(simulator.RunError, match="diverged"):
        simulator.run("local.lr=1e30 local.epochs=3", callbacks=[watcher := Watcher()])
    assert watcher.seen[-1] == "diverged"


def test_a_callbacks_exception_keeps_its_class_and_is_a_run_error_too():
    class Missing:
        def on_round(self, metrics):
            raise FileNotFoundError(2, "No such file", "notes.txt")

    with pytest.raises(FileNotFoundError) as caught:
        simulator.run(SMALL, callbacks=[Missing()])
    assert isinstance(caught.value, simulator.RunError)
    assert caught.value.filename == pickle.loads(pickle.dumps(caught.value)).filename == "notes.txt"


def test_a_callbacks_exception_stops_all_ranks_with_a_checkpoint(run, shared_run, tmp_path):
    with pytest.raises(CallbackFailed) as caught:
        run(SMALL, mishaps("raise"), nprocs=2, folder=tmp_path / "run")
    assert isinstance(caught.value.original(), ZeroDivisionError)
    resumed = run("resume=true", nprocs=2, folder=tmp_path / "run")
    assert "resuming after round 2" in resumed.log
    assert resumed.outcome == shared_run(SMALL).outcome


@pytest.mark.slow
def test_the_search_example_prunes_by_validation_data():
    assert (ROOT / "examples/search.py").read_text() in (ROOT / "docs/python.md").read_text()
    trials = runpy.run_path("search.py")["study"].trials
    runs = sorted(map(Run, Path("runs").iterdir()), key=lambda run: run.config["local"]["lr"])
    assert {trial.state.name for trial in trials} == {"COMPLETE", "PRUNED"}
    for trial, run in zip(sorted(trials, key=lambda trial: trial.params["local.lr"]), runs, strict=True):
        assert list(trial.intermediate_values.values()) == [row["val/accuracy"] for row in run.metrics]
        assert trial.value == run.metrics[-1]["val/accuracy"]
    assert min(len(run.metrics) for run in runs) < 12


@pytest.mark.parametrize("algorithm", ["fedavg", "fedper"])
def test_early_stopping_keeps_the_best_rounds_models_also_over_a_resume(run, npz, algorithm):
    common = (
        npz(**clients_of([20] * 3)),
        f"algorithm={algorithm} data.val_fraction=0.3 local.lr=0.3 schedule.rounds=99",
    )
    stopping = "early_stop.metric=val/loss early_stop.patience=3"
    result = run(*common, stopping, "rounds=99", nprocs=2)
    losses = [row["val/loss"] for row in result.metrics]
    best = int(np.argmin(losses)) + 1
    assert (result.summary["status"], result.summary["best"]["round"], len(losses)) == ("stopped_early", best, best + 3)
    assert result.outcome[::2] == run(*common, f"rounds={best}").outcome[::2]
    part = run(*common, stopping, f"rounds={best + 1}")
    for _ in range(2):
        assert run("resume=true rounds=99", folder=part.path).outcome == result.outcome
    assert run("resume=true early_stop.patience=4", folder=part.path).summary["round"] == best + 4


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("early_stop.metric=test/accuracy", "never a score on test data"),
        ("early_stop.metric=personal/accuracy", "never a score on test data"),
        ("early_stop.metric=val/loss", "there is no validation data"),
        ("early_stop.metric=val/acuracy data.val_fraction=0.2", "Did you mean val/accuracy?"),
        ("callbacks.log.level=1", "callbacks.log: needs a class"),
        ("--config-dir nowhere", "no such folder"),
    ],
)
def test_bad_settings_are_refused(capsys, overrides, message):
    assert main([*overrides.split(), "nprocs=1"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("fedprox", "rounds: 1", "fedprox.yaml: the built-in experiment fedprox would shadow it"),
        ("mine", "rounds: 1", "its first line must be `# @package _global_`"),
        ("mine", "# @package _global_\nlocal:\n  lrr: 1", "Did you mean local.lr?"),
        ("mine", "# @package _global_\nalgorithm: fedprox", "mine.yaml"),
        ("mine", "# @package _global_\nrounds: [", "mine.yaml"),
    ],
)
def test_a_faulty_experiment_file_is_named(capsys, name, text, message):
    Path(f"conf/experiment/{name}.yaml").write_text(text)
    assert main(["--config-dir", "conf", f"+experiment={name}"]) == 2
    assert message in capsys.readouterr().err


def test_a_users_own_option_of_a_group(capsys):
    Path("conf/model").mkdir()
    Path("conf/model/wide.yaml").write_text("_target_: my_nets.Net\nwidth: 9\nclasses: 10\n")
    assert main(["--config-dir", "conf", "model=wide", "model.width=7", "rounds=0", "run_dir=r"]) == 0
    assert Run(Path("r")).weights["head.weight"].shape == (10, 7)


def python(*arguments):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
def test_the_table_example_with_a_tracker():
    python("sites.py")
    assert (
        main(["--config-dir", "conf", "+experiment=sites", "callbacks.log._target_=tracker.Tracker", "run_dir=r"]) == 0
    )
    result = Run(Path("r"))
    assert (result.summary["labels"], result.config["partition"]["name"]) == (["died", "survived"], "natural")
    assert result.summary["best"]["test/auroc"] > 0.75
    assert len(Path("r/tracked.txt").read_text().splitlines()) == result.summary["round"]
    assert main(["run_dir=r", "resume=true"]) == 0


@pytest.mark.slow
def test_the_script_example_needs_no_guard():
    assert float(python("from_python.py").split("accuracy:")[1].split()[0]) > 0.9


def test_the_algorithm_example_is_its_papers_rule_and_short(run, npz):
    text = (ROOT / "examples/ef_sign.py").read_text()
    assert len(text.splitlines()) < 40
    assert text in (ROOT / "docs/your-algorithm.md").read_text()
    common = npz(**clients_of([8])), "model=linear local.shuffle=false"
    name, example = "head.weight", "algorithm=custom algorithm._target_=ef_sign.EfSign"
    start, error = run(*common, "rounds=0"), 0
    for rounds in (1, 2):
        wanted = (
            run(*common, f"rounds=1 init_weights={start.path}/model.safetensors").weights[name]
            - start.weights[name]
            + error
        )
        sent, found = wanted.sign() * wanted.abs().mean(), run(*common, example, f"rounds={rounds}")
        torch.testing.assert_close(found.weights[name], start.weights[name] + sent)
        start, error = found, wanted - sent


@pytest.mark.slow
def test_the_lora_example_trains_keeps_and_sends_only_adapters():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: k for k, word in enumerate("abcde")}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("tiny")
    torch.manual_seed(0)
    sizes = {"n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=5, initializer_range=0.2, **sizes)).save_pretrained(
        "tiny"
    )
    speeches = np.random.default_rng(0).choice(list("aaaabcde"), (3, 300))
    parts = zip(("Ann", "Bo", "Cy"), map(" ".join, speeches), strict=True)
    Path("play.txt").write_text("".join(f"{name}:\n{speech}\n\n" for name, speech in parts))
    for rounds in (0, 5):
        words = (
            f"--config-dir conf +experiment=lora model.base=tiny data.path=play.txt rounds={rounds} run_dir=r{rounds}"
        )
        assert main([*words.split(), "nprocs=1"]) == 0
    before, after = Run(Path("r0")), Run(Path("r5"))
    assert after.summary["test/loss"] < before.summary["test/loss"] - 0.05
    changed = {name for name, w in after.weights.items() if not torch.equal(w, before.weights[name])}
    assert changed == set(after.personal["Ann"]) == {name for name in after.weights if "lora_" in name}
    assert after.summary["bytes/up"] == 5 * 2 * sum(after.weights[name].nbytes for name in changed)
    assert json.loads(Path("r5/encoding.json").read_text())["tokens"] == 5
