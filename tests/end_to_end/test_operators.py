"""Operators that keep the rows apart run in the micro-batches: none is left for the whole batch, or runs eagerly."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import linalg, nn

from tests.support.eager import assert_step_matches, compile_with_reference
from tests.support.models import WIDTH, Net, rows
from tests.support.sweeps import cases
from tests.support.zoo import GQA, ROUTED, causal_inputs

PLACES = torch.tensor([3, 1, 4])


def definite(h):
    return h @ h.mT + torch.eye(WIDTH)


def each_expert(net, h):
    """As Llama 4: every expert gets all tokens, weighted by its scores."""
    tokens = h.flatten(0, 1)
    copies = tokens.repeat(3, 1) * tokens[:, :3].sigmoid().T.reshape(-1, 1)
    return (copies.view(3, -1, WIDTH) @ net.bilinear.weight).sum(0)


def windows(net, h):
    """As Longformer: overlapping windows, of a tensor that has the length outermost in memory."""
    h = h.transpose(0, 1).contiguous().transpose(0, 1)
    return h.as_strided((h.shape[0], 3, 4, WIDTH), (h.stride(0), 2 * h.stride(1), h.stride(1), 1))


def with_mask_token(net, h):
    h = h.clone()
    h[h[..., 0] > 0] = net.b.bias
    return h


def by_table_in_another_order(net, h):
    """As ProphetNet: the table's rows are not outermost, and those of the activations are."""
    table = torch.arange(h.shape[0]) + torch.arange(h.shape[1])[:, None] / 9
    return h.flatten(0, 1) * table.reshape(-1, 1)


OPERATORS = {
    "a triangular solve": lambda net, h: linalg.solve_triangular(h, h.sin(), upper=False, unitriangular=True),
    "a solve for vectors": lambda net, h: linalg.solve(definite(h), h[:, 0]),
    "a solve for columns": lambda net, h: linalg.solve(definite(net.b.weight), h[:, 0].T),
    "a Cholesky solve": lambda net, h: torch.cholesky_solve(h, linalg.cholesky(definite(h))),
    "a determinant": lambda net, h: linalg.slogdet(definite(h)).logabsdet,
    "distances to a codebook": lambda net, h: torch.cdist(h[:, 0], net.b.weight),
    "Bilinear": lambda net, h: net.bilinear(h, h.sin()),
    "EmbeddingBag": lambda net, h: net.bag(h[:, 0].argsort(1)[:, :3]) * h[:, 1],
    "index_add": lambda net, h: h.index_add(1, PLACES, h[:, :3]),
    "searchsorted": lambda net, h: h * torch.searchsorted(h.sort().values, h.sin()),
    "take_along_dim": lambda net, h: h.take_along_dim(h[..., :1].argsort(1), 1),
    "stft": lambda net, h: torch.stft(h.flatten(1), 16, window=torch.hann_window(16), return_complex=True).abs(),
    "a copy for each expert": each_expert,
    "windows": windows,
    "a mask token": with_mask_token,
    "a table in another order": by_table_in_another_order,
}
QUICK = ["a triangular solve", "searchsorted", "a copy for each expert", "windows", "a table in another order"]


def assert_pipelined(model, *args, **kwargs):
    pipe, reference = compile_with_reference(model, 2, microbatches=3, hardware="a100")
    assert_step_matches(pipe, reference, *args, **kwargs)
    joint = pipe._session.latest.staged.trace.joint
    assert (pipe.plan.microbatches, joint.coupled, joint.eager) == (3, None, {})


@pytest.mark.parametrize("name", cases(OPERATORS, QUICK))
def test_an_operator(name):
    layers = {"bilinear": nn.Bilinear(WIDTH, WIDTH, 3), "bag": nn.EmbeddingBag(WIDTH, WIDTH)}
    model = Net(lambda net, x: (OPERATORS[name](net, net.a(x)) + 0.5).square().mean(), **layers)
    assert_pipelined(model, rows(7, WIDTH))


def test_a_margin_loss():
    model = Net(lambda net, x, labels: F.multi_margin_loss(net.chain(x), labels))
    assert_pipelined(model, rows(7), torch.randint(WIDTH, (7,)))


def test_a_length_that_is_stored_and_then_fixed():
    """As in Funnel. The attribute holds a symbol after the first call, and an int after the second."""

    def body(net, x):
        net.length = x.shape[1]
        return (net.chain(x) * torch.tensor(list(range(net.length)))[:, None]).square().mean()

    assert_pipelined(Net(body), rows(7, 5))


LINEAR_HEADS = dict(linear_num_key_heads=2, linear_num_value_heads=2, linear_key_head_dim=8, linear_value_head_dim=8)
LATENT = dict(q_lora_rank=16, kv_lora_rank=16, qk_rope_head_dim=4, qk_nope_head_dim=4, v_head_dim=8)
INDEXER = dict(index_topk=4, index_head_dim=8, index_n_heads=2)
MODELS = {
    "qwen3_5_text": dict(LINEAR_HEADS, head_dim=8, layer_types=["linear_attention"]),
    "llama4_text": dict(head_dim=8, num_local_experts=3, intermediate_size_mlp=32),
    "deepseek_v32": dict(ROUTED, **LATENT, **INDEXER, num_key_value_heads=4),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_model_that_needs_them(name):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers is older than the model")
    settings = GQA | MODELS[name] | {"num_hidden_layers": 1, "use_cache": False}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(name, **settings))
    assert_pipelined(model, **causal_inputs(5, 12))
