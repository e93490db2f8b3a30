"""What the tests of families share: running an artifact, and editing a copy of a source."""

import json
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file

from shardwright.runtime import load
from tests.support.families import tiny_source
from tests.support.local import convert_locally

TOLERANCE = 1e-4
EXACT = {"dtype": "float32", "quant": "none"}
DECODED_TOKENS = 3


def assert_parity(artifact, inputs, expected, tolerance=TOLERANCE):
    """For the whole prompt at once, and for its last tokens one by one through the cache."""
    model = load(artifact)
    np.testing.assert_allclose(model.logits(**inputs), expected, rtol=0, atol=tolerance)
    ids, context = inputs["input_ids"], {k: v for k, v in inputs.items() if k != "input_ids"}
    sequences, prompt_length = model.start(**context), ids.shape[1] - DECODED_TOKENS
    sequences.feed(ids[:, :prompt_length])
    steps = [sequences.feed(ids[:, [at]]) for at in range(prompt_length, ids.shape[1])]
    decoded = np.concatenate(steps, axis=1)
    np.testing.assert_allclose(decoded, expected[:, prompt_length:], rtol=0, atol=tolerance)


def assert_converts_like(source, folder, dest, **options):
    """`folder` gives the logits of the tiny `source`."""
    inputs = source.inputs()
    assert_parity(convert_locally(folder, dest, **EXACT | options), inputs, source.logits(**inputs))


def edited(name, folder, config=None, tensors=None):
    """A copy of a tiny source. Each function changes its dictionary in place."""
    shutil.copytree(tiny_source(name).folder, folder)
    if config:
        settings = json.loads((folder / "config.json").read_text())
        config(settings)
        (folder / "config.json").write_text(json.dumps(settings))
    if tensors:
        arrays = load_file(folder / "model.safetensors")
        tensors(arrays)
        save_file(arrays, folder / "model.safetensors", {"format": "pt"})
    return folder


def config_of(checkpoint_plan, folder=""):
    return json.loads(checkpoint_plan.output.documents[f"{folder}config.json"])


def label(value):
    """A test id for a dictionary of options."""
    if isinstance(value, dict):
        return "-".join(f"{key}{item}" for key, item in value.items()) or "whole"
    return None
