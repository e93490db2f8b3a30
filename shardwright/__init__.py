"""Remote LLM checkpoints to per-rank TensorRT-LLM checkpoints and TensorRT engines, on Ray."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardwright import telemetry
from shardwright.errors import InputError, JobError, secrets_hidden
from shardwright.version import __version__

if TYPE_CHECKING:
    from shardwright import kernels
    from shardwright.jobs.api import build, build_spec, plan, plan_spec
    from shardwright.jobs.workers.runners import load_engines
    from shardwright.runtime import load

__all__ = [
    "InputError",
    "JobError",
    "__version__",
    "build",
    "build_spec",
    "kernels",
    "load",
    "load_engines",
    "plan",
    "plan_spec",
]

# Drivers, actors and callers of the API all come through here before they load a dependency.
telemetry.turn_off()

# Imported on first use, so that the kernels need nothing but NumPy, and `plan` no Ray.
_HOMES = {
    "build": "jobs.api",
    "build_spec": "jobs.api",
    "plan": "jobs.api",
    "plan_spec": "jobs.api",
    "load": "runtime",
    "load_engines": "jobs.workers.runners",
}


def __getattr__(name: str) -> Any:
    if name == "kernels":
        return import_module("shardwright.kernels")
    if name in _HOMES:
        function = secrets_hidden()(getattr(import_module(f"shardwright.{_HOMES[name]}"), name))
        # Pickle finds a function by its module and name.
        function.__module__ = __name__
        return globals().setdefault(name, function)
    raise AttributeError(f"module 'shardwright' has no attribute {name!r}")
