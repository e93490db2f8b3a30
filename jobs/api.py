"""`build` and `plan` for Python, of one job or of a spec."""

import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, Protocol, TypeVar, cast

from shardwright.jobs.fleet.results import Built, Result
from shardwright.jobs.fleet.runner import run_alone, run_together
from shardwright.jobs.fleet.spec import Job, jobs_in, parse_spec, read_spec
from shardwright.jobs.forecast.plan import Plan
from shardwright.jobs.forecast.plan_results import PlanResult, plan_at, plan_results
from shardwright.options import Options, checked

PathOrUrl = str | os.PathLike[str]
Spec = PathOrUrl | Mapping[str, Any]
P = ParamSpec("P")
R = TypeVar("R", covariant=True)


class _Builds(Protocol[P]):
    def __call__(
        self, source: PathOrUrl, dest: PathOrUrl, *none: P.args, **options: P.kwargs
    ) -> Built: ...


class _Plans(Protocol[P]):
    def __call__(
        self, source: PathOrUrl, dest: PathOrUrl | None = None, *none: P.args, **options: P.kwargs
    ) -> Plan: ...


class _TakesSpec(Protocol[P, R]):
    def __call__(self, spec: Spec, *none: P.args, **options: P.kwargs) -> R: ...


def _builds(_: Callable[P, Options]) -> Callable[[Callable[..., Built]], _Builds[P]]:
    """These three give a function the keywords of `Options`, for type checkers and for `help`."""
    return _with_options


def _plans(_: Callable[P, Options]) -> Callable[[Callable[..., Plan]], _Plans[P]]:
    return _with_options


def _takes_spec(_: Callable[P, Options]) -> Callable[[Callable[..., R]], _TakesSpec[P, R]]:
    return _with_options


def _with_options(function: Any) -> Any:
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    options = inspect.signature(Options).parameters.values()
    function.__signature__ = signature.replace(parameters=[*own, *options])
    return function


@_builds(Options)
def build(source: PathOrUrl, dest: PathOrUrl, **options: Any) -> Built:
    """Make the artifact of `source` current at `dest`, and return its manifest.

    Its `changed` says whether anything was published. The options are those of the command line,
    with underscores. A running Ray is used if there is one. Progress goes to the `shardwright`
    logger.
    """
    job = checked(Job, options | {"source": source, "dest": dest})
    return cast(Built, run_alone(job, lambda result: None).manifest)


@_takes_spec(Options)
def build_spec(spec: Spec, **options: Any) -> list[Result]:
    """Run a spec's jobs at once, and return a result for each, failed or not, in the spec's order.

    `spec` is a file, a URL, or what such a file would hold. The options override it.
    """
    return run_together(_jobs(spec, options))


@_plans(Options)
def plan(source: PathOrUrl, dest: PathOrUrl | None = None, **options: Any) -> Plan:
    """What `build` would do. With `dest`, also what of that is still to do there, and why."""
    return plan_at(source, dest, checked(Options, options))


@_takes_spec(Options)
def plan_spec(spec: Spec, **options: Any) -> list[PlanResult]:
    """What `build_spec` would do for each job, or why it would refuse the job."""
    return list(plan_results(_jobs(spec, options)))


def _jobs(spec: Spec, overrides: dict[str, Any]) -> list[Job]:
    if isinstance(spec, Mapping):
        return jobs_in(spec, overrides)
    options = checked(Options, {k: v for k, v in overrides.items() if k not in ("source", "dest")})
    return parse_spec(read_spec(options.locate_input(spec)), overrides)
