"""What the part `nccl` runs on two ranks: the memory of a connection, and a product's time beside a posted receive."""

import os
import statistics
import sys
import time

import torch
import torch.distributed as dist

from benchmarks.jobs import note
from pipecompile.runtime.transport import DistributedTransport

MIB = 2**20
MESSAGE_BYTES = 64 * MIB


def used_memory(device):
    """Outside PyTorch's allocator, by all processes on the device."""
    if device.type != "cuda":
        return 0
    free, total = torch.cuda.mem_get_info(device)
    return total - free - torch.cuda.memory_reserved(device)


def product_seconds(left, right, result):
    """It waits for its own stream only, since a wait for the device would include the receive."""
    times = []
    for _ in range(7):
        start = time.perf_counter()
        for _ in range(10):
            torch.mm(left, right, out=result)
        if left.is_cuda:
            torch.cuda.current_stream().synchronize()
        times.append((time.perf_counter() - start) / 10)
    return statistics.median(times)


def main(folder, kind):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if kind == "cuda" else torch.device("cpu")
    if kind == "cuda":
        torch.cuda.set_device(device)
    ranks_on_device = 2 if os.environ["LOCAL_WORLD_SIZE"] == "1" else 1
    transport = DistributedTransport(dist.FileStore(f"{folder}/store", 2), rank, 2, device, 60)
    message = torch.zeros(MESSAGE_BYTES, dtype=torch.uint8, device=device)
    size = 8192 if kind == "cuda" else 64
    operands = [torch.randn(size, size, dtype=torch.bfloat16, device=device) for _ in range(3)]

    def post(source):
        return transport.send(message, 1 - rank) if rank == source else transport.recv(message, source)

    def settle():
        if kind == "cuda":
            torch.cuda.synchronize()
        dist.barrier()

    settle()
    before = used_memory(device)
    settle()
    for source in (0, 1):
        post(source)()
    settle()
    figures = {
        "ranks_on_device": ranks_on_device,
        "mib_per_rank": (used_memory(device) - before) / ranks_on_device / MIB,
    }

    if rank == 0:
        product_seconds(*operands)  # the clock rate settles
        alone = product_seconds(*operands)
        wait = post(source=1)
        beside = product_seconds(*operands)
        figures |= {"product_ms": 1e3 * alone, "beside_a_receive_ms": 1e3 * beside, "ratio": beside / alone}
    dist.barrier()  # only now does rank 1 send
    if rank == 1:
        wait = post(source=1)
    wait()
    settle()

    start = time.perf_counter()
    for _ in range(4):
        post(source=1)()
    settle()
    figures["gb_per_second"] = 4 * MESSAGE_BYTES / (time.perf_counter() - start) / 1e9
    if rank == 0:
        note(folder, "connection", figures=figures)
    transport.abort()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
