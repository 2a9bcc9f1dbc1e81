"""Checkpoints and resuming."""

import json
import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from conftest import STATEFUL, Run, clients_of, contents, custom
from hypothesis import given, strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from simulator.cli.main import main
from simulator.errors import ConfigError, RunError
from simulator.federation.client_state import ClientStore
from simulator.job import execution
from simulator.runs import checkpointer, checkpoints, folder
from simulator.runtime.group import Group

SMALL = "partition.clients=20 clients_per_round=6 checkpoint.every=1"
FIXTURE = Path(__file__).parents[1] / "fixtures/format1"


def saved_rounds(result):
    return [int(path.name[6:]) for path in checkpoints.committed(result.path / "checkpoints")]


def flip(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("overrides", "rounds"),
    [
        ("", [7]),
        ("checkpoint.every=0", [7]),
        ("checkpoint.every=3", [7, 6]),
        ("checkpoint.every=2 checkpoint.keep=3", [7, 6, 4]),
        ("rounds=0", [0]),
    ],
)
def test_which_checkpoints_are_kept(run, overrides, rounds):
    result = run("clients_per_round=4 rounds=7", overrides)
    assert saved_rounds(result) == rounds
    assert {file.suffix for file in result.path.glob("checkpoints/*/*")} == {".json", ".safetensors"}


def test_checkpoints_follow_the_clock_by_default(run, monkeypatch):
    monkeypatch.setattr(checkpointer, "AUTOMATIC_SECONDS", 0)
    assert saved_rounds(run("clients_per_round=4 rounds=3")) == [3, 2]


def test_the_same_command_with_resume_auto_starts_continues_and_then_changes_nothing(run, tmp_path):
    command = "+experiment=fedprox local.epochs=2 local.lr=0.1 schedule=step engine=auto resume=auto"
    run(command, "rounds=2", folder=tmp_path / "r")
    result = run(command, "rounds=4", folder=tmp_path / "r")
    assert result.outcome == run(command, "rounds=4 schedule.rounds=2").outcome
    before = result.metrics, result.model_bytes, result.summary
    run("+experiment=fedprox resume=auto", folder=tmp_path / "r")
    assert (result.metrics, result.model_bytes, result.summary) == before
    assert np.diff([row["elapsed"] for row in result.metrics]).min() > 0


def test_a_run_of_no_rounds_can_be_extended(run):
    result = run(SMALL, "schedule=cosine rounds=0")
    assert run("resume=true rounds=3", folder=result.path).outcome == run(SMALL, "schedule=cosine rounds=3").outcome


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("local.lr=0.1 seed=3", "seed was 0, now 3; local.lr was 0.05, now 0.1"),
        ("algorithm=fedprox", "algorithm was fedavg, now fedprox"),
        ("+experiment=fedprox", "clients_per_round was 6, now 20"),
        ("model.hidden=[3]", r"model.hidden was \[64\], now \[3\]"),
        ("schedule.rounds=9", "schedule.rounds was 2, now 9"),
        ("data.seed=1", "data.seed was 0, now 1"),
        ("init_weights=other", "init_weights was None, now other"),
        ("rounds=1", "has already done 2"),
    ],
)
def test_other_training_is_refused_with_the_difference(run, change, message):
    result = run(SMALL, "rounds=2")
    before = contents(result.path)
    with pytest.raises(ConfigError, match=message):
        run("resume=true", change, folder=result.path)
    assert contents(result.path) == before


def test_an_edited_config_file_is_a_change_too(run):
    file = run(SMALL, "rounds=1").path / "config.yaml"
    file.write_text(file.read_text().replace("lr: 0.05", "lr: 0.5"))
    with pytest.raises(ConfigError, match=r"local.lr was 0.05, now 0.5"):
        run("resume=true", folder=file.parent)


def test_the_data_may_move_but_not_change(run, npz):
    arrays = clients_of([5, 6])
    result = run(npz(**arrays), "rounds=1")
    assert run("resume=true rounds=2", npz(**arrays), folder=result.path).summary["round"] == 2
    arrays["x"][3, 1] += 1
    with pytest.raises(ConfigError, match=r"the data has changed.*hash of the features"):
        run("resume=true", npz(**arrays), folder=result.path)
    with pytest.raises(ConfigError, match="training samples was 11, now 12"):
        run("resume=true", npz(**clients_of([5, 7])), folder=result.path)


def test_a_change_in_rounding_gets_a_warning(run):
    result = run(SMALL, "rounds=1")
    assert (
        "warning" not in run("resume=true rounds=2 eval.every=2 checkpoint.keep=5 timeout=99", folder=result.path).log
    )
    log = run("resume=true rounds=3 engine=serial", folder=result.path).log
    assert "warning: engine was stacked, now serial" in log


