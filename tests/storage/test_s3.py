"""S3 under faults and bad settings, against a real server."""

import json
import os
import random
import traceback

import pytest

from shardwright.errors import InputError, JobError
from shardwright.storage import (
    UploadGoneError,
    WriteConflictError,
    locate,
    open_destination,
    open_store,
)
from tests.support.s3 import free_port

DATA = random.Random(0).randbytes(200_000)


@pytest.fixture
def store(bucket, proxy):
    return open_destination(locate(bucket.url))


@pytest.fixture
def minio(s3_server):
    if not s3_server.is_minio:
        pytest.skip("moto checks no checksum or signature, and answers 500 for an aborted upload")


@pytest.mark.parametrize("fault", ["503", "reset", "short_body", "ExpiredToken", "drop_response"])
def test_every_request_survives_a_fault(s3_server, bucket, proxy, store, fault):
    def survives(operation, call, *arguments):
        rule = proxy.inject(fault, operation)
        result = call(*arguments)
        assert rule.fired == 1
        return result

    survives("PutObject", store.write, "a", DATA)
    survives("PutObject", store.replace, "m", b"1", None)
    survives("PutObject", store.replace, "m", b"2", survives("HeadObject", store.stat, "m"))
    assert survives("GetObject", store.read, store.stat("a"), 5) == DATA[5:]
    upload = survives("CreateMultipartUpload", store.begin_upload, "b")
    part = survives("UploadPart", store.write_part, upload, 1, 0, memoryview(DATA))
    assert survives("ListParts", store.upload_exists, upload)
    survives("CompleteMultipartUpload", store.finish_upload, upload, [part])
    survives("DeleteObjects", store.delete, ["a"])
    assert set(survives("ListObjectsV2", store.list_files)) == {"b", "m"}
    assert (bucket.get("b"), bucket.get("m")) == (DATA, b"2")
    # Where the server names its region, as moto does, botocore itself repeats a refused HEAD.
    if s3_server.is_minio:
        assert store.retries == sum(request.fault == fault for request in proxy.log)


def test_a_short_body_is_continued_and_the_connection_is_kept(bucket, proxy, store, monkeypatch):
    monkeypatch.setattr("shardwright.storage.s3._READ_BYTES", 1000)
    bucket.put("f", DATA)
    proxy.inject("short_body", "GetObject")
    file = store.stat("f")
    assert store.read(file, 1000, 4000) == DATA[1000:5000]
    assert [r.range for r in proxy.requests("GetObject")] == ["bytes=1000-4999", "bytes=3000-4999"]
    assert store.read(file, 9, 1) == DATA[9:10]
    assert len({r.client_port for r in proxy.log[-2:]}) == 1


def test_throttling_by_kms_is_retried(bucket, proxy, store):
    rule = proxy.inject("ThrottlingException", "PutObject")
    store.write("f", DATA)
    assert (rule.fired, bucket.get("f")) == (1, DATA)


