"""The hub and other fsspec URLs, against loopback servers."""

import hashlib
import json
import os
import threading
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import fsspec
import pytest

from shardwright.errors import InputError, JobError
from shardwright.storage import FileChangedError, locate, open_store, read_ranges
from shardwright.storage.hub import HubStore
from tests.support.s3 import free_port


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.log, server.faults = [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def digest(data):
    return hashlib.sha256(data).hexdigest()


class Hub(BaseHTTPRequestHandler):
    """The hub's protocol: a tree in pages, and files that redirect to another host."""

    def answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | dict(headers)).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.server.log.append(self.path)
        commits = self.server.commits
        if "/revision/" in self.path:
            return self.answer(200, json.dumps({"sha": str(len(commits) - 1)}).encode())
        commit, _, query = self.path.rpartition("/")[2].partition("?")
        tree = [
            {"type": "file", "path": name, "size": len(data), "lfs": {"oid": digest(data)}}
            for name, data in commits[int(commit)].items()
        ]
        if query.endswith("more"):
            return self.answer(200, json.dumps(tree[1:]).encode())
        link = f'<{self.server.url}{self.path}&more>; rel="next"'
        return self.answer(200, json.dumps(tree[:1]).encode(), {"Link": link})

    def do_HEAD(self):
        self.server.log.append(self.path)
        if self.server.faults:
            return self.answer(429, headers=self.server.faults.pop(0))
        if self.headers["Authorization"] != "Bearer hush":
            return self.answer(401, headers={"X-Error-Code": "GatedRepo"})
        revision, _, name = self.path.partition("/resolve/")[2].partition("/")
        data = self.server.commits[-1 if revision == "main" else int(revision)][name]
        link = f"{self.server.cdn.url}/{data.hex()}"
        return self.answer(302, headers={"Location": link, "X-Linked-Etag": f'"{digest(data)}"'})


class Cdn(Hub):
    def do_GET(self):
        self.server.log.append(self.headers)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        body = bytes.fromhex(self.path[1:])[first : last + 1]
        fault = self.server.faults.pop(0) if self.server.faults else None
        if fault == "short":
            return self.answer(206, body[:2], {"Content-Length": len(body)})
        return self.answer(fault) if fault else self.answer(206, body)


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_BACKOFF_SECONDS", "0.001")


@pytest.fixture
def hub(monkeypatch):
    with serving(Hub) as hub, serving(Cdn) as hub.cdn:
        hub.commits = [{"README.md": b"hello", "sub/a": b"weights", "sub/deep/b": b"more"}]
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
        monkeypatch.delenv("HF_ENDPOINT", raising=False)
        monkeypatch.setenv("HF_TOKEN", "hush")
        yield hub


def new_hub_store():
    """A store as another process would open it."""
    return HubStore(locate("hf://org/name/sub"))


def test_a_hub_read_is_one_request_without_the_token(hub):
    store = new_hub_store()
    assert set(store.list_files()) == {"a", "deep/b"}
    assert set(store.list_files(recursive=False)) == {"a"}
    assert (store.list_folders(), store.list_folders("deep")) == (["deep"], [])
    file = store.stat("a")
    assert [store.read(file, 1, size) for size in (0, 2, 3)] == [b"", b"ei", b"eig"]
    assert len(hub.log) == 4
    assert [(h["Range"], h["Authorization"]) for h in hub.cdn.log] == [
        ("bytes=1-2", None),
        ("bytes=1-3", None),
    ]


def test_hub_versions_never_mix(hub):
    store = new_hub_store()
    files = store.list_files()
    hub.commits.append(hub.commits[0] | {"sub/a": b"WEIGHTS"})
    assert store.read(store.stat("a")) == b"weights"
    assert new_hub_store().read(files["deep/b"]) == b"more"
    with pytest.raises(FileChangedError):
        new_hub_store().read(files["a"])


def test_expired_links_and_short_bodies_are_retried(hub):
    store = new_hub_store()
    hub.cdn.faults += [403, 503, "short"]
    assert store.read(store.stat("a")) == b"weights"
    assert store.retries == 3
    assert sum("/resolve/" in path for path in hub.log) == 2


def test_threads_share_one_link(hub):
    store = new_hub_store()
    file, out = store.stat("a"), memoryview(bytearray(7))
    read_ranges(store, [(file, at, out[at : at + 1]) for at in range(7)])
    assert out == b"weights"
    assert sum("/resolve/" in path for path in hub.log) == 1


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"RateLimit": '"resolvers";r=0;t=287'}, 287),
        ({"Retry-After": "120"}, 120),
        ({"RateLimit": '"resolvers";r=9;t=287', "Retry-After": "soon"}, 0),
    ],
)
def test_the_rate_limit_is_waited_out(hub, monkeypatch, headers, seconds):
    store, slept = new_hub_store(), []
    monkeypatch.setattr("shardwright.storage.retries.time", SimpleNamespace(sleep=slept.append))
    hub.faults.append(headers)
    assert store.read(store.stat("a")) == b"weights"
    assert [int(pause) for pause in slept] == [seconds]
    hub.faults.append({"Retry-After": "86400"})
    with pytest.raises(JobError, match=r"another 86400 s.*HF_TOKEN"):
        store.read(store.stat("deep/b"))


