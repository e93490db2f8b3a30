"""The stack's policies against the S3 requests of real commands, as a proxy records them."""

from fnmatch import fnmatchcase
from urllib.parse import unquote

import pytest

from shardwright.jobs.cli import run
from tests.infra.files import resources, substituted
from tests.support.local import convert_locally
from tests.support.synthetic import write_llama

ACTIONS = {
    "AbortMultipartUpload": "s3:AbortMultipartUpload",
    "CompleteMultipartUpload": "s3:PutObject",
    "CreateMultipartUpload": "s3:PutObject",
    "DeleteObjects": "s3:DeleteObject",
    "GetObject": "s3:GetObject",
    "HeadObject": "s3:GetObject",
    "ListMultipartUploads": "s3:ListBucketMultipartUploads",
    "ListObjectsV2": "s3:ListBucket",
    "ListParts": "s3:ListMultipartUploadParts",
    "PutObject": "s3:PutObject",
    "UploadPart": "s3:PutObject",
}


def grants(policy, bucket):
    """(action, pattern of paths), with the stack's optional parameters left empty."""
    statements = resources("IAM::ManagedPolicy")[policy]["PolicyDocument"]["Statement"]
    assert all(s.keys() in ({"If"}, {"Effect", "Action", "Resource"}) for s in statements)
    return {
        (action, substituted(resource, {"Bucket.Arn": f"/{bucket.name}"}))
        for statement in statements
        if statement.get("Effect") == "Allow"
        for action in listed(statement["Action"])
        for resource in listed(statement["Resource"])
    }


def listed(value):
    return value if isinstance(value, list) else [value]


def needs(proxy, bucket):
    """(action, path) for the requests since the last call."""
    needed = set()
    for request in proxy.requests():
        paths = request.deleted_paths or [request.path.rstrip("/")]
        needed |= {(ACTIONS[request.operation], path) for path in paths}
        # S3 admits that a key is missing only to those who may list the bucket.
        if request.status == 404:
            needed.add(("s3:ListBucket", f"/{bucket.name}"))
        if copied := request.headers["x-amz-copy-source"]:
            needed.add(("s3:GetObject", "/" + unquote(copied).lstrip("/")))
        if request.operation == "PutObject" and "If-Match" in request.headers:
            needed.add(("s3:GetObject", request.path))
    proxy.clear()
    return needed


def check(granted, needed):
    """Nothing is denied, and nothing is granted in vain."""
    pairs = [
        (grant, need)
        for grant in granted
        for need in needed
        if grant[0] == need[0] and fnmatchcase(need[1], grant[1])
    ]
    assert needed - {need for _, need in pairs} == set()
    assert granted - {grant for grant, _ in pairs} == set()


def test_the_job_policy_allows_promote_rollback_and_pin(tmp_path, bucket, proxy):
    staging, live = f"{bucket.url}/artifacts/staging", f"{bucket.url}/artifacts/live"
    for seed in range(2):
        write_llama(tmp_path / str(seed), layers=1, seed=seed)
        convert_locally(tmp_path / str(seed), staging)
        assert run(["promote", staging, live]) == 0
    for command in (["pin"], ["pin", "--remove"], ["rollback"], ["history"], ["list"]):
        assert run([*command, live]) == 0
    assert any(request.headers["x-amz-copy-source"] for request in proxy.requests())
    granted = grants("JobPolicy", bucket)
    for action, path in needs(proxy, bucket):
        assert any(action == grant and fnmatchcase(path, paths) for grant, paths in granted), path


@pytest.mark.slow
def test_the_policies_allow_what_jobs_and_consumers_do_and_no_more(
    tmp_path, bucket, proxy, ray_cluster
):
    write_llama(tmp_path / "model", layers=1)
    source = bucket.put_folder(tmp_path / "model", "models/tiny")
    dest = f"{bucket.url}/artifacts/tiny"
    bucket.put("specs/nightly.yaml", f"{{source: '{source}', dest: '{dest}', gpu: L40S}}".encode())
    build = [
        "build",
        "--spec",
        f"{bucket.url}/specs/nightly.yaml",
        "--address",
        ray_cluster.address,
    ]

    def interrupted(*options):
        rule = proxy.inject("AccessDenied", "CompleteMultipartUpload", times=None)
        assert run([*build, "--builder", "none", *options]) == 1
        rule.times = rule.fired

    interrupted()
    assert run(build) == 0
    assert run(build) == 0
    interrupted("--tp", "2")
    assert run(["gc", dest, "--keep", "1", "--grace", "0"]) == 0
    check(grants("JobPolicy", bucket), needs(proxy, bucket))

    assert run(["inspect", f"{dest}-not-yet"]) == 2
    assert run(["pull", dest, str(tmp_path / "pulled")]) == 0
    assert (tmp_path / "pulled/engines/rank0.engine").exists()
    check(grants("ConsumerPolicy", bucket), needs(proxy, bucket))
