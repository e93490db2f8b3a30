"""From calibration samples to batches of token ids."""

from functools import partial

from shardwright.planning.calibration import BATCH_TOKENS, SEQUENCE_TOKENS, Calibration
from shardwright.runtime.sample_ids import batched, sample_ids
from shardwright.runtime.tokenizer import Tokenizer
from shardwright.weights import Array


def token_batches(calibration: Calibration) -> list[Array]:
    """Each is `[rows, tokens]`."""
    model, tokenizer = calibration.outline, partial(Tokenizer.of_files, *calibration.tokenizer)
    sequences = sample_ids(
        calibration.samples, tokenizer, calibration.tokens, model.vocab_size, "--calibration"
    )
    return batched(sequences, min(SEQUENCE_TOKENS, model.max_positions), BATCH_TOKENS)
