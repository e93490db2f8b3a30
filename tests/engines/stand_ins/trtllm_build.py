"""Stands for `tensorrt_llm.commands.build`. An engine is the JSON of what its build was given."""

import argparse
import ctypes
import json
import os
import signal
import sys
import zlib
from pathlib import Path

SIZES = ("batch_size", "input_len", "seq_len", "num_tokens", "encoder_input_len", "lora_rank")


def parse_arguments():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in ("checkpoint_dir", "output_dir", "input_timing_cache", "output_timing_cache"):
        parser.add_argument(f"--{name}", required=True)
    for name in (*SIZES, "prompt_embedding_table_size"):
        parser.add_argument(f"--max_{name}", type=int)
    parser.add_argument("--paged_kv_cache", choices=["enable", "disable"])
    parser.add_argument("--lora_plugin", choices=["auto"])
    parser.add_argument("--lora_target_modules", nargs="+")
    return parser


def build_and_save(rank, gpu_id, config, options):
    weights = Path(options.checkpoint_dir, f"rank{rank}.safetensors").read_bytes()
    cache, out = Path(options.input_timing_cache), Path(options.output_dir)
    given = {
        "argv": sys.argv[1:],
        "crc32": zlib.crc32(weights),
        "files": sorted(os.listdir(options.checkpoint_dir)),
        "timings": cache.read_text() if cache.exists() else None,
    }
    out.mkdir()
    (out / f"rank{rank}.engine").write_text(json.dumps(vars(options) | given))
    Path(options.output_timing_cache).write_text(f"timed by {rank}")
    if rank == 0:
        (out / "config.json").write_text(json.dumps({"pretrained_config": config}))
    print(f"[TRT-LLM] built rank {rank}")
    return True


def main():
    options = parse_arguments().parse_args()
    match os.environ.get("STAND_IN_FAULT"):
        case "raise":
            raise RuntimeError(f"no tactic, with {os.environ['HF_TOKEN']}")
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "idle":
            return
        case "hang":
            print(os.getpid())
            ctypes.PyDLL(None).sleep(100)  # This holds the GIL.
    config = json.loads(Path(options.checkpoint_dir, "config.json").read_text())
    for rank in range(config["mapping"]["world_size"]):
        assert build_and_save(rank, 0, config, options)
