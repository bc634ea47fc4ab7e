"""The loss of a split batch is the whole batch's, however its terms are counted."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pipecompile
from tests.support.eager import assert_step_matches, check, compile_with_reference
from tests.support.models import WIDTH, Net, rows
from tests.support.sweeps import sweep

CLASS_WEIGHTS = torch.linspace(0.5, 2.0, WIDTH)


def labels():
    """Of three micro-batches, the first counts 7 labels, the second none and the third 1."""
    labels = torch.randint(WIDTH, (7, 3))
    labels.view(-1)[7:20] = -100
    return labels


def entropy(output, labels, **options):
    return F.cross_entropy(output.flatten(0, 1), labels.flatten(), **options)


def masked_mean(output, labels):
    mask = labels >= 0
    return (output.square().sum(-1) * mask).sum() / mask.sum().clamp(min=1)


def soft(labels):
    return F.one_hot(labels.clamp(min=0), WIDTH).float()


EXACT = {
    "mean": entropy,
    "sum": lambda y, t: entropy(y, t, reduction="sum"),
    "mean of each": lambda y, t: entropy(y, t, reduction="none").mean(),
    "class weights": lambda y, t: entropy(y, t, weight=CLASS_WEIGHTS),
    "label smoothing": lambda y, t: entropy(y, t, label_smoothing=0.1),
    "smoothing and weights": lambda y, t: entropy(y, t, label_smoothing=0.1, weight=CLASS_WEIGHTS),
    "classes on the second axis": lambda y, t: F.cross_entropy(y.transpose(1, 2), t),
    "length before rows": lambda y, t: entropy(y.transpose(0, 1), t.t()),
    "soft labels": lambda y, t: F.cross_entropy(y.flatten(0, 1), soft(t).flatten(0, 1)),
    "a loss module": lambda y, t, loss=nn.CrossEntropyLoss(CLASS_WEIGHTS): loss(y[:, 0], t[:, 0]),  # noqa: B008
    "masked mean": masked_mean,
    "two counts": lambda y, t: entropy(y, t) + 0.3 * masked_mean(y, t[:, :1]) - y.mean() / 2,
    "stacked terms": lambda y, t: torch.stack([entropy(y, t), y.square().mean(), torch.tensor(2.0)]).mean(),
    "python sum": lambda y, t: sum([entropy(y, t), y.square().mean()]),
    "a constant term": lambda y, t: 3 - y.sigmoid().mean() + 2.5,
    "divided by the rows": lambda y, t: y.square().sum() / y.shape[0],
    "each divided by the rows": lambda y, t: (y.square() / y.shape[0] ** 0.5).sum(),
    "divided by len": lambda y, t: y.reshape(len(y), -1).square().sum() / len(y),
    "mean over rows first": lambda y, t: y.square().mean(0).sum(),
    "a dot product over rows": lambda y, t: y[:, 0, 0].square() @ t[:, 0].abs().float(),
    "normalized targets": lambda y, t: F.mse_loss(y[..., 0], (t - t.float().mean(0)) / t.float().std()),
    "weights from the whole batch": lambda y, t: (y.square().mean((1, 2)) * (t[:, 0] / 100).softmax(0)).sum(),
    "picked by row number": lambda y, t: -y[:, 0].log_softmax(-1)[torch.arange(y.shape[0]), t[:, 0] % 5].mean(),
    "batchmean": lambda y, t: F.kl_div(y.log_softmax(-1), soft(t), reduction="batchmean"),
    "binary": lambda y, t: F.binary_cross_entropy(y.sigmoid(), soft(t)),
    "binary with logits": lambda y, t: F.binary_cross_entropy_with_logits(y, soft(t), pos_weight=CLASS_WEIGHTS),
    "squared, both sides trained": lambda y, t: F.mse_loss(y[:, 0], y[:, 1]),
    "shape [1]": lambda y, t: y.square().mean().reshape(1),
    **{
        f"{loss.__name__} {reduction}": lambda y, t, loss=loss, reduction=reduction: loss(
            y, soft(t), reduction=reduction
        )
        for loss in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.soft_margin_loss)
        for reduction in ("mean", "sum")
    },
}

NOT_A_SUM_OVER_ROWS = {
    "root of a mean": lambda y, t: y.square().mean().sqrt(),
    "product of means": lambda y, t: y.square().mean() * y.sigmoid().mean(),
    "ratio of sums": lambda y, t: (y.sigmoid() * soft(t)).sum() / y.sigmoid().sum(),
    "a count of predictions": lambda y, t: y.relu().sum() / (y > 0).sum(),
    "the worst row": lambda y, t: y.square().sum((1, 2)).max(),
    "variance": lambda y, t: y.var(),
    "a norm": lambda y, t: y.norm(),
    "contrastive": lambda y, t: F.cross_entropy(y[:, 0] @ y[:, 1].T, torch.arange(y.shape[0])),
    "labels in another order": lambda y, t: entropy(y.transpose(0, 1), t),
    "the first row": lambda y, t: y[0].square().sum(),
    "a clamped mean": lambda y, t: y.square().mean().clamp(max=10),
}

QUICK_EXACT = [
    "smoothing and weights",
    "length before rows",
    "two counts",
    "stacked terms",
    "a constant term",
    "divided by the rows",
    "a dot product over rows",
    "normalized targets",
    "picked by row number",
    "mse_loss mean",
]
QUICK_NOT_A_SUM = ["root of a mean", "product of means", "ratio of sums", "labels in another order"]


@pytest.mark.parametrize("name", sweep(EXACT, lambda name: name in QUICK_EXACT))
def test_exact_in_microbatches(name):
    check(Net(Net.chain), rows(7, 3), target=labels(), loss_fn=EXACT[name])


@pytest.mark.parametrize("name", sweep(NOT_A_SUM_OVER_ROWS, lambda name: name in QUICK_NOT_A_SUM))
def test_exact_with_a_coupled_part(name):
    loss_fn = NOT_A_SUM_OVER_ROWS[name]
    pipe, reference = compile_with_reference(Net(Net.chain), 3, loss_fn=loss_fn, batch_axes={"inputs": 0})
    for _ in range(2):
        assert_step_matches(pipe, reference, rows(7, 3), target=labels(), loss_fn=loss_fn)
    assert re.search(r"test_losses.py:\d+ may mix", pipe.report_data()["coupled"])
    assert pipe.plan.microbatches > 1


def test_a_count_of_microbatches_is_refused_where_the_code_needs_a_plain_number_of_rows():
    pipe = pipecompile.compile(Net(lambda net, x: net.chain(x).sum() * int.bit_length(x.size(0))), 2, microbatches=2)
    with pytest.raises(pipecompile.PlanError, match=r"variable number of rows.*test_losses.py.*microbatches=1"):
        pipe.step(rows())


@pytest.mark.parametrize(
    "combine",
    [
        lambda net, loss: loss + 0.1 * sum(parameter.square().sum() for parameter in net.parameters()),
        lambda net, loss: loss * torch.exp(-net.log_scale) + net.log_scale,
        lambda net, loss: loss / net.log_scale.exp() + net.a.weight.norm(),
        lambda net, loss: torch.stack([loss, net.log_scale**2]) @ net.b.bias[:2],
    ],
    ids=["weight decay", "learned weight", "learned divisor", "learned mixture"],
)
def test_terms_of_the_parameters_alone_count_once(combine):
    model = Net(lambda net, x: combine(net, net.chain(x).square().mean()), log_scale=nn.Parameter(torch.tensor(0.3)))
    check(model, rows())


def test_a_loss_fn_may_hold_the_models_parameters():
    model = Net(Net.chain)
    parameters = list(model.parameters())
    pipe, reference = compile_with_reference(
        model, 2, loss_fn=lambda y, t: F.mse_loss(y, t) + sum(parameter.abs().sum() for parameter in parameters)
    )
    x, target = rows(), rows()
    pipe.step(x, target=target)
    (F.mse_loss(reference(x), target) + sum(parameter.abs().sum() for parameter in reference.parameters())).backward()
    torch.testing.assert_close(pipe.gradients()["a.weight"], reference.a.weight.grad)
    pipe.zero_grad()
    assert model.a.weight.grad is None


def test_no_counted_label_gives_eagers_nan_and_zero_gradients():
    pipe = pipecompile.compile(Net(Net.chain), 2, loss_fn=entropy)
    assert pipe.step(rows(4, 3), target=torch.full((4, 3), -100)).isnan()
    assert not any(gradient.any() for gradient in pipe.gradients().values())
