import json

import jsonschema
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright import InputError
from shardwright.jobs.fleet.spec import parse_spec, spec_schema

SPEC = """\
source: s3://models/llama
quant: int8
trtllm_version: "0.20"
jobs:
  - dest: s3://artifacts/l40s
    gpu: L40S
  - dest: s3://artifacts/h100
    gpu: H100
    tp: 2
"""
TABBED = json.dumps(yaml.safe_load(SPEC), indent="\t")
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))


def test_jobs_share_the_settings_beside_them_and_flags_override():
    first, second = parse_spec(SPEC.encode(), {"pp": 3})
    assert (first.source, first.quant, first.tp, first.pp) == ("s3://models/llama", "int8", 1, 3)
    assert (second.dest, second.gpu, second.tp) == ("s3://artifacts/h100", "H100", 2)


@pytest.mark.parametrize(
    "saved",
    [
        SPEC.replace("\n", "\r\n").encode("utf-8-sig"),
        SPEC.encode("utf-16"),
        TABBED.encode(),
        TABBED.replace('"0.20"', "0.20").replace("/", r"\/").encode("utf-16"),
        SPEC.replace('trtllm_version: "0.20"', "trtllm-version: 0.20").encode(),
        SPEC.replace("quant: int8", "Quant: INT8  # smaller").encode(),
    ],
)
def test_as_users_save_it(saved):
    assert parse_spec(saved, {}) == parse_spec(SPEC.encode(), {})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SPEC + "    qaunt: int4\n", r"job 2 of the spec: unknown option 'qaunt' \(quant\?\)"),
        (SPEC + "quant: int4\n", "'quant' again at line 10"),
        (SPEC + "trtllm-version: 1.0\n", "two spellings"),
        (SPEC.replace("h100", "l40s/"), "its own dest"),
        (SPEC.replace("tp: 2", "tp: yes"), "should be a number"),
        ("source: a", "dest is missing"),
        ("", "empty"),
        ("- a", "mapping"),
        ("jobs: []", "list of 1 to"),
        ("source: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("tp: " + "[" * 5000, "nested deeper"),
        (BOMB, "limit"),
        (SPEC.replace("    tp", "\ttp"), "line 9.*spaces, not tabs"),
        (SPEC.replace("source: ", "source:\xa0"), "no-break space"),
        ("// nightly\n" + TABBED, "// comments"),
        (TABBED.replace('"tp": 2', '"tp": 2, "tp": 4'), "'tp' again"),
        (TABBED.replace('"tp": 2', '"tp": 2,'), "not valid JSON.*line 14"),
        ('{"tp": ' + "[" * 30 + "]" * 30 + "}", "nested deeper"),
        ('{"tp": ' + "[" * 5000, "nested deeper"),
    ],
    ids=lambda value: value[-20:],
)
def test_refusals(text, expected):
    with pytest.raises(InputError, match=expected):
        parse_spec(text.encode(), {})


@settings(max_examples=300)
@given(
    st.integers(0, len(SPEC)),
    st.integers(0, 8),
    st.text("-:[]{}&*!?<|\n\t '\"#0ab\x00", max_size=6),
)
def test_a_damaged_spec_is_read_or_refused(at, cut, inserted):
    try:
        jobs = parse_spec((SPEC[:at] + inserted + SPEC[at + cut :]).encode(), {})
    except InputError:
        return
    assert all(job.source and job.dest for job in jobs)


def test_the_schema_agrees_with_the_parser():
    jsonschema.validate(yaml.safe_load(SPEC), spec_schema())
    for wrong in ("    qaunt: int4\n", "workers: 0\n"):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(yaml.safe_load(SPEC + wrong), spec_schema())


@pytest.mark.parametrize("option", ["lora", "config", "tokenizer", "calibration", "gpu", "dest"])
def test_an_unset_variable_is_not_taken_for_an_absent_option(option):
    with pytest.raises(InputError, match=f"{option} is '', but it should not be empty"):
        parse_spec(b"source: a\ndest: b\n", {option: ""})
