"""`--format fastertransformer` against arrays cut from transformers' own parameters."""

import configparser

import numpy as np
import pytest

from shardwright import InputError
from tests.families.checks import edited
from tests.formats.stored import checkpoint_folder
from tests.support.families import tiny_source, write_source
from tests.support.local import convert_locally, plan_of_checkpoint

FORMAT = {"format": "fastertransformer"}


def expected_files(model, tp):
    state = {name: value.numpy() for name, value in model.state_dict().items()}
    files = {}
    for name, array in state.items():
        module = name.split(".")[-2] if "." in name else name
        if module in ("shared", "k_proj", "v_proj"):
            continue
        if module == "q_proj":
            array = np.stack([state[name.replace("q_proj", f"{x}_proj")] for x in "qkv"])
            name, axis = name.replace("q_proj", "qkv_proj"), 1
        elif module in ("lm_head", "fc1"):
            axis = 0
        elif module == "final_logits_bias" or (module in ("out_proj", "fc2") and array.ndim == 2):
            axis = 1
        else:
            files[f"{name}.bin"] = array[2:] if module == "embed_positions" else array
            continue
        files |= {f"{name}.{rank}.bin": own for rank, own in enumerate(np.split(array, tp, axis))}
    return files


def without_logits_bias(tensors):
    tensors["final_logits_bias"] = np.zeros_like(tensors["final_logits_bias"])


def ini_of(checkpoint_plan):
    parser = configparser.ConfigParser()
    parser.read_string(checkpoint_plan.output.documents["config.ini"])
    return parser


@pytest.mark.parametrize(
    ("name", "tp", "dtype"),
    [("bart", 2, "float32"), ("mbart", 4, "float16"), ("nougat", 1, "float32")],
)
def test_each_file_holds_the_bare_bytes_of_its_slice(name, tp, dtype, tmp_path):
    source = write_source(name, tmp_path / "in", vocab_size=332)
    if name != "nougat":
        source.model.final_logits_bias.zero_()
        source.model.save_pretrained(source.folder)
    artifact = convert_locally(source.folder, tmp_path / "out", tp=tp, dtype=dtype, **FORMAT)
    folder = checkpoint_folder(artifact)
    expected = expected_files(source.model.decoder if name == "nougat" else source.model, tp)
    assert sorted(path.name for path in folder.glob("*.bin")) == sorted(expected)
    for file, array in expected.items():
        assert (folder / file).read_bytes() == array.astype(dtype).tobytes(), file
    assert (folder / "config.ini").is_file()
    assert not any("bias" in caveat for caveat in artifact.manifest.caveats)


def test_config_ini_has_the_sources_settings_and_the_builders(tmp_path):
    adapters = {"lora_target_modules": ["attn_q", "cross_attn_q"], "max_lora_rank": 8}
    folder = edited("mbart", tmp_path / "in", tensors=without_logits_bias)
    ini = ini_of(plan_of_checkpoint(folder, dtype="float32", **adapters, **FORMAT))
    assert ini.sections() == ["decoder", "encoder", "structure"]
    assert dict(ini["structure"]) == {
        "t5_with_bias": "true",
        "use_gated_activation": "false",
        "position_embedding_type": "learned",
        "model_type": "bart",
    }
    shared = {
        "d_model": "256",
        "decoder_layers": "3",
        "encoder_attention_heads": "4",
        "activation_function": "relu",
        "scale_embedding": "True",
        "normalize_before": "True",
        "has_model_final_layernorm": "True",
        "weight_data_type": "float32",
        "q_scaling": "1",
        "max_lora_rank": "8",
    }
    assert shared.items() <= dict(ini["encoder"]).items()
    assert shared.items() <= dict(ini["decoder"]).items()
    assert ini["encoder"]["lora_target_modules"] == "['attn_q']"
    assert (
        ini["encoder"]["hf_modules_to_trtllm_modules"] == "{'q_proj': 'attn_q', 'v_proj': 'attn_v'}"
    )
    assert "'q_proj': ['attn_q', 'cross_attn_q']" in ini["decoder"]["hf_modules_to_trtllm_modules"]
    assert ini["decoder"]["rescale_before_lm_head"] == "False"


def test_nougat_has_only_the_sizes_of_an_encoder():
    ini = ini_of(plan_of_checkpoint(tiny_source("nougat").folder, **FORMAT))
    sizes = {"ffn_dim", "layers", "attention_heads", "layerdrop"}
    assert set(ini["encoder"]) == {"d_model", *(f"encoder_{key}" for key in sizes)}
    assert ini["decoder"].getboolean("normalize_before")
    assert ini["decoder"].getboolean("normalize_embeddings")


def test_the_sources_text_stays_text_in_config_ini(tmp_path):
    stray = {"note": "100%\n[structure]\nmodel_type = t5", "a = b\n[c]": 1}
    folder = edited(
        "bart", tmp_path / "in", lambda config: config.update(stray), without_logits_bias
    )
    ini = ini_of(plan_of_checkpoint(folder, **FORMAT))
    assert ini["decoder"]["note"] == stray["note"]
    assert (ini.sections(), ini["structure"]["model_type"]) == (
        ["decoder", "encoder", "structure"],
        "bart",
    )
    assert not ini["decoder"].getboolean("normalize_before")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gpt2", {}, "is for bart, mbart, vision-encoder-decoder, not gpt2"),
        ("bart", {"quant": "int8"}, "has no --quant"),
        ("bart", {"pp": 2}, "has no --pp"),
        ("bart", {"parallel_embedding": True}, "has no --parallel-embedding"),
        ("bart", {"tp": 2}, "331 tokens to split 2 ways. --tp can be 1;"),
        ("bart", {}, "final_logits_bias is not all zeros.* --format trtllm"),
    ],
)
def test_what_the_format_lacks_is_refused(name, options, message):
    with pytest.raises(InputError, match=message):
        plan_of_checkpoint(tiny_source(name).folder, **options, **FORMAT)
