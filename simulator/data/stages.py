"""A stream's stages, as views of the data. They share its features."""

import bisect
import functools
from dataclasses import replace

import numpy as np

from simulator.data.federated import FederatedData, Split
from simulator.data.streams import Stream, StreamSamples
from simulator.errors import ConfigError
from simulator.randomness import generator


class Stages:
    def __init__(self, stream: Stream, data: FederatedData, rounds: int, seed: int) -> None:
        self._stream, self._data, self.starts, self.rounds = stream, data, list(stream.starts(rounds)), rounds
        lots = (generator(seed, "stream").permutation(data.clients) + 0.5) / data.clients
        times = data.rows if data.time is None else data.time[data.rows]
        # A client's number and a time in one key, so that one search finds how many of its samples are earlier.
        moments = np.unique(times)
        keys = np.sort(data.owners * (len(moments) + 1) + np.searchsorted(moments, times))

        def described(y: np.ndarray, client: np.ndarray, time: np.ndarray | None) -> StreamSamples:
            own, places = client.clip(min=0), len(moments) if time is None else np.searchsorted(moments, time)
            earlier = np.searchsorted(keys, own * (len(moments) + 1) + places) - data.offsets[own]
            arrays = y.copy(), client.copy(), np.where(client < 0, 1, earlier / data.sizes(own).clip(min=1))
            for array in (*arrays, lots):
                array.flags.writeable = False
            return StreamSamples(*arrays, data.class_names, lots)

        self._train = described(data.y[data.rows], data.owners, times)
        self._held_out = {name: described(split.y, split.owner, split.time) for name, split in data.held_out.items()}
        self.test_of = functools.cache(self._test_of)

    def at(self, round_number: int) -> int:
        return max(bisect.bisect(self.starts, round_number) - 1, 0)

    def ends_with(self, round_number: int) -> bool:
        return round_number == self.rounds or round_number + 1 in self.starts

    def data_of(self, stage: int) -> FederatedData:
        data, labels = self._data, self._stream.labels(stage, self._train)
        view = data.keeping(self._stream.exists(stage, self._train))
        if not len(view.seen_rows):
            raise ConfigError(f"stream: no client has a sample to train on in stage {stage + 1}")
        if (labels != self._train.y).any():
            view = replace(view, y=data.y.copy())
            view.y[data.rows] = labels
            if (view.y[data.rows] != labels).any():
                raise ConfigError("stream: can't give two labels to a sample that the partition gives to two clients")
        return replace(view, held_out={name: self._labelled(stage, name) for name in data.held_out}, whole=data)

    def _labelled(self, stage: int, name: str) -> Split:
        split, labels = self._data.held_out[name], self._stream.labels(stage, self._held_out[name])
        return split if (labels == split.y).all() else replace(split, y=labels)

    def _test_of(self, stage: int) -> Split | None:
        """The samples of a stage's own score, if it has any."""
        if "test" not in self._held_out or not (own := self._stream.belongs(stage, self._held_out["test"])).any():
            return None
        return self._labelled(stage, "test") if own.all() else self._labelled(stage, "test")[own]
