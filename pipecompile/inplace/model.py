"""A model in place: its calls are intercepted, and its tensors are handles, for as long as the pipeline is open."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

from torch import Tensor, nn

from pipecompile.capture.checks import check_shared_memory
from pipecompile.capture.places import Unwatched
from pipecompile.compat import exporters, subclasses
from pipecompile.compat.modules import registered_tensors
from pipecompile.compat.tracing import is_traced
from pipecompile.compiler.options import Options
from pipecompile.costs.host import host_memory
from pipecompile.driver.compilation import SessionCompiler
from pipecompile.driver.session import Session
from pipecompile.driver.watching import stop_watching
from pipecompile.driver.weights import named_tensors
from pipecompile.errors import CaptureError, OnceWarner, PipeCompileError, PlanError, warn
from pipecompile.generation.decoder import Decoder, caches_in, is_for_generation
from pipecompile.inplace.autograd import History
from pipecompile.inplace.calls import Calls
from pipecompile.inplace.conversion import become_handle, become_plain
from pipecompile.inplace.handles import Handle
from pipecompile.inplace.optimizers import Optimizers
from pipecompile.inplace.sources import Sources
from pipecompile.inplace.surroundings import outside_checkpoint
from pipecompile.launch.interrupts import uninterrupted
from pipecompile.utils.quantities import format_bytes

PIPELINED_SHARE = 0.25
"""A submodule with more of the parameters runs on the ranks when the script calls it. Others run in this process."""
HOST_SHARE = 0.5
"""Of this process's part of the machine's memory: the most that `close` fills."""


class InPlaceModel:
    """It is the session's `ModelKeeper`."""

    def __init__(
        self, session: Session, compiler: SessionCompiler, options: Options, check_devices: Callable[[], None]
    ) -> None:
        check_shared_memory(session.model, {}, [])
        self._session, self._check_devices, self._options = session, check_devices, options
        self.calls = Calls(session, compiler, options, lambda: self._sources.receive_changes(of_weights=False))
        self._sources = Sources(session, self.calls.run_updates, self.calls.run_all)
        self._history = History(self.calls, self._sources)
        self._decoder = Decoder(session, compiler, options, self.calls.make_room)
        self.optimizers = Optimizers(session)
        self.session, self.used_here = session, self._sources.used_here
        self._intercepted: list[nn.Module] = []
        self._warn_once = OnceWarner()
        session.cluster.linger()
        subclasses.guard_data_assignment()
        exporters.guard_saving()
        self._take_over()

    @staticmethod
    def of(model: nn.Module) -> list[InPlaceModel]:
        """Those that the model, or a part of it, belongs to."""
        found = (subclasses.interceptor_of(module) for module in model.modules())
        return list(dict.fromkeys(each.owner for each in found if isinstance(each, _Interceptor)))

    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        model = self._session.model
        name = next((name for name, each in model.named_modules() if each is module), None)
        if name is None:
            return subclasses.call_eagerly(module, *args, **kwargs)
        self._session.check_open()
        self._check_devices()
        try:
            with uninterrupted():
                self.follow_script()
            if is_for_generation(args, kwargs):
                self.calls.run_updates()
                return self._decoder.call(name, args, kwargs)
            with outside_checkpoint():
                call, given = self.calls.begin(name, args, kwargs)
                leaves = self._history.attach(call, given, self.calls.leaves(call))
        except (CaptureError, PlanError) as error:
            if module is model or caches_in(args, kwargs):
                raise
            self._warn_once(f"{name} runs in this process when it is called alone, which is exact but slow: {error}")
            return subclasses.call_eagerly(module, *args, **kwargs)
        for index, output in call.outline.output_types.items():
            leaves[index] = leaves[index if output.same_as is None else output.same_as]
        return call.outline.outputs.fill([leaves[index] for index in range(len(leaves))])

    def follow_script(self, insist: bool = True) -> None:
        """Tell the ranks what the script has done to the model, its tensors and its gradients."""
        weights = self._session.weights
        before, now = weights.in_model, named_tensors(self._session.model)
        is_same = before.keys() == now.keys() and all(before[name] is now[name] for name in now)
        self._sources.send_changes()
        if not is_same or any(record.is_edited for record in weights.records() if not record.is_handle):
            self.calls.run_all()
            self._follow_structure(now, insist)
        self._sources.collect_gradients(weights.records())
        if not all(isinstance(subclasses.interceptor_of(each), _Interceptor) for each in self._intercepted):
            self._intercept(self._intercepted)  # `Module.compile` takes the same place

    # As the session's keeper

    def before_use(self, insist: bool) -> None:
        with subclasses.as_at_top_level(), uninterrupted():
            self.calls.run_all()
            self.follow_script(insist)
            self.calls.make_room(None)

    def after_change(self) -> None:
        self._sources.receive_changes()

    def close(self) -> None:
        """Give the model its values back, with their gradients and their optimizers' state, as far as they fit."""
        handles = [record for record in self._session.weights.records() if record.is_handle]
        values = sum(record.tensor.nbytes for record in handles if record.is_placed)
        trained = [record.tensor for record in handles if record.is_placed and record.tensor.requires_grad]
        state = sum(tensor.nbytes + tensor.numel() * self._options.optimizer_bytes for tensor in trained)
        room, problem = HOST_SHARE * host_memory(), None
        try:
            with suppress(PipeCompileError):  # under torchrun this process may be the only one that closes
                self.calls.fetch_all()
                self._sources.send_changes()
            self.optimizers.close(with_state=values + state <= room)
            if values > room:
                raise PipeCompileError(f"this process has no room for {format_bytes(values)}")
            for record in handles:
                become_plain(record, with_value=not record.is_deferred, with_gradient=values + state <= room)
        except PipeCompileError as error:
            problem = str(error).partition("\n")[0]
            for record in handles:
                if record.is_handle:
                    become_plain(record, with_value=isinstance(record.pending, Tensor), with_gradient=False)
        self._intercept([])
        if problem is not None:
            warn(
                f"the model is left on the meta device, since its values could not be fetched: {problem}. To keep "
                "them, call pipe.export_safetensors() or pipe.save() before close()."
            )

    def end(self) -> None:
        """Close its pipeline."""
        self._session.close()

    # Following the model

    def _follow_structure(self, now: dict[str, Tensor], insist: bool) -> None:
        """A tensor that leaves the model takes its value along, and one that joins it becomes a handle."""
        weights, staying = self._session.weights, set(map(id, now.values()))
        known = set(map(id, weights.in_model.values()))
        for tensor in now.values():
            if isinstance(tensor, Handle) and id(tensor) not in known:  # as after `nn.Parameter(other.data)`
                value = tensor.clone().detach()
                vars(tensor).pop("view_of")
                subclasses.take_place_of(tensor, value)
        for record in weights.records():
            if isinstance(record.tensor, Handle) and id(record.tensor) not in staying:
                become_plain(record, with_value=record.has_value, with_gradient=True)
        weights.follow_model(insist)
        self._take_over()

    def _take_over(self) -> None:
        """Tensors of other classes, such as quantized weights, stay as they are."""
        model = self._session.model
        for record in self._session.weights.records():
            stop_watching(record.tensor)
            is_plain = type(record.tensor) in (Tensor, nn.Parameter) and record.tensor.is_leaf
            if is_plain and not record.tensor.is_sparse and (record.has_value or record.pending is not None):
                become_handle(self._sources, record)
        least = PIPELINED_SHARE * _size(model)
        large = [each for each in model.modules() if next(each.children(), None) is not None and _size(each) > least]
        self._intercept(list(dict.fromkeys([model, *large])))

    def _intercept(self, modules: list[nn.Module]) -> None:
        for module in self._intercepted:
            subclasses.intercept_calls(module, None)
        for module in modules:
            subclasses.intercept_calls(module, _Interceptor(self, module))
        self._intercepted = modules


class _Interceptor(Unwatched):
    """Takes the place of a module's `__call__`."""

    def __init__(self, owner: InPlaceModel, module: nn.Module) -> None:
        self.owner, self._module = owner, module

    @subclasses.outside_torch_compile
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self.owner.session.generating if is_for_generation(args, kwargs) else nullcontext():
            return self._call(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Other tensors are in the parameters' places while the model is traced, and under `torch.func`.
        parameters = registered_tensors(self._module)[0].values()
        is_swapped = any(is_traced(each) or not isinstance(each, nn.Parameter) for each in parameters)
        if is_swapped or subclasses.is_transformed() or exporters.is_recording():
            return subclasses.call_eagerly(self._module, *args, **kwargs)
        return self.owner.call(self._module, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module gets None. With its own `__getstate__`, a LightningModule would take this along."""
        return type(None), ()


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
