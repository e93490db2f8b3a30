"""pyproject.toml against what the package imports."""

import ast
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

from tests.infra.files import ROOT
from tests.support.synthetic import write_llama

FOLDERS = "shardwright", "actors", "jobs", "models"
BROUGHT_BY_OTHERS = {
    "nccl": "nccl4py",
    "tensorrt_llm": "NVIDIA's image",
    "triton": "torch",
    "triton_python_backend_utils": "Triton server",
}
NOT_IMPORTED = {"boto3": "for `ray up`", "tensorrt-rtx": "loaded by its name"}


def normal(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def imports():
    """Each imported package, with the file that imports it."""
    for path in (path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((alias.name, path.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module, path.name


def test_what_is_imported_is_declared_and_the_reverse():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = set(map(normal, project["dependencies"]))
    extras = project["optional-dependencies"]
    optional = {normal(entry) for name in extras.keys() - {"dev"} for entry in extras[name]}
    packages = {name.partition(".")[0] for name, _ in imports()}
    packages -= {*sys.stdlib_module_names, *BROUGHT_BY_OTHERS, "shardwright"}
    known = packages_distributions()
    imported = {normal(known.get(package, [package])[0]) for package in packages}
    assert imported - required - optional == set()
    assert required - imported == NOT_IMPORTED.keys()


def test_one_file_imports_rays_private_modules():
    assert {file for name, file in imports() if name.startswith("ray._")} == {"ray_internals.py"}


def test_inputs_on_s3_need_no_s3fs(tmp_path, bucket):
    write_llama(tmp_path, layers=1)
    source = bucket.put_folder(tmp_path, "model")
    bucket.put("fix.json", b'{"max_position_embeddings": 77}')
    script = (
        "import sys; sys.modules.update(s3fs=None, aiobotocore=None, boto3=None);"
        "from shardwright.jobs.cli import main; main()"
    )
    plan = (
        "plan",
        source.replace("s3:", "s3a:"),
        "--config",
        f"{bucket.url}/fix.json",
        "--gpu",
        "L40S",
    )
    subprocess.run([sys.executable, "-c", script, *plan], check=True)
