"""TRL's fused output head, as a product and a cross-entropy.

TRL's trainers call `ChunkedLogProbFunction` from the model's root. It launches Triton kernels on CUDA, and elsewhere
loops over tiles of the logits. Written as below, it splits into micro-batches and into shards of the vocabulary like
any other head, and the planner decides whether its logits are kept or computed again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from pipecompile.ops.logit_statistics import Statistics

METRICS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
Results = tuple[Tensor | None, ...]


def log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None = None,
    logit_scale: float = 1.0,
    outputs: tuple[str, ...] = METRICS,
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
    vocab_size: int | None = None,
) -> Results:
    """Each target's log-probability, the METRICS or None for each, and the log-probabilities of `score_ids`."""
    if vocab_size is not None and vocab_size != weight.shape[0]:
        weight, bias = weight[:vocab_size], None if bias is None else bias[:vocab_size]
    logits = _times(_projected(hidden, weight, bias).float(), logit_scale)
    if final_logit_softcapping is not None:
        logits = final_logit_softcapping * torch.tanh(logits / final_logit_softcapping)
    logits = _times(logits, 1 / temperature)

    normalized = logits.log_softmax(1)
    if support_ids is None:
        picked = -F.nll_loss(normalized, targets.long(), reduction="none")
        scores = None if score_ids is None else _at(normalized, score_ids)
    else:
        picked, scores = _within_support(logits, targets, support_ids, score_ids)
    if scores is not None and score_ids is not None:
        scores = scores.masked_fill(score_ids < 0, 0.0)

    # The metrics come last, since a head is sharded only if nothing reads its logits before the loss does.
    metrics = _metrics(logits, normalized, targets) if set(outputs) & set(METRICS) else {}
    return picked, *(metrics[name] if name in outputs else None for name in METRICS), scores


def never_selects_tokens(device: torch.device) -> bool:
    """On CUDA TRL scores only the tokens that have a label. Scoring all, as it does elsewhere, keeps shapes fixed."""
    return False


def _projected(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    product = F.linear(hidden.to(dtype), weight.to(dtype))
    return product if bias is None else product + bias.to(dtype)  # TRL rounds the product first


def _times(logits: Tensor, factor: float) -> Tensor:
    return logits if factor == 1 else logits * factor


def _at(values: Tensor, ids: Tensor) -> Tensor:
    """Where an id is padding, the result is of no use."""
    return values.gather(1, ids.long().clamp(min=0))


def _within_support(
    logits: Tensor, targets: Tensor, support_ids: Tensor, score_ids: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The log-probabilities of the targets and of `score_ids`, among only those classes that a token's support has."""
    ids = support_ids.sort(1).values
    is_repeated = ids == F.pad(ids[:, :-1], (1, 0), value=-1)
    is_member = (ids >= 0) & (ids < logits.shape[1]) & ~is_repeated
    is_target = is_member & (ids == targets[:, None])
    lowest = torch.finfo(logits.dtype).min  # with -inf, an empty support would have a gradient of NaN
    members = _at(logits, ids.masked_fill(~is_member, 0)).masked_fill(~is_member, lowest)
    target = _at(logits, targets[:, None])[:, 0]
    log_total = members.logsumexp(1)

    # A target outside its support counts in the value's normalization, but TRL leaves it out of the others' gradient.
    value = -F.softplus(members.masked_fill(is_target, lowest).logsumexp(1) - target).detach()
    carrier = torch.where(is_target.any(1), target, -value.expm1() * target) - log_total
    picked = value + (carrier - carrier.detach())
    return picked, None if score_ids is None else _at(logits, score_ids) - log_total[:, None]


def _metrics(logits: Tensor, normalized: Tensor, targets: Tensor) -> dict[str, Tensor]:
    statistics = Statistics.of(logits)
    return {
        "entropy": _Entropy.apply(logits, normalized.detach(), statistics.entropy()),
        "log_sum_sq_probs": statistics.log_sum_of_squared_probabilities(),
        "mean_logits": statistics.logit_total / logits.shape[1],
        "is_top1": (statistics.prediction.long() == targets) & ~statistics.top.isnan(),
    }


class _Entropy(torch.autograd.Function):
    """Gives an entropy its derivative by the logits, which costs nothing unless a loss uses it."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, normalized: Tensor, entropy: Tensor) -> Tensor:
        ctx.save_for_backward(normalized, entropy)
        return entropy.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Results:
        normalized, entropy = ctx.saved_tensors
        return -gradient[:, None] * normalized.exp() * (normalized + entropy[:, None]), None, None


def agrees(original: Callable[..., Results]) -> bool:
    """Whether TRL's function gives the results and gradients of `log_probs`, with and without a support."""
    values = torch.arange(40, dtype=torch.float32).square().sin()
    leaves = [part.clone().requires_grad_() for part in (values[:12].view(3, 4), values[12:32].view(5, 4), values[35:])]
    targets, ids = torch.tensor([0, 3, 1]), torch.tensor([[0, 2], [3, -1], [2, 1]])

    def flattened(function: Callable[..., Results], support_ids: Tensor | None) -> Tensor:
        results = function(*leaves, targets, 0.7, 2, 3.0, 1.5, METRICS, support_ids, ids, 4)
        flat = torch.cat([result.flatten() for result in results if result is not None])
        gradients = torch.autograd.grad(flat, leaves, values[: len(flat)])
        return torch.cat([flat, *(gradient.flatten() for gradient in gradients)])

    pairs = [(flattened(original, support), flattened(log_probs, support)) for support in (None, ids)]
    return all(torch.allclose(theirs, ours, atol=1e-4) for theirs, ours in pairs)
