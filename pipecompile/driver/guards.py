"""Catch the easy mistakes of a model that is not in place: its weights go stale, and its gradients are missing."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container
from types import CodeType

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pipecompile.compat import subclasses, tensor_uses, tracing
from pipecompile.driver.gradients import Gradients
from pipecompile.driver.records import Stamp, TensorRecord
from pipecompile.driver.watching import Watch, unwatched
from pipecompile.driver.weights import Weights, named_tensors
from pipecompile.errors import OnceWarner, PipeCompileError, warn

_OR_IN_PLACE = "Or compile with inplace=True, so that the model itself trains."


class StaleModelGuard:
    """It watches the model's tensors, and warns when the script uses one that the ranks have moved on from."""

    def __init__(self, model: nn.Module, weights: Weights, gradients: Gradients, is_open: Callable[[], bool]) -> None:
        self._model, self._weights, self._gradients, self._is_open = model, weights, gradients, is_open
        self._records: dict[Watch, TensorRecord] = {}
        self._told_of_weights: dict[bool, tuple[TensorRecord, Stamp | None]] = {}
        """For computing and for keeping: what the warning was about. A copy back gives it a new stamp."""
        self._told_of_gradients: dict[str, int] = {}
        """By the file that asked: `Gradients.additions` at the warning."""
        self._watch_model()

    # As the session's keeper

    def before_use(self, insist: bool) -> None:
        try:
            self._weights.follow_model(insist)
        finally:
            self._watch_model()

    def after_change(self) -> None:
        for watch, record in self._records.items():
            watch.may_be_stale = record.is_dirty

    def close(self) -> None:
        """Stale tensors are watched until they get other values."""
        for watch in [watch for watch in self._records if not self.is_stale(watch)]:
            self._release(watch)

    # As the tensors' watcher

    def before_read(self, watch: Watch, is_kept: bool) -> None:
        told = self._told_of_weights.get(is_kept)
        if told is not None and told[0].stamp is told[1]:
            return
        if self.is_stale(watch):
            self.warn_of_weights(f"{self._records[watch].name} is out of date")
            self._told_of_weights[is_kept] = self._records[watch], self._records[watch].stamp
        else:
            self.release_if_closed(watch)

    def before_gradient(self, watch: Watch, caller: CodeType) -> None:
        record = self._records[watch]
        if not record.has_gradient or not self._is_open() or caller is tensor_uses.CONVERT_MODULE:
            return
        if caller is tensor_uses.ZERO_MODULE and all(shard.is_gradient_applied for shard in record.shards):
            return  # the next step warns, unless they have been cleared by then
        if self._told_of_gradients.get(caller.co_filename) != self._gradients.additions:
            warn(
                f"the gradient of {record.name} is on the ranks, and its .grad is None, so reading, clipping, scaling "
                "or clearing it has no effect. Use pipe.gradients(), pipe.clip_grad_norm_(), pipe.step_with(scale=) "
                f"and pipe.zero_grad(), or opt.zero_grad() of what pipe.optimizer() returns. {_OR_IN_PLACE}"
            )
            self._told_of_gradients[caller.co_filename] = self._gradients.additions

    def after_write(self, watch: Watch) -> None:
        self.release_if_closed(watch)

    # Staleness

    def is_stale(self, watch: Watch) -> bool:
        if not self._records[watch].is_dirty:
            return False
        watch.settle()
        return self._records[watch].is_stale(watch.tensor)

    def warn_of_weights(self, consequence: str) -> None:
        when = "" if self._is_open() else ", before closing the pipeline"
        warn(
            f"the model's weights are behind the pipeline's, so {consequence}. Copy them back with "
            f"{_way_back(self._model)}{when}. {_OR_IN_PLACE}"
        )

    def release_if_closed(self, watch: Watch) -> None:
        """The tensor is up to date, or has a new use. Once the pipeline is closed, nothing can make it stale again."""
        if not self._is_open():
            self._release(watch)

    def _watch_model(self) -> None:
        """Watch just the tensors that it has now."""
        before, self._records = self._records, {}
        for record in self._weights.records():
            watch = Watch.of(record.tensor)
            if watch is None or watch not in before or watch.tensor is not record.tensor:
                watch = Watch.begin(record.tensor, self)
            if watch is not None:
                self._records[watch] = record
        for watch in before.keys() - self._records.keys():
            watch.end(self)

    def _release(self, watch: Watch) -> None:
        del self._records[watch]
        watch.end(self)


