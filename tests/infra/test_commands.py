"""Every Shardwright command line in the infrastructure and its manual, against the real parser."""

import re
import shlex

import pytest

from shardwright.jobs.cli import parse
from shardwright.jobs.fleet.spec import parse_spec
from tests.infra.files import ROOT, batch_command, load, resources

MANUAL = (ROOT / "docs/operations.md").read_text().replace("\\\n", "")
COMMANDS = [
    *(batch_command(job) for job in resources("Batch::JobDefinition").values()),
    *(load("infra/kuberay/rayjob.yaml")["spec"]["entrypoint"].split(),),
    *map(
        shlex.split,
        re.findall(r"^ +(python batch.*)", (ROOT / "infra/batch_node.py").read_text(), re.M),
    ),
    *map(shlex.split, re.findall(r"^(?:.* -m )?(shardwright .*)", MANUAL, re.MULTILINE)),
    *(words.split(",") for words in re.findall(r"command=\[(.*?)\]", MANUAL)),
]


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_the_command_parses(words):
    arguments = words[words.index("shardwright") + 1 :]
    command, _ = parse(arguments)
    assert command.__name__ == arguments[0]


def test_the_manuals_matrix_is_valid(tmp_path):
    (spec,) = re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)
    for name in ("chat", "code"):
        (tmp_path / "models" / name).mkdir(parents=True)
        (tmp_path / "models" / name / "config.json").write_text("{}")
    jobs = parse_spec(spec.replace("s3://REPLACE_BUCKET", str(tmp_path)).encode(), {})
    assert len(jobs) == 4
    assert jobs[0].dest == f"{tmp_path}/artifacts/staging/chat/int8"


def test_the_manuals_spec_is_valid_and_stays_within_the_roles_prefixes():
    (spec,) = re.findall(r"<<EOF\n(.*?)\nEOF", MANUAL, re.DOTALL)
    for job in parse_spec(spec.replace("$BUCKET", "bucket").encode(), {}):
        assert job.source.startswith(("hf://", "s3://bucket/models/"))
        assert job.dest.startswith("s3://bucket/artifacts/")
