"""Crop, flip, erasing and mixup."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import clients_of
from hypothesis import given
from hypothesis import strategies as st

from simulator.data.augmentation import Augmentation
from simulator.randomness import hashed

KEYS = hashed(np.zeros(1, np.uint64), np.arange(4000))
ALL = "data.augment=[crop,flip,erase,mixup] data.crop_padding=1"


@given(st.sets(st.sampled_from(["crop", "flip", "erase"])), st.integers(0, 3), st.integers(1, 9), st.integers(1, 9))
def test_a_batch_equals_one_image_at_a_time(names, padding, height, width):
    augmentation, images = Augmentation(tuple(names), padding), torch.rand(6, 2, height, width) + 1
    draws = augmentation.draw(KEYS[:6], height, width)
    found = augmentation.apply(images, torch.from_numpy(draws))
    for image, result, (top, left, flip, y0, y1, x0, x1) in zip(images.clone(), found, draws, strict=True):
        assert 0 <= y0 <= y1 <= height
        assert 0 <= x0 <= x1 <= width
        if "crop" in names:
            image = F.pad(image, [padding] * 4)[:, top : top + height, left : left + width]
        if "flip" in names and flip:
            image = image.flip(2)
        if "erase" in names:
            image[:, y0:y1, x0:x1] = 0
        assert torch.equal(result, image)


def test_the_draws_have_the_stated_distributions():
    augmentation = Augmentation((), 4, 0.2)
    top, left, flip, y0, y1, x0, x1 = augmentation.draw(KEYS, 32, 32).T
    assert len(set(zip(top, left, strict=True))) == 81
    assert np.bincount(top) / 4000 == pytest.approx([1 / 9] * 9, abs=0.02)
    area = (y1 - y0) * (x1 - x0) / 1024
    assert (flip.mean(), (area > 0).mean(), area[area > 0].mean()) == pytest.approx((0.5, 0.5, 0.177), abs=0.025)
    shares = augmentation.coefficients(KEYS)
    assert (shares.mean(), shares.var()) == pytest.approx((0.5, 1 / (4 * 1.4)), abs=0.015)


@pytest.mark.parametrize("model", ["mlp", "lenet5", "resnet8"])
def test_a_clients_augmentation_is_the_same_in_any_pack_and_engine(run, npz, model):
    common = npz(**clients_of([3, 14, 6, 11], (2, 8, 8))), f"model={model} rounds=2 local.batch_size=4 local.lr=0.005"
    common += ("local.accumulate=2 local.epochs=2",)
    serial = run(*common, ALL, "engine=serial")
    torch.testing.assert_close(
        run(*common, ALL, "engine=stacked pack_size=4").weights, serial.weights, atol=1e-4, rtol=0
    )
    assert serial.model_bytes != run(*common, "engine=serial").model_bytes


def test_central_training_augments_alike_on_any_ranks(run, npz):
    common = npz(**clients_of([21], (8, 8))), ALL, "algorithm=centralized rounds=2 local.batch_size=5"
    torch.testing.assert_close(run(*common, nprocs=3).weights, run(*common).weights, atol=1e-5, rtol=0)


def test_evaluation_is_never_augmented(run):
    assert run("rounds=0", ALL).summary["test/loss"] == run("rounds=0").summary["test/loss"]
