"""What is assumed of this machine when no hardware is given. Measurements correct the rates and the links."""

from __future__ import annotations

from dataclasses import replace

import torch

from pipecompile.costs.host import host_memory, room_to_offload
from pipecompile.ir.costs import CUDA_CONTEXT_BYTES, NCCL_PEER_BYTES, Hardware

USABLE_SHARE = 0.95
"""Of a device's memory. The rest is for fragmentation, kernels' scratch space and the script's own process."""

NOMINAL = {
    "cpu": Hardware(
        link_latency=1e-3,  # the thread that receives has to wait for a core
        link_bandwidth=1e9,
        link_load=1.0,  # the same cores do the copying
        jitter=0.15,  # a core's speed follows what its neighbours do
        speed=0.92,  # a step goes at the pace of the core that is slower at the time, and runs Python between calls
        network_latency=1e-3,
        network_bandwidth=1e9,
        host_bandwidth=1.5e9,
        host_load=1.0,
        task_overhead=3e-5,
        message_overhead=2.5e-4,
        flops=5e10,
        float32_flops=5e10,
        memory_bandwidth=1e10,
    ),
    "cuda": Hardware(
        link_latency=2e-5,
        link_bandwidth=2e10,
        network_latency=5e-5,
        network_bandwidth=5e9,
        host_bandwidth=2.5e10,  # pinned copies over 16 lanes of PCIe 4; PCIe 5 has twice that
        context_memory=CUDA_CONTEXT_BYTES,
        connection_memory=NCCL_PEER_BYTES,
        task_overhead=5e-5,
        message_overhead=5e-5,
        flops=1e14,
        float32_flops=2e13,
        memory_bandwidth=1e12,
    ),
}


def this_machine(device: torch.device, ranks: int) -> Hardware:
    """The nominal figures, with this machine's memory. CPU ranks share that."""
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else host_memory(ranks)
    return replace(NOMINAL[device.type], memory=int(USABLE_SHARE * memory), host_memory=room_to_offload(device, ranks))
