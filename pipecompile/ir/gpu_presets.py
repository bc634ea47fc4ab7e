"""The GPUs that `hardware=` knows by name. To add one, add a row to `PRESETS`, under a name in lower case.

`Hardware.preset`, the command line, the report and the tests all read that table. A preset assumes machines of eight
GPUs and the same latencies for all. docs/costs.md says which figures are fitted, derived or assumed, and from what.
`python -m benchmarks.measured` prints the fitted ones.
"""

from typing import NamedTuple

LAUNCH_SECONDS = 12e-6
"""The host's time for one kernel, from Python."""


class GpuPreset(NamedTuple):
    """Figures that a training run sustains, in TFLOP/s and GB/s. `Hardware` explains them."""

    gibibytes: float
    """What the card shows to PyTorch, less 1 or 2% for fragmentation and workspaces."""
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
    "v100":      GpuPreset(31,   125,  80,   14,  35,   200, 640,   0.82, 5.1, 40,  120,  10,  12,  2,     40),
    "a100-40gb": GpuPreset(39,   312,  210,  18,  190,  81,  1070,  0.82, 5.1, 160, 200,  20,  25,  2,     90),
    "a100":      GpuPreset(78,   312,  228,  18,  203,  81,  1400,  0.82, 5.1, 160, 200,  20,  25,  2,     100),
    "h100-pcie": GpuPreset(78,   756,  345,  35,  200,  193, 1420,  0.39, 2.9, 40,  20,   12,  51,  2,     100),
    "h100":      GpuPreset(78,   989,  565,  50,  329,  193, 2490,  0.39, 2.9, 270, 320,  40,  51,  1,     200),
    "h200":      GpuPreset(139,  989,  565,  50,  329,  193, 3410,  0.47, 3.0, 285, 325,  40,  55,  1,     200),
    "b200":      GpuPreset(177,  2250, 1120, 60,  1140, 482, 5690,  0.51, 2.6, 320, 590,  45,  55,  1,     200),
    "l40s":      GpuPreset(44,   362,  170,  45,  194,  364, 617,   0.04, 1.5, 22,  5,    5,   25,  2,     100),
    "l4":        GpuPreset(21.5, 121,  58,   13,  55,   250, 215,   0.04, 3.0, 12,  5,    1.5, 25,  2,     40),
    "a10g":      GpuPreset(21.5, 70,   63,   20,  55,   200, 425,   0.30, 4.0, 12,  5,    1.5, 25,  2,     60),
    "rtx3090":   GpuPreset(23,   71,   70,   23,  60,   200, 665,   0.30, 4.0, 12,  5,    1.2, 25,  2,     24),
    "rtx4090":   GpuPreset(23,   165,  160,  52,  145,  250, 715,   0.04, 2.0, 12,  5,    1.2, 25,  2,     48),
    "rtx5090":   GpuPreset(31,   210,  215,  65,  190,  250, 1270,  0.04, 2.0, 28,  28,   1.2, 51,  2,     48),
    "mi300x":    GpuPreset(190,  1307, 535,  90,  280,  250, 3760,  0.39, 4.0, 48,  300,  40,  51,  1,     200),
}
# fmt: on
ALIASES = {"a100-80gb": "a100", "h100-sxm": "h100"}
WITHOUT_BFLOAT16 = ("v100",)
"""Their 16-bit rates are those of float16 alone."""
