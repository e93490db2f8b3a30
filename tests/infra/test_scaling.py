"""What Ray's launcher and autoscaler make of cluster.yaml, with EC2's facts from moto."""

import os
import subprocess
from unittest import mock

import pytest
from moto.ec2.models.instance_types import INSTANCE_TYPES
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
from ray.autoscaler._private.command_runner import _with_interactive
from ray.autoscaler._private.node_provider_availability_tracker import NodeAvailabilitySummary
from ray.autoscaler._private.resource_demand_scheduler import ResourceDemandScheduler
from ray.autoscaler._private.util import prepare_config
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig

from shardwright.engines.builders import BUILDERS
from tests.infra.files import DEFAULT_REGIONS, instance_types_in, load

GIB = 1 << 30


@pytest.fixture
def cluster():
    """As it stands when the region lacks an instance type, and Ray detects nothing."""
    return prepare_config(load("cluster.yaml"))


def launched_for(cluster, *demands):
    provider = mock.Mock()
    provider.node_tags.return_value = {"ray-node-type": "head", "ray-user-node-type": "head"}
    types, most = cluster["available_node_types"], cluster["max_workers"]
    scheduler = ResourceDemandScheduler(provider, types, most, "head", cluster["upscaling_speed"])
    launched, unmet = scheduler.get_nodes_to_launch(
        ["head"], {}, list(demands), {}, [], {}, [], NodeAvailabilitySummary({})
    )
    assert not unmet
    return launched


@pytest.mark.parametrize(
    ("demand", "node_type"),
    [
        ({"memory": 2 * GIB}, "spot_cpu"),
        ({"memory": 110 * GIB}, "spot_cpu"),
        ({"memory": 230 * GIB}, "spot_memory"),
        ({"memory": 110 * GIB, "GPU": 1, "accelerator_type:L40S": 0.001}, "l40s"),
        ({"memory": 2 * GIB, "GPU": 1, "accelerator_type:H100": 0.001}, "h100"),
    ],
)
def test_each_demand_starts_the_cheapest_node_that_fits(cluster, demand, node_type):
    assert launched_for(cluster, {"CPU": 1} | demand) == {node_type: 1}


def test_the_stated_resources_are_those_of_the_instances(cluster):
    bare = prepare_config(load("cluster.yaml"))
    for kind in bare["available_node_types"].values():
        kind["resources"] = {}
    listing = "ray.autoscaler._private.aws.node_provider.list_ec2_instances"
    with mock.patch(listing, return_value=list(INSTANCE_TYPES.values())):
        found = AWSNodeProvider.fillout_available_node_types_resources(bare)["available_node_types"]
    for name, kind in cluster["available_node_types"].items():
        instance, stated = kind["node_config"]["InstanceType"], kind["resources"]
        if name != "head":
            memory = INSTANCE_TYPES[instance]["MemoryInfo"]["SizeInMiB"] << 20
            assert 0.9 < stated["memory"] / memory < 0.94
            assert stated | {"memory": 0} == found[name]["resources"] | {"memory": 0}
        if "GPU" not in stated:
            assert all(instance in instance_types_in(region) for region in DEFAULT_REGIONS)


def test_containers_see_gpus_only_on_nodes_that_have_them(cluster):
    """NVIDIA's runtime fails to start a container that asks for GPUs on a node with none."""
    config = AutoscalingConfig(cluster, skip_content_hash=True)
    for name, kind in cluster["available_node_types"].items():
        docker = config.get_docker_config(name)
        options = docker["run_options"] + docker.get("worker_run_options", [])
        assert ("--env NVIDIA_VISIBLE_DEVICES=all" in options) == ("GPU" in kind["resources"])


@pytest.mark.parametrize("role", ["head", "worker"])
def test_nodes_do_not_inherit_the_launchers_single_thread(cluster, tmp_path, role):
    (tmp_path / "ray").write_text('#!/bin/sh\necho "threads=$OMP_NUM_THREADS."')
    (tmp_path / "ray").chmod(0o755)
    start = f"export PATH={tmp_path}:$PATH; {cluster[f'{role}_start_ray_commands'][-1]}"
    variables = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    (tmp_path / ".bashrc").touch()
    shell = " ".join(_with_interactive(start))
    done = subprocess.run(
        shell, shell=True, env=variables, capture_output=True, text=True, start_new_session=True
    )
    assert "threads=." in done.stdout


def test_pods_ask_for_the_disk_of_the_largest_build_that_fits_their_memory():
    least = min(builder.bytes_per_weight_byte for builder in BUILDERS.values())
    for group in load("infra/kuberay/rayjob.yaml")["spec"]["rayClusterSpec"]["workerGroupSpecs"]:
        resources = group["template"]["spec"]["containers"][0]["resources"]
        memory = int(resources["limits"]["memory"].removesuffix("Gi"))
        assert (
            int(resources["requests"]["ephemeral-storage"].removesuffix("Gi")) >= 2 * memory / least
        )
