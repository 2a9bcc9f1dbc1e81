"""Each source of data, whole and damaged."""

import functools
import gzip
import hashlib
import http.server
import os
import pickle
import struct
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import clients_of, config_of, custom
from hypothesis import given, strategies as st
from made_up import idx
from sklearn.datasets import load_digits

from simulator.data.sources import cifar, mnist
from simulator.engine.batches.loader import Loader
from simulator.errors import ConfigError
from simulator.job.prepare import prepare

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
RNG = np.random.default_rng(0)
GREY, COLOUR = RNG.integers(256, size=(12, 28, 28), dtype=np.uint8), RNG.integers(256, size=(12, 3072), dtype=np.uint8)
LABELS = np.arange(12, dtype=np.uint8) % 10


def read(overrides):
    return config_of(overrides).data.read().splits


def write_mnist(folder, zipped=True):
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in zip(mnist.FILES, (GREY[:8], LABELS[:8], GREY[8:], LABELS[8:]), strict=True):
        (folder / (name + ".gz" * zipped)).write_bytes(gzip.compress(idx(array)) if zipped else idx(array))


def write_cifar(folder, name, binary=False):
    folder.mkdir(parents=True, exist_ok=True)
    batches = [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"] if name == "cifar10" else ["train", "test"]
    cuts = [2, 4, 6, 8, 10] if name == "cifar10" else [10]
    for batch, x, y in zip(batches, np.split(COLOUR, cuts), np.split(LABELS, cuts), strict=True):
        if binary:
            coarse = [np.full_like(y, 19)] * (name == "cifar100")
            (folder / f"{batch}.bin").write_bytes(np.column_stack([*coarse, y, x]).tobytes())
        else:
            labels = {"labels": y.tolist()} if name == "cifar10" else {"fine_labels": y.tolist(), "coarse_labels": []}
            (folder / batch).write_bytes(pickle.dumps({"data": x, **labels}, protocol=2))


def pack(folder, archive):
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(folder, folder.name)


def assert_holds(splits, images):
    assert np.concatenate([splits["train"].x, splits["test"].x]).tolist() == images.tolist()
    assert np.concatenate([splits["train"].y, splits["test"].y]).tolist() == LABELS.tolist()


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    ("name", "folder"), [("mnist", "."), ("mnist", "MNIST/raw"), ("fashion_mnist", "FashionMNIST/raw")]
)
def test_idx_files_in_each_layout(tmp_path, name, folder, zipped):
    write_mnist(tmp_path / folder, zipped)
    assert_holds(read(f"data={name} data.path={tmp_path}"), GREY[:, None])


def test_one_data_set_is_not_taken_for_the_other(tmp_path):
    write_mnist(tmp_path / "MNIST/raw")
    with pytest.raises(ConfigError, match="found no train-images-idx3-ubyte"):
        read(f"data=fashion_mnist data.path={tmp_path}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an IDX file"),
        (b"<html>Not found</html>", "not an IDX file"),
        (idx(LABELS[:8])[:-1], "promises 8 bytes, but it holds 7"),
        (gzip.compress(idx(LABELS[:8]), mtime=0)[:-9], "can't be read"),
        (idx(LABELS[:7]), "holds 7 labels"),
        (idx(LABELS[:8] + 9), "label 16 is outside"),
    ],
)
def test_a_damaged_idx_file_is_named(tmp_path, content, message):
    write_mnist(tmp_path, zipped=False)
    (tmp_path / mnist.FILES[1]).write_bytes(content)
    with pytest.raises(ConfigError, match=f"{mnist.FILES[1]}.*{message}"):
        read(f"data=mnist data.path={tmp_path}")


