"""One attempt at tracing: run the model's forward and backward on fake tensors while a Recorder listens."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import CodeType
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.fx import Node

from pipecompile.capture.argument_changes import ArgumentChange, WatchedArguments
from pipecompile.capture.attention import AttentionRewriter, Scope
from pipecompile.capture.backward_writes import BackwardWrites
from pipecompile.capture.batch import Batch, named_arguments
from pipecompile.capture.boundary import Boundary, BoundedRecordingMode
from pipecompile.capture.bytecode import line_changing
from pipecompile.capture.caught import CaughtErrors
from pipecompile.capture.conditions import Reader
from pipecompile.capture.draws.follower import Draws, follow_draws
from pipecompile.capture.draws.trials import Script
from pipecompile.capture.eager import EagerModules
from pipecompile.capture.equivalents.table import using_equivalents
from pipecompile.capture.fake_tensors import FOREIGN_GRADIENT, FOREIGN_GRADIENT_WAY_OUT, FakeSource, FakeTensors
from pipecompile.capture.flex.attention import FlexAttention
from pipecompile.capture.function_caches import clear_traced_caches
from pipecompile.capture.gradient_shapes import keep_gradient_shapes
from pipecompile.capture.lineage import lineage
from pipecompile.capture.loops.interception import Loops
from pipecompile.capture.observer import CallObserver, Function
from pipecompile.capture.origins import ModuleStack
from pipecompile.capture.placeholders import following_placeholders
from pipecompile.capture.python_sizes.as_numbers import SizesAsNumbers
from pipecompile.capture.python_state import Snapshot
from pipecompile.capture.recorder import Recorder
from pipecompile.capture.request import OutputType
from pipecompile.capture.retry_state import RetryState
from pipecompile.capture.side_effects import InputWrite, input_write, where_computed
from pipecompile.capture.values import Values
from pipecompile.compat import lightning, scans, tracing
from pipecompile.compat.surroundings import custom_function
from pipecompile.errors import CaptureError
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import LOSS_GRADIENT, OUTPUT_GRADIENT, Origin, Phase, body
from pipecompile.ir.sizes import ROWS, has_rows
from pipecompile.ir.structure import Structure, take_apart

LossFunction = Callable[[Any, Any], Tensor]
_NOT_FROM_REWRITING = (CaptureError, *tracing.DEPENDS_ON_VALUES)


class NoLossError(CaptureError):
    """The model ran, but gave nothing to differentiate."""


class UnknownFieldError(ValueError):
    """`outputs=` names a field that the model's output lacks."""


@dataclass(frozen=True)
class ModelAndLoss:
    """What is traced, and for which device."""

    model: nn.Module
    loss_fn: LossFunction | None
    device: torch.device
    rewrites_attention: bool = True
    """Off for a graph that must serve every mask, as an exported one must."""
    buffers: frozenset[str] | None = None
    """The names of those that the ranks have, if that is not all. The others are traced as constants."""
    imitates_gpu: bool = False
    """As in `Joint`."""
    may_run: bool = False
    """Whether the graph is for a call, and not only for a plan."""

    @property
    def imitates_autocast(self) -> bool:
        """CUDA's autocast gives other dtypes than the CPU's, so a graph that runs on the CPU must not have it."""
        return self.imitates_gpu and not self.may_run


