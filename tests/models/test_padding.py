"""Padding never changes an output, and a model gets all of a sample's inputs. The reference is each sample alone."""

import copy
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import simulator
from simulator.cli.main import main
from simulator.errors import ConfigError
from simulator.job import loop

generator = torch.Generator().manual_seed(0)
SERIES, OTHERS = (
    [torch.randn(n, 4, generator=generator) for n in (2 + (k * step) % 6 for k in range(12))] for step in (1, 5)
)
IDS = [torch.randint(1, 18, (len(own),), generator=generator) for own in SERIES]
Y = torch.arange(12) % 2
ONE_STEP = "device=cpu rounds=1 partition.clients=1 data.test_fraction=0 local.batch_size=12 local.lr=1"


@pytest.fixture
def train(tmp_path):
    numbers = itertools.count()

    def train(model, samples, more=""):
        result = simulator.run(f"{ONE_STEP} {more} run_dir={tmp_path}/{next(numbers)}", model=model, data=samples)
        return result.model, (result.run_dir / "run.log").read_text()

    return train


def labelled(inputs):
    return list(zip(inputs, Y, strict=True))


def assert_trains_as_alone(found, model, alone):
    """`alone` gives a model's logits for one sample, by its number."""
    model = copy.deepcopy(model).train()
    F.cross_entropy(torch.stack([alone(model, k).flatten() for k in range(12)]), Y).backward()
    expected = {name: p - (0 if p.grad is None else p.grad) for name, p in model.named_parameters()}
    torch.testing.assert_close(dict(found.named_parameters()), expected, atol=2e-5, rtol=0)


def mean(steps, mask):
    return steps.mean(1) if mask is None else (steps * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.steps, self.head = nn.Linear(4, 4), nn.Linear(4, 2)


class Last(Layers):
    def forward(self, x):
        return self.head(self.steps(x).tanh()[:, -1]).squeeze()


class Largest(Layers):
    def forward(self, x):
        return self.head(self.steps(x).amax(1))


class Masked(Layers):
    def forward(self, x, mask=None):
        return self.head(mean(self.steps(x).tanh(), mask))


class Leaking(Layers):
    """Each step sees the next, which may be padding. Its head starts at 0, which hides that."""

    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.head.weight)

    def forward(self, x, mask=None):
        return self.head(mean(self.steps(x).tanh().roll(-1, 1), mask))


class Encoder(Layers):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)

    def forward(self, src, src_mask=None, src_key_padding_mask=None):
        return self.head(self.layer(src, src_mask, src_key_padding_mask)[:, 0])


@pytest.mark.parametrize(
    ("kind", "is_unpadded"), [(Last, True), (Largest, True), (Leaking, True), (Masked, False), (Encoder, False)]
)
def test_series_train_as_each_alone_would(train, kind, is_unpadded):
    found, log = train(kind(), labelled(SERIES))
    assert_trains_as_alone(found, kind(), lambda model, k: model(SERIES[k][None]))
    assert ("unpadded" in log, "warning" in log) == (is_unpadded, False)
    assert found(SERIES[0][None]).numel() == 2


class Two(Layers):
    def forward(self, first, second, mask=None):
        return self.head(mean(self.steps(first), mask) * self.steps(second).mean(1))


def test_two_series_with_one_mask(train):
    found, _ = train(Two(), labelled(zip(SERIES, OTHERS, strict=True)))
    assert_trains_as_alone(found, Two(), lambda model, k: model(SERIES[k][None], OTHERS[k][None]))


class Words(Layers):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(18, 4)

    def forward(self, input_ids, mask=None):
        return self.head(mean(self.words(input_ids), mask))


class WordsAsTorch(Words):
    def forward(self, x, padding_mask=None):
        return super().forward(x, None if padding_mask is None else ~padding_mask)


def with_masks(**more):
    ids = nn.utils.rnn.pad_sequence(IDS, batch_first=True)
    return [{"input_ids": own, "attention_mask": (own > 0).long(), "label": y, **more} for own, y in labelled(ids)]


@pytest.mark.parametrize("kind", [Words, WordsAsTorch])
@pytest.mark.parametrize(
    "samples", [with_masks(token_type_ids=torch.zeros(7)), [tuple(s.values()) for s in with_masks()]]
)
def test_the_samples_own_mask_reaches_an_argument_of_another_name(train, kind, samples):
    if kind is WordsAsTorch and isinstance(samples[0], dict):
        samples = with_masks()
    assert_trains_as_alone(train(kind(), samples)[0], kind(), lambda model, k: model(IDS[k][None]))