@pytest.mark.skipif(not DEBIAN_FASHION_MNIST.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_the_real_fashion_mnist():
    splits = read(f"data=fashion_mnist data.path={DEBIAN_FASHION_MNIST}")
    assert np.bincount(splits["train"].y).tolist() == [6000] * 10
    assert splits["test"].x.shape == (10000, 1, 28, 28)
    assert splits["train"].x.mean() / 255 == pytest.approx(0.2860, abs=1e-4)


@pytest.mark.parametrize("layout", ["parent", "itself", "archive"])
@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar_in_each_layout(tmp_path, name, binary, layout):
    folder = tmp_path / "unpacked" / cifar.RELEASES[name].folders[binary]
    write_cifar(folder, name, binary)
    pack(folder, tmp_path / f"cifar-{name[5:]}-{'binary' if binary else 'python'}.tar.gz")
    path = {"parent": folder.parent, "itself": folder, "archive": tmp_path}[layout]
    assert_holds(read(f"data={name} data.path={path}"), COLOUR.reshape(12, 3, 32, 32))


def test_a_cifar_batch_pickled_by_python_2(tmp_path):
    """The publisher's files hold byte strings that Python 3 must not decode as text, and NumPy's old module path."""

    def text(value):
        return b"T" + struct.pack("<I", len(value)) + value

    write_cifar(tmp_path, "cifar10")
    dtype = (
        b"cnumpy\ndtype\n"
        + text(b"u1")
        + b"K\0K\1\x87R(K\3"
        + text(b"|")
        + b"NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb"
    )
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85" + text(b"b") + b"\x87R"
    array += b"(K\1K\2M\0\x0c\x86" + dtype + b"\x89" + text(COLOUR[10:].tobytes()) + b"tb"
    (tmp_path / "test_batch").write_bytes(b"\x80\2}(" + text(b"data") + array + text(b"labels") + b"](K\0K\1eu.")
    assert_holds(read(f"data=cifar10 data.path={tmp_path}"), COLOUR.reshape(12, 3, 32, 32))


def test_a_cifar_batch_runs_no_code_and_may_not_be_cut(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    write_cifar(tmp_path, "cifar10")
    whole = (tmp_path / "test_batch").read_bytes()
    for content, message in ((pickle.dumps(Call()), r"asks to run \w+.mkdir"), (whole[:999], "truncated")):
        (tmp_path / "test_batch").write_bytes(content)
        with pytest.raises(ConfigError, match=f"test_batch: not a whole CIFAR-10 batch.*{message}"):
            read(f"data=cifar10 data.path={tmp_path}")
    assert not (tmp_path / "made").exists()


@pytest.fixture
def publisher(tmp_path, monkeypatch):
    """A server on loopback that stands for the publishers, and an empty cache."""
    served = tmp_path / "served"
    write_mnist(served)
    write_cifar(tmp_path / "cifar-10-batches-py", "cifar10")
    pack(tmp_path / "cifar-10-batches-py", served / "cifar.tar.gz")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        md5 = {file.name: hashlib.md5(file.read_bytes()).hexdigest() for file in served.iterdir()}
        monkeypatch.setitem(mnist.RELEASES, "mnist", mnist.Release(url, "MNIST", [md5[f"{n}.gz"] for n in mnist.FILES]))
        release = cifar.RELEASES["cifar10"]._replace(url=f"{url}/cifar.tar.gz", md5=md5["cifar.tar.gz"])
        monkeypatch.setitem(cifar.RELEASES, "cifar10", release)
        monkeypatch.setenv("FEDSTACK_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield served
        server.shutdown()


@pytest.mark.parametrize(("name", "images"), [("mnist", GREY[:, None]), ("cifar10", COLOUR.reshape(12, 3, 32, 32))])
def test_a_download_shows_progress_and_is_cached(publisher, capsys, name, images):
    assert_holds(read(f"data={name}"), images)
    assert "100%" in capsys.readouterr().err
    for file in publisher.iterdir():
        file.unlink()
    assert_holds(read(f"data={name}"), images)
    assert capsys.readouterr().err == ""


def test_a_wrong_or_missing_download_never_enters_the_cache(publisher, tmp_path):
    (publisher / "cifar.tar.gz").write_bytes(b"something else")
    with pytest.raises(ConfigError, match=r"MD5 hash .* does not match.*data.path"):
        read("data=cifar10")
    (publisher / "cifar.tar.gz").unlink()
    with pytest.raises(ConfigError, match="404"):
        read("data=cifar10")
    assert list((tmp_path / "cache/cifar10").iterdir()) == []


def test_digits_are_scikit_learns():
    digits, train = load_digits(), read("data=digits")["train"]
    assert (train.x[:, 0] * 16).tolist() == digits.images.tolist()
    assert train.y.tolist() == digits.target.tolist()


def test_synthetic_data_follows_the_paper():
    splits = read("data=synthetic")
    train, test = splits["train"], splits["test"]
    sizes = np.bincount(train.client) + np.bincount(test.client)
    assert len(sizes) == 30
    assert sizes.min() >= 50
    assert np.bincount(train.client).tolist() == [int(0.9 * n) for n in sizes]
    largest = train.x[train.client == sizes.argmax()]
    assert largest.var(0) == pytest.approx(np.arange(1, 61) ** -1.2, rel=0.25)

    def spread(overrides):
        train = read(f"data=synthetic {overrides}")["train"]
        return np.std([train.x[train.client == k].mean(0) for k in range(30)])

    assert spread("data.iid=true") < 0.05
    assert spread("data.beta=0") == pytest.approx(1, rel=0.1)
    assert spread("data.beta=3") == pytest.approx(10**0.5, rel=0.3)


X, Y = np.zeros((4, 2), np.float32), np.array([0, 1, 0, 1])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X}, "'y' is missing"),
        ({"X": X, "y": Y}, "unknown array 'X'. Did you mean x"),
        ({"x_train": X, "x": X, "y": Y}, "holds both 'x_train' and 'x'"),
        ({"x": X, "y": Y, "clients": Y}, "Did you mean client"),
        ({"x": X, "y": Y[:3]}, "one value for each of 4 samples"),
        ({"x": X, "y": np.full((4, 2, 2), "a")}, r"not shape \(4, 2, 2\)"),
        ({"x": X, "y": Y, "client": Y + 0.5}, "row 0 of 'client' is 0.5"),
        ({"x": X, "y": [0, 1, np.nan, 1]}, "row 2 of 'y' is nan"),
        ({"x": np.array([[0], [1], [np.inf], [0]]), "y": Y}, "row 2 of 'x' holds NaN, infinity"),
        ({"x": X.astype(str), "y": Y}, "'x' must hold a row of numbers"),
        ({"x": X, "y": Y.astype(object)}, "'y' holds Python objects"),
        ({"x": X[:0], "y": Y[:0]}, "no samples"),
        ({"x": X, "y": Y, "x_test": X}, "'y_test' is missing"),
        ({"x": X, "y": Y, "x_val": X[:, :1], "y_val": Y}, r"'x_val' holds float32 rows of shape \(1,\)"),
        ({"x": X, "y": Y, "x_val": X, "y_val": Y.astype(str)}, "'y_val' holds text"),
        ({"x": X, "y": Y, "x_test": X, "y_test": Y, "client_test": Y}, "'client_test' but no 'client'"),
    ],
)
def test_a_wrong_npz_file_is_explained(npz, arrays, message):
    with pytest.raises(ConfigError, match=f"data.path=.*{message}"):
        read(npz(**arrays))


