"""What the part `nccl` runs on two ranks: a connection's memory, and a product's time beside a transfer that waits."""

import itertools
import os
import statistics
import sys
import time

import torch
import torch.distributed as dist

from pipecompile.runtime.transport import DistributedTransport
from tests.support.jobs import note

MIB = 2**20
MESSAGE_BYTES = 32 * MIB
"""The activations of 4,096 tokens at a width of 4,096, in bfloat16."""


class Pair:
    """One of the two ranks."""

    def __init__(self, folder, kind):
        self.rank = int(os.environ["RANK"])
        self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if kind == "cuda" else torch.device("cpu")
        self.shares_device = os.environ["LOCAL_WORLD_SIZE"] == "1"
        self.store, self.meetings = dist.FileStore(f"{folder}/store", 2), itertools.count()
        self.transport = DistributedTransport(self.store, self.rank, 2, self.device, 60, "127.0.0.1")

    def post(self, message, source):
        if self.rank == source:
            return self.transport.send(message, 1 - source)
        return self.transport.recv(message, source)

    def finish_work(self):
        """Of this stream only, since a wait for the device would include a posted transfer."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def meet(self):
        self.finish_work()
        meeting = next(self.meetings)
        self.store.set(f"meeting {meeting}, rank {self.rank}", "here")
        self.store.wait([f"meeting {meeting}, rank {1 - self.rank}"])

    def used_mib(self):
        """Outside PyTorch's allocator, for each rank. Only differences mean anything."""
        if self.device.type != "cuda":
            return 0.0
        self.meet()
        free, total = torch.cuda.mem_get_info(self.device)
        self.meet()
        ranks = 2 if self.shares_device else 1
        return ((total - free) / ranks - torch.cuda.memory_reserved(self.device)) / MIB


def connection_memory(pair, message):
    """After one byte each way, as `open_connections` sends, large messages should need nothing more."""
    levels = [pair.used_mib()]
    for sent in (message[:1], message):
        for source in (0, 1):
            pair.post(sent, source)()
        levels.append(pair.used_mib())
    return {"opening_mib": levels[1] - levels[0], "later_mib": levels[2] - levels[1]}


def product_seconds(pair, left, right, result):
    times = []
    for _ in range(7):
        start = time.perf_counter()
        for _ in range(10):
            torch.mm(left, right, out=result)
        pair.finish_work()
        times.append((time.perf_counter() - start) / 10)
    return statistics.median(times)


def slowdowns(pair, message):
    """Rank 0 multiplies. Rank 1 rests, and posts its half of the transfer only afterwards."""
    size = 8192 if pair.device.type == "cuda" else 64
    operands = [torch.randn(size, size, dtype=torch.bfloat16, device=pair.device) for _ in range(3)]
    figures = {}
    pair.meet()
    if pair.rank == 0:
        product_seconds(pair, *operands)  # the clock rate settles
        alone = product_seconds(pair, *operands)
        figures["product_ms"] = 1e3 * alone
    for name, source in (("ratio_beside_a_receive", 1), ("ratio_beside_a_send", 0)):
        if pair.rank == 0:
            wait = pair.post(message, source)
            figures[name] = product_seconds(pair, *operands) / alone
        pair.meet()
        if pair.rank == 1:
            wait = pair.post(message, source)
        wait()
        pair.meet()
    return figures


def bandwidth(pair, message, count=8):
    pair.post(message, source=1)()  # so that both ends start together
    pair.finish_work()
    start = time.perf_counter()
    for _ in range(count):
        pair.post(message, source=1)()
    pair.finish_work()
    return {"gb_per_second": count * message.nbytes / (time.perf_counter() - start) / 1e9}


def main(folder, kind):
    pair = Pair(folder, kind)
    message = torch.zeros(MESSAGE_BYTES, dtype=torch.uint8, device=pair.device)
    figures = {"shared_device": pair.shares_device}
    for measure in (connection_memory, slowdowns, bandwidth):
        figures |= measure(pair, message)
    pair.meet()
    if pair.rank == 0:
        note(folder, "connection", figures=figures)
    pair.transport.abort()


if __name__ == "__main__":
    main(*sys.argv[1:])