@unwatched()
def take_over_from_earlier_pipelines(model: nn.Module, replaced: Container[str] = ()) -> None:
    """Warn if a new pipeline starts from values that an earlier one has moved on from, unless they are `replaced`."""
    found = [
        (name, watch, guard)
        for name, tensor in named_tensors(model).items()
        if (watch := Watch.of(tensor)) is not None
        for guard in watch.watchers
        if isinstance(guard, StaleModelGuard)
    ]
    for name, watch, guard in found:
        if name not in replaced and guard.is_stale(watch):
            guard.warn_of_weights(f"the new pipeline starts from the old value of {name}")
            break
    for _, watch, guard in found:
        if guard in watch.watchers:
            guard.release_if_closed(watch)


class OptimizerGuard:
    """Stepping a plain optimizer over the model's parameters would do nothing, so it raises."""

    def __init__(self, model: nn.Module, gradients: Gradients) -> None:
        self._model, self._gradients = model, gradients
        self.originals: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._warn_once = OnceWarner()
        # PyTorch's table of hooks must not keep the model alive, nor change while a step walks through it.
        # So the hook is weak, and only an explicit `close` removes it.
        check = weakref.WeakMethod(self._check)
        self._handle = register_optimizer_step_pre_hook(lambda optimizer, *_: (check() or _ignore)(optimizer))

    def close(self) -> None:
        self._handle.remove()

    def check_gradients_in_model(self, optimizer: Optimizer) -> None:
        """Before the ranks step for this optimizer."""
        held = (parameter for group in optimizer.param_groups for parameter in group["params"])
        if any(parameter.grad is not None and parameter.grad.any() for parameter in held):
            self._warn_once(
                "the model's parameters have gradients of their own, as from backward(), and the optimizer steps "
                "without them. The ranks have only those of pipe.step(), so compute the whole loss there. "
                f"{_OR_IN_PLACE}"
            )

    def _check(self, optimizer: Optimizer) -> None:
        if _is_wrapper(optimizer):
            return
        if optimizer in self.originals or (self._gradients.exist and self._is_stranded(optimizer)):
            raise PipeCompileError(
                "this optimizer cannot reach the weights and gradients on the ranks. Step the one that "
                f"pipe.optimizer() returns: opt = pipe.optimizer(opt). {_OR_IN_PLACE}"
            )

    def _is_stranded(self, optimizer: Optimizer) -> bool:
        held = {id(parameter): parameter for group in optimizer.param_groups for parameter in group["params"]}
        if all(subclasses.local_grad(parameter) is not None for parameter in held.values()):
            return False  # as for each chunk that a rank steps, which must not walk the model
        ours = [parameter for parameter in self._model.parameters() if id(parameter) in held]
        return bool(ours) and all(subclasses.local_grad(parameter) is None for parameter in ours)


def _way_back(model: nn.Module) -> str:
    if not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
        return "model.load_state_dict(pipe.state_dict())"
    assign = "model.load_state_dict(pipe.state_dict(), assign=True)"
    if any(buffer.is_meta for buffer in tracing.unsaved_buffers(model)):
        return f"pipe.copy_to_model(), since {assign} would leave some buffers on the meta device"
    return assign


def _ignore(optimizer: Optimizer) -> None:
    pass


def _is_wrapper(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("pipecompile.")
