"""`submit`: a build through Ray's Jobs API, run by this very code on the cluster."""

import json
import logging
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from shardwright.errors import InputError, JobError, ShardwrightError
from shardwright.jobs.commands.flags import Flags, Json
from shardwright.jobs.commands.job_lists import jobs_of
from shardwright.jobs.commands.log_forwarding import LogForwarder
from shardwright.jobs.display import LogFormat, show_log
from shardwright.jobs.fleet.placeholders import escaped
from shardwright.jobs.fleet.results import shown_url, urls_of
from shardwright.jobs.fleet.spec import URL_OPTIONS, Job
from shardwright.jobs.progress import log
from shardwright.jobs.workers.deadline import within
from shardwright.options import Options
from shardwright.storage.locations import checked_endpoint, scheme_of

Client = Any

ADDRESS_VARIABLES = ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS")
DEFAULT_ADDRESS = "http://127.0.0.1:8265"
ANSWER_SECONDS = 20
"""Ray's own client waits for ever."""
SEND_SECONDS = 600
QUIET_SECONDS = 30
"""After so long without a line of the log, the cluster is asked whether the job still runs."""
SPEC_NAME = "job.yaml"
FILE_SETTINGS = ("config", "calibration", "fp8_scales", "prompts")
"""These travel with the job if they name a file on this machine, of at most FILE_BYTES."""
FILE_BYTES = 32 << 20
URL_SETTINGS = ("source", "dest", *URL_OPTIONS)


def submit(
    source: str | None = None,
    dest: str | None = None,
    *,
    spec: str | None = None,
    options: Flags = None,
    log_format: LogFormat = "text",
    no_wait: bool = False,
    as_json: Json = False,
) -> int:
    """Run build on a Ray cluster, show its log, and exit with its status.

    Here --address is the Jobs API: by default RAY_ADDRESS, or 127.0.0.1:8265.
    The token comes from RAY_AUTH_TOKEN or ~/.ray/auth_token.
    No other credential is sent, but for --notify's URL: the cluster uses its own.

    Parameters
    ----------
    source
        A URL (s3://, hf://, ...) of the checkpoint, or a folder that every node mounts.
    dest
        An s3:// URL for the artifact, or a folder that every node mounts.
    spec
        A YAML file or URL with these options, read here. Flags override it.
    log_format
        How to write the log on stderr.
    no_wait
        Print the job's id, and leave it running.
    as_json
        Print a line of JSON for each job, as it ends.
    """
    named = spec or dest
    show_log(log_format, subject := named and shown_url(named))
    jobs = jobs_of(source, dest, spec, options or Options())
    if len(jobs) == 1:
        show_log(log_format, subject := urls_of(jobs[0])[1])
    forwarder = LogForwarder(jobs, log_format, as_json, subject)
    try:
        job_id, status = _submit(jobs, forwarder, no_wait)
    except ShardwrightError as error:
        forwarder.give_up(error)
        raise
    if no_wait:
        print(json.dumps({"job_id": job_id}) if as_json else job_id)
    else:
        kind = InputError if status == 2 else JobError
        forwarder.give_up(kind(f"{job_id} ended with status {status} and no result; see its log"))
    return status


def _submit(jobs: list[Job], forwarder: LogForwarder, no_wait: bool) -> tuple[str, int]:
    """Returns Ray's id of the job, and the exit status."""
    address = _address_of(jobs)
    settings = [_settings_for_cluster(job) for job in jobs]
    _explain_paths(settings)
    with _explained(address, f"no Ray Jobs API answers at {address}"):
        client = _connect(address)
    job_id = f"shardwright-{secrets.token_hex(6)}"
    ways_on = (
        f"Follow it with `ray job logs --follow --address {address} {job_id}`, "
        f"or stop it with `ray job stop --address {address} {job_id}`"
    )
    try:
        with _explained(address, f"the cluster at {address} did not take the job"):
            within(SEND_SECONDS, lambda: _send(client, job_id, settings, forwarder.flags))
        fields = {"event": "submitted", "job_id": job_id, "address": address}
        log.info(f"submitted {job_id} to {address}", extra={"fields": fields})
        if no_wait:
            return job_id, 0
        with _explained(address, f"lost touch with {job_id}, which may still run", ways_on):
            return job_id, _follow(client, job_id, forwarder)
    except KeyboardInterrupt:
        raise JobError(f"no longer watching {job_id}, which goes on. {ways_on}") from None


def _address_of(jobs: list[Job]) -> str:
    named = {job.address for job in jobs}
    if len(named) > 1:
        raise InputError("the spec's jobs name several addresses; choose one with --address")
    candidates = (*named, *map(os.environ.get, ADDRESS_VARIABLES), DEFAULT_ADDRESS)
    try:
        return checked_endpoint(next(filter(None, candidates)))
    except InputError:
        raise InputError(
            f"submit's --address (or RAY_ADDRESS) should be a Jobs API, as in {DEFAULT_ADDRESS}, "
            "with no credentials in it. For a head node's host:port, use `shardwright build`"
        ) from None


