"""facebook/bart-large-cnn, as the hub stores it, against transformers."""

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from tests.families.checks import EXACT, assert_parity
from tests.support.local import convert_locally

FILES = ["*.json", "merges.txt", "model.safetensors"]
ARTICLE = (
    "The harbour reopened on Monday after three days of storms. Ferries will run every hour until "
    "the backlog of passengers is cleared, and the fishing fleet is expected to sail on Tuesday."
)


@pytest.mark.exhaustive
def test_bart_large_cnn_at_tp_2(tmp_path):
    folder = snapshot_download("facebook/bart-large-cnn", allow_patterns=FILES)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    article = np.array([tokenizer.encode(ARTICLE)])
    summary = np.array([[2, *tokenizer.encode("The harbour reopened after three days of storms.")]])
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor(article), decoder_input_ids=torch.tensor(summary)).logits
    del model
    artifact = convert_locally(folder, tmp_path, tp=2, **EXACT)
    tokens = artifact.manifest.model.tokens
    assert (tokens.decoder_start, tokens.forced_bos, tokens.forced_eos) == (2, 0, 2)
    assert_parity(artifact, {"input_ids": summary, "encoder_input_ids": article}, expected.numpy())
