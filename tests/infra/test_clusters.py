"""cluster.yaml and the KubeRay files, held against Ray's, EC2's and Kubernetes' own schemas."""

import shlex

import botocore.session
import kubernetes_validate
import pytest
from botocore.validate import validate_parameters
from ray._private.accelerators import NvidiaGPUAcceleratorManager
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.scripts.scripts import start

from shardwright.gpus import SM_BY_NAME, accelerator_type, find_gpu
from tests.infra.files import load, resources, substituted

KUBERNETES = "1.33"


@pytest.fixture
def cluster():
    """With Ray's defaults filled in."""
    return prepare_config(load("cluster.yaml"))


@pytest.fixture
def ray_job():
    return load("infra/kuberay/rayjob.yaml")["spec"]


def start_options(arguments):
    """What `ray start` makes of them. Nothing is started."""
    return start.make_context("start", list(arguments)).params


def test_ray_accepts_the_cluster_and_adds_no_installation(cluster):
    validate_config(cluster)
    assert cluster["head_setup_commands"] == cluster["worker_setup_commands"] == []


def test_ec2_accepts_each_node_with_a_role_of_the_stack(cluster):
    launch = botocore.session.get_session().get_service_model("ec2").operation_model("RunInstances")
    names = {"AWS::StackName": cluster["cluster_name"]}
    profiles = [
        substituted(profile.get("InstanceProfileName", ""), names)
        for profile in resources("IAM::InstanceProfile").values()
    ]
    for node in (kind["node_config"] for kind in cluster["available_node_types"].values()):
        validate_parameters(node | {"MinCount": 1, "MaxCount": 1}, launch.input_shape)
        assert node["InstanceType"] in launch.input_shape.members["InstanceType"].enum
        assert node["IamInstanceProfile"]["Name"] in profiles
        assert node["SecurityGroupIds"]


def test_the_jobs_api_needs_a_token_and_a_tunnel(cluster):
    head, worker = (
        start_options(shlex.split(cluster[f"{role}_start_ray_commands"][-1].split("start", 1)[1]))
        for role in ("head", "worker")
    )
    assert (cluster["auth_mode"], head["dashboard_host"]) == ("token", "127.0.0.1")
    assert worker["address"] == f"$RAY_HEAD_IP:{head['port']}"


@pytest.mark.parametrize("launcher", ["ray up", "KubeRay"])
def test_gpu_nodes_scale_from_zero_under_the_names_that_builders_ask_for(
    launcher, cluster, ray_job
):
    if launcher == "KubeRay":
        resource = {"metadata": {"name": "a", "namespace": "b"}, "spec": ray_job["rayClusterSpec"]}
        cluster = _derive_autoscaling_config_from_ray_cr(resource)
    with_gpus = [kind for kind in cluster["available_node_types"].values() if kind.get("labels")]
    assert with_gpus
    for kind in with_gpus:
        gpu = kind["labels"]["ray.io/accelerator-type"]
        assert gpu in SM_BY_NAME
        assert kind["resources"][f"accelerator_type:{gpu}"] == 1
        assert kind["min_workers"] == 0 < kind["max_workers"]


@pytest.mark.parametrize(
    "printed",
    [
        "Tesla T4",
        "NVIDIA A100-SXM4-80GB",
        "NVIDIA H100 80GB HBM3",
        "NVIDIA GH200 480GB",
        "NVIDIA GeForce RTX 4090",
        "NVIDIA RTX PRO 6000 Blackwell Server Edition",
    ],
)
def test_a_gpu_is_asked_for_by_the_name_that_ray_gives_it(printed):
    expected = NvidiaGPUAcceleratorManager._gpu_name_to_accelerator_type(printed)
    assert accelerator_type(find_gpu(printed).name) == expected


def test_kubernetes_accepts_the_pods_and_ray_their_parameters(ray_job):
    account = load("infra/kuberay/serviceaccount.yaml")
    kubernetes_validate.validate(account, KUBERNETES, strict=True)
    spec = ray_job["rayClusterSpec"]
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}} | group["template"]
        kubernetes_validate.validate(pod, KUBERNETES, strict=True)
        assert pod["spec"]["serviceAccountName"] == account["metadata"]["name"]
        flags = " ".join(f"--{name}={value}" for name, value in group["rayStartParams"].items())
        start_options(shlex.split(flags))


def test_the_cron_form_is_the_same_job(ray_job):
    assert load("infra/kuberay/raycronjob.yaml")["spec"]["jobTemplate"] == ray_job
