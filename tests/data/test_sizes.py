"""Absurd sizes of data are refused before anything large is made, and wide tables cost no more than long ones."""

import zipfile
from unittest.mock import Mock

import numpy as np
import pyarrow.compute as pc
import pytest
from conftest import data_of

from simulator.data.sources import npz as npz_source
from simulator.errors import ConfigError

HUGE = 10**9


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ("partition=dominant", "partition.clients"),
        ("partition=dominant", "partition.samples"),
        ("partition=dominant", "partition.test_samples"),
        ("partition=dominant", "partition.groups"),
        ("partition=dirichlet partition.min_size=0", "partition.clients"),
        ("partition=quantity partition.min_size=0", "partition.clients"),
        ("data=synthetic", "data.clients"),
        ("data=rendered_text", "data.scenes"),
        ("data=huggingface data.path=none data.text=text", "data.length"),
        ("data.augment=[crop]", "data.crop_padding"),
    ],
)
def test_an_absurd_size_is_refused_by_its_key(overrides, key):
    with pytest.raises(ConfigError, match=f"{key}={HUGE}.*[1-9]"):
        data_of(*overrides.split(), f"{key}={HUGE}")


def test_sizes_that_are_absurd_only_together_are_refused(npz, tmp_path):
    many_classes = npz(x=np.zeros(2000), y=np.arange(2000).astype(str)).split()
    with pytest.raises(ConfigError, match="with 2,000 classes"):
        data_of(*many_classes, "partition=dirichlet", "partition.min_size=0", "partition.clients=9000000")
    (tmp_path / "play.txt").write_text("".join(f"Voice {k}:\nAy.\n\n" for k in range(3000)))
    with pytest.raises(ConfigError, match="pads 3,000 samples"):
        data_of("data=text", f"data.path={tmp_path / 'play.txt'}", "data.length=1000000")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"y": np.zeros(3)}, "'y' must hold one value for each of 50 samples"),
        ({"y": np.zeros(50), "client": np.zeros(51)}, "'client' must hold one value for each of 50 samples"),
        ({}, "the array 'y' is missing"),
        ({"y": np.zeros(50), "x_test": np.zeros((1, 3)), "y_test": np.zeros(1)}, r"'x_test' holds .* \(3,\)"),
        ({"y": np.zeros((50, 9))}, "'y' unpacks to"),
    ],
)
def test_an_archive_is_refused_by_its_headers_with_nothing_unpacked(npz, monkeypatch, arrays, message):
    overrides = npz(x=np.zeros((50, 2)), **arrays).split()
    monkeypatch.setattr(npz_source, "MOST_BYTES", 1000)
    monkeypatch.setattr(np.lib.format, "read_array", lambda *_, **__: pytest.fail("an array was unpacked"))
    with pytest.raises(ConfigError, match=message):
        data_of(*overrides)


def test_a_header_that_promises_more_than_there_is_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("x.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (HUGE, 9)})
    with pytest.raises(ConfigError, match="'x' is shorter than its shape"):
        data_of("data=npz", f"data.path={tmp_path / 'a.npz'}")


def test_a_wide_table_compiles_no_more_patterns_than_a_narrow_one(tmp_path, monkeypatch):
    spies = {name: Mock(wraps=getattr(pc, name)) for name in ("match_substring_regex", "replace_substring_regex")}
    for name, spy in spies.items():
        monkeypatch.setattr(pc, name, spy)

    def patterns(pairs):
        header = "".join(f"n{k},c{k}," for k in range(pairs))
        rows = "".join("".join(f"{row + k / 4},{'uv'[row % 2]}," for k in range(pairs)) + "0\n" for row in range(4))
        (tmp_path / "t.csv").write_text(f"{header}y\n{rows}")
        before = sum(spy.call_count for spy in spies.values())
        overrides = f"data=csv data.path={tmp_path}/t.csv data.label=y partition.clients=1 data.test_fraction=0"
        x = data_of(*overrides.split())[0].x
        assert x[3].tolist() == [value for k in range(pairs) for value in (3 + k / 4, 0, 1)]
        return sum(spy.call_count for spy in spies.values()) - before

    assert patterns(200) == patterns(2)
