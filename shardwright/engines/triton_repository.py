"""A Triton model repository for the trtllm builder's engines in a pulled folder."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardwright.artifact import Manifest
from shardwright.engines.trtllm import attention_windows
from shardwright.formats.trtllm import stack_folder

ENGINES_MODEL = "tensorrt_llm"
FIRST_RELEASE = (1, 0)
GPUS_PER_NODE = 8
SCRIPT = Path(__file__).with_name("scripts") / "triton_generate.py"
TYPES = {"float16": "FP16", "bfloat16": "BF16", "float32": "FP32"}
ENUM_FIELDS = ("data_type", "kind")
Message = dict[str, Any]

SCALARS = {
    "INT32": (
        *("end_id", "pad_id", "runtime_top_k", "min_tokens", "num_return_sequences"),
        "prompt_vocab_size",
    ),
    "FP32": (
        *("temperature", "runtime_top_p"),
        *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    ),
    "UINT64": ("seed", "lora_task_id"),
    "BOOL": ("streaming", "stop", "return_log_probs"),
}
"""The back end's optional inputs of one value for each request."""
TEXT_OPTIONS = {
    **{"max_tokens": "INT32", "temperature": "FP32", "top_k": "INT32", "top_p": "FP32"},
    **{"seed": "UINT64", "stream": "BOOL", "templated": "BOOL"},
}


def misfit(manifest: Manifest) -> str | None:
    """Returns why no repository can serve the artifact, or None."""
    spec, model = manifest.engines and manifest.engines.spec, manifest.blocks
    if not (spec and spec.trtllm and model):
        return "Triton's tensorrtllm back end loads only the engines of --builder trtllm"
    if spec.trtllm.release < FIRST_RELEASE:
        return "the repository is for engines built with --trtllm-version 1.0 or later"
    if model.has_cross_attention and not model.encoder:
        return f"{model.family}'s engines take an encoder's states, and not text"
    if not has_tokenizer(manifest):
        return "the repository needs a tokenizer.json: build with --tokenizer"
    return None


def has_tokenizer(manifest: Manifest) -> bool:
    return any(file.name == "tokenizer.json" for file in manifest.checkpoint.files)


def repository(manifest: Manifest, pulled: Path) -> dict[str, str]:
    """The text of each file. Triton will read the engines and the tokenizer under `pulled`."""
    return {
        f"{ENGINES_MODEL}/config.pbtxt": _text(_engines_model(manifest, pulled)),
        f"{ENGINES_MODEL}/1/README": "Triton needs this folder, as the model's one version.\n",
        "generate/config.pbtxt": _text(_text_model(manifest, pulled)),
        "generate/1/model.py": SCRIPT.read_text(),
    }


def _engines_model(manifest: Manifest, pulled: Path) -> Message:
    model, recipe = manifest.blocks, manifest.checkpoint.recipe
    assert model
    assert manifest.engines
    limits, ranks = manifest.engines.spec.limits, recipe.split.world_size
    paths = {s.role: pulled / "engines" / stack_folder(model, s) for s in model.stacks}
    windows = attention_windows(model.decoder, limits.max_seq_len) or ()
    parameters = {
        "gpt_model_type": "inflight_fused_batching",
        "gpt_model_path": paths["decoder"],
        "encoder_model_path": paths.get("encoder"),
        "cross_kv_cache_fraction": model.encoder and 0.5,
        # A decoder's cache depends on the encoder's input too, so no other request may reuse it.
        "enable_kv_cache_reuse": "false" if model.encoder else "true",
        "max_attention_window_size": ",".join(map(str, windows)),
        "gpu_device_ids": ",".join(map(str, range(ranks))) if ranks <= GPUS_PER_NODE else None,
        "max_beam_width": 1,
        "exclude_input_in_output": "true",
        "lora_cache_max_adapter_size": recipe.runtime_adapters and recipe.runtime_adapters.max_rank,
    }
    ragged = {"optional": True, "allow_ragged_batch": True}
    scalar: Message = {"reshape": {"shape": []}}
    inputs = [
        _tensor("input_ids", "INT32", -1, allow_ragged_batch=True),
        _tensor("input_lengths", "INT32", 1, **scalar),
        _tensor("request_output_len", "INT32", 1, **scalar),
        _tensor("decoder_input_ids", "INT32", -1, **ragged),
        _tensor("stop_words_list", "INT32", 2, -1, **ragged),
        _tensor("bad_words_list", "INT32", 2, -1, **ragged),
        _tensor("prompt_embedding_table", TYPES[recipe.dtype], -1, -1, **ragged),
        _tensor("prompt_table_extra_ids", "UINT64", -1, **ragged),
        _tensor("lora_weights", TYPES[recipe.dtype], -1, -1, **ragged),
        _tensor("lora_config", "INT32", -1, 3, **ragged),
    ]
    for kind, names in SCALARS.items():
        inputs += [_tensor(name, kind, 1, optional=True, **scalar) for name in names]
    outputs = [
        _tensor("output_ids", "INT32", -1, -1),
        _tensor("sequence_length", "INT32", -1),
        _tensor("cum_log_probs", "FP32", -1),
        _tensor("output_log_probs", "FP32", -1, -1),
        _tensor("batch_index", "INT32", 1),
        _tensor("sequence_index", "INT32", 1),
    ]
    # The back end reads these three outside any handler of errors, so they must be there.
    unused = dict.fromkeys(
        ("tokenizer_dir", "xgrammar_tokenizer_info_path", "guided_decoding_backend"), ""
    )
    given = {key: str(value) for key, value in parameters.items() if value}
    batching = {"max_batch_size": limits.max_batch_size, "dynamic_batching": {}}
    return _model(ENGINES_MODEL, "tensorrtllm", inputs, outputs, given | unused) | batching


