"""Which batches run as tokens, and how that combines with the other features."""

import copy
import json

import peft
import pytest
import sympy
import torch
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

import pipecompile
from tests.support.eager import assert_same_tensors, assert_step_matches, compile_with_reference
from tests.support.models import Net
from tests.support.token_batches import VOCAB, documents, long_rows, packed, padded
from tests.support.token_models import decoder, shifted_loss, stock

LENGTHS = [12, 3, 7, 5, 9, 4, 6, 2]
OPTIONS = {"hardware": "h100", "schedule": "zero_bubble"}
BATCHES = {"padded": lambda: padded(LENGTHS), "packed": lambda: packed(LENGTHS), "sliced": lambda: long_rows(24)}


def tokens_of(pipe):
    return pipe.report_data()["tokens"]


def report_of(pipe):
    return " ".join(pipe.report().split())


def test_new_lengths_need_no_trace_no_plan_and_no_code():
    pipe, reference = compile_with_reference(stock(), 2, microbatches=3, **OPTIONS)
    assert_step_matches(pipe, reference, **padded(LENGTHS))
    plan, stages = pipe.plan, pipe.stages
    for lengths, side in (([20, 2, 2, 5], "left"), ([4, 6, 9, 3, 3], "right")):
        batch = padded(lengths, side)
        assert_step_matches(pipe, reference, **batch)
        counted = int((batch["labels"][:, 1:] != -100).sum())
        expected = {"positions": len(lengths) * max(lengths), "computed": sum(lengths) - len(lengths)}
        assert tokens_of(pipe).items() >= (expected | {"counted": counted}).items()
    assert (pipe._compiler.traces, pipe.plan, pipe.stages) == (1, plan, stages)
    assert "of 45 positions, the layers run on 20, which saves 56%" in report_of(pipe)


@pytest.mark.parametrize("first", ["full", pytest.param("padded", marks=pytest.mark.slow)])
@pytest.mark.models
def test_all_kinds_of_batches_share_one_plan(first):
    batches = {"full": lambda: long_rows(12, rows=8), **BATCHES}
    pipe, reference = compile_with_reference(stock(), 2, microbatches=4, memory_limit="1GiB", hardware="h100")
    for kind in (first, "sliced", "packed", "full", "padded"):
        assert_step_matches(pipe, reference, **batches[kind]())
        assert pipe.plan.microbatches == 4
        assert (tokens_of(pipe)["is_sliced"], "token_attention" in pipe.stages[0].code + pipe.stages[-1].code) == (
            kind == "sliced",
            kind != "full",
        )


def test_the_report_names_the_line_that_needs_every_position():
    pipe = pipecompile.compile(decoder("mean over all positions"), 2, example_inputs=padded(LENGTHS), **OPTIONS)
    assert "all 96 positions are computed: mean at" in report_of(pipe)
    assert "token_models.py:" in tokens_of(pipe)["obstacle"]


def test_logits_that_are_asked_for_are_eagers_at_every_position():
    pipe, reference = compile_with_reference(stock(), 2, **OPTIONS)
    batch = padded(LENGTHS)
    torch.testing.assert_close(pipe(**batch).logits, reference(**batch).logits, atol=1e-5, rtol=1e-4)


def test_a_size_that_is_returned_is_the_padded_batchs():
    model = decoder("plain")
    model.loss = lambda m, hidden, *others: {"loss": shifted_loss(m, hidden, *others), "rows": hidden.shape[0]}
    pipe = pipecompile.compile(model, 2, **OPTIONS)
    assert (
        pipe.step_with(kwargs=padded(LENGTHS), outputs=["rows"]).outputs["rows"] == 8
        and tokens_of(pipe)["computed"] == 40
    )


def test_zero_over_zero_in_the_padding_is_nan():
    model = decoder("plain")
    model.loss = lambda m, hidden, labels, shown: (hidden.sum(-1) * shown / shown).sum()
    assert pipecompile.compile(model, 2, **OPTIONS).step(**padded(LENGTHS)).isnan()


def test_it_can_be_turned_off():
    pipe, reference = compile_with_reference(stock(), 2, schedule_tokens=False, **OPTIONS)
    assert_step_matches(pipe, reference, **packed(LENGTHS))
    assert pipe.plan.microbatches == 1 and tokens_of(pipe) is None
    with pytest.raises(TypeError, match="schedule_tokens must be True or False"):
        pipecompile.compile(stock(), 2, schedule_tokens="auto")


