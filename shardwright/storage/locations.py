"""URLs and file names as users type them, normalised or refused."""

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from shardwright.errors import InputError
from shardwright.storage.store import Location

MAX_NAME_BYTES = 1024
SSE_MODES = ("AES256", "aws:kms", "aws:kms:dsse")

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)")
_MISTYPED_URL = re.compile(r"(s3a?|hf|https?|gs|file)(:|//)|.*://|[^/:]+:.*@", re.IGNORECASE)
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_HOST = re.compile(r"([\w.-]*|\[[0-9a-fA-F:]+\])(:\d{1,5})?")
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{1,253}[A-Za-z0-9]")
_HUB = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?"
    r"(?:/(?P<folder>.+))?",
    re.ASCII,
)


class HubPath(NamedTuple):
    """The pieces of an hf:// URL."""

    repo: str
    revision: str
    folder: str


def locate(
    url: str | os.PathLike[str],
    endpoint: str | None = None,
    profile: str | None = None,
    sse: str | None = None,
    sse_kms_key_id: str | None = None,
) -> Location:
    """The one spelling of a folder. A folder on a disk becomes an absolute path."""
    url = _normal_url(os.fspath(url).strip())
    if scheme_of(url) != "s3":
        if sse or sse_kms_key_id:
            raise InputError(f"server-side encryption needs an s3:// URL, not {url}")
        return Location(url)
    return Location(
        url,
        checked_endpoint(endpoint) if endpoint else None,
        profile or None,
        _sse_mode(sse, sse_kms_key_id),
        sse_kms_key_id or None,
    )


def scheme_of(url: str) -> str:
    match = _URL.fullmatch(url)
    return match[1] if match else "file"


def place_of(location: Location) -> str:
    """Equal for two spellings of a folder, and a prefix of the places inside it."""
    if scheme_of(location.url) == "file":
        return os.path.join(os.path.realpath(location.url), "")
    endpoints = location.endpoint, *map(os.environ.get, ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"))
    return f"{next(filter(None, endpoints), '').rstrip('/').lower()} {location.url}/"


def checked_name(name: str) -> str:
    """`name`, if it is a plain relative POSIX path that stays inside its folder."""
    if _UNPRINTABLE.search(name):
        fault = "holds a control character"
    elif len(name.encode()) > MAX_NAME_BYTES:
        fault = f"is longer than {MAX_NAME_BYTES} bytes"
    elif "\\" in name:
        fault = "holds a backslash"
    elif re.match(r"/|[A-Za-z]:/", name):
        fault = "is absolute"
    elif {"", ".", ".."} & set(name.split("/")):
        fault = "has an empty, '.' or '..' component"
    else:
        return name
    raise InputError(f"the name {name[:200]!r} {fault}; use a plain path inside the folder")


def folder_prefix(folder: str) -> str:
    """What the names of the files under `folder` start with."""
    return checked_name(folder.removesuffix("/")) + "/" if folder else ""


def checked_endpoint(endpoint: str) -> str:
    match = _URL.fullmatch(endpoint.strip())
    if not match or match[1].lower() not in ("http", "https") or not match[2].partition("/")[0]:
        raise InputError("an S3 endpoint must look like https://host or http://host:port")
    _refuse_secrets(match[2])
    return f"{match[1].lower()}://{match[2].rstrip('/')}"


def hub_path(url: str) -> HubPath:
    match = _HUB.fullmatch(url.removeprefix("hf://"))
    if not match:
        raise InputError("a model on the hub is named hf://org/name[@revision][/subfolder]")
    return HubPath(match["repo"], unquote(match["revision"] or "main"), match["folder"] or "")


def _normal_url(url: str) -> str:
    # No message quotes the URL before it is known to hold no secret.
    if not url or _UNPRINTABLE.search(url):
        raise InputError("a folder or URL is empty or holds a control character")
    match = _URL.fullmatch(url)
    if not match:
        if _MISTYPED_URL.match(url):
            raise InputError("a URL must start with one scheme and '://', as in s3://bucket/folder")
        return _absolute(url)
    scheme, rest = match[1].lower(), match[2]
    if scheme in ("file", "local"):
        _refuse_secrets(rest if re.match("[^/]*(@|:.*@)", rest) else "")
        return _absolute(unquote(re.sub("^localhost/", "/", rest)))
    _refuse_secrets(rest)
    host, _, path = rest.rstrip("/").partition("/")
    path = "/".join(component for component in path.split("/") if component not in ("", "."))
    scheme = "s3" if scheme in ("s3a", "s3n") else scheme
    url = f"{scheme}://{host}/{checked_name(path)}" if path else f"{scheme}://{host}"
    if scheme == "s3":
        if not _BUCKET.fullmatch(host):
            raise InputError(f"{host!r} is no S3 bucket name; write s3://bucket/folder")
    elif scheme == "hf":
        hub_path(url)
    elif host.lower() in ("huggingface.co", "hf.co"):
        raise InputError(f"{url} is a web page; write hf://{'/'.join(path.split('/')[:2])}")
    else:
        import fsspec

        if scheme not in fsspec.available_protocols():
            raise InputError(
                f"unknown URL scheme {scheme}://; use a folder, s3://, hf:// or another fsspec URL"
            )
    return url


def _absolute(path: str) -> str:
    """As the system reads it: ".." leaves the folder that a link leads to. Later links stay."""
    parts = Path(os.path.expanduser(path)).parts
    climbed = max((n for n, part in enumerate(parts, start=1) if part == ".."), default=0)
    start = os.path.realpath(Path(*parts[:climbed])) if climbed else ""
    return os.path.abspath(Path(start, *parts[climbed:]))


def _refuse_secrets(after_scheme: str) -> None:
    host, _, path = after_scheme.partition("/")
    # A password such as 12/ab looks like a port and a path.
    if "?" in after_scheme or not _HOST.fullmatch(host) or (":" in host and "@" in path):
        raise InputError(
            "a URL has credentials, a query or a malformed host (it is not shown, since it may "
            "hold a secret); pass credentials in the environment, such as AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or HF_TOKEN"
        )


def _sse_mode(sse: str | None, kms_key_id: str | None) -> str | None:
    if not sse:
        return "aws:kms" if kms_key_id else None
    mode = {mode.lower(): mode for mode in SSE_MODES}.get(sse.lower())
    if mode is None:
        raise InputError(f"unknown server-side encryption {sse!r}; use {', '.join(SSE_MODES)}")
    if kms_key_id and mode == "AES256":
        raise InputError("a KMS key needs the server-side encryption aws:kms, not AES256")
    return mode
