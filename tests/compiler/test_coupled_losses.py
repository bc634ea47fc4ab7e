"""A loss that mixes the rows of the batch gives eager's gradients on many micro-batches."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import pipecompile
from pipecompile import PipeCompileWarning, RankError
from tests.support.eager import (
    assert_loop_matches,
    assert_same_tensors,
    assert_step_matches,
    compile_with_reference,
    gradients_of,
)
from tests.support.models import WIDTH, Net, around, rows
from tests.support.sweeps import sweep

pytestmark = pytest.mark.models


def contrastive(net, x):
    logits = net.chain(x) @ net.a(x).T * net.b.bias[0].exp()
    labels = torch.arange(len(x), device=x.device)
    return F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)


def balanced(net, x):
    shares = net.b(x).softmax(1).mean(0)
    return net.chain(x).square().mean() + (shares * shares).sum()


def counted(net, x):
    scores = net.b(x).softmax(1)
    counts = torch.zeros(WIDTH, device=x.device).scatter_add_(0, scores.argmax(1), x[:, 0].abs())
    return net.chain(x).square().mean() + (counts * scores.sum(0)).sum() / len(x)


def binned(choose):
    def loss(net, x):
        scores = net.b(x).softmax(1)
        counts = torch.bincount(choose(scores).flatten(), minlength=WIDTH)
        return net.chain(x).square().mean() + (counts * scores.mean(0)).sum() / len(x)

    return loss


def stacked_pairs(net, x):
    better, worse = net.chain(x).square().sum(1).chunk(2)
    return -F.logsigmoid(better - worse).mean()


def joined_pairs(net, x):
    better, worse = net.chain(torch.cat([x, x.cos()])).square().sum(1).chunk(2)
    return -F.logsigmoid(better - worse).mean()


def written_view(net, x):
    h = net.chain(x)
    half = h[:, :4]
    h.mul_(2)
    return half.cumsum(0).sin().sum()


def length_first(net, x):
    h = net.chain(x).T.flatten()
    return (h * h.roll(1) * torch.arange(len(h), device=x.device)).mean()


def two_views(net, x):
    views = torch.cat([net.chain(x), net.a(x)])
    return (views @ views.T).fill_diagonal_(-9).logsumexp(1).mean()


def normalized_gradient(net, x):
    h = net.chain(x)
    h.register_hook(lambda gradient: gradient / gradient.norm())
    return h.square().mean()


def reused_by_an_exact_term(net, x):
    h = net.b(net.a(x))
    return h.var(0).sum() + net.c(h).square().mean()


LOSSES = {
    "contrastive": contrastive,
    "balance": balanced,
    "counts": counted,
    "bincount of topk": binned(lambda scores: scores.topk(2).indices),
    "stacked pairs": stacked_pairs,
    "joined pairs": joined_pairs,
    "a root of a mean": lambda net, x: F.mse_loss(net.chain(x), x).sqrt(),
    "a linear mixture": lambda net, x: net.chain(x).cumsum(0).sum(),
    "the hardest rows": lambda net, x: net.chain(x).square().sum(1).topk(3).values.mean(),
    "selected rows": lambda net, x: net.chain(x)[x[:, 0] > -0.8].logsumexp(0).sum(),
    "a layer after the coupling": lambda net, x: net.a((h := net.chain(x)) - h.mean(0)).square().mean(),
    "a written view": written_view,
    "length first": length_first,
    "a hook": normalized_gradient,
    "bincount of argmax": binned(lambda scores: scores[:, :5].argmax(-1)),
    "bincount of a sort": binned(lambda scores: scores.sort(1).indices[:, :3]),
    "reused": reused_by_an_exact_term,
    "checkpoint": lambda net, x: checkpoint(lambda h: net.c(h).var(0).sum(), net.b(net.a(x)), use_reentrant=False),
    "reentrant": lambda net, x: checkpoint(lambda h: h.cumsum(0).sin().sum(), net.chain(x), use_reentrant=True),
}


@pytest.mark.parametrize("name", sweep(LOSSES, quick=8))
def test_the_whole_batchs_gradients(name):
    pipe, reference = compile_with_reference(Net(LOSSES[name]), 2, microbatches=4, hardware="a100")
    for count in (10, 8):
        assert_step_matches(pipe, reference, rows(count))
    assert pipe.plan.microbatches == 4 and pipe.plan.has_barrier
    assert "coupled" in pipe.stages[-1].graphs


def test_a_bincount_that_may_need_more_bins_is_refused():
    model = Net(binned(lambda scores: scores.repeat(1, 2).argmax(1)))
    with pytest.raises(pipecompile.CaptureError, match=r"the shape that bincount\(\) gives depends"):
        pipecompile.compile(model, 2).step(rows())


def test_an_activation_that_only_a_backward_task_reads_arrives_before_the_pause():
    def body(net, x):
        return checkpoint(lambda h: net.d(net.c(net.b(h).tanh())), net.a(x), use_reentrant=False).sin().var(0).sum()

    pipe, reference = compile_with_reference(Net(body), 2, microbatches=3, split_at=["c"], schedule="gpipe")
    assert_step_matches(pipe, reference, rows())
    assert '"F0>B1"' in pipe.ranks[1].code


@pytest.mark.parametrize("coupled_losses", ["exact", "per_microbatch"])
def test_a_layers_statistics_are_summed_in_its_own_stage(coupled_losses):
    def body(net, x):
        loss = net.d(net.c(net.b(routed := net.a(x)))).square().mean()
        return loss + routed.softmax(1).mean(0).square().sum()

    options = {"microbatches": 3, "split_at": ["c"], "schedule": "gpipe", "coupled_losses": coupled_losses}
    pipe, reference = compile_with_reference(Net(body), 2, **options)
    (assert_step_matches if coupled_losses == "exact" else assert_loop_matches)(pipe, reference, rows())
    assert "_softmax" in pipe.stages[0].code and "_softmax" not in pipe.stages[1].code


OPTIONS = {
    "1f1b": {"schedule": "1f1b"},
    "a second forward": {"recompute": True},
    "replicas": {"gpus": 4, "replicas": 2},
    "a replica that rests": {"gpus": 5, "replicas": 5, "microbatches": 1},
    "zbv": {"schedule": "zbv"},
    "offload": {"offload": True},
    "one rank": {"gpus": 1},
}


@pytest.mark.parametrize("name", sweep(OPTIONS, quick=3))
def test_with_other_options(name):
    pipe, reference = compile_with_reference(Net(contrastive), **{"gpus": 2, "hardware": "a100", **OPTIONS[name]})
    for count in (9, 4):
        assert_step_matches(pipe, reference, rows(count))


@pytest.mark.processes
@pytest.mark.slow
def test_on_real_workers_with_a_profile():
    pipe, reference = compile_with_reference(Net(contrastive), 2, microbatches=3, hardware="a100")
    with pipe:
        assert_step_matches(pipe, reference, x := rows())
        assert {event.kind[0] for event in pipe.profile(x).timeline} >= {"F", "B"}
        assert_step_matches(pipe, reference, x)


def test_outputs_and_forward_calls_are_the_whole_batchs():
    def body(net, x):
        similarity = net.chain(x) @ net.a(x).T
        return {"loss": similarity.logsumexp(1).mean(), "similarity": similarity, "features": net.a(x)}

    pipe, reference = compile_with_reference(Net(body), 2, microbatches=3)
    expected = reference(x := rows())
    result = pipe.step_with((x,), outputs=["similarity", "features"])
    torch.testing.assert_close((result.outputs, pipe(x)), ({k: expected[k] for k in result.outputs}, expected))
    assert "That part runs once, on the whole batch" in " ".join(str(pipe.report()).split())


def test_a_queue_of_negatives_changes_once_per_step():
    def body(net, x):
        keys = net.a(x).detach()
        loss = (net.chain(x) @ torch.cat([keys, net.queue.clone()]).T).logsumexp(1).mean()
        net.queue.copy_(torch.cat([net.queue, keys])[-5:])
        return loss

    pipe, reference = compile_with_reference(Net(body, queue=torch.randn(5, WIDTH)), 2, microbatches=3)
    for _ in range(2):
        assert_step_matches(pipe, reference, rows())
    torch.testing.assert_close(pipe.state_dict(), reference.state_dict())


@pytest.mark.parametrize("recompute", [False, True])
def test_dropout_is_the_same_in_both_passes(recompute):
    def body(net, x):
        first, second = F.dropout(torch.ones_like(x)), F.dropout(torch.ones_like(x @ x.T))
        return {"loss": loss_with(net, x, first, second), "first": first, "second": second}

    def loss_with(net, x, first, second):
        h = net.c(net.b(net.a(x) * first).tanh())
        return (h @ h.T * second).logsumexp(1).mean()

    pipe, reference = compile_with_reference(Net(body), 2, microbatches=4, recompute=recompute)
    masks = pipe.step_with((x := rows(8),), outputs=["first", "second"]).outputs
    loss_with(reference, x, masks["first"], masks["second"]).backward()
    assert_same_tensors(pipe.gradients(), gradients_of(reference))


def test_an_eager_loss_module_sees_the_whole_batch():
    class Mining(nn.Module):
        def forward(self, h):
            distances = torch.cdist(h, h.flip(0) + 1)
            return distances[distances > distances.mean().item()].mean()

    model = Net(lambda net, x: net.mining(net.chain(x)), mining=Mining())
    pipe, reference = compile_with_reference(model, 2)
    assert_step_matches(pipe, reference, rows(8))
    assert pipe.plan.microbatches > 1


def test_a_failure_in_the_coupled_part_leaves_the_pipeline_usable():
    def body(net, x):
        spread = net.chain(x).tanh().var(0).sum()  # without tanh the last bias has only rounding for a gradient
        if spread < 1e-6:
            raise ValueError("the rows are all alike")
        return spread

    pipe, reference = compile_with_reference(Net(body), 2, microbatches=2)
    with pytest.raises(RankError, match=r"(?s)in coupled of stage.*the rows are all alike"):
        pipe.step(torch.ones(4, WIDTH))
    assert_step_matches(pipe, reference, rows(4))


def test_a_later_trace_may_be_coupled_where_the_plan_was_not():
    model = Net(lambda net, x, spreads: net.chain(x).var() if spreads else net.chain(x).mean())
    pipe, reference = compile_with_reference(model, 2, microbatches=4, schedule="1f1b")
    for spreads in (False, True, False):
        assert_step_matches(pipe, reference, rows(8), spreads)


@pytest.mark.slow
def test_a_matrix_of_targets_with_a_row_and_a_column_for_each_sample():
    model = Net(lambda net, x, targets: F.cross_entropy(net.chain(x) @ net.a(x).T, targets))
    pipe, reference = compile_with_reference(model, 2, microbatches=3, hardware="a100")
    for count in (7, 9):
        assert_step_matches(pipe, reference, rows(count), torch.rand(count, count))


@pytest.mark.slow
def test_a_mask_that_selects_equally_many_in_each_row_keeps_the_rows_apart(tmp_path):
    model = Net(lambda net, x, ends: net.d(net.a(x)[ends].view(len(x), -1, WIDTH)[:, -1]).square().mean())
    pipe, reference = compile_with_reference(model, 2, microbatches=3, hardware="a100")
    for count, selected in ((6, 1), (7, 1), (6, 2)):
        assert_step_matches(pipe, reference, rows(count, 5), torch.rand(count, 5).argsort(1) < selected)
        assert not pipe.report_data()["coupled"]
    pipe.export_ir(tmp_path)
    uneven = torch.arange(5) < torch.tensor([1, 3, 2, 2, 1, 3])[:, None]
    with pytest.raises(pipecompile.PlanError, match="cannot run as 3 micro-batches"):
        pipe.step(rows(6, 5), uneven)


@pytest.mark.slow
def test_experts_under_a_checkpoint_leave_only_the_balance_loss_coupled():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MixtralConfig(**sizes, **heads, num_local_experts=4, output_router_logits=True)
    model = transformers.MixtralForCausalLM(config)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    pipe, reference = compile_with_reference(model, 2, microbatches=3, hardware="a100")
    assert_step_matches(pipe, reference, input_ids=(ids := torch.randint(32, (7, 6))), labels=ids)
    assert pipe._inspected().staged.trace.joint.coupled_weights == 0


def test_many_weights_after_the_coupling_leave_the_batch_whole(monkeypatch):
    monkeypatch.setattr("pipecompile.passes.microbatch.split_batch.MOST_COUPLED_WEIGHTS", 10)
    pipe, reference = compile_with_reference(around(lambda net, h: h - h.mean(0)), 2, microbatches=3)
    with pytest.warns(PipeCompileWarning, match=r"sub at .*parameters come after it.*one micro-batch"):
        assert_step_matches(pipe, reference, rows())


# coupled_losses="per_microbatch"


def exact_term(net, x, mask):
    return (net.chain(x).square().sum(1) * mask).sum() / mask.sum()


def masked_balance(net, x, mask):
    return ((net.b(x).softmax(1) * mask[:, None]).sum(0) / mask.sum()).square().sum()


TERMS = {
    "a masked balance": masked_balance,
    "contrastive": lambda net, x, mask: contrastive(net, x),
    "two views": lambda net, x, mask: two_views(net, x),
    "a variance": lambda net, x, mask: (net.a(x).square().mean() - net.a(x).mean() ** 2).sqrt(),
    "rows as a number": lambda net, x, mask: (net.a(x) / len(x)).sum(0).square().sum(),
}


@pytest.mark.parametrize("name", sweep(TERMS, quick=2))
def test_only_the_coupled_term_is_computed_per_microbatch(name):
    term = TERMS[name]
    model = Net(lambda net, x, mask: (exact_term(net, x, mask) + 0.5 * term(net, x, mask)) / 3)
    reference, x, mask = copy.deepcopy(model), rows(10), torch.tensor([1.0, 0, 0, 0, 1, 1, 1, 1, 0, 1])
    pipe = pipecompile.compile(model, 2, microbatches=3, coupled_losses="per_microbatch", hardware="a100")
    loss = pipe.step(x, mask)

    parts = zip(x.tensor_split(3), mask.tensor_split(3), strict=True)
    local = sum(term(reference, part, counted) * len(part) / 10 for part, counted in parts)
    (expected := (exact_term(reference, x, mask) + 0.5 * local) / 3).backward()
    torch.testing.assert_close(loss, expected.detach())
    assert_same_tensors(pipe.gradients(), gradients_of(reference))
    assert "coupled" not in pipe.stages[-1].graphs


JOINS = {
    "stack": lambda *terms: torch.stack(terms).mean(),
    "cat": lambda *terms: torch.cat([term[None] for term in terms]).sum(),
    "lerp": lambda *terms: torch.lerp(*terms, 0.3),
}


@pytest.mark.parametrize("name", sweep(JOINS, quick=1))
def test_a_local_term_ends_where_it_is_stacked_with_an_exact_one(name):
    model = Net(lambda net, x, mask: JOINS[name](exact_term(net, x, mask), net.b(x).var()))
    pipe, reference = compile_with_reference(model, 2, microbatches=2, coupled_losses="per_microbatch", hardware="a100")
    loss = pipe.step(x := rows(6), mask := torch.tensor([1.0, 0, 0, 1, 1, 1]))

    local = sum(reference.b(part).var() for part in x.chunk(2)) / 2
    (expected := JOINS[name](exact_term(reference, x, mask), local)).backward()
    torch.testing.assert_close(loss, expected.detach())
    assert_same_tensors(pipe.gradients(), gradients_of(reference))


SELECTIONS = {
    "pairs": lambda h, y: F.softplus(h[:, None] - 2 * h)[y[:, None] > y].mean(),
    "above the mean": lambda h, y: h[y > y.mean()].var(),
}


@pytest.mark.parametrize("name", sweep(SELECTIONS, quick=1))
def test_a_term_whose_mask_compares_rows_is_exact(name):
    model = Net(lambda net, x: SELECTIONS[name](net.chain(x), x[:, 0]))
    pipe, reference = compile_with_reference(model, 2, microbatches=2, coupled_losses="per_microbatch", hardware="a100")
    with pytest.warns(PipeCompileWarning, match="So the loss is exact"):
        assert_step_matches(pipe, reference, rows(9))


HALVES = {
    "slices": lambda h: (h[: len(h) // 2], h[len(h) // 2 :]),
    "chunk": lambda h: h.chunk(2),
    "view": lambda h: h.view(2, -1).unbind(),
    "a fixed number": lambda h: (h[:4], h[4:]),
    "the first row": lambda h: (h[0], h),
}


@pytest.mark.parametrize("name", sweep(HALVES, quick=1))
def test_stacked_pairs_are_never_paired_within_a_microbatch(name):
    model = Net(lambda net, x: F.softplus(torch.sub(*HALVES[name](net.chain(x).square().sum(1)))).mean())
    pipe, reference = compile_with_reference(model, 2, microbatches=2, coupled_losses="per_microbatch", hardware="a100")
    with pytest.warns(PipeCompileWarning, match="picks rows by their place.*So the loss is exact"):
        assert_step_matches(pipe, reference, rows(8))


def test_a_local_term_is_refused_where_python_would_decide_otherwise_for_a_part():
    model = Net(lambda net, x, counts: net.chain(x).var() / counts.sum().item())
    pipe = pipecompile.compile(model, 2, microbatches=2, coupled_losses="per_microbatch")
    with pytest.raises(pipecompile.PlanError, match=r"var at .*a value that Python reads.*per_microbatch"):
        pipe.step(rows(4), torch.ones(4))


def test_a_term_that_cannot_be_parted_from_the_others_is_exact():
    model = Net(lambda net, x: (mean := net.chain(x).mean()) + mean.exp())
    pipe, reference = compile_with_reference(model, 2, microbatches=2, coupled_losses="per_microbatch")
    with pytest.warns(PipeCompileWarning, match="cannot be parted"):
        assert_step_matches(pipe, reference, rows(4))


@pytest.mark.parametrize("model", [lambda: around(lambda net, h: h - h.mean(0)), lambda: Net(joined_pairs)])
def test_a_local_term_that_holds_layers_is_warned_of(model):
    pipe, reference = compile_with_reference(model(), 2, microbatches=2, coupled_losses="per_microbatch")
    with pytest.warns(PipeCompileWarning, match="that term holds layers of the model"):
        assert_loop_matches(pipe, reference, rows(5))


def test_the_option_is_checked():
    with pytest.raises(ValueError, match='"exact" or "per_microbatch"'):
        pipecompile.compile(Net(balanced), 2, coupled_losses="local")