def _settings_for_cluster(job: Job) -> dict[str, Any]:
    """Locating refuses a URL that holds a secret, and keeps a path out of Ray's scratch folder."""
    settings = job.model_dump(mode="json", exclude_unset=True, exclude={"address"})
    job.locate_dest(job.dest)
    for endpoint in filter(None, (job.source_endpoint, job.dest_endpoint)):
        checked_endpoint(endpoint)
    urls = {name: url for name in URL_SETTINGS if (url := settings.get(name)) is not None}
    return settings | {name: job.locate_input(url).url for name, url in urls.items()}


def _travels(setting: str, url: Any) -> bool:
    return setting in FILE_SETTINGS and os.path.isfile(url) and os.path.getsize(url) <= FILE_BYTES


def _explain_paths(settings: list[dict[str, Any]]) -> None:
    urls = {
        url
        for job in settings
        for name, url in job.items()
        if name in URL_SETTINGS and url and not _travels(name, url)
    }
    if paths := sorted(url for url in urls if scheme_of(url) == "file"):
        log.warning(
            f"the cluster will look on its own disks for {', '.join(paths)}: those are not "
            "copied from or to this machine. Use s3:// URLs, unless every node mounts those folders"
        )


def _connect(address: str) -> Client:
    from ray.job_submission import JobSubmissionClient

    for name in ("ray", "ray.dashboard.modules.dashboard_sdk", "ray.dashboard.modules.job.sdk"):
        logging.getLogger(name).setLevel(logging.ERROR)
    logging.getLogger("ray").handlers = list(log.handlers)
    # Ray's client prefers the environment to the address that it is given.
    os.environ[ADDRESS_VARIABLES[0]] = address
    return within(ANSWER_SECONDS, lambda: JobSubmissionClient(address))


def _send(client: Client, job_id: str, jobs: list[dict[str, Any]], flags: str) -> None:
    """The options travel as a spec, so no text of the user's reaches the cluster's shell."""
    with tempfile.TemporaryDirectory() as scratch:
        # Apart from the spec, so that Ray keeps one copy, and its compiled kernels, for all jobs.
        package, folder = Path(scratch, "shardwright"), Path(scratch, "job")
        source = Path(sys.modules["shardwright"].__path__[0])
        shutil.copytree(source, package, ignore=shutil.ignore_patterns("__pycache__", ".*"))
        folder.mkdir()
        copies: dict[str, str] = {}
        for job in jobs:
            for name, path in job.items():
                if path and _travels(name, path):
                    job[name] = copies.setdefault(path, f"{len(copies)}-{Path(path).name}")
        for path, name in copies.items():
            shutil.copyfile(path, folder / name)
        entries = [job | {"dest": escaped(job["dest"])} for job in jobs]
        (folder / SPEC_NAME).write_text(yaml.safe_dump({"jobs": entries}))
        client.submit_job(
            submission_id=job_id,
            entrypoint=f"python -m shardwright build --spec {SPEC_NAME} {flags}",
            runtime_env={"working_dir": str(folder), "py_modules": [str(package)]},
            metadata={"dest": " ".join(job["dest"] for job in jobs)},
        )


def _follow(client: Client, job_id: str, forwarder: LogForwarder) -> int:
    import asyncio

    def ask(question: Callable[[str], Any]) -> Any:
        return within(ANSWER_SECONDS, lambda: question(job_id))

    async def forward_log() -> None:
        """A tunnel or a load balancer may drop a quiet stream, and tell neither end."""
        stream, seen = client.tail_job_logs(job_id), 0
        while True:
            reading = asyncio.ensure_future(anext(stream, None))
            while not (await asyncio.wait([reading], timeout=QUIET_SECONDS))[0]:
                if ask(client.get_job_status).is_terminal():
                    return forwarder.feed(ask(client.get_job_logs)[seen:])
            if (text := reading.result()) is None:
                return None
            forwarder.feed(text)
            seen += len(text)

    asyncio.run(forward_log())
    forwarder.flush()
    job = ask(client.get_job_info)
    if not job.status.is_terminal():
        raise ConnectionAbortedError
    if job.driver_exit_code in (0, 1, 2):
        return job.driver_exit_code
    # After its first line, Ray's message repeats the log.
    reason = (job.message or "").partition("\n")[0].partition(", last available logs")[0]
    raise JobError(f"{job_id} is {job.status.value.lower()}: {reason}")


@contextmanager
def _explained(address: str, failure: str, advice: str | None = None) -> Iterator[None]:
    """The errors' own texts are left out: one about a malformed header quotes the token."""
    from aiohttp import ClientError
    from ray.exceptions import AuthenticationError
    from requests.exceptions import InvalidHeader

    try:
        yield
    except (AuthenticationError, InvalidHeader):
        raise InputError(
            f"the Ray cluster at {address} did not accept the token, or got none. Set "
            "RAY_AUTH_TOKEN to the cluster's, or put it in ~/.ray/auth_token"
        ) from None
    except (ClientError, KeyError, OSError, RuntimeError, ValueError) as error:
        advice = advice or "Check --address, and that `ray dashboard` or your tunnel is running"
        raise JobError(f"{failure} ({type(error).__name__}). {advice}") from None
