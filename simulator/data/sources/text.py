"""Plain text for next-token prediction: a client for each file of a folder, or for each speaker of a play."""

import re
import unicodedata
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np

from simulator.choices import Fraction, Range, option
from simulator.data.files.decoding import read_text
from simulator.data.files.folders import files_under, left_out
from simulator.data.reader import NEW_RUN, OwnData, Purpose
from simulator.data.samples import Source
from simulator.data.sources.tokens import LONGEST, tokenized, windows
from simulator.errors import ConfigError
from simulator.notes import Notes

MOST_BYTES = 2**30
SUFFIXES = {".txt", ".text", ".md", ""}
# At the start of a paragraph: `Name:` alone on its line, or `NAME:` or `NAME.` with or without the speech after it.
SPEAKER = re.compile(
    r"[ \t]*(?:(?P<alone>[^\W\d][^\n:.,;!?]{0,39}):[ \t]*(?:\n|$)|(?P<capitals>[^\W\d][\w' -]{1,39})[:.](?:\s+|$))"
)


@option("data=text")
class Text(OwnData):
    path: str
    by: Literal["auto", "file", "speaker"]
    length: Annotated[int, Range(1, LONGEST)]
    tokenizer: str | None
    test_fraction: Fraction

    task = "next_token"

    def read(self, purpose: Purpose = NEW_RUN) -> Source:
        root, notes = Path(self.path).expanduser(), Notes()
        files = [root]
        if root.is_dir():
            everything = files_under(root)
            files = [file for file in everything if file.suffix.lower() in SUFFIXES]
            notes += left_out(sorted(set(everything) - set(files)), ".txt files")
            if sum(file.stat().st_size for file in files if file.exists()) > MOST_BYTES:
                raise ConfigError(f"{root}: its texts are over the limit of {MOST_BYTES / 2**20:,.0f} MB")
        parts: dict[str, list[str]] = {}
        for file in files:
            text = unicodedata.normalize("NFC", read_text(file, MOST_BYTES))
            if self.by == "speaker" or (self.by == "auto" and not root.is_dir()):
                for speaker, speech in _speeches(text, file, notes):
                    parts.setdefault(speaker, []).append(speech)
            else:
                name = file.relative_to(root if root.is_dir() else root.parent).with_suffix("").as_posix()
                if name in parts:
                    raise ConfigError(f"{file}: another file is also for the client {name}")
                parts[name] = [text]
        if not parts:
            raise ConfigError(f"{root}: holds no .txt file")
        texts, names = ["".join(own) for own in parts.values()], np.array(list(parts))
        tokens = tokenized(texts, self.tokenizer, known=purpose.encoding, notes=notes)
        samples, owners = windows(tokens, self.length)
        if len(silent := np.delete(names, owners)):
            notes.info(f"{len(silent)} clients have under two tokens and are left out, such as {silent[0]}")
        splits = {"train": replace(samples, client=names[owners])}
        return Source(splits, None, self.test_fraction, self.task, tokens.vocabulary, tuple(notes), tokens.encoding)


def _speeches(play: str, file: Path, notes: Notes) -> list[tuple[str, str]]:
    """A paragraph that names no speaker goes on from the one before."""
    speeches, speaker, skipped = [], None, 0
    for paragraph in re.split(r"\n\s*\n", re.sub(r"[ \t]+$", "", play, flags=re.MULTILINE).strip("\n")):
        if (match := SPEAKER.match(paragraph)) and (match["alone"] or match["capitals"].isupper()):
            speaker, paragraph = " ".join((match["alone"] or match["capitals"]).split()), paragraph[match.end() :]
        if speaker is None:
            skipped += len(paragraph)
        else:
            speeches.append((speaker, paragraph and f"{paragraph}\n"))
    if skipped >= len(play) / 2:
        raise ConfigError(f"{file}: not a play, whose speeches begin with `Name:` after a blank line. Try data.by=file")
    if skipped:
        notes.info(f"{skipped:,} characters stand before the first speaker of {file}, and are not read")
    return speeches
