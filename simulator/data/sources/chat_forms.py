"""The usual forms of instruction data, known by their keys, as conversations."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from simulator.data.files.decoding import plain_name
from simulator.errors import ConfigError
from simulator.notes import some

Message = dict[str, Any]
"""With a `role` and a `content`."""
ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user", "prompter": "user"}
ROLES |= dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant") | {"tool": "tool"}
WHOLE = "messages", "conversations", "conversation"
PROMPTS, MORE, ANSWERS = (
    ("prompt", "instruction", "question"),
    ("input", "context"),
    ("completion", "output", "response", "answer"),
)
SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")
FORMS = "messages; conversations; prompt and completion; instruction and output or response; or chosen and rejected"


class Conversation(NamedTuple):
    messages: list[Message]
    """The last is the assistant's, unless it is only a prompt."""
    rejected: Message | None = None
    """Another answer in place of the last one, which is worse."""


def conversation_of(
    record: Mapping[str, Any], prompt: tuple[str, ...], response: str | None, is_asked: bool = False
) -> Conversation:
    """`prompt` and `response` name other keys than the usual ones. One that `is_asked` goes without its answer."""
    row = {plain_name(str(key)): value for key, value in record.items() if value is not None and value == value}
    prompt, answers = tuple(map(plain_name, prompt)), (plain_name(response),) if response else ANSWERS
    whole = next((key for key in WHOLE if key in row and not (prompt or response)), None)
    asked = prompt or (*[key for key in PROMPTS if key in row][:1], *MORE)
    is_pair = not response and ("chosen" in row or "rejected" in row)
    answer = next((key for key in answers if key in row), None)
    if not (whole or is_pair or (row.keys() & set(asked) and (answer or is_asked))):
        if prompt or response:
            raise ConfigError(f"has no {' or '.join(answers if row.keys() & set(asked) else prompt or PROMPTS)}")
        raise ConfigError(
            f"has the keys {some(list(row)) or '(none)'}, and a sample needs {FORMS}. "
            "Name other keys with data.prompt and data.response"
        )
    messages = _messages(row[whole], whole, "user") if whole else _prompt(row, asked)
    if is_pair:
        (*before, chosen), (*others, rejected) = (_answer(row, key) for key in ("chosen", "rejected"))
        if before != others:
            raise ConfigError("its chosen and its rejected conversation must differ in the last answer alone")
        messages, worse = [*(before or messages), chosen], rejected
    else:
        messages, worse = messages + ([] if whole or not answer else _answer(row, answer)), None
    if row.get("system") and messages[:1] and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(row["system"], "system")})
    while messages and (messages[-1]["role"] == "assistant") == is_asked:
        messages.pop()
    if not messages or not any(each["role"] != "assistant" for each in messages):
        raise ConfigError("has no prompt" if messages or is_asked else "has no answer of the assistant's")
    return Conversation(messages, None if is_asked else worse)


def _prompt(row: dict[str, Any], keys: tuple[str, ...]) -> list[Message]:
    """Several parts are joined by a space. LLaMA-Factory's `history` has earlier questions with their answers."""
    given = {key: row[key] for key in keys if key in row}
    if len(given) == 1 and isinstance(own := next(iter(given.values())), list):
        return _messages(own, next(iter(given)), "user")
    history = row.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise ConfigError("its history is not a list of questions, each with its answer")
    turns = [
        {"role": role, "content": _text(text, "history")}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    text = " ".join(filter(str.strip, (_text(value, key) for key, value in given.items())))
    return [*turns, {"role": "user", "content": text}] if given else turns


def _answer(row: dict[str, Any], key: str) -> list[Message]:
    if key not in row:
        raise ConfigError(f"has no {key}")
    found = _messages(row[key], key, "assistant")
    if not found or found[-1]["role"] != "assistant":
        raise ConfigError(f"its {key} doesn't end in an answer of the assistant's")
    return found


def _messages(value: Any, key: str, role: str) -> list[Message]:
    """A plain text is one message of this `role`, unless it is a dialogue as in Anthropic's HH-RLHF."""
    if isinstance(value, str) and SPEAKER.match(value):
        parts = SPEAKER.split(value)[1:]
        value = [{"role": speaker, "content": text} for speaker, text in zip(parts[::2], parts[1::2], strict=True)]
    if not isinstance(value, list | dict):
        if key in WHOLE:
            raise ConfigError(f"its {key} is not a list of messages")
        return [{"role": role, "content": _text(value, key)}]
    found = []
    for number, given in enumerate([value] if isinstance(value, dict) else value, 1):
        if not isinstance(given, dict):
            raise ConfigError(f"its {key} holds a {type(given).__name__}, where a message with a role is expected")
        own = {name: each for name, each in given.items() if each is not None}
        speaker, content = own.pop("role", own.pop("from", None)), own.pop("content", own.pop("value", None))
        if str(speaker).lower() not in ROLES:
            raise ConfigError(f"message {number} has the role {speaker!r}, and not system, user, assistant or tool")
        if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
            content = "".join(_text(part["text"], f"message {number}") for part in content)
        content = "" if content is None and own.get("tool_calls") else _text(content, f"message {number}")
        found.append(own | {"role": ROLES[speaker.lower()], "content": content})
    return found


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str | int | float):
        raise ConfigError(f"its {what} is {'missing' if value is None else f'a {type(value).__name__}, not text'}")
    if re.search("[\ud800-\udfff]", text := str(value)):
        raise ConfigError(f"its {what} holds half of a Unicode character")
    return text
