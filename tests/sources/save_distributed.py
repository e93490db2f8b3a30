"""Saves a safetensors file with `dcp.save` from four ranks: `python -m ... FILE FOLDER`.

Matrices are cut both ways, as under FSDP with tensor parallelism, and vectors four ways.
"""

import multiprocessing
import os
import sys

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

RANKS = 4


def save(rank, weights, folder):
    rendezvous = f"file://{folder}.rendezvous"
    torch.distributed.init_process_group("gloo", rendezvous, world_size=RANKS, rank=rank)
    mesh = init_device_mesh("cpu", (2, 2))
    model = {
        name: distribute_tensor(tensor, mesh, [Shard(0), Shard(tensor.ndim - 1)])
        for name, tensor in load_file(weights).items()
    }
    moments = {name: {"exp_avg": t * 2, "step": torch.tensor(3.0)} for name, t in model.items()}
    optimizer = {"state": moments, "param_groups": [{"lr": 0.1, "params": list(model)}]}
    dcp.save({"optimizer": optimizer, "model": model, "step": 3}, checkpoint_id=folder)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=save, args=(rank, *sys.argv[1:])) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
