import contextlib
import copy
import functools
import gc
import itertools
import json
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import cases
import language_models
import made_up
import numpy as np
import pretend_gpu
import pretend_streams
import pytest
import safetensors.torch
import torch
import yaml
from hypothesis import settings
from unsynced import UnsyncedRanks, skip_syncs

from simulator.cli.commands import train
from simulator.cli.launchers import Spawning
from simulator.cli.main import configure
from simulator.components.updates import Updates
from simulator.config import backend, catalog
from simulator.config.config import GROUPS
from simulator.data.federated import FederatedData
from simulator.data.sources.download import PublicData
from simulator.federation.update_store import UpdateStore
from simulator.job.data import read_source, split
from simulator.job.prepare import prepare
from simulator.job.runner import Runner
from simulator.notes import Notes
from simulator.population.clock import Clock
from simulator.population.sampling import Sampler
from simulator.reports import figures, page
from simulator.runtime.group import Group

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@dataclass
class Run:
    """A run folder, read as a user would."""

    path: Path

    @property
    def model_bytes(self):
        return (self.path / "model.safetensors").read_bytes()

    @property
    def weights(self):
        return safetensors.torch.load(self.model_bytes)

    @property
    def personal(self):
        """Each client's own weights, by the name of its file."""
        return {file.stem: safetensors.torch.load_file(file) for file in sorted(self.path.glob("clients/*"))}

    @property
    def metrics(self):
        lines = (self.path / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line, parse_constant=pytest.fail) for line in lines]

    @property
    def summary(self):
        return json.loads((self.path / "summary.json").read_text())

    @property
    def config(self):
        return yaml.safe_load((self.path / "config.yaml").read_text())

    @property
    def log(self):
        return (self.path / "run.log").read_text()

    @property
    def outcome(self):
        """All that must have the same bits wherever and however the run went."""
        timeless = [{k: v for k, v in row.items() if k != "elapsed" and "time/" not in k} for row in self.metrics]
        files = [*self.path.glob("model.safetensors"), *sorted(self.path.glob("clients/*"))]
        assert files
        return {file.name: file.read_bytes() for file in files}, timeless, (self.path / "clients.csv").read_text()


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """Nothing is written to the user's caches."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDSTACK_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hub")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield


@pytest.fixture(scope="session", autouse=True)
def only_local_downloads():
    download = PublicData.download

    def checked(reader, url, md5):
        assert url.startswith("http://127.0.0.1:"), f"a test would download {url}"
        return download(reader, url, md5)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PublicData, "download", checked)
        yield


@pytest.fixture
def made_up_downloads(tmp_path, monkeypatch):
    folder = made_up.published_sets(tmp_path / "downloads")
    monkeypatch.setattr(PublicData, "download", lambda _, url, md5: folder / url.rpartition("/")[2])


@pytest.fixture(scope="session", autouse=True)
def quicker_start_ups():
    """Thousands of runs would each parse the same overrides and files, and sweep the imported modules for garbage."""
    parse, load, built_in = functools.cache(backend.parse), backend.load, functools.cache(backend.load)

    def load_once(file):
        return copy.deepcopy(built_in(file)) if file.is_relative_to(catalog.CONF) else load(file)

    gc.freeze()
    skip_syncs()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "parse", parse)
        patch.setattr(backend, "load", load_once)
        patch.setattr(page, "drawn", lambda *_: b"<svg/>")
        yield


@pytest.fixture
def with_charts(monkeypatch):
    """Other tests' pages have none, since drawing them takes longer than a small run."""
    monkeypatch.setattr(page, "drawn", figures.drawn)


@pytest.fixture(scope="session")
def ranks():
    """One group of real processes for each size, shared by all tests."""
    with contextlib.ExitStack() as stack:
        yield {size: stack.enter_context(UnsyncedRanks()) for size in (1, 2, 3)}


def runner(ranks, parent):
    numbers = itertools.count()

    def run(*overrides, nprocs=1, folder=None):
        path = folder or parent / f"run{next(numbers)}"
        arguments = ["device=cpu", *" ".join(overrides).split(), f"nprocs={nprocs}", f"run_dir={path}"]
        train(Spawning(ranks[nprocs]), *configure(arguments).values())
        return Run(path)

    return run


