"""The published engines themselves. Run with `pytest -m gpu` on a machine with NVIDIA GPUs."""

import numpy as np
import pytest
import torch

import shardwright
from shardwright.engines import visible_gpu
from shardwright.jobs.workers.runners import load_engines
from tests.support.families import FAMILIES, tiny_source

CASES = [(name, 1, 1) for name in FAMILIES]
CASES += [("llama", 2, 1), ("llama", 1, 2), ("mixtral", 2, 2), ("bart", 2, 1)]


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "tp", "pp"), CASES)
def test_engines_agree_with_their_graphs(tmp_path, name, tp, pp):
    if (found := torch.cuda.device_count()) < tp * pp:
        pytest.skip(f"running these engines needs {tp * pp} GPU(s), and torch sees {found}")
    source, options = tiny_source(name), {"dtype": "float16", "quant": "int8", "tp": tp, "pp": pp}
    shardwright.build(source.folder, tmp_path, gpu=visible_gpu().name, **options)
    inputs = source.inputs()
    expected, ids = shardwright.load(tmp_path).logits(**inputs), inputs.pop("input_ids")
    with load_engines(tmp_path) as model:
        sequences = model.start(**inputs)
        logits = np.hstack([sequences.feed(part) for part in np.hsplit(ids, [9, 10, 11])])
    # The median, because in float16 a router may now and then choose another expert.
    assert np.median(np.abs(logits - expected).max(axis=2)) < 0.05 * expected.std()
