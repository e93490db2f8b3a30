"""A tiny random source for each family and notable variant.

    @pytest.mark.parametrize("name", FAMILIES)       # or VARIANTS, or IN_TRANSFORMERS
    def test_it(name, tmp_path):
        source = tiny_source(name)
        artifact = convert_locally(source.folder, tmp_path, tp=2)
        inputs = source.inputs()
        load(artifact).logits(**inputs), source.logits(**inputs)

All allow int8 at tp 2, and float weights at tp 4. A source is shared: copy it before changing it.
"""

import atexit
import json
import shutil
import tempfile
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import handwritten
from tests.support.reference import reference_logits
from tests.support.tiny import POSITIONS, VOCAB, gpt2_config, randomized, saved, token_ids

HIDDEN = 256
ENCODER_TOKENS = 7
LONGROPE_THRESHOLD = 32


@dataclass(frozen=True)
class TinySource:
    """`model` is transformers' own, where it has the family."""

    name: str
    folder: Path
    model: torch.nn.Module | None

    @property
    def has_experts(self):
        return self.name.startswith(("grok1", "dbrx", "mixtral", "qwen3-moe"))

    def inputs(self, batch=2, length=12, seed=0):
        """Keyword arguments for `load(dest).logits`, and for `logits`."""
        inputs = {"input_ids": token_ids(batch, length, seed).numpy()}
        if self.name.startswith(("bart", "mbart")):
            inputs["encoder_input_ids"] = token_ids(batch, ENCODER_TOKENS, seed + 1).numpy()
        elif self.name.startswith("nougat"):
            shape = batch, ENCODER_TOKENS, HIDDEN
            inputs["encoder_states"] = np.random.default_rng(seed).standard_normal(shape, "float32")
        return inputs

    def logits(self, input_ids, encoder_input_ids=None, encoder_states=None):
        """The reference's, in float32."""
        if self.model is None:
            return reference_logits(self.folder, input_ids)
        ids = torch.as_tensor(input_ids)
        with torch.no_grad():
            if encoder_input_ids is not None:
                encoder_ids = torch.as_tensor(encoder_input_ids)
                output = self.model(encoder_ids, decoder_input_ids=ids, use_cache=False)
            elif encoder_states is not None:
                states = torch.as_tensor(encoder_states)
                output = self.model.decoder(ids, encoder_hidden_states=states, use_cache=False)
            else:
                output = self.model(ids)
        return output.logits.float().numpy()


def llama_kin(model_type, folder, saving=None, **changes):
    settings = {
        "hidden_size": HIDDEN,
        "intermediate_size": 320,
        "num_hidden_layers": 3,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "vocab_size": VOCAB,
        "max_position_embeddings": POSITIONS,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": None,
    }
    config = transformers.AutoConfig.for_model(model_type, **settings | changes)
    return saved(config, folder, **saving or {})


def gpt2(folder, **changes):
    return saved(gpt2_config(**changes), folder)


def starcoder(folder, **changes):
    settings = {"n_embd": HIDDEN, "n_head": 8, "n_layer": 3, "n_inner": 320}
    tokens = {"n_positions": POSITIONS, "vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2}
    return saved(transformers.GPTBigCodeConfig(**settings | tokens | changes), folder)


def santacoder(folder):
    """A multi-query StarCoder, stored as the original SantaCoder is."""
    model, tensors = starcoder(folder), {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        parts = {name: tensor}
        if ".c_attn." in name:
            parts = {
                name.replace("c_attn", "q_attn"): tensor[:HIDDEN],
                name.replace("c_attn", "kv_attn"): tensor[HIDDEN:],
            }
        for key, part in parts.items():
            tensors[key] = (part.t() if ".h." in key else part).clone().contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    del config["multi_query"]
    config |= {"model_type": "gpt2", "architectures": ["GPT2LMHeadCustomModel"]}
    (folder / "config.json").write_text(json.dumps(config))
    return model


def dbrx(folder, norm_order=1.0, **changes):
    settings = {
        "d_model": HIDDEN,
        "n_heads": 8,
        "n_layers": 3,
        "max_seq_len": POSITIONS,
        "vocab_size": VOCAB,
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 1.5, "rope_theta": 500000.0},
        "ffn_config": {
            "ffn_hidden_size": 192,
            "moe_num_experts": 4,
            "moe_top_k": 2,
            "moe_normalize_expert_weights": norm_order,
        },
        # transformers ignores the theta in attn_config.
        "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
    }
    return saved(transformers.DbrxConfig(**settings | changes), folder)


def longrope(pairs):
    return {
        "rope_type": "longrope",
        "rope_theta": 10000.0,
        "short_factor": np.linspace(1, 2, pairs).tolist(),
        "long_factor": np.linspace(1.5, 9, pairs).tolist(),
    }


def _bart_config(model_type, **changes):
    settings = {
        "d_model": HIDDEN,
        "encoder_layers": 2,
        "decoder_layers": 3,
        "encoder_attention_heads": 4,
        "decoder_attention_heads": 8,
        "encoder_ffn_dim": 192,
        "decoder_ffn_dim": 320,
        "vocab_size": VOCAB,
        "max_position_embeddings": POSITIONS,
        "decoder_start_token_id": 2,
    }
    return transformers.AutoConfig.for_model(model_type, **settings | changes)


def bart(model_type, folder, **changes):
    config = _bart_config(model_type, **changes)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation="eager")
    model.final_logits_bias.normal_(generator=torch.Generator().manual_seed(1))
    model.generation_config.forced_bos_token_id = 0
    randomized(model).save_pretrained(folder)
    return model


