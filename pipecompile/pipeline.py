"""The object that `compile` returns."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer

from pipecompile.capture.batch import NO_TARGET, Batch, read_batch
from pipecompile.capture.tracer import ModelAndLoss
from pipecompile.checkpoint import export, resuming, saving
from pipecompile.compat.bitsandbytes import settle_overrides
from pipecompile.compiler.executable import Executable
from pipecompile.compiler.options import Options
from pipecompile.driver import agreement
from pipecompile.driver.compilation import SessionCompiler
from pipecompile.driver.data_shards import joined
from pipecompile.driver.optimizer import PipelineOptimizer, own_optimizers
from pipecompile.driver.session import Session
from pipecompile.driver.state_dict import copy_to_model, read_state_dict, write_state_dict
from pipecompile.driver.watching import unwatched
from pipecompile.errors import PipeCompileError, warn
from pipecompile.export.weight_values import come_from_files
from pipecompile.generation.borrowing import Borrower
from pipecompile.generation.decoder import Decoder
from pipecompile.inplace.companions import add_companion, check_companion
from pipecompile.inplace.model import InPlaceModel
from pipecompile.inspectable import Inspectable
from pipecompile.ir.profile import Profile
from pipecompile.launch.cluster import Cluster
from pipecompile.launch.interrupts import uninterrupted
from pipecompile.runtime.deferred import DeferredTensor
from pipecompile.runtime.rank import Rank
from pipecompile.utils.files import PathLike
from pipecompile.utils.quantities import parse_bytes


@dataclass(frozen=True)
class StepResult:
    loss: Tensor
    outputs: dict[str | int, Any]
    """On the CPU, without autograd history."""


class Pipeline(Inspectable):
    """A model cut into stages, with the ranks that run them. Make one with `pipecompile.compile`.

    The weights that train live on the ranks; the model keeps its own until you copy `state_dict()` back. With `inplace`
    it has none of its own.
    """

    def __init__(
        self,
        model_and_loss: ModelAndLoss,
        options: Options,
        cluster: Cluster,
        check_devices: Callable[[], None],
        example: Batch | None,
        deferred_tensors: Mapping[str, DeferredTensor | str],
    ) -> None:
        session = Session(model_and_loss.model, cluster, deferred_tensors, options.precision)
        compiler = SessionCompiler(model_and_loss, options, session)
        if example is not None:
            compiler.compile_example(example)
        super().__init__(model_and_loss, options, session, compiler, come_from_files(deferred_tensors))
        self._check_devices = check_devices
        self._loading_layout = compiler.options
        """A script's sampler outlasts a later choice of the replicas. Any parts join into the same batch."""
        self._warned_of_old_gradients = False
        self._borrower = Borrower(session, Decoder(session, compiler, options))
        self._in_place: InPlaceModel | None = None
        if options.inplace:
            session.optimizer_guard.close()
            session.keeper = self._in_place = InPlaceModel(session, compiler, options, check_devices)
        session.keeper.after_change()
        for companion in options.companions:
            add_companion(companion, session, compiler, options, check_devices)

    @unwatched()
    def add_companion(self, model: nn.Module) -> None:
        """As `compile(companions=[model])`. A plan that has been made already does not count its weights."""
        self._session.check_open()
        check_companion(model, [self._session.model, *self._options.companions])
        add_companion(model, self._session, self._compiler, self._options, self._check_devices)
        self._options.companions.append(model)

    # Running

    def step(self, /, *args: Any, **kwargs: Any) -> Tensor:
        """Return the batch's loss and add its gradients, as `model(...)` and `loss.backward()` would.

        The arguments are the model's. With a `loss_fn`, pass its second argument as `target=`.
        """
        return self.step_with(args, kwargs).loss

    @unwatched()
    def step_with(
        self,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        scale: float = 1.0,
        outputs: Iterable[str | int] = (),
    ) -> StepResult:
        """`step(*args, **kwargs)` with options.

        Args:
            scale: The gradients are those of `scale * loss`. The loss that is returned is not scaled.
            outputs: Fields or keys of the model's output to return for the whole batch, as for metrics. Those of a
                tuple go by their indices, and a bare tensor by "output".
        """
        if not isinstance(args, (tuple, list)) or not isinstance(kwargs, Mapping | None):
            raise TypeError("step_with takes a tuple of arguments and a mapping of keywords: step_with((x,), {...})")
        if isinstance(scale, bool) or not isinstance(scale, (numbers.Real, Tensor)) or not math.isfinite(scale):
            error = ValueError if isinstance(scale, float) else TypeError
            raise error(f"scale must be a finite number, not {scale!r}")
        names = (outputs,) if isinstance(outputs, (str, int)) else tuple(dict.fromkeys(outputs))
        if not torch.is_grad_enabled():
            raise PipeCompileError(
                "step() adds gradients, and grad mode is off; for a loss without them call pipe(...)"
            )
        batch = replace(self._training_batch(tuple(args), dict(kwargs or {})), outputs=names)
        if self._session.gradients.any_applied and not (self._warned_of_old_gradients or self._in_place):
            warn(
                "this step adds to gradients that the optimizer has already applied. Clear them with "
                "opt.zero_grad() or pipe.zero_grad(); model.zero_grad() does not reach the ranks, unless you "
                "compile with inplace=True."
            )
            self._warned_of_old_gradients = True
        loss, fields = self._run(batch, True, float(scale))
        return StepResult(loss.reshape(()), fields)

    @unwatched()
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run forward only, and return what the model would, on the CPU and without autograd history."""
        return self._run(
            read_batch(self._model_and_loss.model, args, kwargs, NO_TARGET, self._options.batch_axes), training=False
        )

    @unwatched()
    def generate(self, /, *args: Any, **kwargs: Any) -> Any:
        """The model's `generate`, on the ranks and with their weights. The key-value cache stays there."""
        session = self._session
        if not callable(generate := getattr(session.model, "generate", None)):
            raise TypeError(f"{type(session.model).__name__} has no generate(); for a forward pass call pipe(...)")
        session.check_open()
        self._check_devices()
        with session.generating:
            if not self._in_place:
                session.begin()
            with torch.no_grad(), nullcontext() if self._in_place else self._borrower.borrowing():
                result = generate(*args, **kwargs)
            session.commands.call(Rank.catch_up, lambda rank: ((),))  # which frees the cache, unless it is returned
        return result

    @unwatched()
    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Measure a step on this batch. Gradients, buffers and random generators stay as they were."""
        batch = self._training_batch(args, kwargs)
        executable = self._executable(batch, training=True)
        self._measured = executable, self._session.runner.profile(executable, batch)
        return self._measured[1]

    def train(self, mode: bool = True) -> Self:
        """Set the model's mode, which the next call follows."""
        self._model_and_loss.model.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    @property
    def training(self) -> bool:
        return self._model_and_loss.model.training

    def _training_batch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        if self._model_and_loss.loss_fn is not None and "target" not in kwargs:
            raise TypeError("this pipeline has a loss_fn, so step() needs its target: pipe.step(..., target=y)")
        target = NO_TARGET if self._model_and_loss.loss_fn is None else kwargs.pop("target")
        return read_batch(self._model_and_loss.model, args, kwargs, target, self._options.batch_axes)

    def _run(self, batch: Batch, training: bool, scale: float = 1.0) -> Any:
        executable = self._executable(batch, training)
        with uninterrupted():
            with self._compiler.side_effects(executable.staged.trace, batch):
                result = self._session.runner.run(executable, batch, scale)
            self._session.keeper.after_change()
        return result

    def _executable(self, batch: Batch, training: bool) -> Executable:
        session = self._session
        session.check_open()
        self._check_devices()
        if meta_inputs := [name for name, tensor in batch.tensors.items() if tensor.is_meta]:
            raise ValueError(f"input {meta_inputs[0]!r} is on the meta device and has no values; pass a real batch")
        session.commands.agree(lambda: {"call": "step" if training else "forward", **agreement.of_batch(batch)})
        session.begin()
        return self._compiler.compile_call(batch, training)

    # Loading each replica's rows apart

    @property
    def data_shard(self) -> tuple[int, int]:
        """Which part of each batch this process should load for `join_batch`, and of how many."""
        rank = self._session.cluster.index
        return (0, 1) if rank is None else (rank // self._loading_layout.ranks, self._loading_layout.replicas)

    def join_batch(self, part: Any, padding: Mapping[str | int, float] | None = None) -> Any:
        """Return the whole batch, given this process's `data_shard` of it: tensors in dictionaries, tuples or lists.

        Args:
            padding: From a key or an index to the value that fills out shorter parts, on the right.
        """
        self._session.check_open()
        if not isinstance(padding, Mapping | None):
            raise TypeError(f"padding maps a key or an index to a value, as in {{'labels': -100}}, not {padding!r}")
        if self.data_shard[1] == 1:
            return part
        cluster, depth = self._session.cluster, self._loading_layout.ranks
        parts = cluster.gather(None if (cluster.index or 0) % depth else part)
        return joined(parts[::depth], self._options.batch_axes, padding or {})

    def gather(self, value: Any) -> list[Any]:
        """Wait for the script's other processes under torchrun, and return each one's value."""
        self._session.check_open()
        return self._session.commands.gather(value)

    # Gradients and weights

    @unwatched()
    def optimizer(self, optimizer: Optimizer) -> Optimizer:
        """Return an optimizer that does on the ranks what this one would do to the model's parameters."""
        self._session.check_open()
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"pass an optimizer, as in torch.optim.AdamW(model.parameters()), not {optimizer!r}")
        if isinstance(optimizer, PipelineOptimizer):
            raise ValueError("this optimizer already belongs to a pipeline; pass a new torch.optim optimizer")
        if self._in_place:
            self._in_place.optimizers.adopt(optimizer)
            return optimizer
        settle_overrides(optimizer)
        wrapped = PipelineOptimizer(optimizer, self._session)
        self._session.optimizer_guard.originals.add(optimizer)
        return wrapped

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """As DDP's: steps and backward passes in here do not reduce the replicas' gradients.

        It saves time on the steps that only accumulate. Whatever reads the gradients still sees all their terms.
        """
        with ExitStack() as stack:
            for session in (self._session, *self._session.companions):
                stack.enter_context(session.gradients.no_sync())
            yield

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Scale the gradients so that their norm over all ranks is at most `max_norm`. Returns the norm before."""
        self._session.check_open()
        if not isinstance(max_norm, (numbers.Real, Tensor)):
            raise TypeError(
                f"pass only the largest norm, as in pipe.clip_grad_norm_(1.0), not {type(max_norm).__name__}"
            )
        if not float(max_norm) >= 0 or not float(norm_type) > 0:
            raise ValueError(f"max_norm must be at least 0 and norm_type above 0, not {max_norm} and {norm_type}")
        if self._in_place:
            return clip_grad_norm_(self._session.model.parameters(), float(max_norm), float(norm_type))
        with uninterrupted():
            return self._session.gradients.clip(float(max_norm), float(norm_type))

    @property
    def loss_scale(self) -> float:
        """What a step under float16 autocast multiplies its loss by. Gradients are unscaled before you see them."""
        return self._session.gradients.loss_scale.value

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear every parameter's gradient."""
        self._session.check_open()
        if self._in_place:
            self._session.model.zero_grad(set_to_none)
        else:
            self._session.gradients.zero(set_to_none)

    @unwatched()
    def gradients(self) -> dict[str, Tensor]:
        """The gradients on the CPU, under the names of `model.named_parameters()`. One without is left out."""
        self._session.begin(insist=False)
        return self._session.gradients.read()

    @unwatched()
    def state_dict(self) -> dict[str, Any]:
        """What `model.state_dict()` would hold had the model itself been trained, on the CPU."""
        self._session.begin(insist=False)
        self._session.weights.warn_of_conflicts()
        return read_state_dict(self._session)

    @uninterrupted()
    @unwatched()
    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Set the ranks' weights, as `model.load_state_dict` would the model's. The model is not changed."""
        self._session.begin(insist=False)
        result = write_state_dict(self._session, state_dict, strict)
        self._session.keeper.after_change()
        return result

    @unwatched()
    def copy_to_model(self) -> None:
        """Give the model's own tensors the pipeline's values. Those on the meta device move to the CPU.

        Unlike a state dict, this includes the buffers that are not saved, so a meta model can be called afterwards.
        """
        self._session.begin(insist=False)
        if not self._in_place:
            copy_to_model(self._session)
            self._session.keeper.after_change()

    # Checkpoints

    @uninterrupted()
    @unwatched()
    def save(self, path: PathLike, opt: Optimizer | Sequence[Optimizer] | None = None, extra: Any = None) -> None:
        """Write a checkpoint to a folder, whole or not at all. Gradients are not saved, so save after `opt.step()`.

        Args:
            opt: What `optimizer()` returned, or a list of those.
            extra: What `load` will return: tensors, arrays, numbers and strings, in any containers.
        """
        saving.save(self._for_saving(), path, self._own_optimizers(opt), extra)

    @uninterrupted()
    @unwatched()
    def load(self, path: PathLike, opt: Optimizer | Sequence[Optimizer] | None = None) -> Any:
        """Resume from a checkpoint of any plan and number of ranks, and return its `extra`. Gradients are cleared.

        One that is damaged or does not fit raises CheckpointError, and nothing changes.
        """
        extra = resuming.load(self._with_ranks(), self._options.gpus, path, self._own_optimizers(opt))
        if self._in_place:
            self._in_place.optimizers.show_loaded(_listed(opt))
        self._session.keeper.after_change()
        return extra

    @unwatched()
    def export_safetensors(self, folder: PathLike, max_shard_size: float | str = "2GB") -> None:
        """Write the weights for `from_pretrained` and `weights=`. Each rank writes its own, a shard at a time."""
        size = parse_bytes(max_shard_size, "max_shard_size")
        export.export_safetensors(self._for_saving(), self._options.gpus, folder, size)

    def _own_optimizers(self, opt: Any) -> list[PipelineOptimizer]:
        given = _listed(opt)
        if self._in_place:
            given = [self._in_place.optimizers.for_checkpoint(each) for each in given]
        return own_optimizers(given, self._session)

    def _for_saving(self) -> Session:
        self._with_ranks().weights.warn_of_conflicts()
        return self._session

    def _with_ranks(self) -> Session:
        self._session.begin(insist=False)
        self._check_devices()
        return self._session

    # Ending

    def close(self) -> None:
        """End the workers. Inspection still works.

        A model in place gets its values back. Otherwise they go with the workers, so take `state_dict()` first.
        """
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Pipeline({type(self._model_and_loss.model).__name__}, gpus={self._options.gpus})"


def _listed(opt: Any) -> list[Any]:
    return [] if opt is None else list(opt) if isinstance(opt, (list, tuple)) else [opt]
