"""Python processes that start with their imports done, by a fork of one server.

A driver or an actor spends three seconds of CPU on imports, and these tests start hundreds. Run as
a script, this file stands for the process: it hands its arguments, environment and streams to the
fork, exits with the fork's status, and takes the fork with it if it is killed.

    python warm.py SOCKET SCRIPT [ARGUMENT ...]
"""

import fcntl
import marshal
import os
import signal
import socket
import sys

PRELOADED = (
    "pydantic.v1",
    "ray._common.usage.usage_lib",
    "ray._private.arrow_serialization",
    "ray._private.runtime_env.uv_runtime_env_hook",
    "ray._private.workers.default_worker",
    "ray.dag.compiled_dag_node",
    "ray.util.metrics",
    "shardwright.actors.builder",
    "shardwright.actors.converter",
    "shardwright.engines.network",
    "shardwright.jobs.steps.building",
    "shardwright.jobs.cli",
    "shardwright.jobs.steps.converting",
    "shardwright.kernels.native.conversion",
    "shardwright.storage.s3",
    "tensorrt_rtx",
)
MESSAGE_BYTES = 1 << 17


def run_in_fork(address, arguments):
    lifeline, _held_until_exit = os.pipe()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(address)
        request = marshal.dumps((arguments, dict(os.environ), os.getcwd()))
        socket.send_fds(server, [request], [0, 1, 2, lifeline])
        status = server.recv(1)
    os._exit(status[0] if status else 128 + signal.SIGKILL)


def serve(listener):
    import functools
    import gc
    import importlib

    import botocore.loaders
    import botocore.session

    for name in PRELOADED:
        importlib.import_module(name)
    files = botocore.loaders.JSONFileLoader
    files.load_file = staticmethod(functools.cache(files().load_file))
    botocore.session.Session().create_client("s3")
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        with listener.accept()[0] as client:
            if os.fork() == 0:
                listener.close()
                _become(client)


def _become(client):
    import runpy
    import tempfile
    import traceback

    import ray

    request, (*streams, lifeline), _, _ = socket.recv_fds(client, MESSAGE_BYTES, 4)
    sys.argv, environment, folder = marshal.loads(request)
    os.setpgid(0, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    # What Python and Ray would have taken from the environment as they started.
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    tempfile.tempdir = None
    ray._config.initialize("")
    exit_now = os._exit

    def report_and_exit(status):
        client.send(bytes([status]))
        exit_now(status)

    os._exit, status = report_and_exit, 1
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as exit:
        status = exit.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


if __name__ == "__main__":
    run_in_fork(sys.argv[1], sys.argv[2:])
