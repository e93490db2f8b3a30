"""From prompts, as text or as token ids, to their continuations."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

from pydantic import ConfigDict, StrictInt

from shardwright.errors import InputError
from shardwright.options import Count
from shardwright.runtime.decoding import Sampling, decode
from shardwright.runtime.inputs import token_rows
from shardwright.runtime.tokenizer import Tokenizer
from shardwright.weights import Array

if TYPE_CHECKING:
    from shardwright.runtime.model import LoadedModel

DEFAULT_NEW_TOKENS = 64


class Request(Sampling):
    """The settings of `generate`. A token is given by its id or by its text."""

    model_config = ConfigDict(extra="forbid")

    max_new_tokens: Count | None = None
    chat: bool = False
    system: str | None = None
    stop_tokens: tuple[StrictInt | str, ...] = ()
    first_token: StrictInt | str | None = None
    ignore_eos: bool = False
    """Stop only at `stop_tokens`."""


class Generation:
    """Generates with one model. Its tokenizer is read when text first calls for it."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded, self._model = loaded, loaded.artifact.manifest.model

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.of(self._loaded.artifact)

    def run(self, prompts: Any, request: Request, **context: Any) -> Any:
        if request.system is not None and not request.chat:
            raise InputError("--system needs --chat")
        if not request.temperature and (request.top_k or request.top_p < 1):
            raise InputError("--top-k and --top-p apply to sampling; give --temperature above 0")
        if isinstance(prompts, str):
            return self._texts([prompts], request, **context)[0]
        if isinstance(prompts, list | tuple) and {type(prompt) for prompt in prompts} == {str}:
            return self._texts(list(prompts), request, **context)
        if request.chat:
            raise InputError("chat takes its prompts as text")
        return self._tokens(prompts, request, **context)

    def _texts(self, prompts: list[str], request: Request, **context: Any) -> list[str]:
        rows = [self._encode(prompt, request) for prompt in prompts]
        stops = self._stop_tokens(request)
        continues = not (request.chat or self._model.has_cross_attention)
        return [
            self.tokenizer.decode([t for t in new if t not in stops], row if continues else None)
            for row, new in zip(rows, self._tokens(rows, request, **context), strict=True)
        ]

    def _tokens(
        self, prompts: Any, request: Request, encoder_states: Any, prompt_table: Any
    ) -> list[list[int]]:
        model, special = self._model, self._model.tokens
        encoder_ids = prompts if model.has_cross_attention else None
        sequences = self._loaded.start(encoder_ids, encoder_states, prompt_table=prompt_table)
        if model.has_cross_attention:
            start = special.bos if special.decoder_start is None else special.decoder_start
            if start is None:
                raise InputError("the model has no decoder_start_token_id; give it with --config")
            prompts = [[start]] * sequences.batch_size
        rows = token_rows("the prompts", prompts, sequences.id_limit)
        steps = self._steps(rows, request.max_new_tokens)
        first = special.forced_bos if model.has_cross_attention else None
        if request.first_token is not None:
            first = self._token_id(request.first_token)
        by_step = {0: first, steps - 1: special.forced_eos} if steps > 1 else {0: first}
        forced = {step: token for step, token in by_step.items() if token is not None}
        return decode(sequences, rows, steps, request, self._stop_tokens(request), forced)

    def _encode(self, prompt: str, request: Request) -> list[int]:
        if request.chat:
            turns = {"system": request.system, "user": prompt}
            messages = [
                {"role": r, "content": text} for r, text in turns.items() if text is not None
            ]
            return self.tokenizer.encode_chat(messages)
        bos = self._model.tokens.bos
        return self.tokenizer.encode(prompt) or ([] if bos is None else [bos])

    def _steps(self, rows: list[Array], wanted: int | None) -> int:
        limit, longest = self._loaded.limits.max_seq_len, max(map(len, rows))
        room = limit - longest
        if room < 1:
            raise InputError(
                f"the prompt has {longest} tokens, and the limit for prompt and output together "
                f"is {limit}; shorten it"
            )
        if wanted and wanted > room:
            raise InputError(
                f"{longest} token(s) of prompt and {wanted} new ones are over the limit of "
                f"{limit}; --max-new-tokens can be at most {room}"
            )
        return wanted or min(DEFAULT_NEW_TOKENS, room)

    def _stop_tokens(self, request: Request) -> set[int]:
        stops = {self._token_id(token) for token in request.stop_tokens}
        if request.ignore_eos:
            return stops
        turn_ends = self.tokenizer.end_of_turn() if request.chat else set()
        return stops | turn_ends | set(self._model.tokens.eos)

    def _token_id(self, token: int | str) -> int:
        found = self.tokenizer.token_id(token) if isinstance(token, str) else token
        if not 0 <= found < (size := self._model.vocab_size):
            raise InputError(f"there is no token {found}; ids run from 0 to {size - 1}")
        return found
