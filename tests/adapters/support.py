"""Adapters that PEFT itself trains (at random), saves and merges."""

import json
import warnings
from copy import deepcopy
from dataclasses import replace

import numpy as np
import peft
import torch
from safetensors.torch import load_file, save_file

from shardwright.runtime import load
from tests.support.families import tiny_source
from tests.support.local import convert_locally
from tests.support.reference import reference_logits


def adapted(name, folder, vocab_size=None, config=None, **options):
    """The source as it runs with the adapter that is saved to `folder`, not merged."""
    source = tiny_source(name) if isinstance(name, str) else name
    model = deepcopy(source.model)
    torch.manual_seed(0)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"):
        config = config or peft.LoraConfig(**{"r": 16, "lora_alpha": 32} | options)
        model = peft.get_peft_model(model, config)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += torch.randn_like(parameter) * 0.03
        model.save_pretrained(folder, save_embedding_layers=True if vocab_size else "auto")
    return replace(source, model=model.eval())


def merged(source):
    with warnings.catch_warnings(action="ignore"):
        return replace(source, model=source.model.merge_and_unload())


def assert_equals(expected, adapter, dest, folder=None):
    """Both the conversion and the reference, which merges by its own arithmetic."""
    folder, inputs = folder or expected.folder, expected.inputs()
    last_token = expected.logits(**inputs).shape[-1] - 1
    inputs["input_ids"][:, -1] = last_token
    wanted = expected.logits(**inputs)
    artifact = convert_locally(folder, dest, lora=adapter, tp=2, dtype="float32")
    np.testing.assert_allclose(load(artifact).logits(**inputs), wanted, atol=1e-4, rtol=0)
    found = reference_logits(folder, **inputs, lora=adapter)
    np.testing.assert_allclose(found, wanted, atol=1e-4, rtol=0)


def change_settings(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_tensors(folder, change):
    """`change` takes the tensors by name and returns them. None leaves one out."""
    path = folder / "adapter_model.safetensors"
    tensors = change(load_file(path))
    save_file({n: t.contiguous().clone() for n, t in tensors.items() if t is not None}, path)
