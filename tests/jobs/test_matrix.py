"""Matrices, wildcards and placeholders."""

import jsonschema
import pytest
import yaml

from shardwright import InputError
from shardwright.jobs.fleet.ordering import dependencies_of
from shardwright.jobs.fleet.spec import jobs_in, parse_spec, spec_schema

SPEC = """\
dest: s3://artifacts/{name}/{gpu}-{quant}
matrix:
  source: [s3://models/base, hf://org/tuned]
  gpu: [L40S, H100]
  quant: [int8, fp8]
"""


def dests(text, **flags):
    return [job.dest.removeprefix("s3://artifacts/") for job in parse_spec(text.encode(), flags)]


def test_every_combination_in_order():
    assert dests(SPEC) == [
        f"{name}/{gpu}-{quant}"
        for name in ("base", "tuned")
        for gpu in ("L40S", "H100")
        for quant in ("int8", "fp8")
    ]
    assert parse_spec(SPEC.encode(), {})[5].source == "hf://org/tuned"
    jsonschema.validate(yaml.safe_load(SPEC), spec_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(SPEC + "  tp: [0]"), spec_schema())


def test_a_flag_or_a_job_replaces_an_axis():
    assert dests(SPEC, gpu="L4", quant="int4") == ["base/L4-int4", "tuned/L4-int4"]
    jobs = "jobs:\n- {gpu: L4, quant: none}\n- {gpu: T4, matrix: {quant: [int4, null]}}"
    assert dests(SPEC + jobs, source="s3://models/a/") == [
        "a/L4-none",
        "a/T4-int4",
        "a/T4-default",
    ]


def test_what_a_placeholder_stands_for():
    spec = {
        "source": "s3://artifacts/old/manifest.json",
        "dest": "out/{name}-{tp}-{lora}-{Kv-Cache}-{trtllm_version}-{{x}}",
        "lora": "s3://adapters/legal/",
        "kv_cache": "fp8",
    }
    assert jobs_in(spec, {})[0].dest == "out/old-1-legal-fp8-1.2-{x}"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SPEC.replace("-{quant}", ""), "its own dest, with placeholders"),
        (SPEC.replace("{gpu}", "{gpus}"), "'{gpus}', which is no placeholder"),
        (SPEC.replace("{gpu}", "{gpu"), "no placeholder"),
        (SPEC.replace("{gpu}", "{notify}"), "no placeholder"),
        (SPEC.replace("{gpu}", "{name.__class__}"), "no placeholder"),
        (SPEC.replace("{gpu}", "{lora}"), "given no lora"),
        (SPEC.replace("s3://artifacts/", ""), "placeholders in quotes"),
        (SPEC + "gpu: L4", "in its matrix and beside it"),
        (SPEC + "  tp: []", "one value or more"),
        (SPEC + "  tp: 1, 2", "should be a list"),
        (SPEC + "  qaunt: [int4]", r"unknown option 'qaunt'"),
        (SPEC + "  exclude: [{gpu: H100}]", "cannot exclude combinations"),
        (SPEC + "".join(f"  {n}: {[*range(1, 999)]}\n" for n in ("tp", "pp", "workers")), "1,000"),
        ("matrix: [a]", "should be a mapping"),
    ],
    ids=lambda value: value[-20:],
)
def test_refusals(text, expected):
    with pytest.raises(InputError, match=expected):
        dests(text)


@pytest.fixture(params=["disk", "s3"])
def models(request, tmp_path):
    names = "a/config.json", "a/sub/x", "b [v2]/config.json", "c1/final/x", ".trash/x", "README.md"
    for name in names:
        (path := tmp_path / "models" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")
    if request.param == "disk":
        return f"{tmp_path}/models"
    bucket = request.getfixturevalue("bucket")
    for name in names:
        bucket.put(f"models/{name}", b"{}")
    return f"{bucket.url}/models"


def test_wildcards_match_folders(models):
    def found(pattern, dest="out/{name}"):
        jobs = jobs_in({"source": f"{models}/{pattern}", "dest": dest}, {})
        return [job.source.removeprefix(f"{models}/") for job in jobs]

    assert found("*") == found("*/") == ["a", "b [v2]", "c1"]
    assert found("*/final") == ["c1/final"]
    assert found("c[0-9]") == ["c1"]
    assert found("b [v2]") == ["b [v2]"]
    assert found("[ac]*", f"{models}/{{name}}1") == ["a", "c1"]
    for pattern, expected in (("z*", "matches no folder"), ("**", "for each level")):
        with pytest.raises(InputError, match=expected):
            found(pattern)


def test_a_wildcard_passes_over_its_own_dests_and_sees_earlier_ones(tmp_path):
    for name in ("a", "a-int8"):
        (tmp_path / name).mkdir()
    first = {"source": f"{tmp_path}/*", "dest": f"{tmp_path}/{{name}}-int8"}
    assert [job.source for job in jobs_in(first, {})] == [f"{tmp_path}/a"]
    (tmp_path / "a-int8").rmdir()
    second = {"source": f"{tmp_path}/*-int8", "dest": "out/{name}"}
    assert jobs_in({"jobs": [first, second]}, {})[1].source == f"{tmp_path}/a-int8"


def test_who_waits_for_whom():
    entries = [
        {"source": "s3://bucket/old", "dest": "s3://bucket/a"},
        {"source": "s3a://bucket/a/", "dest": "s3://bucket/b"},
        {"source": "s3://bucket/ab", "tokenizer": "s3://bucket/b/checkpoints/0", "dest": "c"},
        {"source": "s3://bucket/a/unrelated", "dest": "s3://bucket/old"},
        {"source": "c/manifest.json", "dest": "c/../d"},
    ]
    dependencies = dependencies_of(jobs_in({"jobs": entries}, {}))
    assert [job.reads for job in dependencies] == [set(), {0}, {1}, set(), {2}]
    assert [job.replaces for job in dependencies] == [set(), set(), set(), {0}, set()]
