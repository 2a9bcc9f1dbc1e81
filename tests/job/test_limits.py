"""Absurd sizes, and running out of memory. The machine is given 4 GB, so that no verdict depends on the real one."""

import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from conftest import clients_of, config_of, sampler_of

from simulator.components.rules.median import Median
from simulator.engine.stacked.trainer import StackedTrainer
from simulator.errors import ConfigError, Interrupted, RunError, as_run_error
from simulator.evaluation.evaluator import Evaluator
from simulator.job import prepare as preparing
from simulator.population.flights import run_until
from simulator.runtime import memory, signals


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    for module in (memory, preparing):
        monkeypatch.setattr(module, "host_memory", lambda: 4 * 10**9)


def prepare(overrides):
    return preparing.prepare(config_of(f"device=cpu {overrides}"))


@pytest.mark.parametrize(
    ("choice", "setting"),
    [
        ("", "local.steps=1000000000"),
        ("", "local.epochs=9000000000000000000"),
        ("", "local.accumulate=1000000000000000000"),
        ("", "eval.finetune.epochs=1000000000"),
        ("", "threads=1000000"),
        ("", "nprocs=1000000"),
        ("", "system.over_selection=1e+308"),
        ("algorithm=ditto", "algorithm.personal_epochs=1000000000"),
        ("algorithm=fedrep", "algorithm.head_epochs=1000000000"),
        ("algorithm=fedgkt", "algorithm.server_epochs=1000000000"),
        ("algorithm=fedgkt", "algorithm.server_blocks=1000000000"),
        ("algorithm=feddct", "algorithm.split=1000000000"),
        ("algorithm=simclr", "task.layers=1000000000"),
        ("algorithm=simclr", "probe.epochs=1000000000"),
        ("model=wide_resnet", "model.depth=6000000004"),
        ("model=resnet20", "model.width=1000000000000000000"),
        ("algorithm=fedbuff", "system.client_dropout=0.9999999"),
        # These are within their limits, but the order of their samples would not fit.
        ("", "local.epochs=5000000"),
        ("", "local.steps=5000000"),
        ("algorithm=ditto", "algorithm.personal_epochs=5000000"),
    ],
)
def test_an_absurd_count_is_refused_by_its_key(choice, setting):
    with pytest.raises(ConfigError) as refusal:
        prepare(f"{choice} {setting}")
    assert str(refusal.value).startswith(f"{setting}: ")


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ("model.hidden=[1000000,1000000]", "model.hidden"),
        ("model.hidden=[17000,17000]", "model.hidden"),  # The system would grant this one.
        ("model=resnet20 model.width=1000000", "model.width"),
        ("model=wide_resnet model.factor=1000000", "model.factor"),
        ("algorithm=simclr task.width=1000000", "task.width"),
    ],
)
def test_a_model_that_cannot_fit_is_refused_by_its_key(overrides, key):
    with pytest.raises(ConfigError, match=f"^ran out of memory for the model. Lower .*{key}"):
        prepare(overrides)


def test_large_counts_that_cost_nothing_are_taken():
    assert prepare("local.batch_size=1000000000 rounds=1000000000").config.rounds == 10**9
    assert prepare("local.epochs=5000000 local.steps=1").config.local.steps == 1
    assert prepare("algorithm=centralized local.epochs=5000000").config.local.epochs == 5 * 10**6


def test_robust_rules_are_refused_where_their_cohort_cannot_fit(npz):
    data = npz(**clients_of([1] * 20_000))
    with pytest.raises(ConfigError, match=r"krum: comparing 20,000 updates needs at least 12.8 GB.*clients_per_round"):
        prepare(f"{data} model=linear aggregator=krum")
    with pytest.raises(ConfigError, match="median: comparing 20,000 updates needs"):
        prepare(f"{data} model.hidden=[300,300] aggregator=median")
    assert prepare(f"{data} model=linear aggregator=median").population.cohort_size == 20_000


def exhaust(*_):
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("owner", "name", "kind", "message"),
    [
        (preparing, "load_data", ConfigError, "for the data. Lower partition.clients"),
        (preparing, "plan_execution", ConfigError, "for the model. Lower model.hidden"),
        (StackedTrainer, "fit", RunError, "for a pack of 4 clients. Try pack_size=2"),
        (Median, "combine", RunError, "for round 1. Lower clients_per_round"),
        (Evaluator, "_score_pooled", RunError, "for scoring. Lower data.test_fraction"),
    ],
)
def test_the_hosts_memory_running_out_is_one_line(run, monkeypatch, owner, name, kind, message):
    monkeypatch.setattr(owner, name, exhaust)
    with pytest.raises(kind, match=f"ran out of memory {message}") as failure:
        run("rounds=1 partition.clients=4 pack_size=4 aggregator=median engine=stacked")
    assert "\n" not in str(failure.value)


@pytest.mark.parametrize("error", [MemoryError(), torch.OutOfMemoryError("CUDA"), RuntimeError("NPU out of memory.")])
def test_running_out_of_memory_anywhere_else_is_one_line_too(error):
    assert str(as_run_error(error, 1)).startswith("rank 1 ran out of memory. Lower pack_size")


def test_waiting_for_clients_heeds_a_signal():
    with signals.deferred():
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(Interrupted):
            run_until(sampler_of(4, 2, client_dropout=0.99), [], 1, 1, 0.0, lambda cohort, _: np.ones(len(cohort)))
        with pytest.raises(Interrupted):
            sampler_of(4, 2, availability=1e-3).wait_for(np.random.default_rng(0), 2, 0.0)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the heap is glibc's")
def test_scoring_many_classes_does_not_swell_the_heap(npz, tmp_path):
    """All the outputs take 2.4 GB, and one chunk's 12 MB."""
    x, y = np.random.default_rng(0).normal(size=(30_000, 4)).astype(np.float32), np.arange(30_000)
    data = npz(x=x, y=y, x_test=x[:20_000] + 1, y_test=y[:20_000])
    script = (
        "import sys, simulator; simulator.run(sys.argv[1]); "
        "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
    )
    command = [sys.executable, "-c", script, f"{data} device=cpu model=linear rounds=0"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert int(output.split()[-1]) < 800_000  # Kilobytes.
