"""The manual against the product: its commands parse, and its links and schemas hold."""

import json
import re
import shlex
from pathlib import Path

import pytest

from shardwright.jobs.cli import parse
from shardwright.jobs.commands.schema import schema
from shardwright.jobs.fleet.spec import parse_spec
from shardwright.options import Options

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


COMMANDS = [
    command
    for page in PAGES
    for block in blocks(page, "sh")
    for command in re.findall(
        r"(?:^|[ /])shardwright ([a-z]+\b.*)", block.replace("\\\n", ""), re.M
    )
]


@pytest.mark.parametrize("command", COMMANDS)
def test_the_command_parses(command):
    arguments = shlex.split(re.split(r" [|>&]", command)[0], comments=True)
    assert parse(arguments)[0].__name__ == arguments[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_benchmarks_exist(page):
    text = page.read_text()
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for module in re.findall(r"-m benchmarks\.(\w+)", text):
        assert (ROOT / "benchmarks" / f"{module}.py").exists(), module


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()
    ] == []


def test_every_option_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    flags = (f"--{name.replace('_', '-')}" for name in Options.model_fields)
    assert [flag for flag in flags if flag not in manual] == []


def test_the_example_spec_is_valid():
    [example] = blocks(ROOT / "docs" / "jobs.md", "yaml")
    assert [job.gpu for job in parse_spec(example.encode(), {})] == ["L40S", "H100", "L4"]


@pytest.mark.parametrize("name", ["manifest", "spec"])
def test_the_published_schema_is_current(name, capsys):
    schema(name)
    published = json.loads((ROOT / "docs" / "schemas" / f"{name}.json").read_text())
    assert json.loads(capsys.readouterr().out) == published, f"run `shardwright schema {name}`"
