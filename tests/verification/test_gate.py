"""A verified artifact is usable: close to its source, and within its dtype's range."""

import json
import logging
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardwright
from shardwright.artifact import Verification
from shardwright.errors import InputError, JobError
from shardwright.jobs.commands.verify import verify
from shardwright.jobs.steps.verifying import describe_failure
from shardwright.jobs.summaries import manifest_text
from shardwright.options import Options
from shardwright.verification.gate import Gate, is_verified
from shardwright.verification.prompts import make_prompts
from tests.quantization.support import write_ids
from tests.support.families import write_source
from tests.support.local import convert_locally
from tests.support.tiny import token_ids
from tests.verification.support import verification_of

LAYER = "model.layers.1"
PROMPTS = (*token_ids(2, 20, seed=1).tolist(), *token_ids(1, 7, seed=2).tolist(), [9])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_source("llama", tmp_path_factory.mktemp("source"), num_hidden_layers=2)


@pytest.fixture(scope="module")
def int4(source, tmp_path_factory):
    return convert_locally(source.folder, tmp_path_factory.mktemp("int4"), quant="int4")


def edited(source, tmp_path, edit):
    folder = shutil.copytree(source.folder, tmp_path / "edited")
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def scaling(factors):
    def edit(tensors):
        for name, factor in factors.items():
            tensors[f"{LAYER}.{name}.weight"] *= factor

    return edit


def test_a_ruined_model_fails_unless_the_loss_is_accepted(source, tmp_path, capsys):
    def outlying_column(tensors):
        for name, weight in tensors.items():
            if "layernorm" in name:
                weight[5] /= 40
            elif re.search(r"(q|k|v|up|gate)_proj", name):
                weight[:, 5] *= 40
        tensors["lm_head.weight"] *= 2

    dest = str(tmp_path / "out")
    convert_locally(edited(source, tmp_path, outlying_column), dest, quant="int4")
    with pytest.raises(JobError, match=r"over the --max-kl of 0\.5\..*top-1 agreement"):
        verify(dest, report=tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.index("KL divergence") < page.index("top-1 agreement") < page.index("<table>")
    verify(dest, max_kl=50)
    assert float(re.search(r"KL divergence ([\d.]+)", capsys.readouterr().out)[1]) > 0.5


def test_kl_is_measured_on_the_given_prompts(source, int4):
    ours, theirs = (
        torch.cat([torch.from_numpy(model.logits([row])[0]) for row in PROMPTS]).log_softmax(-1)
        for model in (shardwright.load(int4), source)
    )
    found = verification_of(int4, prompts=PROMPTS)
    assert (found.prompts, found.prompt_lengths) == ("file", (20, 20, 7, 1))
    kl = (theirs.exp() * (theirs - ours)).sum(-1).mean().item()
    assert found.kl_divergence == pytest.approx(kl, rel=1e-3)
    matches = ours.argmax(-1) == theirs.argmax(-1)
    assert found.top1_agreement == pytest.approx(matches.float().mean().item())


def test_which_stored_verifications_still_count(int4):
    found = verification_of(int4)

    def counts(gate, options=None, verification=found, **changes):
        stored = {"verification": verification.model_copy(update=changes)}
        return is_verified(int4.manifest.model_copy(update=stored), gate, options or Options())

    assert counts(Gate())
    assert not counts(Gate(found.kl_divergence * 0.9))
    assert not counts(Gate(), kl_divergence=0.6)
    assert counts(Gate(5), kl_divergence=4), "the scheme's own limit of 3 must not apply"
    assert not counts(Gate(prompts=PROMPTS))
    assert not counts(Gate(), prompts_id=Gate(prompts=PROMPTS).prompts_id)
    assert not counts(Gate(), Options(max_seq_len=64))
    added = {"revision": True, "prompts_id": True, "tolerances": {"max_kl", "dtype"}}
    earlier = found.model_dump_json(exclude=added | {"pieces": {"__all__": {"peak"}}})
    assert not counts(Gate(), verification=Verification.model_validate_json(earlier))
    text = manifest_text(int4.manifest.model_copy(update={"verification": found}), "out")
    assert f"KL divergence {found.kl_divergence:.2g}, top-1 agreement " in text


def test_build_verifies_again_only_for_another_gate(source, tmp_path, ray_cluster, caplog):
    options = {"quant": "int4", "gpu": "L40S", "builder": "none", "address": ray_cluster.address}
    options |= {"verify": True, "prompts": write_ids(tmp_path / "ids", token_ids(2, 20))}
    convert_locally(source.folder, tmp_path / "out", quant="int4")
    first = shardwright.build(source.folder, tmp_path / "out", **options)
    assert first.verification.prompt_lengths == (20, 20)
    with caplog.at_level(logging.INFO, "shardwright"):
        shardwright.build(source.folder, tmp_path / "out", **options, max_kl=2)
    assert "nothing has changed" in caplog.text
    with pytest.raises(JobError, match=r"nothing was published.*--max-kl of 1e-06"):
        shardwright.build(source.folder, tmp_path / "out", **options, max_kl=1e-6)


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        (None, {"max_kl": 0.5}, "--max-kl does nothing without --verify"),
        ({"text": "a"}, {}, "--prompts does nothing without --verify"),
        ({"text": "a"}, {"verify": True}, "--prompts: 'p' holds too little text"),
        ({"input_ids": list(range(400))}, {"verify": True}, "--prompts: sample 1 has the token"),
        ({"text": "some other words " * 9}, {"verify": True}, "--prompts: .* no tokenizer.json"),
    ],
)
def test_refused_before_converting(source, tmp_path, record, options, message):
    (tmp_path / "p").write_text(json.dumps(record))
    options = options | {"prompts": record and tmp_path / "p", "builder": "none"}
    with pytest.raises(InputError, match=message):
        shardwright.build(source.folder, tmp_path / "out", **options)
    assert not list((tmp_path / "out").rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("factors", "activation"),
    [
        ({"mlp.gate_proj": 300, "mlp.up_proj": 300, "mlp.down_proj": 1e-3}, "input of .*mlp.proj"),
        ({"self_attn.v_proj": 5e4, "self_attn.o_proj": 1e-3}, "attention.qkv"),
        ({"mlp.up_proj": 300, "mlp.down_proj": 300}, "residual stream|mlp.proj|share of a sum"),
    ],
    ids=["inner", "values", "residual"],
)
def test_activations_that_float16_cannot_hold(source, tmp_path, factors, activation):
    folder = edited(source, tmp_path, scaling(factors))
    narrow = type(source.model).from_pretrained(folder, dtype=torch.float16)
    assert narrow(token_ids(length=64)).logits.isnan().any()
    failed = verification_of(convert_locally(folder, tmp_path / "half", dtype="float16", tp=2))
    assert not failed.passed
    expected = f"^decoder layer 1 .*({activation}).* ends at 65,504.*--dtype bfloat16"
    assert re.search(expected, describe_failure(failed))
    assert verification_of(convert_locally(folder, tmp_path / "wide", dtype="bfloat16")).passed


