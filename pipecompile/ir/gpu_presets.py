"""The GPUs that `hardware=` knows by name. To add one, add a row to `PRESETS`, under a name in lower case.

`Hardware.preset`, the command line, the report and the tests all read that table. A preset assumes machines of eight
GPUs and the same latencies for all. docs/costs.md says which figures are fitted, derived or assumed, and from what.
`python -m benchmarks.measured --fit` prints the fitted ones.
"""

from typing import NamedTuple

LAUNCH_SECONDS = 12e-6
"""The host's time for one kernel, from Python."""


class GpuPreset(NamedTuple):
    """Figures that a training run sustains, in TFLOP/s and GB/s. `Hardware` explains them."""

    gibibytes: float
    """What the card shows to PyTorch, less about 1% for fragmentation and workspaces."""
    peak: float
    """The data sheet's dense rate on 16-bit floats."""
    products: float
    """Of matrix products on 16-bit floats."""
    float32: float
    attention: float
    ramp: float
    memory: float
    exposed: float
    latency: float
    """Of a kernel, in microseconds."""
    link: float
    """To another GPU of the machine, each way. Without NVLink, over PCIe."""
    collective: float
    network: float
    """To a GPU of another machine."""
    host: float
    gpus_per_switch: int
    """How many share a PCIe switch, and so their path to the host."""
    host_gibibytes: float
    """What a usual machine can spare of its memory, for each GPU."""


# fmt: off
PRESETS = {
    #                                 ---- TFLOP/s -----                           ------- GB/s -------
    #                      GiB   peak  prod. fp32 attn  ramp memory exp.  lat. link coll. net  host switch host GiB
    "v100":      GpuPreset(31,   125,  90,   14,  35,   200, 750,   0.85, 5.0, 40,  120,  10,  12,  2,     40),
    "a100-40gb": GpuPreset(39,   312,  245,  18,  190,  200, 1200,  0.85, 5.0, 160, 200,  20,  25,  2,     90),
    "a100":      GpuPreset(78,   312,  260,  18,  200,  200, 1500,  0.85, 5.0, 160, 200,  20,  25,  2,     100),
    "h100-pcie": GpuPreset(78,   756,  400,  35,  220,  220, 1600,  0.30, 3.0, 40,  20,   12,  51,  2,     100),
    "h100":      GpuPreset(78,   989,  600,  50,  340,  220, 2600,  0.30, 3.0, 270, 320,  40,  51,  1,     200),
    "h200":      GpuPreset(139,  989,  600,  50,  340,  220, 3600,  0.37, 3.0, 285, 325,  40,  55,  1,     200),
    "b200":      GpuPreset(177,  2250, 1200, 60,  1200, 500, 6000,  0.42, 2.6, 320, 590,  45,  55,  1,     200),
    "l40s":      GpuPreset(44,   362,  200,  45,  180,  250, 680,   0.05, 1.5, 22,  5,    5,   25,  2,     100),
    "l4":        GpuPreset(21.5, 121,  65,   13,  55,   250, 235,   0.05, 3.0, 12,  5,    1.5, 25,  2,     40),
    "a10g":      GpuPreset(21.5, 70,   63,   20,  55,   200, 470,   0.30, 4.0, 12,  5,    1.5, 25,  2,     60),
    "rtx3090":   GpuPreset(23,   71,   70,   23,  60,   200, 740,   0.30, 4.0, 12,  5,    1.2, 25,  2,     24),
    "rtx4090":   GpuPreset(23,   165,  160,  52,  145,  250, 790,   0.05, 2.0, 12,  5,    1.2, 25,  2,     48),
    "rtx5090":   GpuPreset(31,   210,  215,  65,  190,  250, 1400,  0.05, 2.0, 28,  28,   1.2, 51,  2,     48),
    "mi300x":    GpuPreset(190,  1307, 560,  90,  280,  250, 3800,  0.30, 4.0, 48,  300,  40,  51,  1,     200),
}
# fmt: on
ALIASES = {"a100-80gb": "a100", "h100-sxm": "h100"}
