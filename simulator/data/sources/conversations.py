"""Conversations as a language model's samples: a template's text as tokens, of which only the answers are scored."""

import itertools
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from simulator.data.columns import Ragged, Tree
from simulator.data.inputs import DECODER_IDS, INPUT_IDS, Inputs, Leaf
from simulator.data.sources.chat_forms import Conversation, Message
from simulator.data.sources.tokens import NO_TOKEN, load_tokenizer
from simulator.errors import ConfigError, refusing

TOKENS, REFERENCE = "tokens", "reference"
"""The targets of a pair."""
TemplateName = Literal["auto", "alpaca", "none"]
ALPACA = "Below is an instruction that describes a task. Write a response that appropriately completes the request."
Parts = list[list[int]]
"""A text's tokens: a prompt, an answer with its end token, the next prompt, and so on."""


class Template:
    def __init__(self, tokenizer: str, name: TemplateName, has_encoder: bool) -> None:
        self.tokenizer, self._has_encoder = load_tokenizer(tokenizer), has_encoder
        self.name = name if name != "auto" else "chat" if self.tokenizer.chat_template else "alpaca"
        if (end := self.tokenizer.eos_token) is None:
            raise ConfigError(f"data.tokenizer={tokenizer}: has no end token, so a model could never learn to stop")
        added = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        self._end = end
        self._closing = re.compile(rf"\s*({'|'.join(map(re.escape, sorted({end, *added}, key=len, reverse=True)))})")
        marked = self.tokenizer("a", return_special_tokens_mask=True)
        self._opening = (
            marked["input_ids"][: [*marked["special_tokens_mask"], 0].index(0)] if self.name != "chat" else []
        )

    def texts(self, messages: list[Message]) -> list[str]:
        """Prompts and answers in turn. If the last message is no answer, the last text asks for one."""
        if self.name == "chat":
            with refusing("the tokenizer's chat template fails on it"):
                return self._by_chat_template(messages)
        is_alpaca, texts = self.name == "alpaca", [""]
        if is_alpaca and messages[0]["role"] != "system":
            texts[0] = f"{ALPACA}\n\n"
        for role, content in ((each["role"], each["content"]) for each in messages):
            if role == "assistant":
                texts += [f"{' ' * is_alpaca}{content}{self._end}", "\n\n" * is_alpaca]
            elif role == "system":
                texts[-1] += f"{content}\n\n"
            else:
                texts[-1] += f"### Instruction:\n{content} \n\n### Response:" if is_alpaca else content
        return texts[:-1] if role == "assistant" else texts

    def _by_chat_template(self, messages: list[Message]) -> list[str]:
        def rendered(count: int, asks: bool) -> str:
            return str(self.tokenizer.apply_chat_template(messages[:count], tokenize=False, add_generation_prompt=asks))

        if messages[-1]["role"] != "assistant":
            return [rendered(len(messages), True)]
        whole, cuts = rendered(len(messages), False), [0]
        for number in (number for number, each in enumerate(messages) if number and each["role"] == "assistant"):
            prompt, content = rendered(number, True), messages[number]["content"].strip()
            # Some templates write earlier turns in another way than the last, or change what an answer says.
            shared = next(
                (place for place, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b), len(prompt)
            )
            found = whole.find(content, max(shared, cuts[-1]))
            start = shared if shared == len(prompt) or found < 0 else found
            if found < 0 and shared < len(prompt) and number < len(messages) - 1:
                continue
            if closing := self._closing.search(whole, found + len(content) if found >= 0 else start):
                cuts += [start, closing.end()]
            else:
                cuts += [start, len(whole) + len(self._end) if number == len(messages) - 1 else found + len(content)]
        return [(whole + self._end)[start:end] for start, end in itertools.pairwise(cuts)]

    def tokens(self, texts: Sequence[list[str]]) -> list[Parts]:
        """A part gets the tokens that it has behind the one before it, unless a token would span the two."""
        if self._has_encoder:
            texts = [["".join(own[: len(own) - 1 | 1]) + self._end, own[-1].lstrip()][: len(own)] for own in texts]
        alone = iter(self._ids([text for own in texts for text in own]))
        joined = iter(self._ids([a + b for own in texts for a, b in itertools.pairwise(own)]))
        found = []
        for own in texts:
            parts = [next(alone) for _ in own]
            found.append([self._opening + parts[0]])
            for (before, part), both in zip(itertools.pairwise(parts), joined, strict=False):
                is_clean = both[: len(before)] == before and not self._has_encoder
                found[-1].append(both[len(before) :] if is_clean else part)
        return found

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return list(self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]) if texts else []

    def of(self, conversation: Conversation, as_pair: bool) -> list[list[str]]:
        """Its texts. Of a pair, only the last answers are scored."""
        messages, rejected = conversation
        if not (as_pair and rejected):
            return [self.texts(messages)]
        return [["".join(own[:-1]), own[-1]] for own in map(self.texts, (messages, [*messages[:-1], rejected]))]