def test_a_stall_is_retried(bucket, proxy, monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_STALL_SECONDS", "0.3")
    store = open_store(locate(bucket.url))
    rules = [proxy.inject("stall", operation) for operation in ("PutObject", "GetObject")]
    store.write("f", DATA)
    assert store.read(store.stat("f")) == DATA
    assert [rule.fired for rule in rules] == [1, 1]


def test_retries_are_bounded_and_quote_no_token(bucket, proxy, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "hush")
    proxy.inject("503", times=None)
    with pytest.raises(JobError, match=r"after 10 attempts.*503") as raised:
        open_store(locate(bucket.url)).write("f", b"")
    assert len(proxy.log) == 10
    assert "hush" not in "".join(traceback.format_exception(raised.value))


def test_the_server_refuses_a_corrupted_body(bucket, proxy, store, minio):
    for operation in ("UploadPart", "PutObject"):
        proxy.inject("corrupt_upload", operation)
    upload = store.begin_upload("f")
    store.finish_upload(upload, [store.write_part(upload, 1, 0, memoryview(DATA))])
    store.write("g", DATA)
    assert bucket.get("f") == bucket.get("g") == DATA
    assert [r.status for r in proxy.log if r.bytes_up == len(DATA)] == [400, 200, 400, 200]
    assert proxy.requests("UploadPart")[0].headers["X-Amz-Content-SHA256"] == "UNSIGNED-PAYLOAD"


def test_a_retry_does_not_take_a_rivals_write_for_its_own(bucket, proxy, store, minio):
    proxy.inject(lambda request: bucket.put("m", b"same") or "reset", "PutObject")
    with pytest.raises(WriteConflictError):
        store.replace("m", b"same", None)

    upload = store.begin_upload("f")
    part = store.write_part(upload, 1, 0, memoryview(b"ours"))

    def abort_and_overwrite(request):
        bucket.client.abort_multipart_upload(Bucket=bucket.name, Key="f", UploadId=upload.id)
        bucket.put("f", b"else")
        return "reset"

    proxy.inject(abort_and_overwrite, "CompleteMultipartUpload")
    with pytest.raises(UploadGoneError):
        store.finish_upload(upload, [part])


def test_expired_credentials_are_resolved_again(bucket, proxy, monkeypatch, tmp_path):
    def log_in(key):
        keys = {"AccessKeyId": key, "SecretAccessKey": os.environ["AWS_SECRET_ACCESS_KEY"]}
        (tmp_path / "keys").write_text(json.dumps({"Version": 1} | keys))

    (tmp_path / "config").write_text(f"[profile night]\ncredential_process = cat {tmp_path}/keys\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    log_in("stale")
    proxy.inject(lambda request: log_in(os.environ["AWS_ACCESS_KEY_ID"]) or "ExpiredToken")
    open_store(locate(bucket.url, profile="night")).write("f", b"x")
    assert ["=stale/" in r.headers["Authorization"] for r in proxy.log] == [True, False]
    assert bucket.get("f") == b"x"


def test_encryption_and_the_endpoint_follow_the_location(bucket, proxy, s3_server):
    store = open_store(locate(bucket.url, endpoint=s3_server.endpoint, sse_kms_key_id="test-key"))
    store.write("a", b"x")
    store.replace("b", b"x", None)
    store.replace("b", b"y", store.stat("b"))
    upload = store.begin_upload("c")
    store.finish_upload(upload, [store.write_part(upload, 1, 0, memoryview(DATA))])
    assert store.read(store.list_files()["c"], 7, 9) == DATA[7:16]
    for key in "abc":
        head = bucket.client.head_object(Bucket=bucket.name, Key=key)
        assert head["SSEKMSKeyId"].endswith("test-key")
    assert proxy.log == []


def test_listings_and_deletes_span_pages(bucket, proxy, store, monkeypatch):
    def two_per_page(params, **ignored):
        params["MaxKeys"] = 2

    for key in "abcde":
        bucket.put(key, b"")
    store._client.run(
        "",
        lambda s3: s3.meta.events.register("provide-client-params.s3.ListObjectsV2", two_per_page),
    )
    monkeypatch.setattr("shardwright.storage.s3._KEYS_PER_DELETE", 2)
    store.delete(store.list_files())
    assert bucket.keys() == []
    assert len(proxy.requests("DeleteObjects")) == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "no AWS credentials.*AWS_PROFILE"),
        ({"AWS_SECRET_ACCESS_KEY": ""}, "AWS_SECRET_ACCESS_KEY"),
        ({"AWS_ACCESS_KEY_ID": "hush"}, "access key is unknown"),
        ({"AWS_SECRET_ACCESS_KEY": "hush"}, "secret key is wrong"),
        ({"AWS_SESSION_TOKEN": "hush"}, "AWS_SESSION_TOKEN"),
        ({"AWS_SESSION_TOKEN": "hush\nmore"}, "line break"),
        ({"AWS_PROFILE": "absent"}, "absent.*AWS_PROFILE"),
        ({"AWS_ENDPOINT_URL": "127.0.0.1:{port}"}, "http://host:port"),
        ({"AWS_ENDPOINT_URL": "http://me:hush@127.0.0.1:{port}"}, "credentials"),
        ({"SHARDWRIGHT_STALL_SECONDS": "soon"}, "positive number"),
    ],
)
def test_bad_settings_are_named(bucket, proxy, minio, monkeypatch, settings, message):
    for variable, value in settings.items():
        monkeypatch.setenv(variable, value.format(port=free_port()))
    with pytest.raises(InputError, match=message) as raised:
        open_store(locate(bucket.url)).stat("f")
    assert "hush" not in str(raised.value)


def test_a_missing_bucket_and_a_denial_are_named(bucket, proxy):
    missing = locate("s3://no-such-bucket/x")
    with pytest.raises(InputError, match="bucket does not exist"):
        open_store(missing).stat("f")
    with pytest.raises(InputError, match="bucket does not exist"):
        open_destination(missing)
    proxy.inject("AccessDenied", times=None)
    with pytest.raises(InputError, match="access is denied"):
        open_destination(locate(bucket.url))
