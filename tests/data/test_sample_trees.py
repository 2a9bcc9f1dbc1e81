"""Samples that are tuples or dictionaries of tensors, or of unequal length."""

import copy

import numpy as np
import pytest
import records
import safetensors.torch
import torch
import torch.nn.functional as F
from conftest import data_of
from hypothesis import given, strategies as st

import simulator
from simulator.data.federated import FederatedData
from simulator.data.sources.trees import as_features, leaves_of
from simulator.engine.batches.loader import Loader
from simulator.errors import ConfigError
from simulator.models.arguments import Arguments
from simulator.models.unpacking import Unpacker

TRAINING = "partition=natural data.test_fraction=0 local.shuffle=false local.batch_size=4 local.lr=0.1"
# A form of sample, whether it is ragged, its model, and how a plain loop calls that with one sample.
KINDS = {
    "tuple": ("pair", False, "Mixed", lambda model, s, f, c: model(s, f)),
    "dictionary": ("flat", False, "Mixed", lambda model, s, f, c: model(s, f, c)),
    "ragged tuple": ("pair", True, "Mixed", lambda model, s, f, c: model(s, f)),
    "ragged dictionary": ("nested", True, "Mixed", lambda model, s, f, c: model(s, f)),
    "ragged alone": ("series", True, "SeriesOnly", lambda model, s, f, c: model(s)),
    "deep": ("deep", False, "Deep", lambda model, s, f, c: model(s, {"facts": f, "more": (c, f[:, :1])})),
}


def given_as(form, model=None, ragged=False):
    data = f"data=custom data._target_=records.Records +data.form={form} +data.ragged={ragged}"
    return (
        data
        + " data.test_fraction=0 partition.clients=4"
        + (f" model=custom model._target_=records.{model}" if model else "")
    )


def of_kind(kind):
    form, ragged, model, _ = KINDS[kind]
    return given_as(form, model, ragged).replace(" partition.clients=4", ""), TRAINING


def bits(result):
    """Of the weights alone. Their file also says how a sample is laid out."""
    return safetensors.torch.save(result.weights)


def plain_round(model, data, call):
    """FedAvg, with each sample passed by itself and so with no padding."""
    mean = {name: torch.zeros_like(w) for name, w in model.state_dict().items()}
    for client in data.client.unique():
        local, rows = copy.deepcopy(model), torch.where(data.client == client)[0]
        optimizer = torch.optim.SGD(local.parameters(), 0.1)
        for batch in rows.split(4):
            samples = [(data.series[k, : data.lengths[k]], data.facts[k], data.category[k]) for k in batch]
            outputs = torch.cat([call(local, *(each[None] for each in sample)) for sample in samples])
            optimizer.zero_grad()
            F.cross_entropy(outputs, data.y[batch]).backward()
            optimizer.step()
        mean = {name: mean[name] + w * len(rows) / len(data) for name, w in local.state_dict().items()}
    model.load_state_dict(mean)


@pytest.mark.parametrize("kind", KINDS)
def test_every_engine_agrees_with_a_plain_loop(run, on_gpu, kind):
    form, ragged, name, call = KINDS[kind]
    model = getattr(records, name)()
    model.load_state_dict(run(*of_kind(kind), "rounds=0").weights)
    for _ in range(2):
        plain_round(model, records.Records(form, ragged), call)
    common = *of_kind(kind), "rounds=2"
    captured = on_gpu(*common, "engine=stacked capture=true")
    for found in (run(*common, "engine=serial"), run(*common, "engine=stacked pack_size=5"), captured):
        torch.testing.assert_close(found.weights, model.state_dict(), atol=1e-6, rtol=0)
        assert "warning" not in found.log
        assert "only batches of equal size" not in found.log
    assert captured.summary["capture"] is True


@pytest.mark.parametrize("kind", ["tuple", "dictionary", "ragged tuple"])
def test_the_bits_are_the_same_on_two_ranks_and_after_a_resume(run, kind):
    common = *of_kind(kind), "data.test_fraction=0.25 data.normalize=true algorithm=ditto engine=stacked pack_size=2"
    part = run(*common, "rounds=1", nprocs=2)
    assert run("resume=true rounds=2", folder=part.path, nprocs=2).outcome == run(*common, "rounds=2").outcome


