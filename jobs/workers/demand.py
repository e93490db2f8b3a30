"""What an actor needs of a node, in Ray's terms and in a user's."""

from dataclasses import dataclass, replace
from typing import Any

import ray

from shardwright.errors import JobError
from shardwright.gpus import SM_BY_NAME, Gpu, accelerator_type
from shardwright.jobs.progress import log
from shardwright.jobs.wording import size_text
from shardwright.jobs.workers import cluster


@dataclass(frozen=True)
class Demand:
    """`purpose` completes "a worker to". `gpu_type` None takes any GPU.

    Actors go to different nodes, to use every link and disk, unless they talk to each other.
    """

    purpose: str
    memory_bytes: int = 0
    cpus: int = 1
    gpus: int = 0
    gpu_type: Gpu | None = None
    spreads: bool = True

    def __str__(self) -> str:
        needs = [
            f"{self.gpus} {self.gpu_type.name} GPU" if self.gpu_type else "",
            f"{self.gpus} GPU" if self.gpus and not self.gpu_type else "",
            f"{self.cpus} CPU" if self.cpus else "",
            f"{size_text(self.memory_bytes)} of memory" if self.memory_bytes else "",
        ]
        return " and ".join(filter(None, needs))

    def ray_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"num_cpus": self.cpus, "num_gpus": self.gpus}
        if self.spreads:
            options["scheduling_strategy"] = "SPREAD"
        if self.memory_bytes:
            options["memory"] = self.memory_bytes
        if (target := self.gpu_type) is None:
            return options
        if present := self._types_present():
            return options | {"accelerator_type": present[0]}
        if target.name in SM_BY_NAME:
            return options | {"accelerator_type": accelerator_type(target.name)}
        names = ",".join(accelerator_type(n) for n, sm in SM_BY_NAME.items() if sm == target.sm)
        return options | {"label_selector": {"ray.io/accelerator-type": f"in({names})"}}

    def with_threads(self, most: int, timeout: float) -> "Demand":
        """With as many CPUs as a node can spare, for Ray gives an actor a thread for each.

        A shared cluster may never have a whole node free, so there it is half of one. If no node
        fits, one is called up first: the sizes that an autoscaler has on offer are not known.
        """
        self.check_possible()
        if not self.fits_a_node():
            log.info(f"waiting for a worker to {self.purpose}, with {self}")
            call = ray.remote(lambda: None).options(**self.ray_options()).remote()
            if ray.wait([call], timeout=timeout)[1]:
                ray.cancel(call)
                raise self.never_came(timeout)
        cpus = max((int(node.get("CPU", 0)) for node in self._fitting_nodes()), default=1)
        return replace(self, cpus=min(max(cpus // 2 if cluster.can_grow() else cpus, 1), most))

    def never_came(self, timeout: float) -> JobError:
        return JobError(
            f"no worker came within {timeout:g} s: {self.unmet()}. Add or free such a node, or "
            "raise --timeout"
        )

    def check_possible(self) -> None:
        if not cluster.can_grow() and not self.fits_a_node():
            raise JobError(f"{self.unmet()}. Use another machine, or a cluster with --address")

    def fits_a_node(self) -> bool:
        if self.gpu_type and not self._types_present():
            return False
        return bool(self._fitting_nodes())

    def unmet(self) -> str:
        """What was asked for, and what there is."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        total = ray.cluster_resources()
        types = f" ({', '.join(cluster.gpu_types())})" if cluster.gpu_types() else ""
        memory = size_text(max((int(node.get("memory", 0)) for node in nodes), default=0))
        return (
            f"a worker to {self.purpose} needs {self}. The cluster has {len(nodes)} node(s), with "
            f"{total.get('CPU', 0):g} CPUs and {total.get('GPU', 0):g} GPUs{types} in all, and "
            f"at most {memory} of memory on one"
        )

    def _fitting_nodes(self) -> list[dict[str, float]]:
        needs = {"CPU": self.cpus, "GPU": self.gpus, "memory": self.memory_bytes}
        nodes = (node["Resources"] for node in ray.nodes() if node["Alive"])
        return [node for node in nodes if all(node.get(k, 0) >= n for k, n in needs.items())]

    def _types_present(self) -> list[str]:
        target, types = self.gpu_type, cluster.gpu_types()
        return [name for name, gpu in types.items() if target and gpu and target.admits(gpu)]