@pytest.fixture
def run(ranks, tmp_path):
    """Run overrides, given as one or more strings, as the command would."""
    return runner(ranks, tmp_path)


@pytest.fixture(scope="session")
def shared_run(ranks, tmp_path_factory):
    """Like `run`, but tests that give the same strings share one run. So change nothing in it, and patch nothing."""
    return functools.cache(runner(ranks, tmp_path_factory.mktemp("shared")))


@pytest.fixture(scope="session")
def few_digits(tmp_path_factory):
    """Overrides like `cases.DIGITS` with a fifth of the data, for tests that compare bits and so need no tolerance."""
    samples, path = config_of().data.read().splits["train"], tmp_path_factory.mktemp("digits") / "few.npz"
    np.savez(path, x=samples.x[:360], y=samples.y[:360])
    return f"{cases.DIGITS} data=npz data.path={path} partition.clients=14 clients_per_round=9"


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """The folder of a tiny language model, by its kind."""
    return functools.partial(language_models.published, parent=tmp_path_factory.mktemp("published"))


@pytest.fixture
def npz(tmp_path):
    """Save arrays, and give the overrides that read them."""
    numbers = itertools.count()

    def npz(**arrays):
        path = tmp_path / f"data{next(numbers)}.npz"
        np.savez(path, **arrays)
        return f"data=npz data.path={path} data.test_fraction=0" + " partition=natural" * ("client" in arrays)

    return npz


def contents(path):
    return {
        str(file): (file.stat().st_mtime_ns, file.is_file() and file.read_bytes()) for file in [path, *path.rglob("*")]
    }


def config_of(overrides=""):
    return configure(overrides.split())["job"]


NO_NOTES = SimpleNamespace(info=pytest.fail, warn=pytest.fail)
"""In place of `Notes`, where there must be nothing to say."""


def data_of(*overrides):
    """The split data, and the lines for the log."""
    notes = Notes()
    config, source = read_source(configure(list(overrides))["job"], notes)
    return split(config, source, notes), "\n".join(notes)


def rounds_of(overrides):
    """The federation, the algorithm and its state: before the first round, and then after each."""
    runner = Runner(prepare(config_of(f"device=cpu {overrides}")), Group())
    for number in itertools.count(1):
        yield runner.fed, runner.algorithm, runner.state
        with runner.round(number):
            pass


def sampler_of(clients, wanted, poisson=False, **system):
    """For clients of one sample each."""
    numbers = np.arange(clients)
    data = FederatedData(numbers, numbers, numbers, np.arange(clients + 1), {}, numbers, numbers, None)
    return Sampler(Clock(replace(default_system(), **system), 0, None), data, wanted, poisson)


@functools.cache
def default_system():
    return config_of("system.partial_work=keep").system


SLOPE = "model=custom model._target_=nets.Slope local.shuffle=false local.batch_size=1 local.lr=1"


BOWL = "model=custom model._target_=nets.Bowl task.loss=nets.second local.shuffle=false local.lr=1"
engines = pytest.mark.parametrize("engine", ["engine=stacked pack_size=2", "engine=serial"])


def after(rounds, overrides):
    """The federation and the server's state."""
    fed, _, state = next(itertools.islice(rounds_of(overrides), rounds, None))
    return fed, state


def kept(fed, name):
    """What each client that has trained keeps under a name, of a model whose parameters are a and b."""
    records = {client: safetensors.torch.load(record) for client, record in fed.clients.changed_since(0)}
    return {client: [own[f"{name}/{key}"].item() for key in "ab"] for client, own in sorted(records.items())}


def slopes(npz, x, client):
    """For SLOPE, where a sample's gradient is its own two features."""
    return npz(x=np.array(x, np.float32), y=np.zeros(len(x), int), client=client)


def position(result):
    """Of a run's model, or of a server's state."""
    weights = result.weights if isinstance(result, Run) else result["model"]
    return [weights["a"].item(), weights["b"].item()]


def path_of(overrides, rounds):
    """Where SLOPE's model stands after each round."""
    return np.array([position(state) for _, _, state in itertools.islice(rounds_of(overrides), 1, rounds + 1)])


