"""Sweeps, presets and YAML that would never end."""

import pytest

from simulator.cli.main import configure
from simulator.config import backend, catalog
from simulator.errors import ConfigError

HEAD = "# @package _global_\n"
ENDLESS = "a.yaml: includes itself|still expanding"
LAUGHS = "a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))


def with_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.yaml").write_text(text)
    return catalog.users_folder(folder)


@pytest.mark.parametrize(
    "words",
    [
        "seed=range(1000000000)",
        "seed=shuffle(range(1000000000))",
        "local.lr=range(0,1,1e-12)",
        "seed=range(200) rounds=range(200) data.seed=range(200)",
    ],
)
def test_a_sweep_of_absurd_size_is_refused(words):
    with pytest.raises(ConfigError, match=r"may have (at most )?10,000"):
        configure(words.split(), sweep=True)


def test_jobs_with_long_values_get_names_that_a_folder_can_have():
    names = configure([f"init_weights={'é' * 200}a,{'é' * 200}b"], sweep=True)
    assert len(names) == 2 and all(len(name.encode()) <= 255 for name in names)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"experiment/a": f"{HEAD}defaults: [b]", "experiment/b": "defaults: [/experiment: a]"}, ENDLESS),
        ({"experiment/a": f"{HEAD}callbacks: &x {{y: *x}}"}, ENDLESS),
        (
            {"experiment/a": f"{HEAD}defaults: [override /model: m]", "model/m": LAUGHS},
            "and aliases multiply",
        ),
        (
            {f"experiment/{'a' * n}": f"{HEAD}defaults: [{'a' * n}a@x, {'a' * n}a@y]" for n in range(1, 30)}
            | {f"experiment/{'a' * 30}": ""},
            "its defaults lists",
        ),
        (
            {"experiment/a": HEAD + "a0: x\n" + "".join(f"a{n + 1}: ${{a{n}}}${{.a{n}}}\n" for n in range(40))},
            "still expanding after 1 s. Do its interpolations multiply",
        ),
    ],
)
def test_a_preset_that_never_ends_is_refused(tmp_path, monkeypatch, files, message):
    monkeypatch.setattr(backend, "MOST_SECONDS", 1)
    with with_files(tmp_path, files), pytest.raises(ConfigError, match=message):
        configure(["+experiment=a"])


def test_a_choice_of_the_users_is_checked_too(tmp_path):
    with with_files(tmp_path, {"model/m": LAUGHS}), pytest.raises(ConfigError, match="repeat more than 10,000 values"):
        configure(["model=m"])


def test_ordinary_aliases_and_includes_work(tmp_path):
    files = {
        "experiment/a": f"{HEAD}defaults: [b, _self_]\nrounds: &n 7\nseed: *n",
        "experiment/b": f"{HEAD}defaults: [fedprox, _self_]\nthreads: ${{rounds}}",
        "experiment/unused": LAUGHS,
    }
    with with_files(tmp_path, files):
        config = configure(["+experiment=a"])["job"]
    assert (config.rounds, config.seed, config.threads, config.algorithm.name) == (7, 7, 7, "fedprox")
