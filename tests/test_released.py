"""What the released manual shows, and so what users' code, commands and configs rely on."""

import configparser
import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from conftest import clients_of, config_of, rounds_of

import simulator
from simulator.cli.main import main
from simulator.config import catalog
from simulator.config.config import to_dict
from simulator.reports.reading import flattened

TESTS = Path(__file__).parent
RELEASED = yaml.safe_load((TESTS / "fixtures/released.yaml").read_text())
# The changelog tells of each.
NEW_DEFAULTS = {
    "data=huggingface": {"length": None},
    "aggregator=centered_clipping": {"radius": "auto"},
    "aggregator=geometric_median": {"iterations": 1000},
}


def assert_still_takes(function, released):
    """Every call that fits the signature of `released` must fit `function`, and mean the same."""
    old, new = (inspect.signature(each).parameters for each in (released, function))
    for place, (name, parameter) in enumerate(old.items()):
        if parameter.kind is parameter.VAR_KEYWORD:
            assert any(each.kind is each.VAR_KEYWORD for each in new.values())
            continue
        assert name in new
        assert new[name].kind in (parameter.kind, parameter.POSITIONAL_OR_KEYWORD), name
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            assert list(new).index(name) == place, name
        if parameter.default is ...:
            assert new[name].default is not parameter.empty, name
        elif parameter.default is not parameter.empty:
            assert new[name].default == parameter.default, name
    for name in new.keys() - old.keys():
        is_variadic = new[name].kind in (new[name].VAR_POSITIONAL, new[name].VAR_KEYWORD)
        assert is_variadic or new[name].default is not new[name].empty, f"{name} is new, so it needs a default"


def assert_has(thing, names):
    assert [name for name in names.split() if not hasattr(thing, name)] == []


def test_the_imports():
    names = "Algorithm Callback ConfigError Gather Mean Models Result RunError Sum Update run"
    assert set(names.split()) <= set(simulator.__all__)
    assert_has(simulator, f"{names} __version__")
    assert issubclass(simulator.ConfigError, simulator.RunError)


def test_running():
    assert_still_takes(
        simulator.run,
        lambda overrides=(), *, model=None, data=None, algorithm=None, loss=None, metrics=None, callbacks=(), config_dir=None: 0,  # noqa: E501
    )  # fmt: skip
    assert {"model", "metrics", "summary", "run_dir"} <= inspect.signature(simulator.Result).parameters.keys()
    callback = simulator.Callback()
    assert_still_takes(callback.on_start, lambda config, run_dir: 0)
    assert_still_takes(callback.on_round, lambda metrics: 0)
    assert_still_takes(callback.on_end, lambda summary: 0)


def test_what_an_algorithm_may_override():
    """A rename would silently drop a subclass's override."""
    algorithm = simulator.Algorithm
    assert algorithm.__abstractmethods__ == {"round"}
    assert_still_takes(algorithm.round, lambda self, fed, state: 0)
    assert_still_takes(algorithm.init, lambda self, fed, model: 0)
    assert_still_takes(algorithm.models, lambda self, fed, state: 0)
    assert_still_takes(algorithm.fitted, lambda self, context: 0)
    assert_has(algorithm, "partial_work has_server_step refuses has_own_loss is_personal task")


class Refusing(simulator.Algorithm):
    def __init__(self, part):
        object.__setattr__(self, "refuses", {part: "says so"})

    def round(self, fed, state):
        return state


@pytest.mark.parametrize(
    ("part", "setting"),
    [
        ("server", "server=adam"),
        ("weighting", "aggregator.weighting=uniform"),
        ("aggregator", "aggregator=median"),
        ("privacy", "privacy=gaussian privacy.noise_multiplier=1"),
        ("compression", "compression=topk"),
        ("attack", "attack=sign_flip"),
        ("label_flip", "attack=label_flip"),
        ("absence", "system.client_dropout=0.1"),
        ("deadline", "system.deadline=1"),
        ("over_selection", "system.over_selection=0.1 clients_per_round=10"),
    ],
)
def test_the_keys_of_refuses(part, setting):
    with pytest.raises(simulator.ConfigError, match="which says so"):
        next(rounds_of(f"algorithm=custom algorithm._target_=test_released.Refusing +algorithm.part={part} {setting}"))


def test_the_values():
    for message in (simulator.Mean, simulator.Sum, simulator.Gather, simulator.Update):
        assert_still_takes(message, lambda value, counted=True: 0)
    assert_still_takes(
        simulator.Models, lambda shared, personal=None, global_model="shared", scores=None, server=None: 0
    )


