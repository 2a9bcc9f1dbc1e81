"""Instructions or chats with their answers, from JSON, JSON Lines, Parquet, a folder or the Hugging Face hub."""

import itertools
import string
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from simulator.choices import Count, Range, Reasons, derived, option
from simulator.data.files.folders import files_under, left_out
from simulator.data.reader import NEW_RUN, Names, Purpose, split_named_in
from simulator.data.samples import Samples, Source
from simulator.data.sources.chat_forms import Conversation, conversation_of
from simulator.data.sources.conversations import Encoded, Template, TemplateName, as_columns, cut
from simulator.data.sources.huggingface import SPLIT, load_parts
from simulator.data.tables.columns import Columns
from simulator.data.tables.records import SUFFIXES, Records, read_records
from simulator.errors import ConfigError, naming, require
from simulator.notes import Notes, counted, some
from simulator.randomness import generator

AT_ONCE, LONGEST = 1024, 2**20


@dataclass(frozen=True)
class Dialogues(Columns):
    """Its columns give clients, groups and splits as a table's do, and `label` something to skew by."""

    tokenizer: str | None
    template: TemplateName
    length: Annotated[int, Range(4, LONGEST)] | None
    _: KW_ONLY
    features: Names = derived()
    ignore: Names = derived()
    categorical: Names = derived()
    numeric: Names = derived()
    categories: dict[str, Any] | None = derived()
    scaling: dict[str, Any] | None = derived()
    positive: str | None = derived()
    decimal: Any = derived()
    ids: Names = derived()
    window: int | None = derived()
    horizon: Any = derived()

    def parts(self, notes: Notes) -> list[tuple[Records, str | None]]:
        """Each file's records, and the split that its name gives."""
        raise NotImplementedError

    def conversation(self, where: str, record: Mapping[str, Any], is_asked: bool = False) -> Conversation:
        with naming(where):
            return conversation_of(record, self.named("prompt"), getattr(self, "response", None), is_asked)

    def read(self, purpose: Purpose = NEW_RUN) -> Source:
        from simulator.data.tables.encoding import tabulate
        from simulator.data.tables.formats import stacked

        if self.tokenizer is None:
            raise ConfigError(f"data={self.name}: needs a tokenizer. Use model=huggingface, or set data.tokenizer")
        require(not self.normalize, "data.normalize", "true", "false for texts")
        require(len(self.labels) < 2, "data.label", list(self.labels), "one column to skew by")
        notes, language = Notes(), purpose.language
        start, longest = (language.start, language.longest) if language else (None, None)
        if not (parts := [each for each in self.parts(notes) if each[0].rows]):
            raise ConfigError(f"data.path={self.path}: holds no sample")
        has_splits = any(split not in (None, "train") for _, split in parts) and not (self.split or self.split_by)
        added = {SPLIT: [split or "train" for _, split in parts]} if has_splits else {}
        table = stacked([records.table() for records, _ in parts], added, str(self.path))
        for key in ("prompt", "response"):
            for name in self.named(key):
                table.find(name, f"data.{key}")
        records = [each for own, _ in parts for each in own]
        conversations = [self.conversation(*each) for each in records]
        are_pairs = self._are_pairs(records, conversations, purpose.task)
        template = Template(self.tokenizer, self.template, start is not None)
        kept = self._with_answers(records, conversations, notes)
        samples = list(
            self._encoded([(records[k][0], conversations[k]) for k in kept], template, are_pairs, start, longest, notes)
        )
        x, target, inputs = as_columns(samples)
        roles = tabulate(table, replace(self, split=SPLIT) if has_splits else self, np.arange(len(records)), purpose)
        splits = {}
        for name, own in roles.splits.items():
            own = own[np.isin(np.asarray(own.x), kept)]
            rows = np.searchsorted(kept, np.asarray(own.x))
            splits[name] = Samples(x[rows], own.y, own.client, target[rows], own.group)
        ends = sorted({int(own[own >= 0][-1]) for sample in samples for own in np.atleast_2d(sample.targets)})
        return replace(
            roles,
            splits=splits,
            task="dpo" if are_pairs else "next_token",
            outputs=1 + max(int(array.max()) for own in samples for array in (*own.x.values(), own.targets)),
            notes=(*notes, *roles.notes),
            encoding={"tokens": len(template.tokenizer), "template": template.name, "ends": ends},
            inputs=inputs,
        )

    def _are_pairs(self, records: list[tuple[str, Any]], conversations: list[Conversation], task: str) -> bool:
        """Under task=next_token, a pair stands for its chosen answer."""
        is_pair = [own.rejected is not None for own in conversations]
        if (task == "dpo" or (task == "auto" and any(is_pair))) and not all(is_pair):
            raise ConfigError(
                f"{records[is_pair.index(False)][0]}: has no chosen and rejected answer, as task=dpo needs. "
                "task=next_token trains on the chosen and the plain answers"
            )
        return task in ("auto", "dpo") and is_pair[0]

    def _with_answers(
        self, records: list[tuple[str, Any]], conversations: list[Conversation], notes: Notes
    ) -> np.ndarray:
        """The numbers of those whose last answer says something."""
        says = np.array(
            [bool(own.messages[-1]["content"].strip() or own.messages[-1].get("tool_calls")) for own in conversations]
        )
        if not says.any():
            raise ConfigError(f"data.path={self.path}: every answer is empty")
        if empty := [records[number][0] for number in np.flatnonzero(~says)]:
            notes.warn(f"left out for an empty answer, {counted(len(empty), 'sample')}: {some(empty, '; ', 3)}")
        return np.flatnonzero(says)

    def _encoded(
        self,
        conversations: list[tuple[str, Conversation]],
        template: Template,
        are_pairs: bool,
        start: int | None,
        longest: int | None,
        notes: Notes,
    ) -> Iterator[Encoded]:
        length, shortened = self.length or longest or LONGEST, 0
        for first in range(0, len(conversations), AT_ONCE):
            chunk, texts = conversations[first : first + AT_ONCE], []
            for where, conversation in chunk:
                with naming(where):
                    texts += template.of(conversation, are_pairs)
            tokens = iter(template.tokens(texts))
            for where, _ in chunk:
                whole = list(itertools.islice(tokens, 1 + are_pairs))
                if not all(own[0] for own in whole):
                    raise ConfigError(f"{where}: its prompt is empty")
                shortened += (short := cut(whole, length, start is not None)) != whole
                yield Encoded.of(short, start)
        form = {"chat": "the tokenizer's chat template", "alpaca": "Alpaca's template", "none": "no template"}
        notes.info(f"the texts have {form[template.name]}, and the loss is on the answers and their end tokens")
        if shortened:
            notes.info(f"cut to {length:,} tokens, keeping an answer and its end token: {counted(shortened, 'sample')}")


