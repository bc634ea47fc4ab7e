"""PyTorch's private tracing machinery: fake tensors, symbolic sizes, functionalization and autograd's state."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from types import FunctionType
from typing import Any, TypeVar

import sympy
import torch
from torch import Tensor, nn
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    in_kernel_invocation_manager,
)
from torch.distributions import Distribution
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.nn import functional as F
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.functions import IntTrueDiv, Min
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.reference import PythonReferenceAnalysis

from pipecompile.compat.dispatcher import TorchDispatchMode, version
from pipecompile.compat.subclasses import RemoteTensor

__all__ = ["FakeTensor", "FakeTensorMode", "IntTrueDiv", "version"]

T = TypeVar("T")

DEPENDS_ON_VALUES = (DataDependentOutputException, DynamicOutputShapeException)
FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Fixed(sympy.Function):  # type: ignore[misc]
    """A size that several expressions fit. It stands for its first argument, and fixes the others' further symbols."""


class _Environment(ShapeEnv):
    """Tells us what is read as a number, and can assume a symbol's value without putting that in the symbol's place."""

    def __init__(self, on_read: Callable[[sympy.Basic], None]) -> None:
        self.kept: set[sympy.Symbol] = set()
        """These stay in all sizes. A guard still says which value they have."""
        self.fixed: set[sympy.Symbol] = set()
        """Those of `kept` that would have been replaced."""
        self.unconstrained: set[sympy.Symbol] = set()
        """Nothing is concluded from a guard that has one of these, as it will be dropped."""
        self._on_read = weakref.WeakMethod(on_read)  # PyTorch's caches keep this object, and must not keep the model
        super().__init__(duck_shape=False, allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)

    def evaluate_sym_node(self, sym_node: Any, *args: Any, **kwargs: Any) -> sympy.Basic:
        if sym_node.pytype is not bool and sym_node.expr.free_symbols and (on_read := self._on_read()):
            on_read(sym_node.expr)
        return super().evaluate_sym_node(sym_node, *args, **kwargs)

    def _set_replacement(self, a: sympy.Symbol, tgt: sympy.Expr, msg: str) -> None:
        if a in self.kept and not tgt.free_symbols:
            self.fixed.add(a)
        else:
            super()._set_replacement(a, tgt, msg)

    def _maybe_guard_rel(self, expr: sympy.Expr) -> None:  # type: ignore[override]
        if self.unconstrained.isdisjoint(expr.free_symbols):
            super()._maybe_guard_rel(expr)


