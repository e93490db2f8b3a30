import base64
import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import shardwright
from shardwright.jobs.fleet import notifying
from tests.support.local import convert_locally
from tests.support.s3 import free_port


class Webhook(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.posts.append((self.path, self.headers["Authorization"], body))
        self.send_response(self.server.answers.pop(0) if self.server.answers else 204)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def webhook(monkeypatch):
    monkeypatch.setattr(notifying, "PAUSES_SECONDS", (0, 0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Webhook) as server:
        server.posts, server.answers = [], []
        server.url = f"http://me:hush%21@127.0.0.1:{server.server_port}/hooks/hush?key=hush"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def unchanged(llama, tmp_path):
    """The arguments of a job that needs no Ray."""
    convert_locally(llama, tmp_path / "dest")
    return "build", llama, tmp_path / "dest", "--builder", "none", "--json"


def test_the_webhook_gets_the_line_of_json(run, unchanged, webhook):
    webhook.answers = [503]
    said = run(*unchanged, "--notify", webhook.url)
    password = f"Basic {base64.b64encode(b'me:hush!').decode()}"
    assert webhook.posts == [("/hooks/hush?key=hush", password, json.loads(said.out))] * 2
    assert json.loads(said.out)["status"] == "unchanged"
    assert "warning" not in said.err


@pytest.mark.parametrize("source", [None, "s3://key:hush@bucket/model"])
def test_a_refusal_is_a_result(run, llama, tmp_path, webhook, source):
    flags = "--tp", 3, "--notify", webhook.url, "--json", "--log-format", "json"
    said = run("build", source or llama, tmp_path, *flags, status=2)
    [(_, _, result)] = webhook.posts
    assert result == json.loads(said.out)
    assert (result["status"], result["error"]) == ("refused", json.loads(said.err)["message"])
    assert "hush" not in said.out + said.err


@pytest.mark.parametrize("answers", [[404], [302], [500] * 3, "closed", "bad port"])
def test_its_failure_fails_no_job_and_shows_no_url(run, unchanged, webhook, answers):
    url, webhook.answers = webhook.url, answers
    if isinstance(answers, str):
        url = f"http://127.0.0.1:{free_port() if answers == 'closed' else 'hush'}/hush"
    said = run(*unchanged, "--notify", url)
    assert "warning: --notify" in said.err
    assert "hush" not in said.out + said.err
    assert not webhook.answers or isinstance(answers, str)


@pytest.mark.parametrize("url", ["hooks.invalid/hush", "file:///hush", "http://127.0.0.1/a hush"])
def test_a_bad_url_is_refused_unseen(run, llama, tmp_path, url):
    assert "hush" not in run("build", llama, tmp_path, "--notify", url, status=2).err
    with pytest.raises(shardwright.InputError, match="it is not shown"):
        shardwright.build_spec({"source": llama, "dest": tmp_path, "notify": [url]})


def test_each_job_of_a_spec_is_posted(llama, tmp_path, webhook, caplog):
    spec = {"source": llama, "dest": f"{tmp_path}/{{tp}}", "matrix": {"tp": [3, 5]}}
    with caplog.at_level(logging.DEBUG):
        results = shardwright.build_spec(spec, notify=webhook.url)
    posted = sorted((body for *_, body in webhook.posts), key=lambda body: body["dest"])
    assert posted == [result.model_dump() for result in results]
    assert "hush" not in caplog.text
