"""A tiny model to save in other ways, and the check that a conversion still gives its logits."""

import shutil

import numpy as np
import pytest
from safetensors.torch import load_file

from shardwright.errors import InputError
from tests.hf.consumer import convert, our_logits, their_logits
from tests.support.families import tiny_source
from tests.support.local import convert_locally, plan_of_checkpoint
from tests.verification.support import verification_of


def weights_of(name="llama"):
    return load_file(tiny_source(name).folder / "model.safetensors")


def copy_of(folder, name="llama"):
    return shutil.copytree(tiny_source(name).folder, folder)


def config_only(folder, name="llama"):
    folder.mkdir(exist_ok=True)
    shutil.copy(tiny_source(name).folder / "config.json", folder)
    return folder


def refused(source, **options):
    with pytest.raises(InputError) as caught:
        plan_of_checkpoint(source, **options)
    return str(caught.value)


def assert_parity(source, dest, model, formats=("hf", "trtllm"), **options):
    """`model` is a TinySource. Returns the last artifact, which has been verified."""
    inputs = model.inputs()
    for kind in formats:
        if kind == "hf":
            artifact, folder = convert(source, dest / kind, dtype="float32", **options)
            logits = their_logits(folder, **inputs)
        else:
            artifact = convert_locally(source, dest / kind, tp=2, dtype="float32", **options)
            logits = our_logits(artifact, **inputs)
        np.testing.assert_allclose(logits, model.logits(**inputs), atol=2e-4)
    assert verification_of(artifact).passed
    return artifact
