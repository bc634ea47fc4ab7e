"""How much room this machine has for a rank: in its memory, and for what the rank offloads."""

from __future__ import annotations

import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

OFFLOAD_SHARE = 0.75
"""Of the host's memory. The rest is for the processes, their data loaders and the system."""
OWN_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def host_memory(processes: int = 1) -> int:
    """One process's part of it. Under torchrun, that says how many there are."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *_cgroup_limits()]) // _on_this_machine(processes)


def room_to_offload(device: torch.device, ranks: int) -> float:
    """For each rank. A disk's free space is rounded down to a power of two, so that it seldom changes a plan."""
    if device.type == "cuda":
        return int(OFFLOAD_SHARE * host_memory(ranks))
    try:
        free = shutil.disk_usage(tempfile.gettempdir()).free
    except OSError:  # a rank that offloads will name the fault
        return math.inf
    return 2 ** (max(free // _on_this_machine(ranks), 1).bit_length() - 1)


def _on_this_machine(processes: int) -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", processes))


def _cgroup_limits() -> Iterator[int]:
    """Those of a container or a scheduler's job: of this process's control group, and of each one around it."""
    try:
        lines = OWN_CGROUPS.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers:  # version 2
            root, name = CGROUP_ROOT, "memory.max"
        elif "memory" in controllers.split(","):
            root, name = CGROUP_ROOT / "memory", "memory.limit_in_bytes"
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # "max" is no limit, and a container sees only some of the groups
                yield int((root / group / name).read_text())
