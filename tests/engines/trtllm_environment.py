"""A Python environment that has a stand-in for TensorRT-LLM, and none of our packages."""

import shutil
import venv
from pathlib import Path


def write_environment(folder, version="1.2.1"):
    """Returns its `bin` folder."""
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    (commands := packages / "tensorrt_llm" / "commands").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("stand_ins") / "trtllm_build.py", commands / "build.py")
    (info := packages / f"tensorrt_llm-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: tensorrt_llm\nVersion: {version}\n")
    (folder / "bin" / "trtllm-build").write_text(f"#!{folder}/bin/python\n")
    (folder / "bin" / "trtllm-build").chmod(0o755)
    return folder / "bin"
