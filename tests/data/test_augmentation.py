"""Augmentation."""

import colorsys
from itertools import starmap

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import clients_of, rounds_of
from hypothesis import given, strategies as st
from scipy.ndimage import gaussian_filter

from simulator.data.augment.augmentation import Augmentation
from simulator.randomness import hashed

KEYS = hashed(np.zeros(1, np.uint64), np.arange(4000))
ALL = "data.augment=[crop,flip,erase,mixup] data.crop_padding=1"


def augmented(names, images, **settings):
    """The images after these steps, and their draws."""
    augmentation = Augmentation(tuple(names), **settings)
    draws = augmentation.draw(KEYS[: len(images)], *images.shape[2:])
    return augmentation.apply(images, None, torch.from_numpy(draws))[0], draws


@given(st.sets(st.sampled_from(["crop", "flip", "erase"])), st.integers(0, 3), st.integers(1, 9), st.integers(1, 9))
def test_a_batch_equals_one_image_at_a_time(names, padding, height, width):
    images = torch.rand(6, 2, height, width) + 1
    found = augmented(names, images, padding=padding)[0]
    draws = augmented(["crop", "flip", "erase"], images, padding=padding)[1].astype(int)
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


@given(st.integers(1, 12), st.integers(1, 12))
def test_a_resized_crop_is_torchs_bilinear_resize_of_its_window(height, width):
    images = torch.rand(5, 2, height, width)
    found, draws = augmented(["resized_crop"], images, least_area=0.2)
    for image, result, (top, bottom, left, right) in zip(images, found, draws.astype(int), strict=True):
        expected = F.interpolate(image[None, :, top:bottom, left:right], (height, width), mode="bilinear")
        torch.testing.assert_close(result, expected[0], atol=1e-5, rtol=0)


def test_colour_steps_equal_their_definitions():
    images = torch.rand(30, 3, 3, 4)
    images[0], images[1, 1] = 0.5, images[1, 0]
    found, draws = augmented(["jitter", "grey"], images * 4 - 1, black=-1.0, span=4.0)
    for image, result, (bright, contrast, saturation, hue, grey) in zip(images, found, draws, strict=True):
        pixels, weights = image.flatten(1).T.numpy(), np.array([[0.299], [0.587], [0.114]])
        pixels = (pixels * bright).clip(0, 1)
        pixels = (contrast * pixels + (1 - contrast) * (pixels @ weights).mean()).clip(0, 1)
        pixels = (saturation * pixels + (1 - saturation) * pixels @ weights).clip(0, 1)
        pixels = np.array(
            [colorsys.hsv_to_rgb((h + hue) % 1, s, v) for h, s, v in starmap(colorsys.rgb_to_hsv, pixels)]
        )
        expected = np.broadcast_to(pixels @ weights if grey else pixels, pixels.shape)
        np.testing.assert_allclose(result.flatten(1).T, expected * 4 - 1, atol=1e-4)


def test_blur_is_a_mirrored_gaussian_of_three_by_three():
    images = torch.rand(20, 1, 5, 4)
    for image, result, (weight,) in zip(images, *augmented(["blur"], images), strict=True):
        sigma = (-0.5 / np.log(weight / (1 - 2 * weight))) ** 0.5 if weight else 0
        assert sigma <= 2
        np.testing.assert_allclose(result[0], gaussian_filter(image[0], sigma, mode="mirror", radius=1), atol=1e-6)


def test_colours_change_alike_whatever_the_scaling(npz):
    arrays = clients_of([8], (3, 4, 4))
    data = npz(**arrays | {"x": (arrays["x"] * 40 + 128).clip(0, 255).astype("uint8")})
    views = []
    for normalize in ("false", "true"):
        fed = next(rounds_of(f"{data} data.augment=[jitter,grey] data.normalize={normalize}"))[0]
        x = fed.trainer.batches(fed.planner.plan(fed.sample(), 0), 0).batch(slice(1), slice(8)).x.numpy()
        views.append(x * fed.data.scaling[1] + fed.data.scaling[0])
    np.testing.assert_allclose(*views, atol=1e-2)


def test_the_draws_have_the_stated_distributions():
    augmentation = Augmentation(("crop", "flip", "erase"), 4, 0.2)
    top, left, flip, y0, y1, x0, x1 = augmentation.draw(KEYS, 32, 32).astype(int).T
    assert len(set(zip(top, left, strict=True))) == 81
    assert np.bincount(top) / 4000 == pytest.approx([1 / 9] * 9, abs=0.02)
    area = (y1 - y0) * (x1 - x0) / 1024
    assert (flip.mean(), (area > 0).mean(), area[area > 0].mean()) == pytest.approx((0.5, 0.5, 0.177), abs=0.025)
    shares = augmentation.coefficients(KEYS)
    assert (shares.mean(), shares.var()) == pytest.approx((0.5, 1 / (4 * 1.4)), abs=0.015)
    views = Augmentation(("resized_crop", "jitter", "grey", "blur"), least_area=0.5)
    y0, y1, x0, x1, *jitters, grey, blur = views.draw(KEYS, 64, 64).T
    assert np.quantile((y1 - y0) * (x1 - x0) / 64**2, [0, 1]) == pytest.approx([0.5, 1], abs=0.02)
    assert np.ptp(jitters, axis=1) == pytest.approx([0.8, 0.8, 0.4, 0.2], abs=0.01)
    assert ((jitters[3] != 0).mean(), grey.mean(), (blur > 0).mean()) == pytest.approx((0.8, 0.2, 0.48), abs=0.025)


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