def clients_of(sizes, shape=(6,), classes=3, seed=0):
    """Arrays for an npz file with clients of these sizes, whose rows are interleaved."""
    rng = np.random.default_rng(seed)
    client = rng.permutation(np.arange(len(sizes)).repeat(sizes))
    x = rng.normal(size=(len(client), *shape)).astype(np.float32)
    return {"x": x, "y": rng.permutation(len(client)) % classes, "client": client}


def updates_of(rows, rng=None, on_server=None):
    """As a part gets them, after they have arrived in three packs, in any order."""
    rows, store = np.array(rows, np.float32).reshape(len(rows), -1), UpdateStore(Group())
    for places in np.array_split((rng or np.random.default_rng(0)).permutation(len(rows)), min(len(rows), 3)):
        store.add(places, places + 1, rows[places])
    places, steps, blocks = store.shared(rows.shape[1])
    return Updates(blocks, {"w": torch.Size(rows.shape[1:])}, places, 10 * steps, steps, 0, on_server)


STATEFUL = "algorithm=custom algorithm._target_=methods.Remembering state_memory=0.02"


# Between them, every part that acts on updates or on the cohort.
COMPONENTS = [
    "algorithm=scaffold server=adam compression=qsgd system.speed_spread=1 system.deadline=0.5",
    "algorithm=fedbuff aggregator=median compression=topk compression.fraction=0.5 attack=sign_flip",
    "algorithm=moon server=yogi privacy=gaussian privacy.noise_multiplier=0.1 attack=label_flip attack.fraction=0.25 "
    "data.public=true",
]


def some(algorithm):
    """Overrides that run an algorithm quickly on digits, and with every part that it has."""
    if algorithm == "custom":
        return f"{STATEFUL} server.momentum=0.5"
    more = {"fedgkt": "algorithm.server_blocks=1 algorithm.server_lr=1e-4", "fedrep": "algorithm.head_epochs=1"}
    more |= {"feddct": "algorithm.split=2", "fedbn": custom("Normed +model.inputs=64 +model.classes=10")}
    # BatchNorm on a last batch of two has huge gradients, which would magnify rounding.
    projector = "task.width=16 probe.epochs=0 local.clip=0.02"
    more |= {"simclr": projector, "fedgc": projector, "simsiam": f"{projector} task.predictor=8 task.layers=2"}
    more |= {"fedbuff": "algorithm.buffer=5 system.speed_spread=1"}
    more |= dict.fromkeys(cases.WITH_ADAPTERS, custom("Adapted +model.inputs=64 +model.classes=10"))
    more |= {name: f"{more[name]} algorithm.ranks=[1,2]" for name in ("hetlora", "flora", "flexlora")}
    more |= {"heterofl": "algorithm.widths=[1,0.5] algorithm.redraw=true"}
    more |= {"feddf": "data.server_fraction=0.2 algorithm.server_steps=2 algorithm.server_lr=1e-4"}
    more |= {
        "pfedme": "algorithm.personal_steps=2",
        "fedala": "algorithm.threshold=10",
        "pseudo_label": "partition.unlabelled=0.4 algorithm.threshold=0.12 algorithm.warmup=1",
        "vertical": "algorithm.width=8",
        "ifca": "algorithm.clusters=2",
        "hierarchical": "algorithm.edges=3",
    }
    takes_server = (
        GROUPS["algorithm"][algorithm].has_server_step and "server" not in GROUPS["algorithm"][algorithm].refuses
    )
    return f"algorithm={algorithm} {more.get(algorithm, '')}" + " server.momentum=0.5" * takes_server


def custom(name):
    return f"model=custom model._target_=nets.{name}"


@pytest.fixture
def on_gpu(run, ranks):
    """Like `run`, on the pretend GPU."""

    def on_gpu(*overrides, nprocs=1, fault=None, **where):
        def install(is_wanted):
            pretend_gpu.install(is_wanted)
            ranks[nprocs].submit(nprocs, pretend_gpu.install, is_wanted)()

        install(True)
        pretend_streams.state.fault = fault
        try:
            return run(*overrides, nprocs=nprocs, **where)
        finally:
            install(False)

    return on_gpu


def pytest_collection_modifyitems(items):
    """Installing takes over a minute. Started last, it would leave the other worker idle."""
    items.sort(key=lambda item: item.path.name != "test_install.py")