def test_a_batch_without_labels_or_with_nan_in_its_padding_gives_nan_as_eager_does():
    pipe, reference = compile_with_reference(stock(), 2, **OPTIONS)
    batch = padded(LENGTHS)
    assert pipe.step(**batch | {"labels": torch.full_like(batch["labels"], -100)}).isnan()
    batch["inputs_embeds"] = torch.randn(*batch.pop("input_ids").shape, 32)
    batch["inputs_embeds"][1, -1] = torch.nan
    assert pipe.step(**batch).isnan() == reference(**batch).loss.isnan()


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_an_input_of_four_axes_is_not_taken_for_a_mask_that_may_be_infinite(value):
    def body(net, x, image, labels):
        logits = net.chain(x + image.mean((1, 2, 3))[:, None, None])
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    pipe, labels = pipecompile.compile(Net(body), 2, **OPTIONS), padded(LENGTHS[:7])["labels"].clamp(max=7)
    x, image, labels[1] = torch.randn(*labels.shape, 8), torch.randn(7, 3, 4, 4), -100
    pipe.step(x, image, labels)
    assert tokens_of(pipe)["obstacle"] is None and tokens_of(pipe)["computed"] < labels.numel()
    image[1] = value
    pipe.step(x, image, labels)
    assert pipe.gradients()["a.weight"].isnan().any()


def test_a_bad_token_in_the_padding_is_refused_as_by_eager():
    batch = padded(LENGTHS)
    batch["input_ids"][1, -1] = VOCAB
    with pytest.raises(pipecompile.RankError, match="48 is out of bounds for embedding"):
        pipecompile.compile(stock(), 2, **OPTIONS).step(**batch)


def test_flops_are_those_of_whole_rows():
    def flops(**options):
        pipe = pipecompile.compile(stock(), 2, **options, **OPTIONS)
        return sympy.Add(*(stage.flops for stage in pipe.stages))

    of_tokens, of_rows = flops(example_inputs=padded(LENGTHS)), flops(example_inputs=long_rows(12, rows=8))
    assert {symbol.name for symbol in of_tokens.free_symbols} == {"b", "s"}
    sizes = {symbol: {"b": 3, "s": 500}[symbol.name] for symbol in of_tokens.free_symbols}
    assert float(of_tokens.subs(sizes)) == pytest.approx(float(of_rows.subs(sizes)), rel=0.03)