def test_the_peak_is_the_one_that_transformers_meets(source, tmp_path):
    folder = edited(source, tmp_path, scaling({"mlp.up_proj": 100, "mlp.down_proj": 0.01}))
    artifact = convert_locally(folder, tmp_path / "out", dtype="float32", tp=2, pp=2)
    model, peaks = type(source.model).from_pretrained(folder), []
    for module in model.model.layers[1].mlp.children():
        module.register_forward_hook(
            lambda _, x, y: peaks.extend([x[0].abs().max(), y.abs().max()])
        )
    with torch.no_grad():
        model(torch.from_numpy(make_prompts(artifact, {}).batches[0]).long())
    found = verification_of(artifact).pieces[2].peak
    assert found.magnitude == pytest.approx(max(peaks).item(), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "quant"), [("mlp.down_proj", "int8"), ("self_attn.v_proj", "int4")]
)
def test_a_small_matrix_that_was_wiped(source, tmp_path, name, quant):
    """The artifact is made from zeros, which is what float16 scales leave of such a matrix."""
    small = edited(source, tmp_path / "small", scaling({name: 1e-6}))
    wiped = edited(source, tmp_path / "wiped", scaling({name: 0}))
    convert_locally(wiped, tmp_path / "out", dtype="float16", quant=quant)
    with pytest.raises(JobError, match=r"layer 1 .*too small for float16.*--dtype bfloat16"):
        verify(str(tmp_path / "out"), source=str(small))


def test_dead_rows_and_zero_matrices_pass(source, tmp_path):
    def deaden(tensors):
        tensors["model.embed_tokens.weight"][:3] *= 1e-20
        tensors[f"{LAYER}.mlp.up_proj.weight"][::7] *= 1e-8
        tensors[f"{LAYER}.self_attn.o_proj.weight"] *= 0

    folder = edited(source, tmp_path, deaden)
    assert verification_of(convert_locally(folder, tmp_path, dtype="float16", quant="int8")).passed