def _text_model(manifest: Manifest, pulled: Path) -> Message:
    model = manifest.blocks
    assert model
    assert manifest.engines
    limits, tokens, decoder = manifest.engines.spec.limits, model.tokens, model.decoder
    masks_pad = any(block.masks_pad_token for block in decoder.self_attentions)
    banned = decoder.head.banned_tokens if decoder.head else ()
    settings = {
        "tokenizer": str(pulled / "checkpoint" / "tokenizer.json"),
        "max_input_len": limits.max_input_len,
        "max_seq_len": limits.max_seq_len,
        "eos": tokens.eos,
        "banned": _ids(*banned, tokens.pad if masks_pad else None),
        "empty_prompt": _ids(tokens.bos),
        "decoder_start": _ids(tokens.decoder_start, tokens.forced_bos) if model.encoder else [],
    }
    inputs = [_tensor("text_input", "STRING", 1)]
    inputs += [_tensor(name, kind, 1, optional=True) for name, kind in TEXT_OPTIONS.items()]
    parameters = {key: json.dumps(value) for key, value in settings.items()}
    return _model("generate", "python", inputs, [_tensor("text_output", "STRING", 1)], parameters)


def _ids(*tokens: int | None) -> list[int]:
    return [token for token in tokens if token is not None]


def _tensor(name: str, kind: str, *dims: int, **settings: Any) -> Message:
    return {"name": name, "data_type": f"TYPE_{kind}", "dims": dims, **settings}


def _model(
    name: str, backend: str, inputs: list[Message], outputs: list[Message], values: dict[str, str]
) -> Message:
    return {
        "name": name,
        "backend": backend,
        "model_transaction_policy": {"decoupled": True},
        "instance_group": {"count": 1, "kind": "KIND_CPU"},
        "parameters": [{"key": k, "value": {"string_value": v}} for k, v in values.items()],
        "input": inputs,
        "output": outputs,
    }


def _text(message: Message) -> str:
    """In protobuf's text format, a field to a line."""
    return "".join(f"{field}\n" for field in _fields(message))


def _fields(message: Message) -> Iterator[str]:
    for name, values in message.items():
        for value in values if isinstance(values, list | tuple) else [values]:
            if isinstance(value, dict):
                yield " ".join((name, "{", *_fields(value), "}"))
            elif isinstance(value, str) and name not in ENUM_FIELDS:
                escaped = "".join(map(_escaped, value.encode(errors="surrogateescape")))
                yield f'{name}: "{escaped}"'
            else:
                yield f"{name}: {value}"


def _escaped(byte: int) -> str:
    if byte in b'"\\':
        return f"\\{chr(byte)}"
    return chr(byte) if chr(byte).isascii() and chr(byte).isprintable() else f"\\{byte:03o}"