def test_a_gated_model_and_an_unreachable_hub_are_named(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "another")
    store = new_hub_store()
    with pytest.raises(InputError, match=r"gated.*HF_TOKEN"):
        store.read(store.stat("a"))
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(JobError, match="unreachable"):
        new_hub_store().list_files()


@pytest.mark.slow
def test_real_weights_match_the_hubs_own_hash():
    store = open_store(locate("hf://HuggingFaceTB/SmolLM2-135M-Instruct"))
    file = store.list_files()["model.safetensors"]
    out = bytearray(file.size)
    read_ranges(store, [(file, 0, memoryview(out))])
    assert digest(out) == file.version


def test_another_file_system_is_read_by_version():
    memory = fsspec.filesystem("memory")
    memory.pipe({"/model/a": b"weights", "/model/sub/b": b"", "/models": b""})
    store = open_store(locate("memory://model"))
    files = store.list_files()
    assert set(files) == {"a", "sub/b"}
    assert set(store.list_files(recursive=False)) == {"a"}
    assert store.list_files("none") == {}
    assert [store.list_folders(name) for name in ("", "sub", "none")] == [["sub"], [], []]
    assert store.read(files["a"], 1, 2) == b"ei"
    memory.pipe("/model/a", b"WEIGHTS")
    with pytest.raises(FileChangedError):
        store.read(files["a"])
    with pytest.raises(InputError, match="cannot write"):
        store.write("a", b"")


def test_http_files_are_read_but_not_listed(tmp_path):
    (tmp_path / "my job.yaml").write_bytes(b"tp: 2")
    with serving(partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        store = open_store(locate(server.url))
        assert store.read(store.stat("my job.yaml"), 4) == b"2"
        assert store.stat("none") is None
        with pytest.raises(InputError, match="no folders"):
            store.list_files()
    with pytest.raises(JobError, match="check the URL"):
        open_store(locate(f"http://127.0.0.1:{free_port()}")).stat("job.yaml")


def test_http_ranges_are_asked_for_uncompressed(tmp_path):
    encodings = set()

    class Recording(SimpleHTTPRequestHandler):
        def do_GET(self):
            encodings.add(self.headers["Accept-Encoding"])
            super().do_GET()

    (tmp_path / "f").write_bytes(b"abc")
    with serving(partial(Recording, directory=tmp_path)) as server:
        store = open_store(locate(server.url))
        assert store.read(store.stat("f"), 1) == b"bc"
    assert encodings == {"identity"}


def test_the_hub_is_told_nothing_of_this_machine(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", False)
    store = new_hub_store()
    store.read(store.stat("a"))
    assert hub.cdn.log[0]["User-Agent"].startswith("shardwright/")
    assert all("org/name" in path for path in hub.log)


def test_offline_the_hubs_cache_is_read(hub, tmp_path, monkeypatch):
    online = new_hub_store().list_files()
    repo, commit = tmp_path / "models--org--name", "a1" * 20
    for folder in ("refs", "blobs"):
        (repo / folder).mkdir(parents=True)
    (repo / "refs" / "main").write_text(commit)
    for name, data in hub.commits[0].items():
        link, blob = repo / "snapshots" / commit / name, repo / "blobs" / digest(data)
        link.parent.mkdir(parents=True, exist_ok=True)
        blob.write_bytes(data)
        link.symlink_to(os.path.relpath(blob, link.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("SHARDWRIGHT_STALL_SECONDS", "29")  # for a store of its own
    hub.log.clear()

    store = open_store(locate("hf://org/name/sub"))
    assert {n: f.version for n, f in store.list_files().items()} == {
        name: file.version for name, file in online.items()
    }
    assert store.read(online["a"], 1) == b"eights"
    assert open_store(locate(f"hf://org/name@{commit}")).stat("README.md").size == 5
    for missing in ("hf://org/other", "hf://org/name@v2"):
        with pytest.raises(InputError, match=r"HF_HUB_OFFLINE.*hf download"):
            open_store(locate(missing)).list_files()
    assert not hub.log

    link = repo / "snapshots" / commit / "sub" / "a"
    while link.stat().st_ctime_ns <= link.lstat().st_ctime_ns:
        link.write_bytes(b"WEIGHTS")
    assert store.stat("a").version != online["a"].version
    with pytest.raises(FileChangedError):
        store.read(online["a"])
