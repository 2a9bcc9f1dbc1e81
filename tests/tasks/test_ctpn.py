"""CTPN's targets, loss, text lines and scores."""

import math

import numpy as np
import pytest
import torch
from conftest import config_of
from hypothesis import given, strategies as st

from simulator.models.networks.ctpn import HEIGHTS
from simulator.tasks.text import anchors, deteval, lines
from simulator.tasks.text.detection import RECIPES, smooth_l1

ROWS, COLUMNS = 4, 7
PAPER = RECIPES["paper"].linking
boxes = st.builds(
    lambda left, top, width, height: [left, top, min(left + width, 112), min(top + height, 64), 1],
    st.floats(0, 110, width=32),
    st.floats(0, 62, width=32),
    st.integers(1, 90),
    st.integers(1, 60),
)


def target(*pictures, size=(16 * COLUMNS, 16 * ROWS), key=0):
    y = torch.zeros(len(pictures), 2 + max(map(len, pictures)), 5)
    y[:, 0] = torch.tensor([*size, *size, key])
    for each, own in zip(y, pictures, strict=True):
        each[1 : 1 + len(own)] = torch.tensor(own).view(-1, 5)
    return y


def task(recipe="paper", more=""):
    return config_of(f"task=text_detection task.recipe={recipe} {more}").task


def perfect(y, rows=ROWS, columns=COLUMNS):
    wanted = anchors.assign(y, rows, columns)
    logit = 40.0 * wanted.positive - 20
    return torch.stack([-logit, logit, wanted.centre, wanted.height, wanted.side], 4)


def test_the_hand_worked_offsets_and_rates():
    anchor = torch.tensor(24.0), torch.tensor(33.0)
    offsets = anchors.encode(torch.tensor(10.0), torch.tensor(50.0), *anchor)
    assert offsets == pytest.approx((0.181818, 0.192372), abs=1e-6)
    assert anchors.decode(*offsets, *anchor) == pytest.approx((10, 50))
    config = config_of("+experiment=ctpn_icdar2013 data.path=x schedule.rounds=200")
    assert [config.schedule.lr_at(config.local.lr, epoch + 1) for epoch in (0, 5)] == pytest.approx([5e-5, 3e-4])
    assert smooth_l1(torch.tensor([0.1, -1.0]), 1 / 9).tolist() == pytest.approx([0.045, 1 - 1 / 18])


@given(st.lists(boxes, max_size=4))
def test_targets_equal_a_loop_over_strips_and_anchors(words):
    y = target(words, [])
    found = anchors.assign(y, ROWS, COLUMNS)
    assert not found.positive[1].any()

    def iou(word, row, height):
        overlap = max(min(word[3], 16 * row + 8 + height / 2) - max(word[1], 16 * row + 8 - height / 2), 0)
        return overlap / (word[3] - word[1] + height - overlap)

    for column in range(COLUMNS):
        strips = [
            word for word in y[0, 1:].tolist() if word[4] and word[0] < 16 * column + 16 and word[2] > 16 * column
        ]
        table = np.array(
            [[[iou(word, row, h) for h in HEIGHTS] for row in range(ROWS)] for word in strips]
            or np.zeros((1, ROWS, 10))
        )
        positive, best = found.positive[0, :, column].numpy(), table > table.max((1, 2), keepdims=True) - 1e-5
        assert positive[table.max(0) > 0.7001].all()
        assert not positive[(table.max(0) < 0.6999) & ~(best.any(0) & bool(strips))].any()
        assert all(positive[own].any() for own in best[: len(strips)])
        np.testing.assert_allclose(found.iou[0, :, column][~positive], table.max(0)[~positive], atol=1e-5)
        for row, k in np.argwhere(positive):
            offsets = found.centre[0, row, column, k], found.height[0, row, column, k]
            edges = anchors.decode(*offsets, 16 * row + 8, HEIGHTS[k])
            assert any(edges == pytest.approx((word[1], word[3]), abs=1e-3) for word in strips)


def test_sides_are_regressed_within_32_pixels_of_an_end():
    found = anchors.assign(target([[5, 16, 107, 32, 1]]), ROWS, COLUMNS)
    assert found.near_side[0, 1, :, 1].tolist() == [True, True, False, False, False, True, True]
    assert (16 * found.side[0, 1, [0, 1, 5, 6], 1]).tolist() == [-3, -19, 19, 3]


