"""The samples of the file that `--calibration` or `--prompts` names."""

import json
import math
from contextlib import suppress
from itertools import takewhile
from typing import Any

from shardwright.errors import InputError
from shardwright.sources.folder import find_file
from shardwright.sources.reading import shown
from shardwright.sources.records import read_records
from shardwright.storage import Location

Chat = list[dict[str, str]]
Sample = str | list[int] | Chat
"""A text, token ids, or a chat."""

CHARACTERS_PER_TOKEN = 16
"""More than any language needs. What lies beyond that many for each token is never parsed."""
USUAL_BYTES_PER_TOKEN = 4
CHAT_CHARACTERS = 1 << 18
"""A chat goes through its template and the tokenizer in one piece."""
LEAST_TOKENS = {"--calibration": 128, "--prompts": 16}
LEAST_VARIETY = 8
"""Of different ids or characters."""
LEAST_PADDING = 4
MOST_EMPTY_RECORDS = 500_000

CHATS = ("messages", "conversations", "conversation")
OPENINGS = ("instruction", "prompt", "question", "query", "problem", "context", "input", "chosen")
REPLIES = ("completion", "response", "answer", "solution", "output")
TEXTS = ("content", "article", "document", "sentence")
SAMPLE_KEYS = ("input_ids", "text", *CHATS, *OPENINGS, *TEXTS)
COLUMNS = frozenset((*SAMPLE_KEYS, *REPLIES, "attention_mask"))
ROLES = {"human": "user", "gpt": "assistant"}


def read_samples(location: Location, tokens: int, option: str = "--calibration") -> list[Sample]:
    """The first samples of the file: enough for that many tokens, if it has them."""
    if tokens < LEAST_TOKENS[option]:
        raise InputError(f"{option}-tokens is {tokens}; it takes at least {LEAST_TOKENS[option]}")
    found = find_file(location)
    if found is None:
        raise InputError(
            f"{option}: there is no file at {shown(location.url)}. Give one file of text, JSON, "
            "CSV or Parquet; data sets are not fetched by name"
        )
    subject, room = f"{option}: {shown(found[1].name)}", tokens * CHARACTERS_PER_TOKEN
    samples: list[Sample] = []
    for count, (where, record) in enumerate(read_records(*found, subject, COLUMNS, room), start=1):
        if sample := _within(room, _sample(record, f"{subject}, {where}")):
            samples.append(sample)
            content = _content(sample)
            room -= len(content) * (1 if isinstance(content, str) else CHARACTERS_PER_TOKEN)
        if room <= 0:
            break
        if count - len(samples) > MOST_EMPTY_RECORDS:
            raise InputError(f"{subject} has over {MOST_EMPTY_RECORDS:,} empty samples; drop them")
    _check_enough(samples, subject, LEAST_TOKENS[option])
    return samples


def without_padding(ids: list[int]) -> list[int]:
    """A run of one id at either end is padding. One stays, since it may also end the text."""
    first, last = (
        sum(1 for _ in takewhile(side[0].__eq__, side)) if side else 0 for side in (ids, ids[::-1])
    )
    if first == len(ids):
        return ids[:1]
    start, surplus = (run - 1 if run >= LEAST_PADDING else 0 for run in (first, last))
    return ids[start : len(ids) - surplus]


def _check_enough(samples: list[Sample], subject: str, least: int) -> None:
    """Planning loads no tokenizer, so text is counted by its bytes."""
    tokens, seen = 0.0, set[int | str]()
    for content in map(_content, samples):
        if isinstance(content, str):
            size = len(" ".join(content.split(maxsplit=least * 4)).encode(errors="replace"))
            tokens += size / USUAL_BYTES_PER_TOKEN
        else:
            tokens += len(content)
        seen.update(content)
        if tokens >= least and len(seen) >= LEAST_VARIETY:
            return
    found = f"about {math.ceil(tokens)} token(s)" if tokens < least else "one thing, repeated"
    raise InputError(
        f"{subject} holds {f'too little text: {found}' if tokens else 'no text'}. It needs at "
        f"least {least} tokens, or {least * USUAL_BYTES_PER_TOKEN} bytes, of varied text like the "
        "prompts that the model will see"
    )


