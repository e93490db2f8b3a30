"""From the samples of `--calibration` or `--prompts` to batches of token ids."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache

import numpy as np

from shardwright.errors import InputError
from shardwright.runtime.tokenizer import Tokenizer
from shardwright.sources.samples import LEAST_TOKENS, Sample, without_padding
from shardwright.weights import Array

PIECE = re.compile(r".{1,32768}\Z|.{16384,32767}\S(?=\s)|.{32768}", re.DOTALL)
"""The tokenizer takes over 100 bytes for each character, so a long text is cut between words."""
CHAT_ADVICE = re.compile(r"; leave out --chat|\. Without --chat.*")


def sample_ids(
    samples: Iterable[Sample],
    open_tokenizer: Callable[[], Tokenizer],
    tokens: int,
    vocab_size: int,
    option: str,
) -> list[Array]:
    """The first `tokens` ids, by sample. The tokenizer is opened only if there is text."""
    tokenizer, room = cache(open_tokenizer), tokens
    found = []
    pieces = (
        (number, ids)
        for number, sample in enumerate(samples, start=1)
        for ids in _encoded(sample, tokenizer, f"{option}: sample {number}")
    )
    for number, ids in pieces:
        if max(ids, default=0) >= vocab_size:
            raise InputError(
                f"{option}: sample {number} has the token {max(ids)}, and the model's ids end "
                f"at {vocab_size - 1}. Check that the ids or the tokenizer are this model's"
            )
        found.append(np.array(ids[:room], np.int32))
        room -= len(found[-1])
        if not room:
            break
    # The file was long enough by its bytes, which is within this factor for its own tokenizer.
    if tokens - room < LEAST_TOKENS[option] // 4:
        raise InputError(
            f"{option}: the tokenizer finds only {tokens - room} token(s) in the text. Give more "
            "text, in a language that the model knows"
        )
    return found


def batched(sequences: Iterable[Array], length: int, batch_tokens: int) -> list[Array]:
    """Each is `[rows, tokens]`, with no padding: only runs of one length share a batch."""
    by_length: dict[int, list[Array]] = defaultdict(list)
    for ids in sequences:
        for start in range(0, len(ids), length):
            run = ids[start : start + length]
            by_length[len(run)].append(run)
    return [
        np.stack(rows[first : first + batch_tokens // tokens])
        for tokens, rows in by_length.items()
        for first in range(0, len(rows), batch_tokens // tokens)
    ]


def _encoded(sample: Sample, tokenizer: Callable[[], Tokenizer], where: str) -> Iterator[list[int]]:
    try:
        if isinstance(sample, str):
            for piece in PIECE.finditer(sample):
                ids = tokenizer().encode(piece[0])
                yield without_padding(ids) if piece[0] == sample else ids
        elif messages := [item for item in sample if isinstance(item, dict)]:
            yield tokenizer().encode_chat(messages)
        else:
            yield [item for item in sample if isinstance(item, int)]
    except InputError as error:
        other = '"input_ids"' if isinstance(sample, str) else '"text" or "input_ids"'
        raise InputError(
            f"{where} cannot be tokenised: {CHAT_ADVICE.sub('', str(error))}. Give a --tokenizer "
            f"that can, or samples with {other}"
        ) from None
