"""A batch of growing sequences, and the passes that keep their KV cache up to date."""

from typing import Any

import numpy as np

from shardwright.errors import InputError
from shardwright.runtime.backend import Backend, Tensors
from shardwright.runtime.inputs import padded, require_at_most, require_equal_lengths, token_rows
from shardwright.weights import Array


class Sequences:
    """`context` holds the inputs that stay the same: the encoder's, and the prompt table."""

    def __init__(self, backend: Backend, vocab_size: int, context: Tensors) -> None:
        self._limits, self._decode = backend.limits, backend.new_decoder()
        self._context, self._max_picks = dict(context), backend.max_picks
        self.id_limit = vocab_size + len(context.get("prompt_table", ()))
        self._rows = [np.empty(0, np.int32) for _ in context.get("encoder_mask", ())]
        self._threshold = backend.rope_threshold

    @property
    def batch_size(self) -> int:
        """0 until the encoder's input or the first tokens have settled it."""
        return len(self._rows)

    def feed(self, input_ids: Any) -> Array:
        """Append equally many tokens to each row. Their logits, `[batch, tokens, vocab]`."""
        new = token_rows("input_ids", input_ids, self.id_limit)
        require_equal_lengths("input_ids", new)
        return self._advance(new, len(new[0]))

    def extend(self, input_ids: Any) -> Array:
        """Append any number of tokens to each row. The logits after each row's last one."""
        new = token_rows("input_ids", input_ids, self.id_limit, any(map(len, self._rows)))
        return self._advance(new, 1)[:, 0]

    def _advance(self, new: list[Array], picks: int) -> Array:
        old = self._rows or [np.empty(0, np.int32) for _ in new]
        if len(new) != len(old):
            raise InputError(f"input_ids has {len(new)} rows, but the batch has {len(old)}")
        rows = [np.concatenate(pair) for pair in zip(old, new, strict=True)]
        ids = padded(rows)
        require_at_most(len(rows), self._limits.max_batch_size, "rows")
        require_at_most(ids.shape[1], self._limits.max_seq_len, "tokens in a row")
        lengths, cached = (np.array([len(row) for row in side]) for side in (rows, old))
        if self._threshold is not None:
            # The keys of a row that crosses LongRoPE's threshold were turned by the short angles.
            cached[(cached <= self._threshold) & (lengths > self._threshold)] = 0
        wanted = lengths[:, None] - picks + np.arange(picks)
        logits = []
        for first in range(0, picks, self._max_picks):
            part = wanted[:, first:][:, : self._max_picks]
            logits.append(self._run(ids, np.minimum(cached, part[:, 0]), part))
            cached = part[:, -1] + 1
        self._rows = rows
        return np.concatenate(logits, axis=1) if len(logits) > 1 else logits[0]

    def _run(self, ids: Array, starts: Array, wanted: Array) -> Array:
        """Feed each row from its start to its last wanted position, in passes of a legal length."""
        tokens = int((wanted[:, -1] + 1 - starts).max())
        # A row whose padding would pass the end of the cache feeds earlier tokens again instead.
        starts = np.minimum(starts, ids.shape[1] - tokens)
        logits = None
        for offset in range(0, tokens, self._limits.max_input_len):
            count = min(self._limits.max_input_len, tokens - offset)
            first = (starts + offset)[:, None]
            fed = np.take_along_axis(ids, first + np.arange(count), axis=1)
            inputs = {
                "input_ids": np.maximum(fed, 0),
                "sequence_ids": ids,
                "start_positions": first[:, 0],
                "logit_indices": np.clip(wanted - first, 0, count - 1),
            }
            found = self._decode(self._context | inputs)
            logits = (
                found if logits is None else np.where((wanted >= first)[..., None], found, logits)
            )
            if "encoder_states" in self._context:
                # They are in the cache now. An input cannot be empty, so the first is sent again.
                self._context["encoder_states"] = self._context["encoder_states"][:, :1]
        assert logits is not None
        return logits
