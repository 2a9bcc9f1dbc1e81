"""A language model's own answers to prompts, by greedy decoding."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from simulator.data.sources.tokens import load_tokenizer
from simulator.errors import ConfigError
from simulator.models.building import as_written
from simulator.models.language.published import quietly


@dataclass(frozen=True)
class Answering:
    tokenizer: str
    ends: tuple[int, ...]
    """The tokens that end an answer, besides the tokenizer's own."""
    most_tokens: int

    @functools.cached_property
    def _loaded(self) -> Any:
        return load_tokenizer(self.tokenizer)

    def text(self, ids: list[int]) -> str:
        return str(self._loaded.decode(ids, skip_special_tokens=True)).strip()

    def check(self, module: nn.Module, setting: str) -> None:
        if not hasattr(module, "generate"):
            raise ConfigError(f"{setting}: needs a model that can generate, as those of transformers do")

    def answers(self, module: Any, prompts: list[list[int]]) -> list[list[int]]:
        """Without their end tokens."""
        ends = sorted({*self.ends, self._loaded.eos_token_id} - {None})
        config, width = module.config, max(map(len, prompts))
        has_encoder, room = config.is_encoder_decoder, getattr(config, "max_position_embeddings", None) or 2**30
        pad = functools.partial(
            nn.utils.rnn.pad_sequence, batch_first=True, padding_side="right" if has_encoder else "left"
        )
        rows = [torch.tensor(own, device=module.device) for own in prompts]
        with as_written(module), quietly():
            found = module.generate(
                input_ids=pad(rows),
                attention_mask=pad(list(map(torch.ones_like, rows))),
                max_new_tokens=max(min(self.most_tokens, room - width * (not has_encoder) - 1), 1),
                eos_token_id=ends,
                pad_token_id=ends[0],
                use_cache=True,
                # A model's own generation_config.json may say otherwise.
                do_sample=False,
                num_beams=1,
                repetition_penalty=1.0,
                no_repeat_ngram_size=0,
                min_length=0,
            )
        answers = found[:, 1 if has_encoder else width :].tolist()
        return [own[: next((place for place, token in enumerate(own) if token in ends), None)] for own in answers]
