"""Endpoints, profiles, temporary credentials and encryption, in the driver and in its actors."""

import json
import os
from pathlib import Path

import boto3
import pytest

from tests.faults.destinations import RECEIPT, published, written
from tests.faults.rig import CHECKPOINT, ENGINES
from tests.support.cluster import shardwright
from tests.support.proxy import Proxy


@pytest.fixture
def issue(s3_server):
    """Gives a profile new temporary credentials from the server, and returns them."""
    if not s3_server.is_minio:
        pytest.skip("moto checks no credentials")
    sts = boto3.client("sts", endpoint_url=s3_server.endpoint, region_name="us-east-1")
    path, profiles = Path.home() / ".aws" / "credentials", {}
    path.parent.mkdir(exist_ok=True)

    def to_profile(name):
        role = sts.assume_role(RoleArn="arn:aws:iam::0000:role/test", RoleSessionName=name)
        keys = role["Credentials"]
        profiles[name] = (
            f"[{name}]\naws_access_key_id={keys['AccessKeyId']}\n"
            f"aws_secret_access_key={keys['SecretAccessKey']}\n"
            f"aws_session_token={keys['SessionToken']}\n"
        )
        path.with_suffix(".new").write_text("".join(profiles.values()))
        path.with_suffix(".new").replace(path)
        return keys

    yield to_profile
    path.unlink()


def tokens_of(requests):
    return {request.headers["X-Amz-Security-Token"] for request in requests}


def assert_no_secret(job, dest, *credentials):
    secrets = [keys[name] for keys in credentials for name in ("SecretAccessKey", "SessionToken")]
    texts = [dest.get(name).decode() for name in dest.names() if name.endswith(".json")]
    for secret in (*secrets, os.environ["AWS_SECRET_ACCESS_KEY"]):
        assert not any(secret in text for text in (job.stdout, job.stderr, *texts))


def test_source_and_destination_have_their_own_endpoints_and_profiles(
    rig, small, bucket, s3, s3_server, proxy, issue
):
    source = bucket.put_folder(small, "source")
    bucket.put("source-extras/settings.json", json.dumps({"rms_norm_eps": 0.001}))
    bucket.put("source-extras/tokenizer.json", b"{}")
    reader, writer = issue("reader"), issue("writer")
    with Proxy(s3_server.endpoint) as inputs, Proxy(s3_server.endpoint) as outputs:
        job = rig.build(
            source,
            s3.url,
            *ENGINES,
            *("--config", f"{source}-extras/settings.json", "--tokenizer", f"{source}-extras"),
            *("--source-endpoint", inputs.endpoint, "--source-profile", "reader"),
            *("--dest-endpoint", outputs.endpoint, "--dest-profile", "writer"),
        )
    assert not proxy.log
    assert tokens_of(inputs.log) == {reader["SessionToken"]}
    assert tokens_of(outputs.log) == {writer["SessionToken"]}
    assert not inputs.requests(path="/dest")
    assert not outputs.requests(path="/source")
    assert published(s3)["tokenizer.json"] == b"{}"
    assert json.loads(published(s3)["config.json"])["norm_epsilon"] == 0.001
    assert_no_secret(job, s3, reader, writer)


@pytest.mark.parametrize("is_renewed", [True, False], ids=["renewed", "not renewed"])
def test_credentials_expire_during_the_job(rig, small, s3, proxy, issue, undisturbed, is_renewed):
    issued = [issue("job")]

    def refuse_the_first(request):
        return "ExpiredToken" if tokens_of([request]) == {issued[0]["SessionToken"]} else None

    def expire(_):
        if is_renewed:
            issued.append(issue("job"))
        proxy.inject(refuse_the_first, times=None)

    proxy.inject(expire, "PutObject", "receipts", skip=2)
    options = *CHECKPOINT, "--dest-profile", "job"
    job = rig.build(small, s3.url, *options, status=0 if is_renewed else 1)
    assert any(request.fault == "ExpiredToken" for request in proxy.log)
    assert_no_secret(job, s3, *issued)
    if is_renewed:
        assert published(s3) == undisturbed(small)
        assert len(written(proxy, RECEIPT)) == len(set(written(proxy, RECEIPT)))
    else:
        assert "credentials have expired" in job.error


def test_every_object_is_encrypted(rig, small, bucket, s3, s3_server, proxy, undisturbed):
    if not s3_server.is_minio:
        pytest.skip("moto does not encrypt")
    rig.build(small, s3.url, *ENGINES, "--sse", "aws:kms", "--sse-kms-key-id", "test-key")
    assert published(s3) == undisturbed(small)
    for key in bucket.keys("dest"):
        head = bucket.client.head_object(Bucket=bucket.name, Key=key)
        assert head["ServerSideEncryption"] == "aws:kms"
    s3.put("work/0123456789abcdef/01234567/staged/0.bin", b"left by a killed job")
    shardwright("gc", s3.url, "--sse-kms-key-id", "test-key")
    assert len(proxy.requests("PutObject", "/leases/")) >= 2
    for request in (*proxy.requests("PutObject"), *proxy.requests("CreateMultipartUpload")):
        assert request.headers["x-amz-server-side-encryption-aws-kms-key-id"] == "test-key"


@pytest.mark.parametrize("url", ["memory://dest", "hf://org/name"])
def test_other_destinations_are_refused_at_the_start(rig, small, bucket, proxy, url):
    job = rig.build(bucket.put_folder(small, "source"), url, *CHECKPOINT, status=2)
    assert "s3://" in job.error
    assert not proxy.log