@pytest.mark.parametrize("kind", BATCHES)
@pytest.mark.parametrize(
    "options",
    [
        {"recompute": True, "offload": True, "stages_per_gpu": 2, "schedule": "interleaved"},
        pytest.param({"offload": True, "schedule": "auto"}, marks=pytest.mark.slow),
        pytest.param(
            {"split_layers": {"lm_head": 2, "model.embed_tokens": 2}, "schedule": "1f1b"}, marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_with_other_options(kind, options):
    pipe, reference = compile_with_reference(stock(tie_word_embeddings=True), 2, microbatches=4, **OPTIONS | options)
    for _ in range(2):
        assert_step_matches(pipe, reference, **BATCHES[kind]())
    assert tokens_of(pipe)["computed"] < tokens_of(pipe)["positions"] and pipe.plan.microbatches == 4


def test_a_micro_batch_that_outgrows_the_plan_is_warned_of():
    pipe = pipecompile.compile(stock(), 2, microbatches=2, memory_limit="1GiB", **OPTIONS)
    for lengths in ([12, 3, 4, 2], [12, 12, 12, 9]):
        pipe.step(**padded(lengths))
    with pytest.warns(pipecompile.PipeCompileWarning, match="larger micro-batches"):
        pipe.step(**padded([20, 18, 19, 9]))


def test_each_replica_gets_whole_documents():
    pipe, reference = compile_with_reference(stock(), 4, replicas=2, microbatches=3, **OPTIONS)
    for batch, is_sliced in ((padded(LENGTHS), False), (padded([20, 13, 2]), True), (long_rows(20), True)):
        assert_step_matches(pipe, reference, **batch)
        assert (tokens_of(pipe)["is_sliced"], pipe.plan.microbatches) == (is_sliced, 3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", BATCHES)
@pytest.mark.models
def test_lora_under_autocast_with_checkpointing(kind, device):
    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(stock(), lora)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    pipe, reference = compile_with_reference(model, 2, microbatches=4, autocast=torch.bfloat16, **OPTIONS)
    assert_step_matches(pipe, reference, **BATCHES[kind](), tolerance=0.03)
    assert tokens_of(pipe)["computed"] < tokens_of(pipe)["positions"]


@pytest.mark.models
def test_dropout_does_not_depend_on_the_plan():
    model, found = decoder("plain"), []
    model.between = torch.nn.Dropout(0.3)
    for options in ({"gpus": 2}, {"gpus": 3, "recompute": True}):
        pipe = pipecompile.compile(copy.deepcopy(model), microbatches=3, **options, **OPTIONS)
        torch.manual_seed(1)
        pipe.step(**padded(LENGTHS))
        found.append(pipe.gradients())
        assert tokens_of(pipe)["computed"] < 48
    assert_same_tensors(*found)


def test_the_planner_slices_one_long_row_and_not_many():
    for rows, is_sliced in ((1, True), (8, False)):
        pipe = pipecompile.compile(stock(), 2, example_inputs=long_rows(1024, rows), hardware="h100")
        assert tokens_of(pipe)["is_sliced"] == is_sliced and pipe.plan.microbatches > 1


def test_slices_are_chosen_where_whole_rows_do_not_fit():
    model, options = stock(intermediate_size=1024), {"example_inputs": long_rows(2048), "offload": False}
    hardware = pipecompile.Hardware(flops=1e12, float32_flops=1e12, memory_bandwidth=1e11)
    options |= {"hardware": hardware, "memory_limit": "24MiB"}
    with pytest.raises(pipecompile.PlanError, match="no plan fits"):
        pipecompile.compile(model, 1, schedule_tokens=False, **options)
    pipe = pipecompile.compile(model, 1, **options)
    assert tokens_of(pipe)["is_sliced"] and max(pipe.plan.peak_memory) <= 24 * 2**20


@pytest.mark.parametrize("kind", [pytest.param("packed", marks=pytest.mark.slow), "sliced"])
def test_a_saved_plan_runs_again_and_the_stages_export(kind, tmp_path):
    first = pipecompile.compile(stock(), 2, example_inputs=BATCHES[kind](), microbatches=4, **OPTIONS)
    first.plan.save(tmp_path / "plan.json")
    first.export_ir(tmp_path / "ir")
    assert any("tokens_flatten_tokens" in path.name for path in (tmp_path / "ir").iterdir())
    pipe, reference = compile_with_reference(stock(), 2, plan=tmp_path / "plan.json")
    assert_step_matches(pipe, reference, **BATCHES[kind]())
    assert pipe.plan.orders() == first.plan.orders()
    assert_step_matches(pipe, reference, **long_rows(6, rows=8))


@pytest.mark.slow
def test_onnx_has_the_padded_model(tmp_path):
    pipe = pipecompile.compile(stock(), 2, example_inputs=padded(LENGTHS), **OPTIONS)
    pipe.export_onnx(tmp_path)
    stages = json.loads((tmp_path / "manifest.json").read_text())["stages"]
    assert stages[-1]["outputs"][-1]["shape"][-1] == VOCAB


@pytest.mark.slow
@pytest.mark.parametrize(
    "batch", [padded([90, 20, 45, 33, 70, 9]), packed([60, 45, 33, 70, 9, 50, 41, 64]), long_rows(600)]
)
@pytest.mark.models
def test_a_step_stays_within_the_planned_memory(batch):
    pipe = pipecompile.compile(stock(), 2, optimizer_bytes=0)
    measured = pipe.profile(**batch).peak_memory
    assert tokens_of(pipe)["computed"] < tokens_of(pipe)["positions"]
    assert all(peak <= planned for peak, planned in zip(measured, pipe.plan.peak_memory, strict=True))


@pytest.mark.processes
def test_on_real_workers():
    model = stock()
    with pipecompile.compile(model, 2, microbatches=3, **OPTIONS) as pipe:
        reference = copy.deepcopy(model)
        for make in BATCHES.values():
            assert_step_matches(pipe, reference, **make())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["padded", "sliced"])
def test_inductor(kind):
    pipe, reference = compile_with_reference(stock(num_hidden_layers=1), 1, microbatches=3, backend="inductor")
    for seed, length in enumerate((21, 30)):
        batch = long_rows(length, seed=seed) if kind == "sliced" else padded([length, 8, 11, 6, 9], prompts=False)
        assert_step_matches(pipe, reference, **batch)
        assert tokens_of(pipe)["is_sliced"] == (kind == "sliced")


@pytest.mark.parametrize("kind", ["padded", "sliced"])
def test_a_cache_that_the_model_fills_and_nobody_reads(kind):
    pipe, reference = compile_with_reference(stock(use_cache=True), 2, microbatches=3, **OPTIONS)
    assert_step_matches(pipe, reference, **BATCHES[kind]())
    assert tokens_of(pipe)["computed"] < tokens_of(pipe)["positions"]


def test_trls_collator_needs_no_trace_for_each_longest_document():
    collate = DataCollatorForLanguageModeling(pad_token_id=0, padding_free=True)
    pipe, reference = compile_with_reference(stock(), 2, microbatches=2, **OPTIONS)
    for lengths in ([5, 4, 6, 7], [9, 3, 8, 4, 6], [3, 2, 4] * 6):
        assert_step_matches(pipe, reference, **collate([{"input_ids": ids.tolist()} for ids, _ in documents(lengths)]))
        assert tokens_of(pipe)["documents"] == len(lengths)
    assert pipe._compiler.traces == 1
