"""A second model on a pipeline's ranks, such as DPO's reference. It is in place, and is not meant to train."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from torch import nn

from pipecompile.capture.batch import Batch
from pipecompile.capture.tracer import ModelAndLoss
from pipecompile.compiler.options import Options
from pipecompile.compiler.precision import Precision
from pipecompile.driver import agreement
from pipecompile.driver.compilation import SessionCompiler
from pipecompile.driver.guards import take_over_from_earlier_pipelines
from pipecompile.driver.session import Session
from pipecompile.inplace.calls import plan_for_training
from pipecompile.inplace.model import InPlaceModel
from pipecompile.launch.guests import GuestCluster
from pipecompile.loading.deferring import defer_initialization


def check_companion(model: object, others: list[nn.Module]) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"a companion must be a torch.nn.Module, not a {type(model).__name__}")
    taken = {id(tensor) for other in others for tensor in (*other.parameters(), *other.buffers())}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if id(tensor) in taken:
            raise ValueError(f"the companion shares {name} with another model of the pipeline; pass a deepcopy() of it")
    return model


def add_companion(
    model: nn.Module, host: Session, host_compiler: SessionCompiler, options: Options, check_devices: Callable[[], None]
) -> None:
    """One with the host's parameter names and shapes is cut where the host is, which is where the plan counts it."""
    for earlier in InPlaceModel.of(model):
        earlier.end()
    take_over_from_earlier_pipelines(model)
    cluster = GuestCluster(host.cluster, len(host.companions))
    cluster.agree(lambda: agreement.of_model(model, None, None))
    own = _options_for(options)
    session = Session(model, cluster, defer_initialization(model, None, cluster), own.precision)
    compiler = SessionCompiler(ModelAndLoss(model, None, cluster.device), own, session)
    is_twin = _shapes(model) == _shapes(host.model)

    def follow_host(batch: Batch) -> None:
        if is_twin and (host.latest is None or host_compiler.is_provisional):
            plan_for_training(host, host_compiler, batch)
        if options.chooses_replicas:
            compiler.fix_replicas(host_compiler.options.replicas)
        if is_twin and host.latest is not None:
            compiler.adopt(host.latest.staged.strategy)

    session.optimizer_guard.close()
    session.keeper = in_place = InPlaceModel(session, compiler, own, check_devices)
    in_place.calls.before_first_plan = follow_host
    host.companions.append(session)


def _options_for(host: Options) -> Options:
    """Without what names the host's modules, and without the memory that only training needs."""
    return replace(
        host,
        inplace=True,
        companions=[],
        plan=None,
        split_at=(),
        costs={},
        split_layers="auto" if host.split_layers else False,
        optimizer_bytes=0,
        precision=Precision(grad_dtype=None),
    )


def _shapes(model: nn.Module) -> list[tuple[str, tuple[int, ...]]]:
    return [(name, tuple(parameter.shape)) for name, parameter in model.named_parameters()]
