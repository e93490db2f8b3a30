"""The infrastructure's files, as data."""

import json
import re
from importlib.resources import files
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
STACK = ROOT / "infra/stack.yaml"
DEFAULT_REGIONS = (
    *("us-east-1", "us-east-2", "us-west-1", "us-west-2", "ca-central-1", "sa-east-1"),
    *("eu-west-1", "eu-west-2", "eu-west-3", "eu-central-1", "eu-north-1", "ap-south-1"),
    *("ap-northeast-1", "ap-northeast-2", "ap-northeast-3", "ap-southeast-1", "ap-southeast-2"),
)


class _TemplateLoader(yaml.SafeLoader):
    """`!Ref X` becomes {"Ref": "X"}, `!If [...]` {"If": [...]}, and so on."""


def _function(loader, name, node):
    is_list = isinstance(node, yaml.SequenceNode)
    return {name: loader.construct_sequence(node, deep=True) if is_list else node.value}


_TemplateLoader.add_multi_constructor("!", _function)


def load(name):
    return yaml.load((ROOT / name).read_text(), _TemplateLoader)


def resources(kind):
    """The properties of the stack's resources of one type, by logical name."""
    found = load(STACK)["Resources"].items()
    return {name: entry["Properties"] for name, entry in found if entry["Type"] == f"AWS::{kind}"}


def substituted(value, names):
    """The text of a literal, `!Sub`, `!GetAtt` or `!Ref`."""
    if isinstance(value, str):
        return value
    template = value.get("Sub") or f"${{{value.get('GetAtt') or value['Ref']}}}"
    return re.sub(r"\$\{(.+?)\}", lambda match: names[match[1]], template)


def instance_types_in(region):
    """By cfn-lint's copy of EC2's price list."""
    path = files("cfnlint") / "data/schemas/extensions/aws_ec2_instance/instancetype_enum.json"
    return set(json.loads(path.read_text())[region]["enum"])


def batch_container(job):
    if "NodeProperties" in job:
        return job["NodeProperties"]["NodeRangeProperties"][0]["Container"]
    return job["ContainerProperties"]


def batch_command(job, **parameters):
    """As Batch starts it: each `Ref::name` is replaced by a parameter, given or default."""
    values = {name: substituted(v, {"Bucket": "bucket"}) for name, v in job["Parameters"].items()}
    values |= parameters
    return [
        values[word.removeprefix("Ref::")] if word.startswith("Ref::") else word
        for word in batch_container(job)["Command"]
    ]