def test_three_parts_are_two_inputs_only_for_a_model_that_needs_two(run):
    assert "are read as two inputs and a label" in (found := run(given_as("triple", "Mixed"), "rounds=1")).log
    assert bits(found) == bits(run(given_as("pair", "Mixed"), "rounds=1"))
    assert "samples of three are read as (x, y, client)" in run(given_as("triple"), "rounds=0").log
    assert "samples of three" not in run(given_as("series"), "rounds=0").log


def test_more_than_three_parts_are_inputs_and_a_label(run):
    expected = bits(run(given_as("flat", "Three"), "rounds=1"))
    assert bits(run(given_as("quadruple", "Three"), "rounds=1")) == expected


@pytest.mark.parametrize("form", ["pair", "nested"])
def test_a_forward_with_one_argument_gets_the_whole_tree(run, form):
    expected = bits(run(given_as(form, "Mixed"), "rounds=1"))
    assert bits(run(given_as(form, "OneArgument"), "rounds=1")) == expected


def test_tensors_of_one_shape_are_rows_of_one_unless_the_model_needs_them_apart():
    assert data_of(*given_as("twins").split())[0].x.shape[1:] == (2, 6, 4)
    assert [leaf.shape for leaf in data_of(*given_as("twins", "Twins").split())[0].inputs.leaves] == [(6, 4)] * 2


def test_a_dictionary_with_a_usual_key_gives_that_alone_once_the_others_are_ignored():
    data, notes = data_of(*given_as("described").split(), "data.ignore=facts")
    assert (data.x.shape[1:], data.inputs) == ((6, 4), None)
    assert "the model doesn't get the samples' facts, file" in notes


@pytest.mark.parametrize("model", [None, "SeriesOnly"])
def test_a_dictionary_of_one_input_trains_like_that_input(run, model):
    common = "rounds=1 data.augment=[flip]"
    assert bits(run(given_as("pixels", model), common)) == bits(run(given_as("series", model), common))


@pytest.mark.parametrize("method", ["", "algorithm=feddct algorithm.split=2"])
def test_a_built_in_model_gets_the_tensors_side_by_side(run, npz, method):
    data = records.Records("nested")
    joined = npz(x=torch.cat([data.facts, data.series.flatten(1)], 1), y=data.y)
    found = run(given_as("nested"), method, "rounds=1 data.test_fraction=0 engine=serial")
    assert bits(found) == bits(run(joined, method, "partition.clients=4 rounds=1 engine=serial"))
    assert "x.facts, x.series flattened and side by side" in found.log


def test_what_the_model_cannot_take_is_named(run):
    assert "takes samples of one size only" in run(given_as("series", None, True), "rounds=0").log
    with pytest.raises(ConfigError, match="missing 1 required positional argument: 'rest'"):
        run(given_as("flat", "Deep"))


def test_keys_that_fit_no_argument_and_augmentation_are_refused(run):
    with pytest.raises(ConfigError, match="forward takes left, right, but a sample has the keys facts, series"):
        run(given_as("nested", "Twins"))
    with pytest.raises(ConfigError, match=r"data\.augment: needs samples that are one tensor each"):
        run(given_as("pair", "Mixed"), "data.augment=[flip]")


