"""Train one model on two ranks, and say what became of it."""

from __future__ import annotations

import copy
import time
import traceback
import warnings
from collections.abc import Iterable
from contextlib import nullcontext

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

import pipecompile
from benchmarks.architectures.batches import Inputs
from benchmarks.architectures.reference import (
    BatchNormByMicrobatch,
    difference,
    eager_results,
    is_random,
    seed_all,
)
from benchmarks.architectures.results import Outcome, Result
from pipecompile.ir.graph import Joint, body, info

RANKS, MICROBATCHES = 2, 3


def try_model(result: Result, model: nn.Module, batches: list[Inputs], hardware: str | None) -> None:
    """Fill in `result`. With `hardware` no operator is timed."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            _judge(result, model, batches, hardware)
    except Exception as error:
        result.detail = f"{type(error).__name__}: {error}\n{traceback.format_exc()}"
        if isinstance(error, pipecompile.PlanError) and "cannot run as" in str(error):
            result.outcome = Outcome.ONE_MICROBATCH
        elif isinstance(error, (pipecompile.CaptureError, pipecompile.PlanError)):
            result.outcome = Outcome.REFUSED
        else:
            result.outcome = Outcome.CRASHED


def _judge(result: Result, model: nn.Module, batches: list[Inputs], hardware: str | None) -> None:
    """A difference has two innocent causes, other random numbers and rounding. Each is taken away for another try."""
    result.outcome = Outcome.PIPELINED
    error = _train(result, model, batches, hardware)
    if error and is_random(model, batches[0]):
        result.compared.append("random, so compared in eval mode")
        error = _train(result, model.eval(), batches, hardware)
        if error and is_random(model, batches[0]):
            result.compared[-1] = "random in eval mode too, so not compared"
            return
    if error:
        doubled = tree_map_only(Tensor, lambda x: x.double() if x.is_floating_point() else x, batches)
        try:
            eager_results(copy.deepcopy(model.double()), doubled[0])
        except RuntimeError:  # a kernel or the model's code has no float64
            pass
        else:
            result.compared.append(f"compared in float64, as in float32 {error}")
            error = _train(result, model, doubled, hardware)
    if error:
        result.outcome, result.detail = Outcome.WRONG, error


def _train(result: Result, model: nn.Module, batches: list[Inputs], hardware: str | None) -> str | None:
    """One step on each batch. Returns the first difference from eager."""
    model, reference, errors = copy.deepcopy(model), copy.deepcopy(model), []
    options = {"microbatches": MICROBATCHES, "hardware": hardware, "device": "cpu"}
    started, cpu_started = time.perf_counter(), time.process_time()
    with pipecompile.compile(model, RANKS, example_inputs=batches[0], **options) as pipe:
        if not result.traces:
            result.compile_seconds = round(time.perf_counter() - started, 1)
            result.compile_cpu_seconds = round(time.process_time() - cpu_started, 1)
        for seed, batch in enumerate(batches):
            pipe.zero_grad()
            seed_all(seed)
            actual = {"loss": pipe.step(**batch), **pipe.gradients()}
            trace = pipe._session.latest.staged.trace
            joint, count = trace.joint, pipe.plan.microbatches
            result.traces = max(result.traces, pipe._compiler.traces)
            result.eager_modules |= {call.module: call.cause for call in joint.eager.values()}
            if reason := _why_not_split(joint, count):
                result.outcome, result.detail = Outcome.ONE_MICROBATCH, reason
                return None
            if layer := _whole_batch_layer(joint, model):
                result.outcome, result.detail = Outcome.WHOLE_BATCH_LAYERS, f"{joint.coupled.reason}; {layer} follows"
            if trace.repeated_inputs:
                result.outcome, result.detail = Outcome.IMAGES_REPEATED, ", ".join(trace.repeated_inputs)
            if module := _dominant_module(result.eager_modules, model):
                result.outcome, result.detail = Outcome.MOSTLY_EAGER, f"{module}: {result.eager_modules[module]}"
            if not all(tensor.isfinite().all() for tensor in actual.values()):
                raise ArithmeticError("the loss or a gradient is not finite")

            if joint.cross_sample and "batch norm" not in result.compared:
                result.compared.append("batch norm")
            rows = len(next(iter(batch.values())))
            seed_all(seed)
            with BatchNormByMicrobatch(rows, count) if joint.cross_sample else nullcontext():
                errors.append(difference(actual, eager_results(reference, batch)))
    return next(filter(None, errors), None)


def _why_not_split(joint: Joint, microbatches: int) -> str | None:
    """A model that is exact only on one micro-batch warns if it is given more."""
    if joint.cross_sample and joint.cross_sample.scope != "statistics":
        return joint.cross_sample.reason
    return None if microbatches > 1 else joint.unsplittable or "the batch was not split"


def _dominant_module(names: Iterable[str], model: nn.Module) -> str | None:
    """The first that has over half of the parameters."""

    def size(module: nn.Module) -> int:
        return sum(parameter.numel() for parameter in module.parameters())

    return next((name for name in names if 2 * size(model.get_submodule(name)) > size(model)), None)


def _whole_batch_layer(joint: Joint, model: nn.Module) -> str | None:
    """The first submodule with weights that runs on the whole batch. A loss may, with the model's own temperature."""
    if joint.coupled is None:
        return None
    layers = {name for name, module in model.named_modules() if name and list(module.parameters(recurse=False))}
    modules = (info(node).origin.module for node in body(joint.coupled.graph))
    return next((module for module in modules if module in layers), None)
