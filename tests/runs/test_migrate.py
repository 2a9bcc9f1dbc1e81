"""What `runs/migrate.py` makes of each thing that an earlier release stored otherwise."""

import shutil
from pathlib import Path

import pytest

from simulator.runs import checkpoints, migrate

FIXTURES = Path(__file__).parents[1] / "fixtures"


def saved(revision, **data):
    found = {"config": {"data": data}, "data": {"hash of the features": "abc"}}
    return found | ({"revision": revision} if revision > 1 else {})


@pytest.mark.parametrize(("folder", "revision"), [("format1/run", 1), ("61ec109/table", 2)])
def test_a_stored_checkpoint_knows_its_revision_and_stays_as_it_is(tmp_path, folder, revision):
    path = checkpoints.committed(shutil.copytree(FIXTURES / folder, tmp_path / "run") / "checkpoints")[0]
    before = {file: file.read_bytes() for file in path.iterdir()}
    checkpoint = checkpoints.Checkpoint.read(path)
    assert (checkpoint.revision, checkpoint.is_old) == (revision, True)
    assert {file: file.read_bytes() for file in path.iterdir()} == before


def test_todays_manifest_is_not_changed():
    today = saved(migrate.REVISION, name="csv", header="auto")
    assert migrate.manifest(saved(migrate.REVISION, name="csv", header="auto")) == today | {"is_old": False}


@pytest.mark.parametrize(("revision", "header"), [(1, True), (2, "auto")])
def test_the_first_release_took_any_row_for_a_header(revision, header):
    assert migrate.manifest(saved(revision, name="csv", header="auto"))["config"]["data"]["header"] == header


@pytest.mark.parametrize(("revision", "known"), [(1, None), (2, "abc")])
def test_the_first_release_cut_texts_otherwise(revision, known):
    manifest = migrate.manifest(saved(revision, name="huggingface", text="text", tokenizer="folder"))
    assert manifest["data"]["hash of the features"] == known


def test_noise_was_seeded_before_data_could_be_private():
    config = {"seed": 0, "privacy": {"name": "gaussian"}, "data": {"name": "csv"}}
    assert migrate.has_seeded_noise(config)
    assert not migrate.has_seeded_noise(config | {"data": {"name": "csv", "public": False}})
    assert not migrate.has_seeded_noise(config | {"privacy": {"name": "none"}})


def test_only_local_training_had_no_model_unless_the_summary_says_so():
    assert [migrate.had_model({}, {"algorithm": {"name": name}}) for name in ("fedavg", "local")] == [True, False]
    assert not migrate.had_model({"has_model": False}, {"algorithm": {"name": "fedavg"}})


def test_an_alias_goes_with_its_moments():
    state = {"model": {"a": 1, "b": 2}, "server": [{"momentum/a": 3, "momentum/b": 4}]}
    assert migrate.without_aliases(state, {"b"}) == {"model": {"a": 1}, "server": [{"momentum/a": 3}]}