def test_what_a_round_is_given(npz):
    fed, _, state = next(rounds_of(f"{npz(**clients_of([4, 4]))} engine=serial pack_size=2"))
    fed.begin(1)
    assert_still_takes(fed.sample, lambda: 0)
    assert_still_takes(fed.exchange, lambda cohort, work: 0)
    assert_still_takes(fed.step, lambda state, update: 0)
    assert_has(fed, "round lr device")
    assert set(fed.trainer.layout.parameters) == set(state["model"])
    fed.metrics |= {"my/metric": 1}
    assert fed.metrics["my/metric"] == 1
    packs, batches = [], []

    def loss(module, batch):
        batches.append(batch)
        return batch.loss(module(batch.x))

    def work(pack):
        packs.append(pack)
        return {"update": simulator.Update(pack.update(state["model"], loss=loss))}

    cohort = fed.sample()
    assert cohort.clients.tolist() == [0, 1]
    assert fed.step(state, fed.exchange(cohort, work)["update"])["model"].keys() == state["model"].keys()
    assert_has(batches[0], "x y")
    assert_still_takes(batches[0].loss, lambda output: 0)

    def fit(
        weights, *, loss=..., only=None, proximal=0.0, anchor=None, correct=None, epochs=None, lr=None,
        optimizer=None, reported=True,
    ): ...  # fmt: skip

    (pack,) = packs
    assert_has(pack, "clients sizes steps places")
    assert_still_takes(pack.fit, fit)
    assert_still_takes(pack.update, lambda weights, **how: 0)
    assert_still_takes(pack.apply, lambda measure, weights, split="train": 0)
    assert_still_takes(pack.count, lambda up=0, down=0: 0)
    assert_still_takes(pack.state.get, lambda name, default: 0)
    assert_still_takes(pack.state.set, lambda name, value: 0)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], "eval probe detect repeat data report list doctor study"),
        ([], "-m --multirun -c --cfg -cd --config-dir -cn --config-name -i --info --out --version"),
        (["report"], "--out --metric --target --lower --select --over"),
    ],
)
def test_the_commands_and_their_options(capsys, words, expected):
    with pytest.raises(SystemExit, match="0"):
        main([*words, "--help"])
    assert set(expected.split()) <= set(capsys.readouterr().out.replace(",", " ").split())


def test_hydras_way_to_print_a_config(capsys):
    assert main(["--cfg", "job", "--resolve"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["algorithm"] == {"name": "fedavg"}


def test_the_entry_point_and_the_extras():
    setup = configparser.ConfigParser()
    setup.read(TESTS.parent / "setup.cfg")
    assert "fedstack = simulator.cli.main:main" in setup["options.entry_points"]["console_scripts"].splitlines()
    assert {"huggingface", "lora"} <= set(setup["options.extras_require"])


def test_help_needs_no_torch_and_importing_leaves_the_environment_alone():
    script = """
import contextlib, os, sys
before = dict(os.environ)
from simulator.cli.main import main
with contextlib.suppress(SystemExit):
    main(["--help"])
assert "torch" not in sys.modules
import simulator.cli.launchers
assert dict(os.environ) == before
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "| fedprox |" in printed


def test_a_plain_run_imports_neither_sympy_nor_torchs_compiler(tmp_path):
    """Each takes as long as many rounds."""
    script = f"""
import sys
from simulator.cli.main import main
assert main(["rounds=1", "nprocs=1", "device=cpu", "run_dir={tmp_path}/run"]) == 0
print([name for name in ("sympy", "torch._dynamo") if name in sys.modules])
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.endswith("[]\n")


def changed(released, found):
    found = dict(flattened(found))
    return {key: found.get(key, "gone") for key, value in flattened(released) if found.get(key, "gone") != value}


def test_the_presets_and_the_defaults():
    assert set(RELEASED["presets"]) <= set(catalog.options("experiment"))
    assert changed(RELEASED["defaults"], to_dict(config_of())) == {"partition": "auto"}


@pytest.mark.parametrize("group", RELEASED["groups"])
def test_the_options_of_a_group_and_their_defaults(group):
    for name, released in RELEASED["groups"][group].items():
        found = yaml.safe_load(catalog.file_of(group, name).read_text())
        assert (found["name"], changed(released, found)) == (name, NEW_DEFAULTS.get(f"{group}={name}", {}))


def test_the_run_folder(run):
    result = run("algorithm=ditto rounds=1 partition.clients=2 data.normalize=true data.val_fraction=0.1")
    files = {str(path.relative_to(result.path)) for path in result.path.rglob("*")}
    assert set(RELEASED["run"]["files"]) <= files
    assert result.summary["format"] == 1
    assert set(RELEASED["run"]["summary"]) <= result.summary.keys()
    assert set(RELEASED["run"]["metrics"]) <= result.metrics[0].keys()
