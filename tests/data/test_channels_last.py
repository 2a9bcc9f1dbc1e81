"""Pictures as Keras and MedMNIST save them."""

import numpy as np
import pytest
import torch
from conftest import data_of
from torch import nn

import simulator
from simulator.data.files import cache

rng = np.random.default_rng(0)
PIXELS, Y = rng.integers(256, size=(16, 8, 6, 3), dtype=np.uint8), np.arange(16) % 2
FIRST = PIXELS.transpose(0, 3, 1, 2)


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_convolutional_model_trains_as_on_pictures_with_the_channels_first(run, npz, monkeypatch, is_mapped):
    more = "model=resnet8 rounds=1 partition.clients=1 data.test_fraction=0.25 data.normalize=true data.augment=[flip]"
    expected = run(npz(x=FIRST, y=Y), more)
    monkeypatch.setattr(cache, "IN_MEMORY", 100 if is_mapped else 2**30)
    found = run(npz(x=PIXELS, y=Y), more)
    assert found.outcome == expected.outcome
    assert "warning" not in found.log


class Own(nn.Module):
    def __init__(self, takes_last):
        super().__init__()
        self.layer, self.takes_last = nn.Linear(144, 2), takes_last

    def forward(self, x):
        assert x.shape[1:] == ((8, 6, 3) if self.takes_last else (3, 8, 6))
        return self.layer((x.movedim(3, 1) if self.takes_last else x).flatten(1))


def test_a_model_that_takes_the_channels_last_gets_them_so_and_augmented_as_pictures(tmp_path):
    def trained(x, takes_last):
        steps = "data.augment=[resized_crop,crop,flip,jitter,grey,blur,erase]"
        overrides = f"device=cpu nprocs=1 rounds=2 partition.clients=2 {steps} run_dir={tmp_path}/{takes_last}"
        torch.manual_seed(0)
        return simulator.run(overrides.split(), model=Own(takes_last), data=(x, Y)).model.layer.weight

    torch.testing.assert_close(trained(PIXELS, True), trained(FIRST, False))


def test_a_dense_model_sees_the_numbers_in_the_files_order(run, npz):
    more = "rounds=1 partition.clients=2"
    x = PIXELS.astype(np.float32) / 255
    flat = run(npz(x=x.reshape(16, -1), y=Y), more)
    torch.testing.assert_close(run(npz(x=x, y=Y), more).weights, flat.weights, atol=0, rtol=0)
    scaled = ((x - x.mean((0, 1, 2))) / x.std((0, 1, 2))).reshape(16, -1)
    found = run(npz(x=x, y=Y), more, "data.normalize=true")
    torch.testing.assert_close(found.weights, run(npz(x=scaled, y=Y), more).weights)
    assert "warning" not in run(npz(x=x, y=Y), more, "data.normalize=true data.augment=[jitter]").log


@pytest.mark.parametrize(
    "names",
    [("x_train", "y_train", "x_test", "y_test"), ("train_images", "train_labels", "test_images", "test_labels")],
)
def test_the_names_of_keras_and_medmnist(npz, names):
    arrays = PIXELS[:10], Y[:10, None].astype(np.uint8), PIXELS[10:], Y[10:, None].astype(np.uint8)
    data, _ = data_of(*npz(**dict(zip(names, arrays, strict=True))).split(), "partition.clients=2")
    np.testing.assert_equal([data.x, data.y], [PIXELS[:10], Y[:10]])
    np.testing.assert_equal([data.held_out["test"].x, data.held_out["test"].y], [PIXELS[10:], Y[10:]])