def without_middle(tokens: list[int], length: int) -> list[int]:
    """A prompt's beginning has its instruction, and its end asks for the answer."""
    return tokens if len(tokens) <= length else tokens[: length // 2] + tokens[length // 2 - length :]


def cut(texts: list[Parts], length: int, has_encoder: bool) -> list[Parts]:
    """A sample's one or two texts, within so many tokens. Each keeps an answer and its end token.

    Later turns go first. Then the first answer gets the room that its prompt leaves, and at least half.
    """
    if has_encoder:
        return [[without_middle(prompt, length), answer[:-1][: length - 1] + answer[-1:]] for prompt, answer in texts]
    while len(texts[0]) > 2 and sum(map(len, texts[0])) > length:
        texts = [texts[0][:-2]]
    if all(sum(map(len, own)) <= length for own in texts):
        return texts
    room = min(max(length - len(texts[0][0]), length // 2), max(len(answer) for _, answer in texts))
    return [[without_middle(prompt, length - room), answer[:-1][: room - 1] + answer[-1:]] for prompt, answer in texts]


class Encoded(NamedTuple):
    """One sample's tensors, by name. The targets are the tokens after each."""

    x: dict[str, np.ndarray]
    targets: np.ndarray

    @classmethod
    def of(cls, texts: list[Parts], start: int | None) -> "Encoded":
        """`start` is the first token of a decoder, if the model also has an encoder."""
        x, targets = [], []
        for parts in texts:
            labels = [token if place % 2 else NO_TOKEN for place, part in enumerate(parts) for token in part]
            if start is None:
                x.append({INPUT_IDS: [token for part in parts for token in part][:-1]})
            else:
                x.append({INPUT_IDS: parts[0], DECODER_IDS: [start, *parts[1][:-1]]})
            targets.append(labels[1:] if start is None else parts[1])
        return cls({name: _rows([own[name] for own in x], -1) for name in x[0]}, _rows(targets, NO_TOKEN))


def _rows(texts: list[list[int]], filler: int) -> np.ndarray:
    width = max(map(len, texts))
    return np.array([own + [filler] * (width - len(own)) for own in texts] if len(texts) > 1 else texts[0], np.int32)


def as_columns(samples: list[Encoded]) -> tuple[Tree, Tree, Inputs]:
    """The features, the targets, and what a model must know of the features."""
    are_pairs = samples[0].targets.ndim > 1

    def column(arrays: list[np.ndarray], dtype: Any) -> Ragged:
        return Ragged.of([arrays], dtype, (int(are_pairs),))[0]

    x = {name: column([own.x[name] for own in samples], np.int32) for name in samples[0].x}
    leaves = tuple(Leaf((name,), own.largest[-1:], "integer", (0,)) for name, own in x.items())
    targets = column([own.targets for own in samples], np.int64)
    y = Tree({(TOKENS,): targets, (REFERENCE,): np.zeros((len(samples), 2), "f")} if are_pairs else {(): targets})
    return Tree({(name,): own for name, own in x.items()}), y, Inputs(leaves, are_pairs=are_pairs)


def marked(tokenizer: str, x: dict[str, np.ndarray], y: Any) -> str:
    """A sample's text, with its scored tokens in double brackets."""
    decode, lines = load_tokenizer(tokenizer).decode, []
    for ids, targets in zip(*map(np.atleast_2d, (x[INPUT_IDS], y[TOKENS] if isinstance(y, dict) else y)), strict=True):
        ids, scored = ids[ids >= 0].tolist(), targets != NO_TOKEN
        if DECODER_IDS in x:
            tokens = [(token, False) for token in ids] + [(token, True) for token in targets[scored].tolist()]
        else:
            following = np.where(scored[: len(ids)], targets[: len(ids)], [*ids[1:], -1]).tolist()
            tokens = [(ids[0], False), *(each for each in zip(following, scored, strict=False) if each[0] >= 0)]
        runs = (
            (is_scored, [token for token, _ in run]) for is_scored, run in itertools.groupby(tokens, lambda t: t[1])
        )
        lines.append("".join(f"[[{decode(run)}]]" if is_scored else decode(run) for is_scored, run in runs))
    return "\n\nand the rejected text:\n".join(lines)
