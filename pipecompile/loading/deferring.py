"""Decide, when a model is compiled, where each of its tensors will get its first value."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pipecompile.compat import hugging_face
from pipecompile.errors import CheckpointError
from pipecompile.launch.cluster import Cluster
from pipecompile.loading.files import read_headers
from pipecompile.loading.initializers import initialize
from pipecompile.loading.matching import Matching
from pipecompile.runtime.deferred import DeferredTensor

logger = logging.getLogger("pipecompile")


def defer_initialization(model: nn.Module, weights: Any, cluster: Cluster) -> dict[str, DeferredTensor | str]:
    """By name: how to make each tensor, or the error for whoever needs it. One that keeps its value is left out.

    Without `weights` nothing is raised here, since planning needs no values and `load_state_dict` may bring them.
    """
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    tensors = {name: tensor for name, tensor in tensors.items() if not nn.parameter.is_lazy(tensor)}
    if weights is None:
        return _initialized(model, {name: tensor for name, tensor in tensors.items() if tensor.is_meta}, cluster)

    matching = Matching(model, read_headers(weights))
    own = _added_tensors(model)
    by_id = matching.deferred_tensors(replaceable=own)
    stored = {name: by_id[id(tensor)] for name, tensor in tensors.items() if id(tensor) in by_id}
    exempt = {*map(id, own), *hugging_face.adapter_tensors(model)}
    absent = {name: tensor for name, tensor in tensors.items() if name not in stored}
    missing = [name for name, tensor in absent.items() if id(tensor) in matching.saved and id(tensor) not in exempt]
    unsaved = [name for name in missing if hugging_face.is_never_saved(matching.core, _key(matching, absent, name))]
    _refuse([name for name in missing if name not in unsaved], absent, matching, weights)

    made = _initialized(model, {name: tensor for name, tensor in absent.items() if tensor.is_meta}, cluster)
    for outcome in made.values():
        if isinstance(outcome, str):
            raise CheckpointError(outcome)
    _refuse([name for name in unsaved if _is_random(made.get(name))], absent, matching, weights)
    if (unused := matching.unused_keys()) and os.environ.get("RANK", "0") == "0":
        logger.warning("pipecompile: the model has no place for %s in %s", _listed(unused), weights)
    return stored | made


def _added_tensors(model: nn.Module) -> list[Tensor]:
    """The tensors that have values in a model on the meta device, as a new head's do. The files may lack them."""
    if not any(parameter.is_meta for parameter in model.parameters()):
        return []
    added: list[Tensor] = [parameter for parameter in model.parameters() if not parameter.is_meta]
    for module in model.modules():
        if not any(parameter.is_meta for parameter in module.parameters(recurse=False)):
            added += [buffer for buffer in module.buffers(recurse=False) if not buffer.is_meta]
    return added


def _initialized(model: nn.Module, wanted: Mapping[str, Tensor], cluster: Cluster) -> dict[str, DeferredTensor | str]:
    if not wanted:
        return {}
    with torch.random.fork_rng([]):
        seed = _draw_seed()
    made = cluster.from_first(lambda: initialize(model, wanted, seed))
    if any(map(_is_random, made.values())):
        _draw_seed()  # only then, so that dropout does the same in a model from files as in one loaded whole
    errors = {name: no_value(name, reason) for name, reason in made.items() if isinstance(reason, str)}
    return made | errors


def _is_random(outcome: DeferredTensor | str | None) -> bool:
    return isinstance(outcome, DeferredTensor) and outcome.is_random


def no_value(name: str, reason: str) -> str:
    return (
        f"{name} is on the meta device and has no value: {reason}. Set it in a reset_parameters() method of its "
        'module, or create it with device="cpu". If a state dict holds it, weights= and pipe.load_state_dict() serve '
        "too."
    )


def _draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def _key(matching: Matching, tensors: Mapping[str, Tensor], name: str) -> str:
    return matching.keys.get(id(tensors[name]), name)


def _refuse(missing: Sequence[str], tensors: Mapping[str, Tensor], matching: Matching, weights: object) -> None:
    if not missing:
        return
    keys = matching.unused_keys()
    unused = f" They hold {_listed(keys)}, which the model lacks." if keys else ""
    way_out = "To start a module afresh, build it on the CPU and the rest on the meta device."
    if hugging_face.should_be_tied(matching.core, _key(matching, tensors, missing[0])) and len(missing) == 1:
        way_out = "If the model has lost a tie, as under init_empty_weights(), call model.tie_weights()."
    raise CheckpointError(
        f"the files of {weights} lack {_listed(missing)}.{unused} Check that they are this model's. {way_out}"
    )


def _listed(names: Sequence[str], shown: int = 4) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