class SymbolicShapes:
    """Fake tensors whose sizes are our own symbols, and the guards that tracing puts on those."""

    def __init__(self, is_kept: Callable[[sympy.Symbol], bool] = lambda symbol: False) -> None:
        """The sizes keep a symbol that `is_kept` even after Python has read their values."""
        self._env, self._is_kept = _Environment(self._note_read), is_kept
        self.read_count = 0
        self.on_read: Callable[[sympy.Basic], None] = lambda size: None
        """Is called with each size that is about to be turned into a number, in Python or in C++."""
        self.mode = FakeTensorMode(shape_env=self._env, allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self.mode.cache_enabled = False  # it is slow to fill, and capture has a cache of its own in front of it
        self._ours: dict[sympy.Symbol, sympy.Symbol] = {}
        """By PyTorch's symbol."""
        self._variables: dict[sympy.Symbol, Any] = {}
        self._renamed: dict[sympy.Basic, sympy.Basic] = {}

    def variable(self, symbol: sympy.Symbol, value: int) -> Any:
        """A new symbolic size for one of our symbols, which has this value in the traced batch."""
        from torch._dynamo.source import ConstantSource  # takes a second to import, and workers never need it

        source = ConstantSource(symbol.name)
        theirs = self._env.create_symbol(value, source, DimDynamic.DYNAMIC)
        self._ours[theirs] = symbol
        if self._is_kept(symbol):
            self._env.kept.add(theirs)
        self._variables[symbol] = self._env.create_symintnode(theirs, hint=value, source=source)
        return self._variables[symbol]

    def temporary(self, symbol: sympy.Symbol, value: int) -> Any:
        """As `variable`, for a symbol that will be gone from the finished graph. `guards` leaves out those on it."""
        size = self.variable(symbol, value)
        self._env.unconstrained.add(size.node.expr)
        return size

    def size(self, expression: sympy.Basic) -> Any:
        """An expression in our symbols as a size that a fake tensor can have: the reverse of `expression`."""
        if isinstance(expression, Fixed):
            chosen = expression.args[0]
            for symbol in (expression.free_symbols - chosen.free_symbols) & self._variables.keys():
                size = self._variables[symbol]
                self._env.kept.discard(size.node.expr)
                self._env._set_replacement(size.node._expr, sympy.Integer(int(size)), "ambiguous")
            expression = chosen
        return sympy_interp(PythonReferenceAnalysis, self._variables, expression)

    def empty(self, shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A fake tensor that no mode sees being made. Without strides it is contiguous."""
        with _no_modes(), enable_python_dispatcher(), self.mode:
            if strides is None:
                return torch.empty(shape, dtype=dtype, device=device)
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def copier(self, fake: Tensor) -> Callable[[], Tensor]:
        """A function that makes further fake tensors with the same sizes and strides, and calls no operator."""
        device, layout = fake.device, (fake.storage_offset(), fake.shape, fake.stride())
        with in_kernel_invocation_manager(self.mode), self._env.suppress_guards():
            meta = torch.empty(0, dtype=fake.dtype, device="meta").set_(fake.untyped_storage(), *layout)

        def copy() -> Tensor:
            with torch._C._DisableTorchDispatch():
                return FakeTensor(self.mode, meta, device)

        return copy

    def expression(self, value: Any) -> sympy.Basic:
        """A size, symbolic or not, as an expression in our symbols."""
        return self._rename(value.node.expr) if isinstance(value, SYMBOLIC) else sympy.Integer(value)

    def _rename(self, expression: sympy.Basic) -> sympy.Basic:
        if expression not in self._renamed:
            self._renamed[expression] = expression.xreplace(self._ours)
        return self._renamed[expression]

    def guards(self) -> tuple[sympy.Basic, ...]:
        """All that tracing assumed of the sizes."""
        env = self._env
        found = [guard.expr for guard in env.guards]
        found += [check.expr for checks in env.deferred_runtime_asserts.values() for check in checks]
        found += [sympy.Eq(symbol, value) for symbol, value in env.replacements.items()]
        for symbol in self._ours:
            bounds = env.var_to_range[symbol]
            found.append(symbol >= bounds.lower)
            if bounds.upper.is_Integer:
                found.append(symbol <= bounds.upper)
        lasting = [guard for guard in found if env.unconstrained.isdisjoint(guard.free_symbols)]
        return tuple(dict.fromkeys(map(self._rename, lasting)))

    def temporary_guards(self) -> list[sympy.Basic]:
        env = self._env
        return [self._rename(guard.expr) for guard in env.guards if env.unconstrained & guard.expr.free_symbols]

    def _note_read(self, size: sympy.Basic) -> None:
        self.read_count += 1
        self.on_read(self._rename(size))

    def replacements(self) -> dict[sympy.Symbol, sympy.Basic]:
        """The symbols that tracing has replaced by numbers or by other symbols. Sizes change only when these do."""
        return dict(self._env.replacements)

    def is_fixed(self, symbol: sympy.Symbol) -> bool:
        return any(self._ours.get(theirs) == symbol for theirs in (*self._env.replacements, *self._env.fixed))


def alternatives_of_minimum(size: sympy.Expr) -> set[sympy.Expr]:
    """The expressions of which a size is the least: `x + Min(4, y)` gives `x + 4` and `x + y`."""
    for minimum in size.atoms(Min, sympy.Min):
        rest = sympy.expand(size - minimum)
        if not rest.has(minimum):
            return {sympy.expand(rest + choice) for choice in minimum.args}
    return {sympy.expand(size)}


def example_value(size: Any) -> Any:
    """A size's value in the traced batch. The trace learns nothing of this, so it must not decide what is computed."""
    return size.node.pytype(size.node.hint) if isinstance(size, SYMBOLIC) else size


@contextmanager
def tracing(shapes: SymbolicShapes) -> Iterator[None]:
    """Run on fake tensors, with in-place operators turned into functional ones before a dispatch mode sees them."""
    was_validating = Distribution._validate_args
    with (
        enable_python_dispatcher(),  # many operators handle symbolic sizes only in their Python kernels
        torch.autograd._force_original_view_tracking(True),  # or the gradient of a written view uses as_strided
        torch.compiler.set_stance("force_eager"),  # parts under torch.compile are traced like the rest
        shapes.mode,
        compiling(),  # libraries then avoid branches on values, and kernels for one dtype
    ):
        Distribution._validate_args = False  # its checks branch on values, and only ever raise
        torch._enable_functionalization(reapply_views=True)
        try:
            yield
        finally:
            torch._disable_functionalization()
            Distribution._validate_args = was_validating


@contextmanager
def compiling(answer: bool = True) -> Iterator[None]:
    """Set what `torch.compiler.is_compiling()` says."""
    was_compiling, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, answer
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = was_compiling


@contextmanager
def _no_modes() -> Iterator[None]:
    functionalize = torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(functionalize):
        yield


def without_function_modes() -> AbstractContextManager[None]:
    return torch._C.DisableTorchFunction()


def device_of(fake: FakeTensor) -> torch.device:
    """What the operator `prim.device` gives, without the way through the dispatcher."""
    return torch.device("meta") if fake.fake_mode.in_kernel_invocation else fake.fake_device


def is_only_shape(value: Any) -> bool:
    """Whether it is a dense fake tensor with no lazy sign and no known value, made outside inference mode."""
    is_fake = isinstance(value, FakeTensor) and value.constant is None and not value.is_inference()
    return is_fake and value.layout == torch.strided and not (value.is_conj() or value.is_neg())


def for_real(compute: Callable[[], T]) -> T:
    """Compute with real tensors in the middle of a trace."""
    with _no_modes(), no_python_dispatcher():
        return compute()


class _KernelFoundError(Exception):
    pass


class _UntilAttentionKernel(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name.startswith("_scaled_dot_product") or name == "bmm":
            raise _KernelFoundError(None if name == "bmm" else name)
        return func(*args, **(kwargs or {}))


def fused_attention_kernel(shapes: SymbolicShapes, arguments: Mapping[str, Any]) -> str | None:
    """The fused operator that `scaled_dot_product_attention` calls for these fake tensors, if any. None is recorded."""
    no_checkpoint = torch.autograd.graph.saved_tensors_hooks(lambda saved: None, lambda saved: saved)
    try:
        with _no_modes(), torch.enable_grad(), no_checkpoint, shapes.mode, _UntilAttentionKernel():
            F.scaled_dot_product_attention(**arguments)
    except _KernelFoundError as found:
        return found.args[0]
    except RuntimeError:  # no kernel that is turned on takes them
        pass
    return None


def multi_head_attention_body(*args: Any, **kwargs: Any) -> Any:
    """Run `F.multi_head_attention_forward` so that a function mode sees the calls inside it, not the whole."""
    original: Any = F.multi_head_attention_forward
    names = {**original.__globals__, "has_torch_function": lambda tensors: False}
    function = FunctionType(original.__code__, names, original.__name__, original.__defaults__, original.__closure__)
    function.__kwdefaults__ = original.__kwdefaults__
    return function(*args, **kwargs)


def mark_as_parameter(tensor: Any) -> None:
    """Make `isinstance(tensor, nn.Parameter)` true."""
    tensor._is_param = True


def wrap(fake: Tensor) -> Tensor:
    """The tensor that the model sees: writing to it replaces the fake tensor inside."""
    return torch._to_functional_tensor(fake)


def is_wrapped(tensor: Tensor) -> bool:
    return torch._is_functional_tensor(tensor)


def is_traced(value: object) -> bool:
    """As `is_wrapped`, for a value that need not be a tensor."""
    return isinstance(value, Tensor) and is_wrapped(value)


def is_vmapped(tensor: Tensor) -> bool:
    """Whether it is the view that `torch.vmap` gives its function of a larger tensor."""
    return torch._C._functorch.is_batchedtensor(tensor)


def unwrap(tensor: Tensor) -> Tensor:
    """The fake tensor that holds a wrapped tensor's present value."""
    if not is_wrapped(tensor):
        return tensor
    torch._sync(tensor)
    return torch._from_functional_tensor(tensor)


def backward(roots: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
    """As `torch.autograd.backward`, which would turn a torch function mode off for the hooks that it runs."""
    torch.autograd.graph._engine_run_backward(
        tuple(roots), tuple(gradients), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def next_autograd_number() -> int:
    """The sequence number that the next autograd node will get."""
    return torch.autograd._get_sequence_nr()


def running_autograd_node() -> Any:
    return torch._C._current_autograd_node()


def running_autograd_number(outer: Any = None) -> int | None:
    """None between nodes. If the trace itself is made within a backward pass, its `outer` node runs there."""
    node = running_autograd_node()
    return None if node is None or node is outer else node._sequence_nr()


def gradient_shape(function: Any, index: int) -> Sequence[Any]:
    """The shape of the tensor whose gradient an autograd node takes at this index."""
    return function._input_metadata[index].shape


def gradient_hooks(parameter: Tensor) -> list[Callable[[Tensor], Any]]:
    return list((parameter._backward_hooks or {}).values())


def own_grad_dtype(parameter: Tensor) -> torch.dtype | None:
    """The `grad_dtype` that the user has set. One that was never set reads as the tensor's dtype, and follows it."""
    if isinstance(parameter, RemoteTensor):
        return parameter.own_grad_dtype
    if parameter.grad_dtype != parameter.dtype:
        return parameter.grad_dtype
    if parameter.itemsize != 2 or parameter.is_inference():
        return None
    data = parameter.data
    parameter.data = data.new_empty(0, dtype=torch.float32)
    try:
        return data.dtype if parameter.grad_dtype == data.dtype else None
    finally:
        parameter.data = data


def has_accumulation_hooks(parameter: Tensor) -> bool:
    return bool(parameter._post_accumulate_grad_hooks)


@contextmanager
def swapped(model: nn.Module, replacements: Mapping[int, Tensor]) -> Iterator[Callable[[], dict[int, list[Any]]]]:
    """Put other tensors in the place of the parameters and buffers with these ids.

    Yields a function that returns, for each id, what its places hold at that moment.
    """
    tables: list[dict[str, Any]] = []
    for module in model.modules():
        tables += [module._parameters, module._buffers]
    places = [(table, key, old) for table in tables for key, old in table.items() if id(old) in replacements]

    def contents() -> dict[int, list[Any]]:
        found: dict[int, list[Any]] = {}
        for table, key, old in places:
            found.setdefault(id(old), []).append(table.get(key))
        return found

    try:
        for table, key, old in places:
            table[key] = replacements[id(old)]
        yield contents
    finally:
        for table, key, old in places:
            table[key] = old


def become(tensor: Tensor, value: Tensor) -> None:
    """Give a meta tensor values. It stays the same object, so ties, hooks and optimizers keep hold of it."""
    hooks, requires_grad = tensor._backward_hooks, tensor.requires_grad
    torch._C._swap_tensor_impl(tensor, value)
    tensor.requires_grad_(requires_grad)
    if hooks is not None:
        tensor._backward_hooks = hooks


def has_own_loading(module: nn.Module) -> bool:
    """Whether `load_state_dict` runs code for this module that is not PyTorch's."""
    is_overridden = not type(module)._load_from_state_dict.__module__.startswith("torch.")
    return is_overridden or bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)


def unsaved_buffers(model: nn.Module) -> list[Tensor]:
    """The buffers that a state dict leaves out."""
    found = (module._buffers.get(name) for module in model.modules() for name in module._non_persistent_buffers_set)
    return [buffer for buffer in found if buffer is not None]


@contextmanager
def replacing_trunc_normal(replacement: Callable[..., Tensor]) -> Iterator[None]:
    """`nn.init.trunc_normal_` is no operator and asks no mode, so this is the only way to see it called."""
    original, nn.init._no_grad_trunc_normal_ = nn.init._no_grad_trunc_normal_, replacement
    try:
        yield
    finally:
        nn.init._no_grad_trunc_normal_ = original


@lru_cache(maxsize=8192, typed=True)
def python_source(expression: sympy.Basic) -> str:
    """A size expression as Python, which may use `math` and `torch`."""
    return PythonPrinter().doprint(expression)


class _PythonOperations(PythonReferenceAnalysis):
    @staticmethod
    def int_truediv(a: Any, b: Any) -> Any:
        return a / b


def trace_expression(expression: sympy.Basic, symbols: Mapping[sympy.Symbol, torch.fx.Proxy]) -> Any:
    """Apply a size expression to proxies, which adds its operations to their graph."""
    return sympy_interp(_PythonOperations, dict(symbols), expression)