@pytest.mark.parametrize(
    ("y", "task", "message"),
    [(np.eye(2)[Y], "auto", "one-hot rows"), (Y + 0.5, "classification", "include 0.5, so they are not classes")],
)
def test_labels_that_are_not_class_numbers_are_explained(npz, y, task, message):
    with pytest.raises(ConfigError, match=message):
        prepare(config_of(f"{npz(x=X, y=y)} task={task} partition.clients=1"))


@given(st.data())
def test_a_damaged_npz_file_is_refused_or_read_right(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "damaged.npz"
    arrays = clients_of([3, 4])
    data.draw(st.sampled_from([np.savez, np.savez_compressed]))(path, **arrays)
    content = bytearray(path.read_bytes())
    place = data.draw(st.integers(0, len(content) - 1))
    content[place] ^= data.draw(st.integers(1, 255))
    path.write_bytes(content[: place if data.draw(st.booleans()) else None])
    try:
        train = read(f"data=npz data.path={path}")["train"]
    except ConfigError:
        return
    assert (train.x.tolist(), train.y.tolist()) == (arrays["x"].tolist(), arrays["y"].tolist())


def batch(overrides, split="train"):
    data = prepare(config_of(f"{overrides} partition=iid partition.clients=1 engine=serial")).data
    loader = Loader(data, torch.device("cpu"), split)
    return loader.fetch(torch.arange(len(data.y if split == "train" else data.held_out[split].y)))


def test_features_reach_the_model_by_the_documented_rule(npz):
    floats = RNG.normal(size=(4, 2)) * 100
    assert batch(npz(x=np.asfortranarray(floats.astype(">f8")), y=Y))[0].tolist() == floats.astype(np.float32).tolist()
    torch.testing.assert_close(batch(npz(x=GREY[:4], y=Y))[0], torch.tensor(GREY[:4]) / 255)
    torch.testing.assert_close(batch(npz(x=GREY[:4, 0], y=Y))[0], torch.tensor(GREY[:4, 0]).float())
    assert batch(f"{npz(x=np.ones((4, 5), np.int32), y=Y)} {custom('Attending')}")[0].dtype == torch.int64


def test_normalising_is_fitted_on_the_training_rows_alone(npz):
    data = npz(x=[[1.0, 0.1], [3, 0.1]], y=[0, 1], x_test=[[6.0, 1.1]], y_test=[0]) + " data.normalize=true"
    assert batch(data)[0].tolist() == [[-1, 0], [1, 0]]
    assert batch(data, "test")[0][0].tolist() == pytest.approx([4, 1])
    images = batch(npz(x=COLOUR.reshape(12, 3, 32, 32), y=LABELS) + " data.normalize=true")[0]
    assert images.std((0, 2, 3)).tolist() == pytest.approx([1] * 3, abs=1e-3)
    assert images.mean((0, 2, 3)).tolist() == pytest.approx([0] * 3, abs=1e-5)


@pytest.mark.parametrize(
    ("labels", "model", "classes", "listed"),
    [
        (["dog", "cat", "dog"], "", [1, 0, 1], ["cat", "dog"]),
        ([1.0, -1.0, 1.0], "", [1, 0, 1], [-1, 1]),
        ([3, 1, 2], custom("Plain"), [2, 0, 1], [1, 2, 3]),
        ([2, 0, 2], custom("Plain"), [2, 0, 2], [0, 1, 2]),
    ],
)
def test_labels_become_classes(run, npz, labels, model, classes, listed):
    data = f"{npz(x=np.zeros((3, 6)), y=labels)} {model}"
    assert batch(data)[1].tolist() == classes
    assert run(data, "rounds=1 partition.clients=1").summary["labels"] == listed