def test_a_new_device_gets_a_warning(run):
    result = run(SMALL, "rounds=1")
    checkpoint = checkpoints.Checkpoint.read(result.path / "checkpoints/round-000001")
    server = checkpoint.file(checkpoints.SERVER).read_bytes()
    shutil.rmtree(checkpoint.path)
    checkpoints.commit(checkpoint.path.parent, checkpoint.manifest | {"device": "cuda"}, server)
    assert "warning: device was cuda, now cpu" in run("resume=true rounds=2", folder=result.path).log


def test_frozen_weights_come_from_the_checkpoint(run, npz):
    common = npz(**clients_of([9, 12])), custom("FrozenAndTied")
    first = run(*common, "rounds=0 seed=7").path / "model.safetensors"
    whole, part = (run(*common, f"rounds={rounds} init_weights={first}") for rounds in (4, 2))
    first.unlink()
    assert run("resume=true rounds=4", folder=part.path, nprocs=2).outcome == whole.outcome


@pytest.mark.parametrize("damage", [flip, Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:40])])
@pytest.mark.parametrize("pattern", ["round-000004/*.json", "round-000004/*.safetensors", "shared/clients-000004-*"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(run, shared_run, pattern, damage):
    result = run(SMALL, STATEFUL, "rounds=4")
    damage(next((result.path / "checkpoints").glob(pattern)))
    assert run("resume=true rounds=5", folder=result.path).outcome == shared_run(SMALL, STATEFUL, "rounds=5").outcome
    assert "warning: checkpoint round-000004 is damaged" in result.log
    assert (result.path / "checkpoints/round-000004.damaged").is_dir()
    events = EventAccumulator(str(result.path / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.step for event in events] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("resume", ["true", "auto"])
def test_without_a_usable_checkpoint_nothing_starts_again(run, resume):
    result = run(SMALL, "rounds=2")
    for file in result.path.glob("checkpoints/*/server.safetensors"):
        flip(file)
    before = contents(result.path)
    with pytest.raises(ConfigError, match=r"no checkpoint is usable: round-000002 .* round-000001"):
        run(f"resume={resume}", folder=result.path)
    assert contents(result.path) == before
    shutil.rmtree(result.path / "checkpoints")
    with pytest.raises(ConfigError, match="its checkpoints are gone"):
        run(f"resume={resume}", folder=result.path)


def test_a_run_killed_before_its_first_checkpoint(run):
    result = run(SMALL, "rounds=2")
    expected = result.outcome
    shutil.rmtree(result.path / "checkpoints")
    (result.path / "model.safetensors").unlink()
    (result.path / "summary.json").write_text(json.dumps(result.summary | {"status": "running"}))
    with pytest.raises(ConfigError, match="has no checkpoint yet"):
        run("resume=true", folder=result.path)
    assert run("resume=auto", folder=result.path).outcome == expected


def test_a_newer_format_is_refused(run):
    file = run(SMALL, "rounds=2").path / "checkpoints/round-000002/checkpoint.json"
    file.write_text(file.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(ConfigError, match="needs a newer fedstack"):
        run("resume=auto", folder=file.parents[2])


def test_the_checkpoint_stands_in_for_lost_files(run):
    result = run(SMALL, "rounds=3")
    for name in ("config.yaml", "summary.json"):
        (result.path / name).unlink()
    (result.path / "metrics.jsonl").write_bytes((result.path / "metrics.jsonl").read_bytes()[:-9])
    run("resume=true rounds=4", folder=result.path)
    assert result.model_bytes == run(SMALL, "rounds=4").model_bytes
    assert [row["round"] for row in result.metrics] == [1, 2, 4]
    assert "metrics.jsonl has lost 1 of the first 3 rounds" in result.log


def test_resume_auto_leaves_a_users_own_files_alone(run, tmp_path):
    (tmp_path / "config.yaml").write_text("mine: 1")
    before = contents(tmp_path)
    with pytest.raises(ConfigError, match=r"already holds config\.yaml"):
        run("resume=auto", folder=tmp_path)
    assert contents(tmp_path) == before


def test_two_runs_cannot_share_a_folder(run):
    result = run(SMALL, "rounds=1")
    with folder.locked(result.path), pytest.raises(ConfigError, match="another run is using this folder"):
        run("resume=true", folder=result.path)


def test_a_sweep_resumes_each_job(tmp_path):
    command = ["-m", *SMALL.split(), "device=cpu", "nprocs=1", "resume=auto", f"run_dir={tmp_path}"]
    assert main([*command, "seed=0,1", "rounds=1"]) == main([*command, "seed=0,1,2", "rounds=2"]) == 0
    runs = [Run(tmp_path / f"seed={seed}") for seed in range(3)]
    assert [("resuming" in result.log, len(result.metrics)) for result in runs] == [(True, 2), (True, 2), (False, 2)]


def test_a_checkpoints_cost_follows_what_changed(run, monkeypatch):
    written, write = [], checkpoints.write_shared

    def counting(root, name, content):
        written.append(sum(key.endswith("/visits") for key in safetensors.torch.load(content)))
        return write(root, name, content)

    monkeypatch.setattr(checkpoints, "write_shared", counting)
    result = run(
        STATEFUL, "model=linear partition.clients=1000 clients_per_round=4 rounds=128 checkpoint.every=1 eval.every=0"
    )
    assert len(written) == 128
    # Saving all state each time would average over 200 clients.
    assert sum(written) / 128 < 4 * math.log2(128)
    assert len(list(result.path.glob("checkpoints/shared/*"))) <= 2 * math.log2(128)


def test_client_state_is_cut_into_files_of_bounded_size(run, monkeypatch):
    whole = run(SMALL, STATEFUL, "rounds=4")
    monkeypatch.setattr(checkpointer, "FILE_BYTES", 1)
    part = run(SMALL, STATEFUL, "rounds=1")
    assert len(list(part.path.glob("checkpoints/shared/*"))) == 6
    assert run("resume=true rounds=4", folder=part.path).outcome == whole.outcome


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="looks at open files through /proc")
@pytest.mark.parametrize(("megabytes", "spills"), [(0.02, True), (100, False)])
def test_client_state_spills_to_disk_past_its_budget(megabytes, spills):
    store = ClientStore(Group(), megabytes)
    records = {client: os.urandom(2000) for client in range(60)}
    store.stage(records)
    assert store.count_since(0) == 0
    store.commit(1)
    files = [Path("/proc/self/fd", name) for name in os.listdir("/proc/self/fd")]
    assert (
        any(file.is_file() and "etilqs" in os.readlink(file) and file.stat().st_size > 60_000 for file in files)
        == spills
    )
    assert store.fetch(np.arange(70), np.zeros(70, int)) == records
    store.close()


leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
leaves |= st.sampled_from([torch.tensor(3), torch.ones(2, 3).T, torch.ones(1).bfloat16(), torch.ones(0).double()])
keys = st.sampled_from(["a", "a/a", "0", 0, 1])


@given(
    st.recursive(leaves, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(keys, inner), max_leaves=8)
)
def test_any_server_state_survives_a_checkpoint(state):
    tensors, cpu = {}, torch.device("cpu")
    text = json.dumps(checkpointer.encode({"a": state}, tensors, cpu), allow_nan=False)
    assert repr(
        checkpointer.decode(json.loads(text), safetensors.torch.load(safetensors.torch.save(tensors)), cpu)
    ) == repr({"a": state})


def test_server_state_that_cannot_be_kept_is_named():
    with pytest.raises(RunError, match="holds a set at 'seen/0'"):
        checkpointer.encode({"seen": [{1}]}, {}, torch.device("cpu"))


def test_a_run_folder_of_format_1_resumes(run, tmp_path):
    """The fixture is never written again. Other machines round differently, so the weights are compared to rounding."""
    shutil.copytree(FIXTURE, tmp_path / "copy")
    old = Run(tmp_path / "copy/run")
    rows = old.metrics
    run("resume=true rounds=6", folder=old.path, nprocs=3)
    assert old.metrics[:3] == rows
    torch.testing.assert_close(
        old.weights, safetensors.torch.load_file(FIXTURE / "after_6_rounds.safetensors"), atol=1e-5, rtol=0
    )


def test_the_trial_of_stacking_never_sees_trained_weights(run, monkeypatch):
    seen, examine = [], execution.try_recording

    def watched(tracer, *others):
        seen.append(tracer.eager.layout.copy())
        return examine(tracer, *others)

    monkeypatch.setattr(execution, "try_recording", watched)
    run("resume=true rounds=2", folder=run(SMALL, "rounds=1").path)
    torch.testing.assert_close(*seen, atol=0, rtol=0)


def test_going_past_the_end_of_a_cosine_is_refused_with_the_way_to_stretch_it(run, tmp_path):
    result = run(SMALL, "schedule=cosine schedule.floor=0.001 rounds=2")
    before = contents(result.path)
    with pytest.raises(ConfigError, match="ends at round 2") as refusal:
        run("resume=true rounds=4", folder=result.path)
    assert contents(result.path) == before
    words = str(refusal.value).partition("fedstack ")[2].partition(". ")[0].split()
    assert main([*words, f"run_dir={tmp_path / 'stretched'}"]) == 0
    assert Run(tmp_path / "stretched").outcome == run(SMALL, "schedule=cosine schedule.floor=0.001 rounds=4").outcome
    assert run("resume=true rounds=3 accept_changes=true", folder=result.path).summary["train/lr"] == 0.001


def test_resume_auto_does_not_start_over_a_finished_run_or_in_a_sweeps_folder(run, tmp_path):
    result = run(SMALL, "rounds=1", folder=tmp_path / "sweep/job")
    with pytest.raises(ConfigError, match="holds runs, such as job"):
        run("resume=auto", folder=tmp_path / "sweep")
    shutil.rmtree(result.path / "checkpoints")
    (result.path / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match="its checkpoints are gone"):
        run("resume=auto", folder=result.path)
