"""`Pipeline.save`. Each rank writes what it owns, and the first process the rest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pipecompile.checkpoint import folder
from pipecompile.checkpoint.calls import DriverFile, agreed_path, explained, on_ranks
from pipecompile.checkpoint.generators import read_generators
from pipecompile.checkpoint.keys import Keys, stateful_modules
from pipecompile.checkpoint.manifest import OURS
from pipecompile.checkpoint.resuming import close_unneeded_files
from pipecompile.checkpoint.run import EXTRA, RUN, RunState, SavedOptimizer
from pipecompile.driver.optimizer import PipelineOptimizer
from pipecompile.driver.session import Session
from pipecompile.driver.weights import Weights
from pipecompile.runtime import checkpoints, plain_data
from pipecompile.runtime.checkpoint_files import Saved, SavedTensor, value_of
from pipecompile.utils.files import checked_path


def save(session: Session, path: Any, optimizers: Sequence[PipelineOptimizer], extra: Any) -> None:
    cluster = session.commands
    target = agreed_path(cluster, "save", path, {"number of optimizers": len(optimizers)})
    close_unneeded_files(session)
    with explained(f"the save to {target} failed, and nothing was lost"), ExitStack() as cleanup:
        subfolder = cluster.from_first(lambda: cleanup.enter_context(folder.new_save(checked_path(target, "folder"))))
        file = DriverFile(cluster, folder.data_file(subfolder, None), cleanup)
        saved_extra = file.write(lambda writer: writer.add_bytes(plain_data.dumps(extra, "extra")))
        entries = _write_state(session, optimizers, subfolder, file) | {EXTRA: saved_extra}
        file.close()
        cluster.from_first(lambda: folder.commit(subfolder, entries, target))


def _write_state(
    session: Session, optimizers: Sequence[PipelineOptimizer], subfolder: Path, file: DriverFile
) -> dict[str, Saved]:
    cluster, weights, keys = session.commands, session.weights, Keys(session)
    entries = {key: file.add(value, key) for key, value in _flattened(keys.others()).items()}

    changed = {keys.of[name]: name for name in sorted(keys.optional) if weights[name].is_trained}
    name_of_key = keys.required | changed
    records = weights.records(dict.fromkeys(name_of_key.values()))
    shards = [shard for record in records if record.is_placed for shard in record.shards]
    started = [optimizer.key for optimizer in optimizers if optimizer.is_on_ranks]

    def arguments(rank: int) -> tuple[Any, ...]:
        own = [shard.key for shard in shards if shard.owner == rank]
        return folder.data_file(subfolder, rank), own, started, "masters"  # a weight is only its master's rounded value

    written = on_ranks(cluster, checkpoints.write, arguments)
    saved_shards = {key: saved for part in written for key, saved in part.tensors.items()}
    tensors = {record.name: _whole(weights, record.name, saved_shards, file) for record in records}
    entries |= {key: tensors[name] for key, name in name_of_key.items()}

    described = []
    for index, optimizer in enumerate(optimizers):
        states = _states(optimizer, [part.states.get(optimizer.key, {}) for part in written], file)
        described.append(_describe(optimizer, keys, states, f"{OURS}optimizer.{index}.", entries))
    run = RunState(
        tensors=list(keys.required),
        masters=[keys.of[name] for name, saved in tensors.items() if saved.dtype != weights.in_model[name].dtype],
        module_states={name: module.get_extra_state() for name, module in stateful_modules(session.model).items()},
        optimizers=described,
        loss_scale=asdict(session.gradients.loss_scale),
        steps=session.runner.steps,
        script_generators=cluster.gather(read_generators()),
        rank_generators=on_ranks(cluster, checkpoints.generators, lambda rank: ()),
    )
    return entries | {RUN: file.add(run, "the optimizer's settings or a module's extra state")}


def _whole(weights: Weights, name: str, shards: Mapping[str, SavedTensor], file: DriverFile) -> SavedTensor:
    """Before the first step no rank holds a tensor. Then it passes through this process."""
    if weights[name].is_placed:
        return SavedTensor.cat([shards[key] for key in weights[name].keys])
    return file.add_tensor((weights.read_masters([name]) or weights.read([name]))[name])


def _states(
    optimizer: PipelineOptimizer, written: Sequence[Mapping[str, dict[Any, Saved]]], file: DriverFile
) -> dict[str, dict[Any, Saved]]:
    if optimizer.is_on_ranks:
        return optimizer.whole_state(written)

    def add(value: Any, what: str) -> Saved:
        return file.write(lambda writer: writer.add(value_of(value), what))

    return {
        name: {entry: add(value, f"the optimizer's {entry} of {name}") for entry, value in state.items()}
        for name, state in optimizer.waiting_state().items()
    }


def _describe(
    optimizer: PipelineOptimizer,
    keys: Keys,
    states: Mapping[str, Mapping[Any, Saved]],
    prefix: str,
    entries: dict[str, Saved],
) -> SavedOptimizer:
    """Adds the state to `entries`, flattened and under its parameter's key, which no plan changes."""
    places: dict[str, dict[Any, str]] = {}
    for name, state in states.items():
        places[keys.of[name]] = {entry: f"{prefix}{keys.of[name]}.{entry}" for entry in state}
        entries |= dict(zip(places[keys.of[name]].values(), state.values(), strict=True))
    common = optimizer.common()
    for index, settings in common.settings.items():
        common.settings[index] = {key: value for key, value in settings.items() if not callable(value)}
    groups = [[keys.of[name] for name in names] for names in optimizer.names()]
    return SavedOptimizer(kind=optimizer.kind, groups=groups, common=common._asdict(), state=places)


def _flattened(state: dict[str, Any]) -> dict[str, Any]:
    """Under the keys that torch.distributed.checkpoint will ask for."""
    from torch.distributed.checkpoint import DefaultSavePlanner

    planner = DefaultSavePlanner()
    planner.set_up_planner(state)
    return dict(planner.state_dict)