def test_npz_files_arrays_and_hugging_face_give_what_the_dataset_does(run, npz, tmp_path):
    import datasets

    data, model = records.Records("pair"), "model=custom model._target_=records.Mixed rounds=1"
    expected = run(*of_kind("tuple"), "rounds=1")
    rest = {"y": data.y, "client": data.client}
    for arrays in ({"x.0": data.series, "x.1": data.facts}, {"x_train.facts": data.facts, "x.series": data.series}):
        assert bits(run(npz(**arrays, **rest), TRAINING, model)) == bits(expected)
    for number, x in enumerate([(data.series, data.facts), {"series": data.series, "facts": data.facts}]):
        result = simulator.run(f"{TRAINING} {model} run_dir={tmp_path}/{number}", data=(x, data.y, data.client))
        torch.testing.assert_close(result.model.state_dict(), expected.weights, atol=0, rtol=0)
        assert result.model(data.series, data.facts).shape == (len(data), 2)

    ragged = records.Records("pair", ragged=True)
    series = [own[:length].tolist() for own, length in zip(ragged.series, ragged.lengths, strict=True)]
    columns = {"series": series, "facts": ragged.facts.tolist(), "y": data.y.tolist(), "site": data.client.tolist()}
    datasets.Dataset.from_dict(columns).save_to_disk(tmp_path / "set")
    found = run(f"data=huggingface data.path={tmp_path}/set data.label=y data.client=site", TRAINING, model)
    assert bits(found) == bits(run(*of_kind("ragged tuple"), "rounds=1"))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x.0": (6, 2), "x.2": (6, 2)}, "'x' must be one tensor, or a tuple numbered from 0, or a dictionary"),
        ({"x": (6, 2), "x.a": (6, 2)}, "'x' must be one tensor"),
        ({"x.a": (6, 2), "x.b": (5, 2)}, "'y' must hold one value for each of 5 samples"),
        ({"x.a": (6, 2), "x.b": (6,), "x_test.a": (6, 2), "y_test": (6,)}, "has the tensors x.a, x.b, but 'x_test'"),
        ({"x.a": (6, 2), "x_test.a": (6, 3), "y_test": (6,)}, r"'x.a' holds float64 rows of shape \(2,\)"),
        ({"x": (6, 2), "y.a": (6,)}, "'y' must be one tensor, .* there are y, y.a"),
    ],
)
def test_arrays_that_make_no_tree_are_refused(npz, arrays, message):
    with pytest.raises(ConfigError, match=message):
        data_of(*npz(**{key: np.ones(shape) for key, shape in ({"y": (6,)} | arrays).items()}).split())


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (np.array([0, np.nan]), r"row 1 of 'x\.b' holds NaN"),
        (np.array(["a", "b"]), r"'x\.b' must hold numbers"),
        ([np.ones(2), np.ones((2, 2))], r"'x\.b' differs in its number of axes"),
        ([np.ones((0, 1)), np.ones((0, 1))], r"'x\.b' is empty in every sample"),
    ],
)
def test_values_that_cannot_be_stored_are_refused(second, message):
    with pytest.raises(ConfigError, match=message):
        as_features({"x": {("a",): np.ones(2), ("b",): second}})


def test_normalising_goes_by_feature_and_leaves_out_padding_and_integers():
    data, _ = data_of(*given_as("flat", ragged=True).split(), "data.normalize=true", "data.test_fraction=0")
    source = records.Records("flat", ragged=True)
    steps = torch.cat([own[:length] for own, length in zip(source.series, source.lengths, strict=True)]).numpy()
    facts = source.facts.numpy()
    assert list(data.tree_scaling) == ["x.facts", "x.series"]
    np.testing.assert_allclose(data.tree_scaling["x.facts"], [facts.mean(0), facts.std(0)], rtol=1e-5)
    np.testing.assert_allclose(data.tree_scaling["x.series"], [[steps.mean(0)], [steps.std(0)]], rtol=1e-5)


@given(st.integers(0, 2**32 - 1), st.sampled_from(["largest", "bucket", "longest"]))
def test_any_tree_comes_back_from_its_columns(seed, pads_to):
    rng = np.random.default_rng(seed)
    forms = [(rng.integers(3), rng.choice(["float32", "int64", "bool"])) for _ in range(3)]

    def sample():
        a, b, c = (np.asarray(rng.integers(-9, 9, rng.integers(1, 4, axes))).astype(dtype) for axes, dtype in forms)
        return {"first": a, "rest": {"b": b, "c": c}}

    samples = [leaves_of(sample()) for _ in range(4)]
    features, inputs = as_features({"x": {path: [each[path] for each in samples] for path in samples[0]}})
    masks = {leaf.path: str(leaf.path) for leaf in inputs.leaves if leaf.ragged}
    arguments = Arguments("tree", {name: path for path, name in masks.items()}, {"first": "first", "rest": "rest"})
    rows = np.arange(4)
    data = FederatedData(features["x"], rows, rows, np.array([0, 4]), {}, rows, rows[:1], None, True, pads_to=pads_to)
    x, _ = Loader(data, torch.device("cpu")).fetch(torch.arange(4))
    _, found = Unpacker(inputs, arguments)(None, (x,), {})
    for path in samples[0]:
        batch, ragged = leaves_of(found)[path].numpy(), next(leaf.ragged for leaf in inputs.leaves if leaf.path == path)
        for row, expected in enumerate(each[path] for each in samples):
            inside = np.asarray(batch[row][tuple(map(slice, expected.shape))])
            np.testing.assert_array_equal(inside, expected, strict=True)
            assert np.count_nonzero(batch[row]) == np.count_nonzero(expected)
            if ragged:
                mask, sizes = found[masks[path]][row], [expected.shape[axis] for axis in ragged]
                assert mask[tuple(map(slice, sizes))].all()
                assert mask.sum() == np.prod(sizes)