class Tracer:
    """Traces one call of the model. Its parts hold the result, of which `capture()` makes a `Trace`."""

    def __init__(
        self,
        model_and_loss: ModelAndLoss,
        batch: Batch,
        training: bool,
        symbols: Collection[sympy.Symbol],
        read: Reader,
        snapshot: Snapshot,
        retry: RetryState,
    ) -> None:
        """Of the batch's symbols only those in `symbols` stay symbolic. The snapshot grows as the model runs."""
        self._model_and_loss, self._batch, self._training = model_and_loss, batch, training
        self._has_grad = training if batch.request is None else batch.request.with_grad
        self._caches = () if batch.request is None else batch.request.caches
        self._symbols, self._read, self._retry, self._snapshot = symbols, read, retry, snapshot
        self.caught = CaughtErrors(lambda: self.recorder.modules, lambda error: self.boundary.has_explained(error))
        self.observer = CallObserver(self._watch, self.caught)
        self._start(Scope.ALL if model_and_loss.rewrites_attention else Scope.NOTHING, Script())

    def _start(self, scope: Scope, script: Script) -> None:
        """Begin with an empty graph."""
        self._scope = scope
        model_and_loss, batch, symbols, retry = self._model_and_loss, self._batch, self._symbols, self._retry
        self.shapes = tracing.SymbolicShapes(self._is_kept)
        self._numbers = SizesAsNumbers(self.shapes, has_symbolic_len=retry.keeps_rows)
        self._sizes = {
            symbol: self.shapes.variable(symbol, size) if symbol in symbols else size
            for symbol, size in batch.sizes.items()
        }
        self._modules = ModuleStack(model_and_loss.model)
        self.recorder = Recorder(self.shapes, self._modules, self._read)
        self.values = Values(self.recorder, batch, retry)
        self.loops = Loops(self.recorder, self.values, retry.loops)
        self.draws = Draws(self.recorder, self.values, retry, script, model_and_loss.device)
        self._attention = AttentionRewriter(self.recorder, self.values, scope, model_and_loss.imitates_gpu)
        self.eager = EagerModules(model_and_loss.model, retry, self.recorder, self.values, self._modules)
        self.boundary = Boundary(self.recorder, self.observer)
        self._calls: dict[str, list[list[torch.Size]]] = {}
        self.gradient_reader: Origin | None = None
        self.flex_warnings: list[str] = []
        self.written_inputs: dict[str, InputWrite] = {}
        self.argument_changes: tuple[ArgumentChange, ...] = ()
        self.outputs: Structure | None = None
        self.output_sizes: dict[int, Any] = {}
        """The leaves of the output that are symbolic sizes, not tensors."""
        self._output_tensors: dict[int, Tensor] = {}
        self.cache_outputs: list[int] = []
        self.unchanged_outputs: dict[int, str] = {}
        """Those two are as in `Trace`."""
        self.input_gradients: dict[str, int] = {}
        """As `Joint.input_gradients`."""

    def _is_kept(self, symbol: sympy.Symbol) -> bool:
        """Whether tensors keep a symbol after Python has read its value. A loop may also go through a selection."""
        is_rows = has_rows(symbol) if self._retry.loops is not None else symbol == ROWS
        return is_rows and self._retry.keeps_rows and self._has_grad

    def size(self, symbol: sympy.Symbol) -> sympy.Basic:
        """What tracing has made of a symbol: itself, unless the model has fixed it."""
        return self.shapes.expression(self._sizes[symbol])

    def call_shapes(self) -> dict[str, list[list[tuple[sympy.Expr, ...]]]]:
        """As `Joint.calls`."""

        def symbolic(shapes: list[torch.Size]) -> list[tuple[sympy.Expr, ...]]:
            return [tuple(map(self.shapes.expression, shape)) for shape in shapes]

        return {name: list(map(symbolic, calls)) for name, calls in self._calls.items()}

    def output_types(self) -> dict[int, OutputType]:
        leaves, size = self._output_tensors, self.shapes.expression
        return {
            index: OutputType(tuple(map(size, leaf.shape)), leaf.dtype, leaf.requires_grad, *lineage(leaves, index))
            for index, leaf in leaves.items()
        }

    def trace(self) -> list[Node]:
        """Record the whole call. Returns the nodes of the model's forward pass.

        Only what follows attention shows whether it could be rewritten: the model may return the probabilities, view
        the result in a way that a fused kernel's layout does not allow, or take a second derivative, which fused
        kernels lack. Then this starts again, and rewrites less.
        """

        def record(script: Script) -> tuple[list[Node], Draws]:
            if script is not self.draws.script:
                self._snapshot.restore()
                self._start(self._scope, script)
            return self._record_call(complete=True), self.draws

        while True:
            try:
                forward = follow_draws(record, self.draws.script)
                if not self._attention.has_gone_too_far():
                    return forward
            except (RuntimeError, ValueError) as error:  # a fake tensor's `view` raises the latter
                if self._attention.used is Scope.NOTHING or isinstance(error, _NOT_FROM_REWRITING):
                    raise
                traceback.clear_frames(error.__traceback__)  # until then torch 2.11's checkpoint keeps its hooks on
            self._snapshot.restore()
            self._start(Scope(self._attention.used - 1), Script())

    def repeat(self) -> list[Node]:
        """Record the call once more, with nothing reading its results. Returns the nodes of its forward pass."""
        return self._record_call(complete=False)

    def modules_changing(self, path: str, snapshot: Snapshot) -> tuple[str, ...]:
        """Run the call once more, and return the modules that are being called when that Python state first changes."""
        found: list[tuple[str, ...]] = []

        def look() -> None:
            if not found and snapshot.change(loosely=True, within=path):
                found.append(self.recorder.modules)

        self._modules.before_change = look
        self.repeat()
        return found[0] if found else ()

    @property
    def failed_in(self) -> tuple[str, ...]:
        if self.boundary.failure is not None:
            return self.boundary.failure.modules
        return self._modules.failed or self.recorder.modules

    @property
    def codes(self) -> list[CodeType]:
        """The functions that have run, other than PyTorch's. The user's come first."""
        functions = [function for function in self.observer.functions if function.package != "torch"]
        return [function.code for function in sorted(functions, key=lambda function: not function.is_users)]

    def _watch(self, function: Function) -> None:
        if function.package != "torch":
            self._snapshot.extend(*function)
            self._numbers.prepare(function)

    @using_equivalents()
    @torch.inference_mode(False)
    def _record_call(self, complete: bool) -> list[Node]:
        """Run the forward pass, and when training the backward pass. Only a `complete` call hands out its results."""
        model, recorder = self._model_and_loss.model, self.recorder
        recorder.phase = Phase.F
        start = len(body(recorder.graph))
        device, imitates_autocast = self._model_and_loss.device, self._model_and_loss.imitates_autocast
        fakes = FakeTensors(recorder, self.values, device, self._snapshot, imitates_autocast)
        draws = self.draws if complete else self.draws.again()
        flex = FlexAttention(recorder, self.values, fakes, self._attention)
        with (
            flex.intercepted(),
            recorder.watching_seed(),
            torch.set_grad_enabled(self._has_grad),
            torch.autograd.set_multithreading_enabled(False),
            tracing.tracing(self.shapes),
            scans.doubling_scans() if self._caches else scans.refusing_scans(recorder.untraceable),
            self._modules.following(),
            self._numbers.acting(self.observer.functions),
            BoundedRecordingMode(recorder, self.values, self.boundary),
            self.loops.following(self._numbers.compared),
            following_placeholders(model, self._batch, recorder, self.values),
            draws.following(model),
            lightning.reporting_device(model, self._model_and_loss.device),
        ):
            inputs = self._make_fakes(fakes, complete)
            arguments = self._batch.structure.fill(inputs)
            named = named_arguments(model.get_submodule(self._batch.module), *arguments)
            caches = {name: named.pop(name) for name in self._caches}
            watched = WatchedArguments(named)
            state = {id(source.real): source.tensor for source in fakes.of_kind(Op.WEIGHT, Op.BUFFER)}
            try:
                with tracing.swapped(model, state) as contents, self.eager.intercepted(fakes):
                    self.boundary.surround(map(model.get_submodule, self._retry.eager))
                    with self._attention, fakes, draws, self.boundary.guarding():
                        result = self._run_model(arguments, inputs, caches)
                    self.values.end_forced_branch(now=True)
                    self.eager.check_aliases()
                    fakes.arrays.check()
                    forward = body(recorder.graph)[start:]
                    if complete:
                        self._calls = {name: list(calls) for name, calls in self._modules.calls.items()}
                        self.argument_changes = tuple(watched.changes(self.codes))
                        self._record_outputs(result, fakes)
                        self._record_updates(fakes, contents())
                        draws.end_forward(self.outputs, self.eager.calls, self._snapshot)
                    if self._training and not draws.is_trial:
                        roots = self._roots(result)  # a trial may have dropped every layer that is not frozen
                        writes = BackwardWrites(recorder, self._modules, fakes, contents)
                        self._run_backward(roots, fakes, writes, draws)
                        if complete:
                            writes.record_updates()
            finally:
                recorder.hooks.close()
                torch.clear_autocast_cache()
                clear_traced_caches(self.observer.caches)
        self.gradient_reader = fakes.gradient_reader
        self.flex_warnings = flex.warnings(self.observer.functions)
        return forward

    def _make_fakes(self, fakes: FakeTensors, complete: bool) -> list[Tensor]:
        """Make fake tensors for the parameters, the buffers and the inputs. Returns the inputs'."""
        model, batch, keep = self._model_and_loss.model, self._batch, self.recorder.hooks.enter_context
        for name, parameter in model.named_parameters():
            source = fakes.add(Op.WEIGHT, name, parameter)
            if source.tensor.requires_grad:
                for hook in tracing.gradient_hooks(parameter):
                    keep(source.tensor.register_hook(hook))
                if complete:
                    keep(source.tensor.register_hook(partial(self._record_gradient, name)))
        for name, buffer in model.named_buffers():
            is_known = self._model_and_loss.buffers is None or name in self._model_and_loss.buffers
            if is_known and not tracing.is_wrapped(buffer):  # or else the first traced call has registered it
                fakes.add(Op.BUFFER, name, buffer)
        inputs = []
        for name, tensor in batch.tensors.items():
            shape = batch.shape_of(name, self._sizes)
            inputs.append(fakes.add(Op.INPUT, name, tensor, shape).tensor)
            if name in batch.differentiable:
                inputs[-1].requires_grad_()
                if complete:
                    keep(inputs[-1].register_hook(partial(self._record_input_gradient, name)))
        return inputs

    def _run_model(self, arguments: tuple[Any, Any, Any], inputs: list[Tensor], caches: dict[str, Any]) -> Any:
        """Return the output, after any caches; or for a step, the loss and the fields that were asked for."""
        model, loss_fn = self._model_and_loss.model, self._model_and_loss.loss_fn
        args, kwargs, target = arguments
        output = model.get_submodule(self._batch.module)(*args, **kwargs)
        if self._training and self._batch.request is None:
            loss = _loss_of(output) if loss_fn is None else loss_fn(output, target)
            _check_loss(loss, loss_fn)
            return loss, {name: _field_of(output, name) for name in self._batch.outputs}
        allowed = set(map(id, (*inputs, *take_apart(caches)[1])))
        if new := [leaf for leaf in take_apart(arguments)[1] if id(leaf) not in allowed]:
            raise CaptureError(
                f"the model stores new tensors in an argument, such as a key-value cache{self._at(new[0])}, and the "
                "caller's copy would not get them. Call it without that argument."
            )
        return (caches, output) if caches else output

    def _roots(self, result: Any) -> dict[str, Tensor]:
        """Where the backward pass begins, each by the name of the input that holds its gradient."""
        if self._batch.request is None:
            _check_trains(result[0])
            return {LOSS_GRADIENT: result[0]}
        _, leaves = take_apart(result)
        return {f"{OUTPUT_GRADIENT}{index}": leaves[index] for index in self._batch.request.seeds}

    def _seed(self, name: str, root: Tensor) -> Tensor:
        """A step's scale comes as a double, whatever the loss's dtype."""
        shape, dtype = ((), torch.float64) if name == LOSS_GRADIENT else (root.shape, root.dtype)
        seed = self.shapes.empty(shape, None, dtype, root.device)
        self.recorder.source(Op.INPUT, name, seed)
        return tracing.wrap(seed).to(root.dtype).reshape(root.shape) if name == LOSS_GRADIENT else tracing.wrap(seed)

    def _run_backward(
        self, named_roots: Mapping[str, Tensor], fakes: FakeTensors, writes: BackwardWrites, draws: Draws
    ) -> None:
        roots = list(named_roots.values())
        functions = _autograd_functions(roots)
        for leaf in (function.variable for function in functions if hasattr(function, "variable")):
            if not tracing.is_wrapped(leaf):
                raise CaptureError(f"{FOREIGN_GRADIENT}, {self._describe(leaf)}. {FOREIGN_GRADIENT_WAY_OUT}.")
        has_python = self._has_python_in_backward(functions, fakes)
        for function in functions:
            self.recorder.hooks.enter_context(keep_gradient_shapes(function, self.shapes))
            self.recorder.hooks.enter_context(function.register_prehook(self.recorder.note_differentiating))
        draws.before_backward(roots, fakes)
        self.recorder.phase = Phase.B
        with torch.autocast(self._model_and_loss.device.type, enabled=False), writes, self._attention, fakes:
            gradients = [self._seed(name, root) for name, root in named_roots.items()]
            with self.boundary.guarding(observes=has_python):
                tracing.backward(roots, gradients)

    def _has_python_in_backward(self, functions: set[Any], fakes: FakeTensors) -> bool:
        """Hooks and custom functions. Observing autograd's own formulas would only slow the trace by half."""
        has_hooks = any(tracing.gradient_hooks(source.real) for source in fakes.of_kind(Op.WEIGHT))
        custom = filter(None, map(custom_function, functions))
        has_custom = any(not function.__module__.startswith("pipecompile.") for function in custom)
        return has_hooks or has_custom or self.boundary.has_seen_hooks

    def _record_gradient(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.recorder.call(Op.ACCUMULATE, name, gradient)

    def _record_input_gradient(self, name: str, gradient: Tensor | None) -> None:
        """It becomes an output, after the model's own."""
        if gradient is not None:
            index = len(self._output_tensors) + len(self.output_sizes) + len(self.input_gradients)
            self.recorder.call(Op.OUTPUT, self.input_gradients.setdefault(name, index), gradient)

    def _record_outputs(self, result: Any, fakes: FakeTensors) -> None:
        self.outputs, leaves = take_apart(result)
        in_caches = len(take_apart(result[0])[1]) if self._caches else 0
        unchanged = {id(each.tensor): each.name for each in fakes.inputs if self._caches and not each.was_written}
        wanted = self._batch.request.results if self._batch.request else None
        for index, leaf in enumerate(leaves):
            if not isinstance(leaf, Tensor):
                self.output_sizes[index] = leaf
                continue
            self._output_tensors[index] = leaf
            if id(leaf) in unchanged:
                self.unchanged_outputs[index] = unchanged[id(leaf)]
            elif wanted is None or index in wanted:
                self.recorder.call(Op.OUTPUT, index, leaf)
                self.cache_outputs += [index] if index < in_caches else []

    def _record_updates(self, fakes: FakeTensors, contents: Mapping[int, list[Any]]) -> None:
        """Record the inputs and buffers that were written, and refuse such a change to a parameter or a constant."""
        for source in fakes.inputs:
            if source.was_written and source.name not in self._batch.length_axes:  # a cache is among the outputs
                self.written_inputs[source.name] = input_write(source, self.recorder)
        for source in fakes.of_kind(Op.WEIGHT, Op.BUFFER, Op.CONSTANT):
            held = contents.get(id(source.real), [source.tensor])
            if source.was_written or any(tensor is not source.tensor for tensor in held):
                _check_update(source, held, partial(self._at, held[0], source.name))
                self.recorder.call(Op.UPDATE, source.name, held[0])

    def _at(self, value: Any, name: str = "") -> str:
        """For a message: the line that computed a value, or else one that sets the attribute of this name."""
        origin = where_computed(value, self.recorder) if isinstance(value, Tensor) else Origin()
        found = origin if origin.file else line_changing(name, self.codes)
        return f", at {found}" if found else ""

    def _describe(self, real: Tensor) -> str:
        """For a message: how the model reaches a tensor, and the line that does."""
        path = next((path for path, tensor in self._snapshot.tensors() if tensor is real), "")
        return (f"namely {path}" if path else f"of shape {list(real.shape)}") + self._at(None, path)


def _check_update(source: FakeSource, held: list[Any], at: Callable[[], str]) -> None:
    if source.kind is Op.WEIGHT:
        raise CaptureError(
            f"the forward pass changes the parameter {source.name}{at()}. Make that change between steps, with "
            "pipe.load_state_dict(), or compute with a changed copy."
        )
    if source.kind is Op.CONSTANT:
        raise CaptureError(
            f"the forward pass writes to a tensor of shape {list(source.real.shape)} that is neither a parameter "
            f"nor a buffer{at()}. Register it with register_buffer()."
        )
    new, old = held[0], source.fake
    is_alike = isinstance(new, Tensor) and (new.shape, new.dtype) == (old.shape, old.dtype)
    if not is_alike or any(other is not new for other in held):
        raise CaptureError(
            f"the forward pass replaces the buffer {source.name} by something of another shape or dtype{at()}. Give "
            "it its final shape beforehand, for example by running the model once on the longest input."
        )


def _loss_of(output: Any) -> Any:
    if isinstance(output, Tensor):
        return output
    return output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)