@option("data=instructions")
class Instructions(Dialogues):
    subset: str | None
    prompt: Names
    response: str | None

    def without_effect(self, run: Any) -> Reasons:
        is_local = Path(self.path).expanduser().exists()
        return {**super().without_effect(run), "data.subset": is_local and "data.path is no name on the hub"}

    def parts(self, notes: Notes) -> list[tuple[Records, str | None]]:
        path = Path(self.path).expanduser()
        if path.is_file() or path.suffix.lower() in SUFFIXES:
            return [(read_records(path), None)]
        if not path.is_dir() or any((path / name).exists() for name in ("dataset_dict.json", "state.json")):
            parts = load_parts(self.path, self.subset, "data=instructions")
            named = {name: split_named_in(Path(name)) if len(parts) > 1 else "train" for name in parts}
            if len(set(named.values())) < len(named) or None in named.values():
                raise ConfigError(
                    f"data.path={self.path}: has the splits {', '.join(parts)}, which are not plainly train, "
                    "validation and test. Save those that you want as files, in one folder"
                )
            return [
                (Records.numbered(own.to_list(), f"{self.path} ({name})"), named[name]) for name, own in parts.items()
            ]
        files = files_under(path)
        notes += left_out([file for file in files if file.suffix.lower() not in (*SUFFIXES, ".md")], "JSON or Parquet")
        files = [file for file in files if file.suffix.lower() in SUFFIXES]
        return [(read_records(file), split_named_in(file.relative_to(path))) for file in files]


@option("data=word_games")
class WordGames(Dialogues):
    """Small instructions on made-up words, which need no download. Each game is a client."""

    samples: Count
    _: KW_ONLY
    path: str = derived()
    label: Names = derived()
    group: str | None = derived()
    split: str | None = derived()
    split_by: str | None = derived()
    prompt = response = None

    is_generated = True

    def parts(self, notes: Notes) -> list[tuple[Records, str | None]]:
        games = {
            "Repeat": lambda word: word,
            "Reverse": lambda word: word[::-1],
            "First letter of": lambda word: word[0],
            "Last letter of": lambda word: word[-1],
            "Shout": str.upper,
            "Count the letters of": lambda word: str(len(word)),
        }
        rng, rows = generator(self.seed, "word games"), []
        for game, play in itertools.islice(itertools.cycle(games.items()), self.samples):
            word = "".join(rng.choice(list(string.ascii_lowercase[:8]), rng.integers(3, 6)))
            rows.append({"game": game, "prompt": f"{game} {word}: ", "completion": play(word)})
        return [(Records.numbered(rows, "data=word_games"), None)]
