"""Time a rank's links: to its neighbours through the transport, and to the host by the copies that offload makes."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pipecompile.errors import PipeCompileError
from pipecompile.runtime.copy_streams import BLOCK_BYTES, open_copy_stream
from pipecompile.runtime.rank import OutOfStepError, Rank

MOST_BYTES = {"cpu": 2**24, "cuda": BLOCK_BYTES}
LEAST_BYTES, GROWTH = 2**16, 4
ENOUGH_SECONDS = 0.005
"""Messages grow until one takes this long, and well over the latency. So a slow link is quick to measure too."""
REPEATS, SMALL_ROUND_TRIPS = 3, 4


class LinkTiming(NamedTuple):
    latency: float
    bandwidth: float | None
    """None if one end had no memory for a message."""


class RankTimings(NamedTuple):
    host_bandwidth: float | None
    to_next: LinkTiming | None
    """To the rank after this one, if that was asked for."""


def time_links(rank: Rank, firsts: Sequence[int]) -> RankTimings:
    """Each rank in `firsts` times its link to the next rank. All are given the same list, and go by its order."""
    device = rank.state.device
    host_bandwidth, to_next = _host_bandwidth(device), None
    try:
        for first in firsts:
            if rank.index == first:
                to_next = _time_link(rank, first + 1)
            elif rank.index == first + 1:
                _time_link(rank, first)
    except Exception as error:
        raise OutOfStepError from error
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return RankTimings(host_bandwidth, to_next)


def _host_bandwidth(device: torch.device) -> float | None:
    """All ranks copy at once, as they do in a step. None if there is no room on the device or on the host."""
    if (buffer := _buffer(MOST_BYTES[device.type], device)) is None:
        return None
    try:
        stream = open_copy_stream(device)

        def there_and_back() -> None:
            stream.write([(0, buffer)])()
            stream.read([(0, buffer)])()

        there_and_back()  # the first copy takes the host's memory
        return 2 * len(buffer) / statistics.median(_seconds(there_and_back, device))
    except (PipeCompileError, RuntimeError):
        return None


def _time_link(rank: Rank, peer: int) -> LinkTiming:
    """Both ends run this, and before each size they agree whether to go on."""
    device = rank.state.device

    def one_way(message: Tensor, round_trips: int = 1) -> float:
        return min(_seconds(partial(_bounce, rank, peer, message, round_trips), device)) / (2 * round_trips)

    token = torch.zeros(1, dtype=torch.uint8, device=device)
    _bounce(rank, peer, token)  # NCCL connects at the first message
    latency = one_way(token, SMALL_ROUND_TRIPS)

    size, bandwidth, on_the_wire = LEAST_BYTES, None, 0.0
    enough = max(ENOUGH_SECONDS, 2 * latency)
    while size <= MOST_BYTES[device.type]:
        message = _buffer(size, device) if on_the_wire < enough else None
        if not _both_agree(rank, peer, message is not None):
            break
        assert message is not None
        seconds = one_way(message)
        on_the_wire = max(seconds - latency, seconds / 2)  # noise in the latency must not make the link seem endless
        size, bandwidth = size * GROWTH, size / on_the_wire
    return LinkTiming(latency, bandwidth)


def _bounce(rank: Rank, peer: int, message: Tensor, round_trips: int = 1) -> None:
    """From the lower rank to the higher one, and back."""
    send, recv = rank.transport.send, rank.transport.recv
    for _ in range(round_trips):
        for post in (send, recv) if rank.index < peer else (recv, send):
            post(message, peer)()


def _both_agree(rank: Rank, peer: int, is_willing: bool) -> bool:
    mine = torch.full([1], is_willing, dtype=torch.uint8, device=rank.state.device)
    theirs = torch.empty_like(mine)
    turns = [(rank.transport.send, mine), (rank.transport.recv, theirs)]
    for post, flag in turns if rank.index < peer else reversed(turns):
        post(flag, peer)()
    return bool(theirs.item()) and is_willing


def _buffer(size: int, device: torch.device) -> Tensor | None:
    try:
        return torch.zeros(size, dtype=torch.uint8, device=device)
    except (RuntimeError, MemoryError):
        return None


def _seconds(action: Callable[[], None], device: torch.device) -> list[float]:
    """Of each repeat. On CUDA a wait only orders the streams, so the clock is read when the device has finished."""

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    times = []
    for _ in range(REPEATS):
        start = now()
        action()
        times.append(now() - start)
    return times
