"""`Pipeline.load`. It checks everything, and only then changes anything.

Before the first batch no plan says which rank needs what. So the weights become deferred tensors and the optimizer's
state becomes handles, which the ranks read when they are given them. Until then every process keeps the files open.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipecompile.checkpoint import folder
from pipecompile.checkpoint.calls import agreed_path, listed, on_ranks
from pipecompile.checkpoint.generators import set_generators
from pipecompile.checkpoint.keys import Keys, stateful_modules
from pipecompile.checkpoint.manifest import Entries
from pipecompile.checkpoint.run import EXTRA, RUN, RunState, SavedOptimizer
from pipecompile.driver.loss_scale import LossScale
from pipecompile.driver.optimizer import PipelineOptimizer
from pipecompile.driver.session import Session
from pipecompile.errors import CheckpointError
from pipecompile.ir.dtypes import MASTER_DTYPE
from pipecompile.loading.matching import dtype_family
from pipecompile.runtime import checkpoints, plain_data
from pipecompile.runtime.checkpoint_files import OpenFile, Record, Saved, SavedTensor, files_of
from pipecompile.runtime.deferred import DeferredCall, DeferredTensor, View
from pipecompile.runtime.optimizer import Common

_OTHER_MODEL = "Nothing was loaded. Build the model as it was built when it was saved."
_OTHER_OPTIMIZER = "Nothing was loaded. Build the optimizer as it was built then, or leave it out to start it afresh."


def load(session: Session, ranks: int, path: Any, optimizers: Sequence[PipelineOptimizer]) -> Any:
    source = agreed_path(session.commands, "load", path, {"number of optimizers": len(optimizers)})
    keys = Keys(session)
    try:
        entries = _open(session, source)
        run: RunState = _read(session, entries, RUN)
        tensors = _match_tensors(session, keys, run, entries, source)
        _match_optimizers(optimizers, keys, run["optimizers"], source)
        extra = _read(session, entries, EXTRA)
        shares = _shared_out({record for saved in entries.values() for record in saved.records}, ranks)
        on_ranks(session.commands, checkpoints.verify, lambda rank: (shares[rank],))
        _match_quantization(keys, entries, source)
        _set_module_states(session, run["module_states"], source)
    except CheckpointError:
        close_unneeded_files(session)
        raise
    except OSError as error:
        raise CheckpointError(f"{source} cannot be read, and nothing was loaded: {error}") from None

    session.gradients.zero(set_to_none=True)
    _load_tensors(session, keys, run, tensors)
    for optimizer, saved in zip(optimizers, run["optimizers"], strict=False):
        optimizer.resume(Common(**saved["common"]), _optimizer_state(saved, keys, entries))
    close_unneeded_files(session)

    session.gradients.loss_scale = LossScale(**run["loss_scale"])
    session.runner.steps = run["steps"]
    of_ranks, of_scripts = run["rank_generators"], run["script_generators"]
    if len(of_ranks) == ranks:
        on_ranks(session.commands, checkpoints.set_generators, lambda rank: (of_ranks[rank],))
    set_generators(of_scripts[(session.commands.index or 0) % len(of_scripts)])
    return extra


def _load_tensors(session: Session, keys: Keys, run: RunState, tensors: Mapping[str, SavedTensor]) -> None:
    weights = session.weights
    deferred_tensors = {name: _deferred(saved, weights.in_model[name]) for name, saved in tensors.items()}
    weights.load_deferred(deferred_tensors, _masters(session, keys, run, tensors))
    for name, saved in tensors.items():
        weights[name].checkpoint = saved
    # A non-persistent buffer is in a checkpoint exactly if training had changed it by then.
    unsaved = weights.records(sorted(keys.optional - tensors.keys()))
    weights.revert([record for record in unsaved if record.is_trained])
    for record in weights.records(keys.optional & tensors.keys()):
        record.is_trained = True


def _optimizer_state(saved: SavedOptimizer, keys: Keys, entries: Entries) -> dict[str, dict[Any, Saved]]:
    """By the parameters' names."""
    names = {key: name for name, key in keys.of.items()}
    state = {}
    for key, places in saved["state"].items():
        if key in names:
            state[names[key]] = {entry: entries[place] for entry, place in places.items()}
    return state