def _content(sample: Any) -> str | list[int]:
    """A chat as its messages' text."""
    return "".join(m["content"] for m in sample) if isinstance(sample[0], dict) else sample


def _within(room: int, sample: Any) -> Sample:
    if isinstance(sample, str) or not sample:
        return sample[:room]
    if isinstance(sample[0], int):
        return sample[: math.ceil(room / CHARACTERS_PER_TOKEN)]
    kept, room = [], min(room, CHAT_CHARACTERS)
    for message in sample:
        if room > 0:
            kept.append(message | {"content": message["content"][:room]})
        room -= len(message["content"])
    return kept if _content(kept) else []


def _sample(record: Any, where: str) -> Sample:
    """It is empty if the record has no text."""
    if _is_null(record):
        return ""
    if isinstance(record, list):
        record = {"messages" if isinstance(record[0], dict) else "input_ids": record}
    elif not isinstance(record, dict):
        record = {"text": record}
    record = {key.strip().lower(): value for key, value in record.items()}
    given = {key: value for key, value in record.items() if not _is_null(value)}
    key = next((key for key in SAMPLE_KEYS if key in given), None)
    if key is None and not (record.keys().isdisjoint(SAMPLE_KEYS) and given):
        return ""
    sample: Sample | None = None
    if key == "input_ids":
        sample = _ids(given, where)
    elif key in CHATS:
        sample = _chat(_parsed(given[key]))
    elif key in OPENINGS:
        sample = _exchange({name: given[name] for name in OPENINGS + REPLIES if name in given})
    elif key and isinstance(given[key], str):
        sample = given[key]
    if sample is None:
        found = f"its {key} is {shown(given[key])}" if key else f"it has {shown(sorted(record))}"
        raise InputError(
            f'{where} needs "text", a "prompt", a list of "input_ids", or "messages" with a role '
            f"and a text each; {found}"
        )
    return sample


def _is_null(value: Any) -> bool:
    """pandas has NaN for a missing text."""
    return value in (None, "", []) or (isinstance(value, float) and math.isnan(value))


def _parsed(value: Any) -> Any:
    """A table's cell holds a list as JSON."""
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def _ids(record: dict[str, Any], where: str) -> list[int] | None:
    ids = _parsed(record["input_ids"])
    if not (isinstance(ids, list) and all(type(n) is int and n >= 0 for n in ids)):
        return None
    if "attention_mask" not in record:
        return without_padding(ids)
    mask = _parsed(record["attention_mask"])
    is_numbers = isinstance(mask, list) and all(isinstance(n, int | float) for n in mask)
    if not is_numbers or len(mask) != len(ids):
        raise InputError(f"{where} needs a number in its attention_mask for each of its input_ids")
    return [token for token, is_kept in zip(ids, mask, strict=True) if is_kept]


def _exchange(parts: dict[str, Any]) -> Sample | None:
    """TRL joins a prompt and its completion with nothing between them, be they texts or chats."""
    values = list(parts.values())
    if all(isinstance(part, str) for part in values):
        return ("" if list(parts) == ["prompt", "completion"] else "\n\n").join(values)
    if chat := _chat([m for part in values if isinstance(part, list) for m in part]):
        return chat
    if isinstance(values[0], str):
        return "\n\n".join(part for part in values if isinstance(part, str))
    return None


def _chat(messages: Any) -> Chat | None:
    """From OpenAI's form or ShareGPT's. A tool call has no content, and an image has no text."""
    if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
        return None
    chat = []
    for message in messages:
        message = {key.strip().lower(): value for key, value in message.items()}
        role = message.get("role") or message.get("from")
        if not isinstance(role, str) or message.keys().isdisjoint(
            {"content", "value", "tool_calls"}
        ):
            return None
        content = message.get("content") or message.get("value") or ""
        if isinstance(content, list):
            texts = (part.get("text") if isinstance(part, dict) else part for part in content)
            content = "".join(text for text in texts if isinstance(text, str))
        if not isinstance(content, str):
            return None
        role = role.strip().lower()
        chat.append({"role": ROLES.get(role, role), "content": content})
    return chat
