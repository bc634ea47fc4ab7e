"""Compare a pipeline with the unsplit model."""

import copy
import re
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import pipecompile
from pipecompile.driver.watching import unwatched

TOLERANCE = 1e-4


def eager_step(model, *args, loss_fn=None, weight=1, **kwargs):
    """Add the batch's gradients to the model, and return its loss."""
    if loss_fn is not None:
        target = kwargs.pop("target")
        loss = loss_fn(model(*args, **kwargs), target)
    else:
        output = model(*args, **kwargs)
        loss = output if isinstance(output, torch.Tensor) else output["loss"]
    (weight * loss).backward()
    return weight * loss.detach().reshape(())


def gradients_of(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


def assert_same_tensors(actual, expected, tolerance=TOLERANCE):
    """Each tensor by its relative error. One that is zero in theory holds only rounding, and must stay that small."""
    assert list(actual) == list(expected)
    norms = {name: tensor.double().norm().item() for name, tensor in expected.items()}
    noise = 1e-7 * max(norms.values())
    for name, tensor in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (tensor.shape, tensor.dtype), name
        error = (actual[name].double() - tensor.double().cpu()).norm().item()
        limit = noise if norms[name] < noise else tolerance * norms[name]
        assert error <= limit, f"{name}: error {error:.2e}, norm {norms[name]:.2e}"


def assert_step_matches(pipe, reference, *args, loss_fn=None, tolerance=TOLERANCE, **kwargs):
    """Run one step on both, and compare the loss and every gradient so far."""
    loss = pipe.step(*args, **kwargs)
    expected = eager_step(reference, *args, loss_fn=loss_fn, **kwargs)
    torch.testing.assert_close(loss, expected.cpu(), rtol=tolerance, atol=0)
    assert_same_tensors(pipe.gradients(), gradients_of(reference), tolerance)


def assert_mixing_step_matches(pipe, reference, *args, match="", **kwargs):
    """The rows are found to mix, and the step is exact: by a coupled part, or else unsplit and with a warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", pipecompile.PipeCompileWarning)
        assert_step_matches(pipe, reference, *args, **kwargs)
    report, told = pipe.report_data(), " ".join(str(warning.message) for warning in caught)
    assert report["coupled"] or (pipe.plan.microbatches == 1 and "one micro-batch" in told)
    assert re.search(match, report["coupled"] or told)


def compile_with_reference(model, gpus, **options):
    return pipecompile.compile(model, gpus, **options), copy.deepcopy(model)


def check(model, *args, gpus=3, microbatches=3, split_at=None, schedule="zero_bubble", loss_fn=None, **kwargs):
    """Two accumulating steps give eager's losses and gradients. The batch is really split, or this raises."""
    options = {"microbatches": microbatches, "split_at": split_at, "schedule": schedule, "loss_fn": loss_fn}
    pipe, reference = compile_with_reference(model, gpus, **options)
    for _ in range(2):
        assert_step_matches(pipe, reference, *args, loss_fn=loss_fn, **kwargs)
    return pipe


def eager_loop(model, count, *args, loss_fn=None, **kwargs):
    """Add the gradients of `count` parts of the batch, each weighted by its rows, and return the loss."""
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: Parts(tensor.tensor_split(count)), (args, kwargs))
    rows = [len(part) for part in next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Parts)).parts]
    total = 0
    for index in range(count):
        part, keywords = tree_map_only(Parts, lambda each, index=index: each.parts[index], (args, kwargs))
        total += eager_step(model, *part, loss_fn=loss_fn, weight=rows[index] / sum(rows), **keywords)
    return total


class Parts:
    def __init__(self, parts):
        self.parts = parts


def assert_loop_matches(pipe, reference, *args, loss_fn=None, tolerance=TOLERANCE, **kwargs):
    loss = pipe.step(*args, **kwargs)
    expected = eager_loop(reference, pipe.plan.microbatches, *args, loss_fn=loss_fn, **kwargs)
    torch.testing.assert_close(loss, expected.cpu(), rtol=tolerance, atol=0)
    assert_same_tensors(pipe.gradients(), gradients_of(reference), tolerance)


def left_in_model(tensor):
    """A copy of a tensor of the model that may be stale, without the warning."""
    with unwatched():
        return tensor.detach().clone()
