"""URLs and names as users type them."""

import os
import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwright.errors import InputError
from shardwright.storage import Location, checked_name, locate, open_destination, open_store

PIECES = [
    "s3://",
    "hf://",
    "file://",
    "/",
    "..",
    ".",
    "abc",
    "@",
    ":",
    "\\",
    "~/",
    "%2F",
    "\0",
    "é",
]
TYPED = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("S3://models/GPT2/", "s3://models/GPT2"),
        (" s3a://models//a/./b\n", "s3://models/a/b"),
        ("s3://models/", "s3://models"),
        ("file:///data/my%20model/", "/data/my model"),
        ("/data/a:b?/", "/data/a:b?"),
        ("out/../models", "{cwd}/models"),
        ("~/models", "{home}/models"),
        ("HF://org/name@refs/pr/3/sub/", "hf://org/name@refs/pr/3/sub"),
    ],
)
def test_spellings_become_one(typed, url):
    assert locate(typed) == Location(url.format(cwd=os.getcwd(), home=os.environ["HOME"]))


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("", "empty"),
        ("s3://", "bucket name"),
        ("s3:/models/gpt2", "'://'"),
        ("zip::s3://key:hush@models", "one scheme"),
        ("s4://models", "unknown URL scheme"),
        ("s3://models/a/../b", "inside the folder"),
        ("s3://key:hush@models/a", "credentials"),
        ("s3://key:hush/hush@models/a", "credentials"),
        ("https://example.invalid/a?X-Amz-Signature=hush", "query"),
        ("https://key:12/hush@example.invalid/a", "credentials"),
        ("file://key:hush/hush@host/a", "credentials"),
        ("key:hush@models/a", "'://'"),
        ("hf://gpt2", "hf://org/name"),
        ("https://huggingface.co/org/name/tree/main", "write hf://org/name$"),
    ],
)
def test_bad_urls_are_refused_without_their_secrets(typed, message):
    with pytest.raises(InputError, match=message) as raised:
        locate(typed)
    assert "hush" not in str(raised.value)


@pytest.mark.parametrize(
    ("url", "settings", "message"),
    [
        ("s3://models", {"sse": "rot13"}, "AES256"),
        ("s3://models", {"sse": "aes256", "sse_kms_key_id": "key"}, "aws:kms"),
        ("s3://models", {"endpoint": "localhost:9000"}, "http://"),
        ("/models", {"sse": "AES256"}, "s3://"),
    ],
)
def test_bad_settings_are_refused(url, settings, message):
    with pytest.raises(InputError, match=message):
        locate(url, **settings)


@given(TYPED)
def test_a_location_is_refused_or_final(typed):
    try:
        location = locate(typed)
    except InputError:
        return
    assert locate(location.url) == location


@given(TYPED)
def test_an_accepted_name_stays_inside(name):
    with suppress(InputError):
        assert os.path.normpath(os.path.join("/root", checked_name(name))) == f"/root/{name}"


@pytest.mark.parametrize(
    "name", ["", "/a", "a/../b", "a\\b", "a\x1b[2J", "C:/a", "\udc80", "a" * 1025]
)
def test_bad_names_are_refused_printably(name):
    with pytest.raises(InputError) as raised:
        checked_name(name)
    assert str(raised.value).isprintable()


def test_destinations_are_checked_without_being_created(tmp_path):
    location = locate(tmp_path / "new" / "out")
    assert open_destination(location) is open_store(location)
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "new").touch()
    with pytest.raises(InputError, match="is a file"):
        open_destination(location)
    with pytest.raises(InputError, match="conditional writes"):
        open_destination(locate("hf://org/name"))


def test_a_folder_loads_no_network_library():
    script = (
        "import sys; from shardwright.storage import *; open_destination(locate('.'));"
        "print(*{'botocore', 'fsspec', 'huggingface_hub'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b""


def test_two_dots_leave_the_folder_that_a_link_leads_to(tmp_path, monkeypatch):
    (tmp_path / "runs" / "7").mkdir(parents=True)
    (tmp_path / "latest").symlink_to("runs/7")
    monkeypatch.chdir(tmp_path)
    for typed in ("latest/../model", f"file://{tmp_path}/latest/../7/../model/"):
        assert locate(typed).url == f"{tmp_path}/runs/model"
    assert locate("runs/../latest/model").url == f"{tmp_path}/latest/model"
