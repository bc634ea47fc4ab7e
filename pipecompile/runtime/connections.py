"""Open the connections between ranks before a step needs them.

NCCL allocates a direction's buffers at its first message, outside PyTorch's allocator. In a step that would be near the
peak of memory, and a failure there ends the ranks.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from pipecompile.runtime.buckets import Part
from pipecompile.runtime.rank import OutOfStepError, Rank


def open_connections(rank: Rank, pairs: Sequence[tuple[int, int]], groups: Sequence[range] = ()) -> None:
    """Both directions of each pair, and each group's ring. Every rank is given the same lists, and so the same order.

    One byte is enough: at a direction's first message NCCL connects all its channels, whatever the size.
    """
    mine = [pair for pair in pairs if rank.index in pair]
    my_groups = [group for group in groups if rank.index in group]
    if not mine and not my_groups:
        return
    device, transport = rank.state.device, rank.transport
    try:
        if device.type == "cuda":
            torch.cuda.empty_cache()  # after earlier steps the allocator may hold all that is free
        token = torch.zeros(1, dtype=torch.uint8, device=device)
        for first, second in mine:
            for source, target in ((first, second), (second, first)):
                wait = transport.send(token, target) if rank.index == source else transport.recv(token, source)
                wait()
        for group in my_groups:
            transport.reduce([Part(token, 0)], group)()
            transport.broadcast([Part(token, 0)], group)()
    except Exception as error:
        raise OutOfStepError from error
