"""A real model in each scheme, against transformers with compressed-tensors."""

from contextlib import ExitStack
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from tests.hf.consumer import convert, distance, loaded, logits_of, our_logits

FILES = ["config.json", "generation_config.json", "model.safetensors", "tokenizer*.json"]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
SLOW = ("none", "int8", "fp8", "fp8 static")
ANSWER = "The capital of France is Paris."


@pytest.fixture(scope="module")
def source():
    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=FILES)


def divergence(found, expected):
    """The mean KL divergence of the next token's distribution, in nats."""
    ours, theirs = (torch.as_tensor(logits).log_softmax(-1) for logits in (found, expected))
    return (theirs.exp() * (theirs - ours)).sum(-1).mean().item()


def jittered(model, ids, seed):
    """The logits when each layer's output moves in its last bits, as another order of sums does."""
    generator = torch.Generator().manual_seed(seed)

    def jitter(layer, inputs, output):
        return output * (1 + 2e-7 * torch.randn(output.shape, generator=generator))

    with ExitStack() as hooks:
        for layer in model.model.layers:
            hooks.enter_context(layer.register_forward_hook(jitter))
        return logits_of(model, input_ids=ids)


@pytest.mark.parametrize(
    "scheme", ["int4", *(pytest.param(scheme, marks=pytest.mark.slow) for scheme in SLOW)]
)
def test_transformers_gives_our_logits(scheme, source, tmp_path, stop_rounding_inputs):
    options = {"quant": scheme.split()[0]}
    if "static" in scheme:
        (tmp_path / "text").write_text(topics["assignment"])
        options |= {"calibration": tmp_path / "text", "calibration_tokens": 256}
    artifact, folder = convert(source, tmp_path / "dest", **options)
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), loaded(folder)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    ids = [tokenizer.encode(prompt + ANSWER)]
    theirs = logits_of(model, input_ids=ids)
    assert tokenizer.decode(theirs[0, -3].argmax()) == " Paris"
    ours = our_logits(artifact, input_ids=ids)
    if "fp8" in scheme:
        # Rounded inputs amplify last-bit differences: transformers disagrees with itself too.
        own_noise = [divergence(jittered(model, ids, seed), theirs) for seed in range(3)]
        print(f"KL from transformers: {divergence(ours, theirs):.3f} ours, {own_noise} its own")
        assert divergence(ours, theirs) < 3 * max(own_noise)
        stop_rounding_inputs(model)
        ours, theirs = our_logits(artifact, input_ids=ids), logits_of(model, input_ids=ids)
    assert distance(ours, theirs) < 1e-5
