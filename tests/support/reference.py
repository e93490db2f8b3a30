"""A source's own logits, from the forward pass that verification holds artifacts against."""

import torch

from shardwright.sources import open_adapter, open_source
from shardwright.storage import locate
from shardwright.verification.references import reference_network


def reference_logits(
    source, input_ids, encoder_input_ids=None, encoder_states=None, *, overrides=None, lora=None
):
    """Float32 `[batch, tokens, vocab]`."""
    adapter = open_adapter(locate(lora)) if lora else None
    network = reference_network(open_source(locate(source), overrides), adapter)
    inputs = {"input_ids": torch.as_tensor(input_ids).long()}
    if encoder_input_ids is not None:
        encoded = torch.as_tensor(encoder_input_ids).long()
        inputs = {"input_ids": encoded, "decoder_input_ids": inputs["input_ids"]}
    elif encoder_states is not None:
        inputs["encoder_hidden_states"] = torch.as_tensor(encoder_states)
    return network.logits(**inputs).numpy()
