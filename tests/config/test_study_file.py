"""Reading a study, and the jobs that it stands for."""

import codecs
import re

import pytest

from simulator.cli.sweeps.study import study_of, values_of
from simulator.config import catalog
from simulator.errors import ConfigError

STUDY = """
settings:
  experiment: fedprox
  local: {epochs: 2}
  model.hidden: [4, 4]
  note: "2024, größer"
axes:
  split:
    - {partition: iid}
    - {partition: dirichlet, partition.alpha: 0.1}
  seed: range(2)
grid:
  local.lr: [0.1, 1e-2]
methods:
  Shared: {algorithm: fedavg}
  Own:
    grid: {local.lr: [0.5], algorithm.mu: [0, 1, 2]}
  Fixed: {local.lr: 0.3}
"""


@pytest.fixture
def read(tmp_path):
    def read(text, *typed):
        (file := tmp_path / "mine.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return study_of([str(file), *typed])

    return read


def test_each_method_has_its_own_grid_on_the_shared_axes(read):
    labels = [job.label for job in read(STUDY).jobs().values()]
    assert labels == ["Shared"] * 2 * 4 + ["Own"] * 3 * 4 + ["Fixed"] * 4
    values = values_of(read(STUDY, "seed=1"))
    own = values["Own/algorithm.mu=2,local.lr=0.5,partition.alpha=0.1,partition=dirichlet,seed=1"]
    assert (own["algorithm"]["mu"], own["partition"]["alpha"], own["seed"], own["label"]) == (2, 0.1, 1, "Own")
    assert (own["local"]["epochs"], own["model"]["hidden"], own["note"]) == (2, [4, 4], "2024, größer")
    shared = values["Shared/local.lr=1e-2,partition=iid,seed=1"]
    assert (shared["algorithm"], shared["local"]["lr"], shared["clients_per_round"]) == ({"name": "fedavg"}, 0.01, 20)
    assert values["Fixed/partition=iid,seed=1"]["local"]["lr"] == 0.3


def test_typed_values_replace_an_axis_a_grid_or_a_setting_or_add_an_axis(read):
    jobs = read(STUDY, "seed=7", "local.lr=0.2", "algorithm.mu=5", "rounds=1,2").jobs()
    assert [name for name in jobs if "iid,rounds=2" in name] == [
        "Shared/local.lr=0.2,partition=iid,rounds=2,seed=7",
        "Own/algorithm.mu=5,local.lr=0.2,partition=iid,rounds=2,seed=7",
        "Fixed/local.lr=0.2,partition=iid,rounds=2,seed=7",
    ]
    with pytest.raises(ConfigError, match="varies it together with other keys"):
        read(STUDY, "partition=iid")


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + STUDY.replace("\n", "\r\n").encode(),
        STUDY.replace("local: {epochs: 2}", "local.epochs: '2'").replace("range(2)", "\n    - 0\n    - 1"),
        STUDY.replace("Shared: {algorithm: fedavg}", "Shared: {<<: {algorithm: {name: fedavg}}}"),
    ],
    ids=["windows", "blocks", "merged"],
)
def test_other_ways_to_write_it_give_the_same_jobs(read, saved):
    assert read(saved).jobs() == read(STUDY).jobs()


def test_a_label_stays_text_and_inside_the_studys_folder(read):
    values = values_of(read("methods: {'../up': {}, 'a ${seed} & b': {}, 1.0: {}}"))
    labels = {name: each["label"] for name, each in values.items()}
    assert labels == {"_._up/job": "../up", "a___seed____b/job": "a ${seed} & b", "1.0/job": "1.0"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold sections"),
        ("methods: {A: [", "mine.yaml"),
        ("axes: {seed: [0]}", "a study needs `methods:`"),
        ("\nmethod: {A: {}}", "line 2: method is no section of a study. Did you mean methods?"),
        ("rounds: 3", "A run's keys go under `settings:`"),
        ("methods: [A, B]", "methods must be lines of `KEY: VALUE`"),
        ("methods:\n  A:\n  A:", "line 3: A stands twice in methods"),
        ("methods: {a/b: {}, A_b: {}}", "would share a folder"),
        ("methods: {A: {label: B}}", "a method's label is the name"),
        ("methods:\n  A:\n    local.lr: 1,2", "local.lr has several values here"),
        ("methods: {A: {seed: 1}}\naxes: {seed: [0, 1]}", "A sets seed, which is an axis"),
        ("methods: {A: {grid: {rounds: [1]}}}\naxes: {rounds: [2]}", "both an axis and in the grid of A"),
        ("methods: {A: {rounds: 1, grid: {rounds: [1]}}}", "both a value and a grid"),
        ("methods: {A: {grid: {rounds: []}}}", "rounds has no values"),
        ("methods: {A: {grid: {local.lr: [0.1, 0.1]}}}", "is a value listed twice?"),
        ("methods: {A: {hydra/launcher: joblib}}", "under `settings:`"),
        ("methods: {A: {}}\ntune: [val/loss]", "tune must be a validation score"),
        ("methods: {A: {}}\naxes: {seed: range(999), rounds: range(999)}", "has 998,001 combinations"),
        ("methods: &a {A: *a}", "its aliases recur"),
    ],
)
def test_a_bad_file_is_refused(read, text, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        read(text).jobs()


def test_an_unknown_name_is_refused():
    with pytest.raises(ConfigError, match="Did you mean drift"):
        study_of(["drif"])


@pytest.mark.parametrize("name", catalog.options(catalog.STUDY))
def test_the_built_in_studies_compose(name):
    assert {each["run_dir"] for each in values_of(study_of([name, "seed=0"])).values()} == {f"studies/{name}"}
