"""infra/stack.yaml and infra/Dockerfile, as far as they can be checked without AWS or Docker."""

import json
import re
import subprocess
import sys

import botocore.session
from botocore.validate import validate_parameters

from tests.infra.files import (
    DEFAULT_REGIONS,
    ROOT,
    STACK,
    batch_container,
    instance_types_in,
    load,
    resources,
    substituted,
)

OFFLINE_CFN_LINT = """
import sys
from cfnlint.runner import main

def refuse(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo"), arguments

sys.addaudithook(refuse)
main()
"""


def test_cfn_lint_finds_nothing_and_contacts_nothing():
    command = [sys.executable, "-c", OFFLINE_CFN_LINT, "--include-checks", "I", "--", STACK]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_the_schedule_submits_a_job_that_exists_and_that_its_role_allows():
    target = resources("Scheduler::Schedule")["Schedule"]["Target"]
    model = botocore.session.get_session().get_service_model("batch")
    role = resources("IAM::Role")["ScheduleRole"]
    (allowed,) = role["Policies"][0]["PolicyDocument"]["Statement"]
    names = {
        "AWS::StackName": "s",
        "AWS::Partition": "p",
        "AWS::Region": "r",
        "AWS::AccountId": "a",
    }
    queues = [queue["JobQueueName"] for queue in resources("Batch::JobQueue").values()]
    jobs = [job["JobDefinitionName"] for job in resources("Batch::JobDefinition").values()]
    for choice in load(STACK)["Parameters"]["NightlyJob"]["AllowedValues"]:
        names["NightlyJob"] = choice
        # Scheduler spells the API's members with capitals.
        stated = json.loads(substituted(target["Input"], names))
        request = {key[0].lower() + key[1:]: value for key, value in stated.items()}
        validate_parameters(request, model.operation_model("SubmitJob").input_shape)
        assert request["jobQueue"] in [substituted(name, names) for name in queues]
        assert request["jobDefinition"] in [substituted(name, names) for name in jobs]
        assert {substituted(arn, names) for arn in allowed["Resource"]} >= {
            f"arn:p:batch:r:a:job-queue/{request['jobQueue']}",
            f"arn:p:batch:r:a:job-definition/{request['jobDefinition']}",
        }


def test_a_failure_in_any_queue_raises_the_alarm():
    watched = resources("Events::Rule")["JobFailed"]["EventPattern"]["detail"]["jobQueue"]
    condition, with_gpu, without = watched["If"]
    queues = resources("Batch::JobQueue").keys()
    always = {
        name for name in queues if load(STACK)["Resources"][name].get("Condition") != condition
    }
    assert {queue["Ref"] for queue in with_gpu} == queues
    assert {queue["Ref"] for queue in without} == always


def test_the_defaults_name_only_instance_types_that_every_region_has():
    stack, asked = load(STACK), set()
    defaults = {name: parameter.get("Default") for name, parameter in stack["Parameters"].items()}
    assert stack["Conditions"]["HasGpu"] == {"Not": [{"Equals": [{"Ref": "GpuInstanceType"}, ""]}]}
    assert defaults["GpuInstanceType"] == ""
    for name, compute in resources("Batch::ComputeEnvironment").items():
        if stack["Resources"][name].get("Condition") != "HasGpu":
            types = compute["ComputeResources"]["InstanceTypes"]
            for entry in types if isinstance(types, list) else [types]:
                asked |= set(substituted(entry, defaults).split(","))
    assert len(asked) > 3
    for region in DEFAULT_REGIONS:
        offered = instance_types_in(region)
        assert asked <= offered | {name.partition(".")[0] for name in offered}, region


def test_no_port_can_be_opened_to_the_world():
    assert all("SecurityGroupIngress" not in g for g in resources("EC2::SecurityGroup").values())
    for rule in resources("EC2::SecurityGroupIngress").values():
        (source,) = (v for key, v in rule.items() if key.startswith(("Cidr", "Source")))
        assert source in ({"Ref": "Nodes"}, {"Ref": "OperatorCidr"})
    allowed = re.compile(load(STACK)["Parameters"]["OperatorCidr"]["AllowedPattern"])
    assert allowed.fullmatch("203.0.113.7/32")
    assert not any(map(allowed.fullmatch, ["0.0.0.0/0", "128.0.0.0/1", "::/0"]))


def test_the_image_holds_the_package_and_what_batch_starts():
    dockerfile = (ROOT / "infra/Dockerfile").read_text()
    context = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert all((ROOT / name).exists() for name in context)
    linked = [path.resolve().name for path in (ROOT / "shardwright").iterdir() if path.is_symlink()]
    script = batch_container(resources("Batch::JobDefinition")["MultinodeJob"])["Command"][1]
    (copied,) = re.findall(rf"^COPY (\S+) {script}$", dockerfile, re.MULTILINE)
    assert {"pyproject.toml", "shardwright", *linked, copied} <= set(context)


def test_the_image_has_the_tested_versions_and_a_compiler():
    dockerfile = (ROOT / "infra/Dockerfile").read_text().replace("\\\n", "")
    source, target = re.search(r"--mount=source=(\S+),target=(\S+)", dockerfile).groups()
    assert f"!{source}\n" in (ROOT / ".dockerignore").read_text()
    assert re.search(rf"pip install .*--constraint {target} ", dockerfile)
    assert {"gcc", "libc6-dev"} <= set(re.search(r"apt-get install (.*)", dockerfile)[1].split())
    version = load("infra/kuberay/rayjob.yaml")["spec"]["rayClusterSpec"]["rayVersion"]
    assert f"\nray=={version}\n" in (ROOT / source).read_text()