def nougat(folder, encoder_width=HIDDEN, **changes):
    encoder = transformers.DonutSwinConfig(
        image_size=16,
        embed_dim=encoder_width,
        depths=[1],
        num_heads=[2],
        window_size=2,
        mlp_ratio=1.0,
    )
    decoder = _bart_config("mbart", scale_embedding=True, tie_word_embeddings=False, **changes)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    model = randomized(transformers.VisionEncoderDecoderModel(config))
    model.save_pretrained(folder)
    return model


_LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0}
_LONG_CONTEXT = {
    "max_position_embeddings": 128,
    "original_max_position_embeddings": LONGROPE_THRESHOLD,
}
_MIXTRAL = {"num_local_experts": 4, "intermediate_size": 192}
_QWEN3_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 192}

FAMILY_WRITERS = {
    "gpt2": gpt2,
    "llama": partial(llama_kin, "llama", head_dim=64),
    "mistral": partial(llama_kin, "mistral", head_dim=64, sliding_window=5),
    "mixtral": partial(llama_kin, "mixtral", **_MIXTRAL),
    "qwen2": partial(llama_kin, "qwen2", tie_word_embeddings=True),
    "qwen3": partial(llama_kin, "qwen3", head_dim=64),
    "qwen3-moe": partial(llama_kin, "qwen3_moe", head_dim=64, norm_topk_prob=True, **_QWEN3_MOE),
    "phi3": partial(llama_kin, "phi3", sliding_window=5),
    "phi3-small": handwritten.phi3_small,
    "starcoder": starcoder,
    "starcoder2": partial(llama_kin, "starcoder2", sliding_window=5),
    "dbrx": dbrx,
    "grok1": handwritten.grok1,
    "ft-gpt": partial(handwritten.fastertransformer, ranks=2),
    "bart": partial(bart, "bart"),
    "mbart": partial(bart, "mbart", scale_embedding=True, activation_function="relu"),
    "nougat": nougat,
}
WRITERS = FAMILY_WRITERS | {
    "gpt2-layer-scaled": partial(
        gpt2, scale_attn_by_inverse_layer_idx=True, tie_word_embeddings=False
    ),
    "llama3": partial(llama_kin, "llama", rope_parameters=_LLAMA3, tie_word_embeddings=True),
    "llama-biases": partial(
        llama_kin,
        "llama",
        attention_bias=True,
        mlp_bias=True,
        rope_parameters={"rope_type": "linear", "rope_theta": 10000.0, "factor": 2.0},
    ),
    "mixtral-fused": partial(
        llama_kin, "mixtral", saving={"save_original_format": False}, sliding_window=5, **_MIXTRAL
    ),
    "qwen2-yarn-window": partial(
        llama_kin,
        "qwen2",
        rope_parameters=_YARN | {"original_max_position_embeddings": 24},
        use_sliding_window=True,
        sliding_window=5,
        max_window_layers=1,
    ),
    "qwen3-moe-mixed": partial(llama_kin, "qwen3_moe", mlp_only_layers=[0], **_QWEN3_MOE),
    "phi3-longrope": partial(llama_kin, "phi3", rope_parameters=longrope(16), **_LONG_CONTEXT),
    "phi4-mini": partial(
        llama_kin,
        "phi3",
        rope_parameters=longrope(12) | {"partial_rotary_factor": 0.75},
        tie_word_embeddings=True,
        **_LONG_CONTEXT,
    ),
    "phi3-small-longrope": partial(
        handwritten.phi3_small,
        max_position_embeddings=128,
        rope_scaling={
            "type": "su",
            "short_factor": longrope(16)["short_factor"],
            "long_factor": longrope(16)["long_factor"],
            "original_max_position_embeddings": LONGROPE_THRESHOLD,
            "short_mscale": 1.05,
            "long_mscale": 1.2,
        },
    ),
    "starcoder-multi-head": partial(starcoder, multi_query=False),
    "santacoder": santacoder,
    "dbrx-unnormalised": partial(dbrx, norm_order=None),
    "ft-rotary-gated": partial(
        handwritten.fastertransformer,
        ranks=4,
        tied=False,
        rotary_pct=0.5,
        activation_function="swiglu",
        bias=False,
        multi_query_mode=True,
    ),
    "ft-alibi-post-norm": partial(
        handwritten.fastertransformer,
        position_embedding_type="alibi",
        do_layer_norm_before=False,
        activation_function="relu",
    ),
    "ft-gptj": partial(
        handwritten.fastertransformer,
        ranks=2,
        position_embedding_type="rope_gptj",
        rotary_pct=0.25,
        activation_function="geglu",
    ),
    "ft-own-dialect": partial(handwritten.fastertransformer, ranks=2, own_dialect=True),
    "bart-untied": partial(bart, "bart", tie_word_embeddings=False, scale_embedding=True),
    "mbart-untied": partial(bart, "mbart", tie_word_embeddings=False),
}
"""Each takes a folder and changes to the settings, and returns transformers' model or None."""

FAMILIES = tuple(FAMILY_WRITERS)
VARIANTS = tuple(WRITERS)
"""The families, and then their variants."""
IN_TRANSFORMERS = tuple(
    name for name in VARIANTS if not name.startswith(("grok1", "phi3-small", "ft-", "santacoder"))
)
"""Those whose folder `from_pretrained` loads."""


def write_source(name, folder, **changes):
    """A source of one's own, with `changes` to its settings."""
    folder.mkdir(parents=True, exist_ok=True)
    return TinySource(name, folder, WRITERS[name](folder, **changes))


@cache
def tiny_source(name):
    """Made once in a process."""
    folder = Path(tempfile.mkdtemp(prefix=f"shardwright-{name}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return write_source(name, folder)