@pytest.mark.parametrize(("recipe", "knee"), [("paper", 1), ("ascend", 1 / 9)])
def test_the_hand_worked_loss(recipe, knee):
    """One strip of height 16 on a cell: the anchors of heights 11 and 23 have IoU 0.6875 and 0.6957 with it."""
    y, output = target([[20, 16, 30, 32, 1]]), torch.zeros(1, ROWS, COLUMNS, 10, 5)
    output[..., 2] = 0.5

    def l1(x):
        return x**2 / (2 * knee) if abs(x) < knee else abs(x) - knee / 2

    if recipe == "paper":
        classes, vertical = math.log(2), l1(0.5) + (l1(math.log(16 / 11)) + l1(math.log(16 / 23))) / 3
    else:
        # Within the border are 14 anchors a column. In the strip's, 6 have IoU over 0.3, and one of them is positive.
        classes, vertical = math.log(2) * (7 * 14 - 5) / 300, l1(0.5)
    assert task(recipe).losses(output, y).item() == pytest.approx(classes + vertical + 2 * l1(4 / 16))


@pytest.mark.parametrize(("recipe", "sampled"), [("paper", 128), ("ascend", 300)])
def test_the_sample_is_at_most_half_positive_and_filled_with_negatives(recipe, sampled):
    words, size = [[0, 16 * row, 640, 16 * row + 16, 1] for row in range(0, 12, 2)], (640, 192)
    output = torch.randn(1, 12, 40, 10, 5, generator=torch.Generator().manual_seed(0)).requires_grad_()

    def slopes(words, key):
        return torch.autograd.grad(task(recipe).losses(output, target(words, size=size, key=key)), output)[0][..., 1]

    many, few, other = slopes(words, 1), slopes(words[1:2], 1), slopes(words[1:2], 2)
    assert [(int((g < 0).sum()), int((g > 0).sum())) for g in (many, few)] == [(sampled // 2,) * 2, (40, sampled - 40)]
    assert torch.equal(few, other) == (recipe == "ascend")
    logits = (output[..., 1] - output[..., 0])[few > 0]
    assert logits.min() > 1 if recipe == "ascend" else abs(logits.mean()) < 0.5


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_picture_gets_gradient_and_one_without_text_a_finite_loss(recipe):
    y = target([[5, 9, 70, 30, 1]], [], [[40, 14.5, 41, 15, 1]])
    output = torch.randn(3, ROWS, COLUMNS, 10, 5, requires_grad=True)
    losses = task(recipe).losses(output, y)
    losses.sum().backward()
    assert losses.isfinite().all()
    assert output.grad.isfinite().all()
    assert output.grad.flatten(1).any(1).all()
    assert output.grad[2, ..., 1].min() < 0
    torch.testing.assert_close(
        losses, torch.cat([task(recipe).losses(*pair) for pair in zip(output.split(1), y.split(1), strict=True)])
    )


def test_what_is_ignored_or_outside_the_picture_is_not_trained_on():
    output = torch.zeros(1, ROWS, COLUMNS, 10, 5, requires_grad=True)
    task("ascend").losses(output, target([[0, 16, 32, 32, -1]], size=(64, 48))).backward()
    touched = output.grad[0, :, :, :2].flatten(2).any(2)
    assert touched.int().tolist() == [[1, 1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 0, 0, 0], [1, 1, 1, 1, 0, 0, 0], [0] * 7]


def test_a_perfect_output_gives_the_words_back_in_the_pictures_own_pixels():
    y = target([[5, 4, 75, 24, 1], [40, 34, 109, 60, 1]])
    output = perfect(y)[0]
    assert task().losses(output[None], y) < 1e-6
    assert sorted(task().detect(output, (112, 64), (224, 128)).tolist()) == [[10, 8, 149, 47], [80, 68, 217, 119]]
    unrefined = task(more="task.side_weight=0").detect(output, (100, 64), (100, 64))
    assert sorted(unrefined.tolist()) == [[0, 4, 79, 23], [32, 34, 99, 59]]
    assert task().detect(torch.zeros_like(output), (112, 64), (112, 64)).shape == (0, 4)


def strips(*proposals):
    table = np.array([[16 * column, top, 16 * column + 16, bottom, score] for column, top, bottom, score in proposals])
    return table[:, :4], table[:, 4]


@pytest.mark.parametrize(
    ("proposals", "expected"),
    [
        ([(0, 0, 20, 0.9), (3, 0, 20, 0.9), (7, 0, 20, 0.9)], [[0, 1]]),
        ([(0, 0, 20, 0.9), (1, 6, 26, 0.9), (2, 13, 33, 0.9)], [[0, 1]]),
        ([(0, 0, 20, 0.9), (1, 0, 14, 0.9), (2, 0, 9, 0.9)], [[0, 1]]),
        ([(0, 0, 20, 0.9), (1, 0, 20, 0.8), (1, 2, 22, 0.85), (2, 0, 20, 0.99)], [[0, 2, 3]]),
        ([(0, 0, 20, 0.8), (0, 2, 22, 0.9), (1, 0, 20, 0.9)], [[1, 2]]),
        ([(0, 0, 20, 0.9)], []),
    ],
    ids=["gap", "overlap", "heights", "best of the nearest column", "best predecessor", "alone"],
)
def test_linking(proposals, expected):
    assert lines.chains(*strips(*proposals), PAPER) == expected


def test_a_slanted_line_spans_its_fitted_edges_and_short_or_tall_ones_are_dropped():
    def found(*edges, linking=PAPER):
        output = torch.zeros(8, 8, 10, 5)
        for column, (top, bottom) in enumerate(torch.tensor(edges, dtype=torch.float32)):
            output[1, column, 3, 1:4] = torch.tensor([2.0, *anchors.encode(top, bottom, 24, 33)])
        return lines.text_lines(output, (128, 128), linking, False)

    score = 1 / (1 + math.exp(-2))
    np.testing.assert_allclose(found((10, 40), (14, 40), (12, 43)), [[0, 11, 48, 42.5, score]], atol=1e-4)
    assert not len(found((10, 20), (10, 20)))
    assert not len(found(*[(0, 41)] * 3))
    assert not len(found(*[(0, 20)] * 3, linking=RECIPES["ascend"].linking))


def test_nms_is_greedy():
    table = np.array([[0, 0, 10, 10], [0, 4, 10, 14], [0, 8, 10, 18], [20, 0, 30, 10]], float)
    assert lines.suppress(table, np.array([0.9, 0.8, 0.7, 0.95])) == [3, 0, 2]
    assert lines.suppress(table, np.array([0.8, 0.9, 0.7, 0.5])) == [1, 3]


WORD, NEXT = [0, 0, 99, 19], [100, 0, 199, 19]


@pytest.mark.parametrize(
    ("truths", "ignored", "detections", "expected"),
    [
        ([WORD, NEXT], [], [NEXT, WORD], (1, 1)),
        ([WORD], [], [[0, 0, 49, 19], [50, 0, 99, 19]], (0.8, 0.8)),
        ([WORD, NEXT], [], [[0, 0, 199, 19]], (1, 1)),
        ([WORD], [], [[0, 0, 79, 19]], (1, 1)),
        ([WORD], [], [[0, 0, 78, 19]], (0, 0)),
        ([WORD], [], [[0, 0, 99, 49]], (1, 1)),
        ([WORD], [], [[0, 0, 99, 50]], (0, 0)),
        ([WORD], [], [WORD, [95, 0, 300, 19]], (1, 0.5)),
        ([WORD, NEXT], [], [[0, 0, 104, 19]], (0.5, 1)),
        ([WORD], [NEXT], [WORD, [120, 0, 240, 19]], (1, 1)),
        ([WORD], [NEXT], [WORD, [180, 0, 240, 19]], (1, 0.5)),
        ([], [], [WORD], (0, 0)),
        ([WORD], [], [], (0, 0)),
    ],
)
def test_deteval(truths, ignored, detections, expected):
    found = deteval.rates(deteval.tally(truths, ignored, detections)._asdict())
    assert (found["recall"], found["precision"]) == pytest.approx(expected)
    assert found["f1"] == pytest.approx(2 * math.prod(expected) / (sum(expected) or 1))


def test_credits_are_totalled_over_pictures_before_dividing():
    y = target([[5, 4, 75, 24, 1]], [[5, 4, 75, 24, 1], [0, 30, 50, 44, 1], [30, 48, 90, 62, 1]])
    scores = task().scores(perfect(y[:1]).expand(2, -1, -1, -1, -1), y)
    found = task().summary({name: values.mean().numpy() for name, values in scores.items()})
    assert (found["recall"], found["precision"], found["f1"]) == pytest.approx((0.5, 1, 2 / 3))


@pytest.mark.parametrize(
    ("backbone", "parameters"), [("vgg16", 14_714_688), ("resnet18", 11_176_512), ("resnet34", 21_284_672)]
)
def test_the_backbones_have_their_known_sizes_and_a_stride_of_16(backbone, parameters):
    with torch.device("meta"):
        module = config_of(f"model=ctpn model.backbone={backbone}").model.build((3, 48, 80), 1)
        assert sum(p.numel() for p in module.backbone.parameters()) == parameters
        assert module(torch.zeros(2, 3, 48, 80)).shape == (2, 3, 5, 10, 5)


def test_the_lstm_runs_both_ways_along_each_row():
    module = config_of("model=ctpn model.width=2 model.hidden=4").model.build((3, 48, 80), 1)
    cells = torch.rand(1, 16, 3, 5, requires_grad=True)
    module.window.register_forward_hook(lambda *_: cells)
    module(torch.zeros(1, 3, 48, 80))[0, 1, 2].sum().backward()
    assert cells.grad[0].any(0).tolist() == [[False] * 5, [True] * 5, [False] * 5]
