"""No secret reaches a message, a traceback or a log."""

import json
import logging
import pickle
import traceback

import pytest

import shardwright
from shardwright.jobs.progress import log
from shardwright.redaction import redacted

SECRETS = [
    "s3://key:hush@bucket/model",
    "s3://key:hush/hush+hush@bucket",
    "s3://key:hush@hush@bucket",
    "s3://key:12/hush@bucket",
    "s3://key:12+hush hush@bucket",
    "s3://key:hush hush'hush@bucket",
    "s3://key:" + "hush/" * 40 + "@bucket",
    "s3:/key:hush@bucket",
    "key:hush@bucket/model",
    "https://hush@127.0.0.1/model",
    "https://127.0.0.1/model?X-Amz-Credential=hush&X-Amz-Signature=hush",
    "https://127.0.0.1:9/model?sv=1&sig=hush",
    "hf_" + "hush" * 8 + "aB",
    "AWS_SECRET_ACCESS_KEY=hush",
]


@pytest.mark.parametrize("secret", SECRETS)
def test_wherever_it_is_typed(run, llama, tmp_path, secret):
    spec = tmp_path / "spec.json"
    for settings in ({"source": [secret]}, {"source": {"url": secret}}, {"tp": secret}):
        spec.write_text(json.dumps({"source": "a", "dest": "b"} | settings))
        assert "hush" not in run("build", "--spec", spec, status=2).err
    for arguments in (
        (secret,),
        ("inspect", secret),
        ("gc", secret),
        ("pull", llama, tmp_path, secret),
        ("plan", llama, "--gpu", secret),
        ("plan", llama, f"--tpp={secret}"),
        ("build", llama, tmp_path / "dest", "--tokenizer", secret, "--log-format", "json"),
    ):
        outcome = run(*arguments, status=2)
        assert "hush" not in (outcome.out + outcome.err).lower()
    with pytest.raises(shardwright.InputError) as raised:
        shardwright.plan(llama, lora=[secret])
    assert "hush" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    "text",
    [
        "hf://org/name@refs/pr/3/sub",
        "no Ray Jobs API answers at http://127.0.0.1:8265. Write to me@example.org",
        "http://[::1]:9000/a, or http://host:port",
        "s3://bucket/run:7/model is ready",
        "unknown option 'qaunt' (quant?); eos_token='</s>', --stop-token=END, max_new_tokens=3",
    ],
)
def test_ordinary_text_stays(text):
    assert redacted(text) == text


@pytest.fixture
def careless_library(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "hush-of-the-session")
    quoted = f"Bearer hush.hush {SECRETS[0]} hush-of-the-session"

    def fail(*_):
        logging.getLogger("library").warning("retrying %s", quoted)
        raise RuntimeError("it failed") from ValueError(quoted)

    monkeypatch.setattr("shardwright.storage.disk.DiskStore.stat", fail)


def test_a_bugs_traceback(run, careless_library, tmp_path):
    said = run("inspect", tmp_path, status=1).err
    assert "Traceback" in said
    assert "retrying" in said
    assert "hush" not in said


def test_a_librarys_exception_in_the_api(careless_library, tmp_path):
    calls = (
        lambda: shardwright.plan(tmp_path),
        lambda: shardwright.build(tmp_path, tmp_path),
        lambda: shardwright.load(tmp_path),
        lambda: shardwright.load_engines(tmp_path).__enter__(),
    )
    for call in calls:
        with pytest.raises(shardwright.JobError, match="it failed") as raised:
            call()
        assert "hush" not in "".join(traceback.format_exception(raised.value))


def test_a_callers_own_log_handler(caplog):
    log.error("at %s", SECRETS[0], exc_info=ValueError(SECRETS[1]))
    assert caplog.text.count("s3://***@bucket") == 2


def test_the_api_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(shardwright.plan)) is shardwright.plan
