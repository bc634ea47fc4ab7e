"""A fake H100 for the CUDA build of PyTorch, on a machine without a GPU. See docs/testing.md.

runtime.cpp   takes the place of the CUDA runtime, so PyTorch makes real CUDA tensors, in the host's memory
kernels.py    runs every CUDA operator with the CPU's kernel, on that same memory
stand_ins.py  the operators that the CPU lacks or does differently
attention.py  the fused attention kernels, with what they demand of their operands
packed_attention.py  their entries for packed sequences, windows and masks aligned at the end
recurrent.py  the fused cells, which also serve in place of cuDNN's recurrent layers
quantization.py  the kernels of bitsandbytes. Call its `register()` before they are needed.

All above the kernels is PyTorch's own: the choice of kernels, autocast, the caching allocator, the generator.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path


def install():
    """Give this process the fake GPU. The dynamic linker binds CUDA's functions when torch is imported."""
    if "torch" in sys.modules:
        raise RuntimeError("the fake GPU must be installed before torch is imported")
    with tempfile.TemporaryDirectory() as folder:
        ctypes.CDLL(build_runtime(Path(folder)), mode=os.RTLD_GLOBAL)

    from tests.fake_cuda import kernels

    kernels.register()


def build_runtime(folder):
    """The headers come with torch's dependencies: the runtime's own, and Triton's for the few that those include."""
    packages = Path(find_spec("torch").origin).parent.parent
    header = next(packages.glob("nvidia/*/include/driver_types.h"), None)
    if header is None:
        raise RuntimeError("the fake GPU needs the CUDA build of torch, which `pip install torch` gives on Linux")
    library = folder / "libcuda.so.1"
    includes = [f"-I{header.parent}", f"-I{packages / 'triton/backends/nvidia/include'}"]
    source = Path(__file__).with_name("runtime.cpp")
    subprocess.run(
        ["g++", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", *includes, source, "-o", library], check=True
    )
    return library
