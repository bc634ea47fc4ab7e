"""The GPUs that `hardware=` knows by name. To add one, add a row to `PRESETS`, under a name in lower case.

`Hardware.preset`, the command line, the report and the tests all read that table. A preset assumes nodes of eight GPUs
and the same latencies for all. For a GPU without NVLink, give PCIe's bandwidth as `link_bandwidth`.
"""

from typing import NamedTuple


class GpuPreset(NamedTuple):
    """Round figures that a training run sustains, which lie below the data sheet's: the H100's 16-bit rate here
    is about 45% of its dense peak. Rates are per second.
    """

    gibibytes: int
    """The usable memory."""
    flops: float
    """On 16-bit floats."""
    float32_flops: float
    memory_bandwidth: float
    link_bandwidth: float
    """To another GPU of the machine, each way."""
    network_bandwidth: float
    """To a GPU of another machine."""
    host_bandwidth: float
    gpus_per_switch: int
    """How many share a PCIe switch, and so their path to the host."""


# fmt: off
PRESETS = {
    #                      GiB  16-bit  32-bit  memory  link   network  host  per switch
    "v100":      GpuPreset(31,  90e12,  14e12,  0.8e12, 40e9,  10e9,    12e9, 2),
    "a100-40gb": GpuPreset(39,  220e12, 18e12,  1.3e12, 200e9, 20e9,    15e9, 2),
    "a100":      GpuPreset(78,  220e12, 18e12,  1.7e12, 200e9, 20e9,    15e9, 2),
    "h100":      GpuPreset(78,  440e12, 50e12,  2.8e12, 300e9, 40e9,    21e9, 1),
    "h200":      GpuPreset(139, 440e12, 50e12,  4.0e12, 300e9, 40e9,    21e9, 1),
}
# fmt: on