def close_unneeded_files(session: Session) -> None:
    """A deleted file takes up its disk for as long as it is open."""
    if session.open_files:
        _keep_open(session, ())


def _keep_open(session: Session, more: Iterable[str]) -> None:
    unread: list[Any] = []
    for record in session.weights.records():
        if record.is_deferred or record.pending_master is not None:
            unread.append(record.checkpoint)
        else:
            record.checkpoint = None
    for optimizer in session.optimizers:
        for state in optimizer.waiting_state().values():
            unread += state.values()
    paths = sorted({*more, *files_of(unread)})
    on_ranks(session.commands, checkpoints.keep_open, lambda rank: (paths,))
    session.open_files = [OpenFile.at(path) for path in paths]


def _open(session: Session, path: Path) -> Entries:
    """Another run may save there at this moment, and take the files away. Then its save is the one to load."""
    cluster, previous = session.commands, None
    while True:
        pointer = cluster.from_first(lambda: folder.read_pointer(path))
        try:
            entries = cluster.from_first(lambda: folder.read_entries(path, pointer))  # noqa: B023
            _keep_open(session, files_of(entries.values()))
            return entries
        except CheckpointError:
            if pointer == previous:
                raise
            previous = pointer


def _read(session: Session, entries: Entries, key: str) -> Any:
    data = session.commands.from_first(entries[key].records[0].read)
    try:
        return plain_data.loads(data)
    except Exception as error:  # the unpickler has many kinds
        raise CheckpointError(
            f"{key} in the checkpoint cannot be read: {plain_data.reason(error)}. Nothing was loaded. If you trust "
            "that, allow it with torch.serialization.add_safe_globals([TheClass]), as the run that saved it did."
        ) from None


def _match_tensors(session: Session, keys: Keys, run: RunState, entries: Entries, path: Path) -> dict[str, SavedTensor]:
    """By name. A non-persistent buffer is there only if training had changed it, and is taken only if it fits."""
    if difference := _difference(run["tensors"], keys.required, "the model"):
        raise CheckpointError(f"{path} is another model's: {difference}. {_OTHER_MODEL}")
    tensors = session.weights.in_model
    found: dict[str, SavedTensor] = {}
    for key, name in keys.required.items():
        saved, tensor = entries[key], tensors[name]
        assert isinstance(saved, SavedTensor)
        if not _fits(saved, tensor):
            raise CheckpointError(
                f"{path} is another model's: {key} is {saved.dtype} {list(saved.shape)} there, and {tensor.dtype} "
                f"{list(tensor.shape)} in the model. {_OTHER_MODEL}"
            )
        if found.setdefault(name, saved) != saved:
            raise CheckpointError(
                f"{path} is another model's: {keys.of[name]} and {key} are two tensors there, and tied in the model. "
                f"{_OTHER_MODEL}"
            )
    for name in sorted(keys.optional):
        changed = entries.get(keys.of[name])
        if isinstance(changed, SavedTensor) and _fits(changed, tensors[name]):
            found[name] = changed
    return found


def _match_quantization(keys: Keys, entries: Entries, path: Path) -> None:
    """Packed weights are loaded and their scales are not, so the model must have the same."""
    for key, tensor in keys.quantization.items():
        saved = entries.get(key)
        value = _deferred(saved, tensor).build(key) if isinstance(saved, SavedTensor) and _fits(saved, tensor) else None
        if value is None or not value.equal(tensor.cpu()):
            raise CheckpointError(f"{path} was quantized otherwise than the model: {key} differs. {_OTHER_MODEL}")


def _fits(saved: SavedTensor, tensor: Tensor) -> bool:
    return saved.shape == tensor.shape and dtype_family(saved.dtype) == dtype_family(tensor.dtype)


