"""Processes that form groups on loopback, and run the functions that a test hands them."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

import seqkern as sk

# Importing PyTorch takes seconds, so every rank is forked from one server that has done it.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["pytest", "seqkern.distributed", "seqkern._torch.attention"])
PATIENCE = 90  # Seconds, after which a test that hangs fails.

_groups = {}


def _join(store, rank, size, backend, timeout):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket", NCCL_RAS_ENABLE="0")
    torch.set_num_threads(1)
    sk.set_num_threads(1)
    dist.init_process_group(backend, store=dist.FileStore(store, size), rank=rank, world_size=size)
    dist.barrier()  # From here on the ranks are in step, and a short timeout is enough.
    # Each group takes the last processes, so that a rank in it differs from the rank in the world.
    for count in range(1, size + 1):
        _groups[count] = dist.new_group(range(size - count, size), timedelta(seconds=timeout))


def _call(function, size, arguments, keywords):
    return function(_groups[size], *arguments, **keywords)


class Ranks:
    def __init__(self, folder, size, backend="gloo", timeout=PATIENCE):
        self.processes = [ProcessPoolExecutor(1, CONTEXT) for _ in range(size)]
        store = str(folder / "store")
        joins = [each.submit(_join, store, rank, size, backend, timeout) for rank, each in enumerate(self.processes)]
        for join in joins:
            join.result(PATIENCE)
        self.pids = [each.submit(os.getpid).result() for each in self.processes]

    def start(self, size, function, *arguments, **keywords):
        """Starts function(group, ...) on each rank of the group of this size, and gives their futures."""
        return [each.submit(_call, function, size, arguments, keywords) for each in self.processes[-size:]]

    def run(self, size, function, *arguments, **keywords):
        return [future.result(PATIENCE) for future in self.start(size, function, *arguments, **keywords)]

    def errors(self, size, function, *arguments, **keywords):
        return [future.exception(PATIENCE) for future in self.start(size, function, *arguments, **keywords)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for child in multiprocessing.active_children():
            if child.pid in self.pids:
                child.kill()
        for each in self.processes:
            each.shutdown(cancel_futures=True)
