import json

import pytest

from shardwright.formats.hf import reader
from tests.support.tiny import token_ids


@pytest.fixture
def calibration(tmp_path):
    """Token ids that any vocabulary has."""
    file = tmp_path / "calibration.jsonl"
    file.write_text(
        "\n".join(json.dumps({"input_ids": ids}) for ids in token_ids(4, 48, 5).tolist())
    )
    return file


@pytest.fixture
def stop_rounding_inputs(monkeypatch):
    """On both sides. FP8 turns a last-bit difference of an input into a whole step."""

    def stop(model):
        monkeypatch.setattr(reader, "Rounding", lambda *_: None)
        for module in model.modules():
            module.quantization_enabled = False

    return stop