def decoder():
    import transformers

    sizes = {"vocab_size": 20, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2, "initializer_range": 0.3}
    drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        **sizes, **drops, pad_token_id=19, bos_token_id=18, eos_token_id=19, use_cache=False
    )
    return transformers.GPT2ForSequenceClassification(config)


def test_a_decoder_gets_its_own_padding_token(train):
    samples = [{"input_ids": own, "attention_mask": torch.ones_like(own), "label": y} for own, y in labelled(IDS)]
    found, log = train(decoder(), samples, "engine=serial")
    assert_trains_as_alone(found, decoder(), lambda model, k: model(IDS[k][None]).logits)
    assert "unpadded" not in log


class PassesMaskOn(Encoder):
    def forward(self, x, mask=None):
        return super().forward(x, src_key_padding_mask=mask)


class Normed(Masked):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x, mask=None):
        return super().forward(self.norm(x.mT).mT, mask)


class Swallowing(Words):
    def forward(self, input_ids, attention_mask, **others):
        return super().forward(input_ids, attention_mask)


class Wide(Layers):
    def forward(self, x):
        return self.head(self.steps(x).unfold(1, 3, 1).mean((1, 3)))


WITH_FACTS = [{"image": own[:2], "age": k % 5, "index": k, "label": Y[k]} for k, own in enumerate(SERIES)]


@pytest.mark.parametrize(
    ("kind", "samples", "message"),
    [
        (PassesMaskOn, labelled(SERIES), "Its `mask` is true for data.*call it `padding_mask`"),
        (Normed, labelled(SERIES), "with BatchNorm the samples can't go apart"),
        (Wide, labelled(SERIES), "fails on the shortest samples"),
        (Words, with_masks(age=3), r"doesn't take the samples' age.*data.ignore=\[age\]"),
        (Swallowing, with_masks(age=3), "doesn't take the samples' age"),
        (Masked, WITH_FACTS, r"doesn't take the samples' age\."),
        (None, WITH_FACTS, r"they also have age\. Say 'data.ignore=\[age\]'"),
        (None, with_masks(), "takes token ids for magnitudes"),
    ],
)
def test_what_would_be_lost_is_refused(train, kind, samples, message):
    with pytest.raises(ConfigError, match=message):
        train(kind, samples)


class WithAge(Masked):
    def forward(self, x, age=0):
        return super().forward(x) * (1 + torch.as_tensor(age).reshape(-1, 1))


def test_an_optional_input_is_given_and_an_ignored_one_is_not(train):
    found, _ = train(WithAge(), WITH_FACTS)
    assert_trains_as_alone(found, WithAge(), lambda model, k: model(SERIES[k][None, :2], k % 5))
    found, _ = train(WithAge(), WITH_FACTS, "data.ignore=age")
    assert_trains_as_alone(found, WithAge(), lambda model, k: model(SERIES[k][None, :2]))


def series():
    return labelled(SERIES)


UNPADDED = (
    f"data=custom data._target_={__name__}.series partition.clients=3 model=custom model._target_={__name__}.Largest"
)


def test_unpadded_batches_give_the_same_bits_on_two_ranks_and_after_a_resume(run):
    common = UNPADDED, "algorithm=fedproto schedule.rounds=2"
    part = run(*common, "rounds=1", nprocs=2)
    assert run("resume=true rounds=2", folder=part.path).personal.keys() == {"0", "1", "2"}
    assert part.outcome[0] == run(*common, "rounds=2").outcome[0]


def test_an_earlier_run_that_padding_has_changed_is_scored_and_doesnt_go_on(run, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(loop, "REVISION", 2)
        old = run(UNPADDED, f"rounds=1 model._target_={__name__}.Last")
    with pytest.raises(ConfigError, match="padding changed the model's outputs"):
        run("resume=true rounds=2", folder=old.path)
    assert main(["eval", str(old.path), "nprocs=1"]) == 0
    assert "padding changed" in capsys.readouterr().err


class Flipping(torch.utils.data.Dataset):
    """Its first sample is symmetric."""

    def __len__(self):
        return 12

    def __getitem__(self, row):
        x = SERIES[row][0] * row
        return x.flip(0) if np.random.random() < 0.5 else x, Y[row]


def test_a_random_transform_is_refused(train):
    with pytest.raises(ConfigError, match=r"as with a random transform.*data\.augment"):
        train(None, Flipping())
