"""Whatever is left out or regrouped, the loss and the gradients are eager's."""

import random

import pytest
import torch
import transformers

from tests.support.eager import assert_step_matches, compile_with_reference
from tests.support.sweeps import cases, sweep
from tests.support.token_batches import long_rows, packed, padded, random_padded
from tests.support.token_models import BREAKING, SAVING, decoder, in_two_documents, stock

pytestmark = pytest.mark.filterwarnings("ignore:.*may mix the rows")
LENGTHS = [12, 3, 7, 5, 9]
OPTIONS = {"microbatches": 3, "hardware": "h100", "schedule": "zero_bubble"}

ON_DEVICES = ["plain", "window", "added mask", "gather and mask", "last token"]
IN_SLICES = ["checkpoints", "running sum", "plain", "window", "bidirectional", "gather and mask", "by row"]
IN_SLICES += ["mean over all positions", "hook that centers", "features taken for positions", "future only"]
OVER_ROWS = [name for name in BREAKING if "rows" in name or "table" in name]

STOCK = {
    "llama": {},
    "gpt2": {},
    "mistral": {"sliding_window": 4},
    "gemma3_text": {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]},
    "mixtral": {"num_local_experts": 4},
}
WHOLE = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
    "llama": {"attn_implementation": "eager"},
    "mixtral": {"num_local_experts": 4, "output_router_logits": True},
}


def tokens_of(pipe):
    return pipe.report_data()["tokens"]


def check_random_batches(pipe, reference, seed, count, device="cpu"):
    """Kernels differ in what a query gets whose keys are all hidden by a finite number. So eager has a `device`."""
    chance, reference = random.Random(seed), reference.to(device)
    for _ in range(count):
        batch = {name: tensor.to(device) for name, tensor in random_padded(chance).items()}
        assert_step_matches(pipe, reference, **batch)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.models if name in ON_DEVICES else pytest.mark.slow) for name in SAVING],
)
def test_padding_is_left_out(name, device):
    pipe, reference = compile_with_reference(decoder(name), 2, **OPTIONS)
    assert_step_matches(pipe, reference, **padded(LENGTHS))
    assert tokens_of(pipe)["computed"] <= sum(LENGTHS), tokens_of(pipe)
    assert pipe.plan.microbatches == 3
    check_random_batches(pipe, reference, name, 8, device)


@pytest.mark.parametrize("name", cases(BREAKING, ["penalty on all", "convolution", "noisy gradient", "neighbours"]))
def test_models_that_break_an_assumption(name):
    pipe, reference = compile_with_reference(decoder(name), 2, hardware="h100", schedule="zero_bubble")
    assert_step_matches(pipe, reference, **padded(LENGTHS))
    check_random_batches(pipe, reference, name, 6)


@pytest.mark.parametrize("name", cases(OVER_ROWS, ["mean over the rows", "hook on a scaled table"]))
def test_they_do_so_too_where_only_the_mask_makes_tokens_worthwhile(name):
    """Each row is two documents. That takes a token graph even if every position is needed."""
    model = decoder(name)
    model.mask = in_two_documents
    pipe, reference = compile_with_reference(model, 2, hardware="h100", schedule="zero_bubble")
    assert_step_matches(pipe, reference, **padded([10, 10, 10], prompts=False))


@pytest.mark.parametrize("name", sweep(IN_SLICES, 2))
def test_one_row_in_slices(name):
    pipe, reference = compile_with_reference(decoder(name), 2, **OPTIONS)
    batch = padded([20], prompts=False)
    assert_step_matches(pipe, reference, **batch)
    batch["attention_mask"][0, :4], batch["labels"][0, :9] = 0, -100
    assert_step_matches(pipe, reference, **batch)
    if name in ("plain", "window", "checkpoints", "gather and mask", "by row"):
        assert tokens_of(pipe)["is_sliced"] and pipe.plan.microbatches == 3


@pytest.mark.models
@pytest.mark.parametrize("name", cases(STOCK, ["llama"]))
def test_stock_models(name, device):
    if name == "mixtral" and device == "cuda":
        pytest.skip("float32 experts run eagerly there")
    pipe, reference = compile_with_reference(stock(name, **STOCK[name]), 2, **OPTIONS)
    assert_step_matches(pipe, reference, **padded(LENGTHS))
    assert tokens_of(pipe)["computed"] == sum(LENGTHS) - len(LENGTHS), tokens_of(pipe)
    check_random_batches(pipe, reference, name, 5)
    for rows in (1, 2):
        assert_step_matches(pipe, reference, **packed([5, 4, 6, 7, 3, 5], rows, prompts=False))
        assert pipe.plan.microbatches == 3
    assert_step_matches(pipe, reference, **long_rows(21))
    assert tokens_of(pipe)["is_sliced"], tokens_of(pipe)


@pytest.mark.parametrize("name", cases(WHOLE, []))
def test_stock_models_that_mix_positions(name):
    pipe, reference = compile_with_reference(stock(name, **WHOLE[name]), 2, **OPTIONS)
    check_random_batches(pipe, reference, name, 4)
    assert_step_matches(pipe, reference, **packed([5, 4, 6, 7], prompts=False))


@pytest.mark.models
@pytest.mark.parametrize("task", sweep(["SequenceClassification", "MaskedLM"], 1))
@pytest.mark.parametrize("name", sweep(["bert", "modernbert"], 1))
def test_encoders(name, task):
    changes = {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2} if name == "modernbert" else {}
    model = stock(name, getattr(transformers, f"AutoModelFor{task}"), num_labels=48, **changes)
    pipe, reference = compile_with_reference(model, 2, **OPTIONS)
    for side in ("left", "right"):
        batch = padded(LENGTHS, side)
        if task == "SequenceClassification":
            batch["labels"] = torch.tensor([1, 0, 5, 2, 1])
        assert_step_matches(pipe, reference, **batch)
    assert tokens_of(pipe)["computed"] <= sum(LENGTHS), tokens_of(pipe)


@pytest.mark.slow
def test_rotary_scaling_by_the_longest_position_stays_the_padded_batchs():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    pipe, reference = compile_with_reference(stock(rope_parameters=rope, max_position_embeddings=6), 2, **OPTIONS)
    for lengths in (LENGTHS, [4, 3, 2, 5], [14, 2, 3, 4]):
        assert_step_matches(pipe, reference, **padded(lengths))