def _match_optimizers(
    optimizers: Sequence[PipelineOptimizer], keys: Keys, saved: Sequence[SavedOptimizer], path: Path
) -> None:
    if optimizers and len(optimizers) != len(saved):
        held = listed([optimizer["kind"] for optimizer in saved]) or "no optimizer"
        given = listed([optimizer.kind for optimizer in optimizers])
        raise CheckpointError(
            f"{path} was saved with {held}, and load() was given {given}. "
            "Nothing was loaded. Pass what save() was given, or no optimizer to load only the weights."
        )
    for optimizer, other in zip(optimizers, saved, strict=False):
        groups = optimizer.names()
        if (optimizer.kind, len(groups)) != (other["kind"], len(other["groups"])):
            raise CheckpointError(
                f"{path} is another optimizer's: {other['kind']} with {len(other['groups'])} group(s), not "
                f"{optimizer.kind} with {len(groups)}. {_OTHER_OPTIMIZER}"
            )
        for index, (names, group) in enumerate(zip(groups, other["groups"], strict=True)):
            if difference := _difference(group, [keys.of[name] for name in names], "this one"):
                raise CheckpointError(
                    f"{path} is another optimizer's: in group {index} {difference}. {_OTHER_OPTIMIZER}"
                )


def _difference(saved: Collection[str], here: Collection[str], subject: str) -> str:
    missing, surplus = sorted(set(here) - set(saved)), sorted(set(saved) - set(here))
    parts = []
    if missing:
        parts.append(f"it lacks {listed(missing)}")
    if surplus:
        parts.append(f"{subject} lacks {listed(surplus)}")
    return ", and ".join(parts)


def _set_module_states(session: Session, states: Mapping[str, Any], path: Path) -> None:
    """This runs the model's code, which may refuse. So it is the first change, and is undone then."""
    modules = stateful_modules(session.model)

    def described(names: Iterable[str]) -> list[str]:
        return [f"the extra state of {name or 'the root'}" for name in names]

    if difference := _difference(described(states), described(modules), "the model"):
        raise CheckpointError(f"{path} is another model's: {difference}. {_OTHER_MODEL}")
    before: dict[str, Any] = {}
    for name, module in modules.items():
        before[name] = copy.deepcopy(module.get_extra_state())
        try:
            module.set_extra_state(states[name])
        except Exception as error:
            for earlier, state in before.items():
                with suppress(Exception):
                    modules[earlier].set_extra_state(state)
            raise CheckpointError(
                f"{type(module).__name__}.set_extra_state refused what {path} holds for it: {error!r}. {_OTHER_MODEL}"
            ) from error


def _shared_out(records: Iterable[Record], ranks: int) -> list[list[Record]]:
    """About as many bytes for each rank, and in runs, so that each reads a file from front to back."""
    ordered = sorted(records)
    starts = list(itertools.accumulate((record.length for record in ordered), initial=0))
    shares: list[list[Record]] = [[] for _ in range(ranks)]
    for record, start in zip(ordered, starts, strict=False):
        shares[start * ranks // starts[-1]].append(record)
    return shares


def _masters(
    session: Session, keys: Keys, run: RunState, tensors: Mapping[str, SavedTensor]
) -> dict[str, DeferredTensor]:
    """What was saved as a master weight becomes one again, as does a trainable weight that was saved in float32."""
    masters, saved_as_masters = {}, set(run.get("masters", ()))
    for name, saved in tensors.items():
        weight = session.weights.in_model[name]
        is_wanted = weight.requires_grad or keys.of[name] in saved_as_masters
        if session.precision.has_master(weight) and is_wanted and saved.dtype.itemsize > weight.itemsize:
            masters[name] = _deferred(saved, weight, MASTER_DTYPE)
    return masters


def _deferred(saved: SavedTensor, like: Tensor, dtype: torch.dtype | None = None) -> DeferredTensor:
    """In the memory order of the model's tensor, and by default in its dtype."""
    layout = torch.empty_like(like, device="meta", dtype=dtype)
    view = View(0, layout.untyped_storage().nbytes(), layout.dtype, tuple(layout.shape), layout.stride(), 0)
    return DeferredTensor((DeferredCall(saved.read, (), {}, (view,)),), (view,))
