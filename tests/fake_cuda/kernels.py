"""Replace every CUDA kernel by the CPU's, or by a stand-in, which works on the same memory."""

import re
import warnings
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from tests.fake_cuda import attention, packed_attention, recurrent, stand_ins

aten = torch.ops.aten
CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
STAND_INS = stand_ins.KERNELS | attention.KERNELS | packed_attention.KERNELS | recurrent.KERNELS

LAUNCH_NOTHING = {
    *("empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream", "is_pinned", "_efficientzerotensor"),
    *("_local_scalar_dense", "_fused_sdp_choice", "_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"),
}
"""These keep PyTorch's own code, as views do."""
LAUNCH_DIRECTLY = {"copy_", "convolution", "convolution_backward"}
"""These have one function for all devices, which reaches CUDA without another operator."""
TAKE_CPU_TENSORS = {
    *("copy_", "_foreach_copy_", "index", "index_put_", "_index_put_impl_", "_ctc_loss", "_ctc_loss_backward"),
}
"""Any other operator takes only scalars from the CPU."""

DEVICE_ASSERTION = re.compile(r"out of bounds|index out of range|elements of source|between 0 and 1|multinomial")
"""What a CPU kernel raises where CUDA's fails an assertion, which ends the CUDA context."""

failed_assertions = []
"""A program that catches such an error goes on here, but not on a GPU. So conftest.py fails a test that leaves one."""
_library = torch.library.Library("aten", "IMPL")


def register():
    with warnings.catch_warnings(action="ignore"):  # that kernels are overridden
        for operator in cuda_operators():
            _library.impl(operator, Kernel(operator), "CUDA")
    recurrent.bypass_cudnn()


def cuda_operators():
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        if namespace != "aten" or name in LAUNCH_NOTHING:
            continue
        if name in LAUNCH_DIRECTLY or torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA"):
            operator = getattr(getattr(aten, name), overload or "default")
            if not operator.is_view:
                yield operator


class Kernel:
    """What runs when an operator is called on CUDA tensors."""

    def __init__(self, operator):
        self.operator = operator
        self.compute = STAND_INS.get(operator, operator)
        formals, tags = operator._schema.arguments, operator.tags
        self.outputs = {formal.name for formal in formals if formal.is_out}
        self.tensor_places = [at for at, formal in enumerate(formals) if isinstance(formal.type, torch.TensorType)]
        self.takes_numbers = torch._C._should_allow_numbers_as_tensors(operator._opname)
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        self.reads_values = torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags

    def __call__(self, /, *args, **kwargs):
        try:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableAutocast():
                return self.run(args, kwargs)
        except (IndexError, RuntimeError) as error:
            if DEVICE_ASSERTION.search(str(error)):
                failed_assertions.append(f"{self.operator}: {error}")
            error.__traceback__ = None  # a real kernel has no Python frames, so messages name the line that called it
            raise

    def run(self, args, kwargs):
        if self.waits_for_device(args):
            torch.cuda.current_stream().synchronize()  # which torch.cuda.set_sync_debug_mode reports
        call = Call(self.operator)
        args = call.to_host(args if self.takes_numbers else self.with_tensors_for_numbers(args))
        kwargs = {name: call.to_host(value, is_output=name in self.outputs) for name, value in kwargs.items()}
        with cuda_random_numbers(kwargs) if self.is_random else nullcontext():
            results = self.compute(*args, **kwargs)
        return call.to_device(results)

    def waits_for_device(self, args):
        """A blocking copy does, and so does an operator whose result has a shape that depends on values."""
        if self.operator is aten.copy_.default:
            target, source, *non_blocking = args
            return isinstance(source, Tensor) and target.is_cuda != source.is_cuda and not any(non_blocking)
        if self.operator is aten.index.Tensor:
            return any(index is not None and index.dtype == torch.bool for index in args[1])
        return self.reads_values

    def with_tensors_for_numbers(self, args):
        """The 3 of `x % 3` reaches a Python kernel as a number, which few operators take back in place of a tensor."""
        converted = list(args)
        for at in self.tensor_places:
            if at < len(args) and isinstance(args[at], (int, float, complex)):
                tensor = next(each for each in reversed(args) if isinstance(each, Tensor))
                converted[at] = torch.tensor(args[at], dtype=torch.result_type(tensor, args[at]), device=CPU)
        return converted


class Call:
    """Translates one call's arguments to the CPU, and its results back."""

    def __init__(self, operator):
        self.operator = operator
        self.originals = {}
        """By the id of a tensor that the CPU's kernel is given: the one that the caller gave."""

    def to_host(self, value, is_output=False):
        if isinstance(value, (list, tuple)):
            return [self.to_host(item, is_output) for item in value]
        if isinstance(value, torch.device):
            return CPU
        if not isinstance(value, Tensor):
            return value
        if value.is_cuda:
            host = torch.empty(value.shape, dtype=value.dtype) if is_output else host_view(value)
            if is_output and value.numel():
                host.copy_(host_view(value))
        elif value.ndim == 0 or self.operator._opname in TAKE_CPU_TENSORS:
            host = value
        else:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {self.operator} got one on the CPU")
        self.originals[id(host)] = value
        return host

    def to_device(self, result):
        if isinstance(result, (list, tuple)):
            return type(result)([self.to_device(item) for item in result])
        if isinstance(result, stand_ins.OnHost):
            return result.tensor
        if not isinstance(result, Tensor):
            return result
        tensor = self.originals.get(id(result))
        if tensor is None:
            tensor = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=CUDA)
        elif tensor.shape != result.shape:  # an `out=` argument
            tensor.resize_(result.shape)
        if tensor.data_ptr() != result.data_ptr():
            host_view(tensor).copy_(result)
        return tensor


def host_view(tensor):
    """A CPU tensor at the same address. It does not keep the memory alive."""
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    view = torch.empty(0, dtype=tensor.dtype, device=CPU)
    view.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.is_conj():
        view = view.conj()
    return torch._neg_view(view) if tensor.is_neg() else view


@contextmanager
def cuda_random_numbers(kwargs):
    """A random kernel follows and advances CUDA's generator, and leaves the CPU's as it was."""
    generator = kwargs.get("generator") or torch.cuda.default_generators[0]
    if "generator" in kwargs:
        kwargs["generator"] = None
    state = torch.get_rng_state()
    torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())) % 2**63)
    unused = torch.get_rng_state()
    try:
        yield
    finally:
        if not torch.equal(torch.get_rng_state(), unused):
            generator.set_offset(generator.get_offset() + 4)
        torch.set_rng_state(state)