def _field_of(output: Any, name: str | int) -> Any:
    """A field of the model's output, by its name or index. As for ONNX, a bare tensor is called "output"."""
    if isinstance(output, Tensor):
        fields: Mapping[Any, Any] = {"output": output}
    elif isinstance(output, (tuple, list)):
        fields = dict(enumerate(output)) | dict(zip(getattr(output, "_fields", ()), output, strict=False))
    else:
        fields = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
    if name not in fields:
        raise UnknownFieldError(
            f"outputs names {name!r}, but the model's output has only {', '.join(map(repr, fields))}"
        )
    return fields[name]


def _check_trains(loss: Tensor) -> None:
    if not loss.requires_grad:
        raise NoLossError("the loss depends on no parameter that requires a gradient. Unfreeze at least one.")


def _check_loss(loss: Any, loss_fn: LossFunction | None) -> None:
    if not isinstance(loss, Tensor) or not loss.is_floating_point() or any(size != 1 for size in loss.shape):
        if loss_fn is not None:
            raise CaptureError("loss_fn must return a floating-point tensor with one element; reduce it with .mean()")
        raise NoLossError(
            "the model returns no loss: neither a scalar nor something with a scalar `loss` field or key. Pass the "
            "labels that it needs, or compile with loss_fn=... and call step(..., target=y). For a loss in a tuple, "
            "use loss_fn=lambda output, _: output[1] with target=None."
        )


def _autograd_functions(roots: Sequence[Tensor]) -> set[Any]:
    seen, pending = set(), [root.grad_fn for root in roots]
    while pending:
        function = pending.pop()
        if function is not None and function not in seen:
            seen.add(function)
            pending.extend(next_function for next_function, _ in function.next_functions)
    return seen
