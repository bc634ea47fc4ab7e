"""Weights that bitsandbytes has quantized to 4 bits, alone and under LoRA."""

import copy

import bitsandbytes as bnb
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from torch import nn
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Qwen2Config, Qwen2ForCausalLM

import pipecompile
from pipecompile.ir.ctx import Op
from pipecompile.runtime.constants import shared
from tests.support.eager import assert_same_tensors, assert_step_matches, compile_with_reference

WIDTH, CLASSES = 64, 50


@pytest.fixture(autouse=True)
def kernels_for_the_fake_gpu(request):
    if request.config.getoption("device") == "fake-cuda":
        from tests.fake_cuda import quantization

        quantization.register()


class Stack(nn.Module):
    """A layer that trains, so that the gradient passes through the quantized ones behind it."""

    def __init__(self, width=WIDTH, depth=3, **options):
        super().__init__()
        self.first = nn.Linear(8, width)
        self.layers = nn.ModuleList(bnb.nn.Linear4bit(width, width, **options) for _ in range(depth))

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = x + layer(x).tanh()
        return x.square().mean()


def stack(**options):
    return Stack(**options).to("cpu")


@pytest.mark.models
@pytest.mark.parametrize(
    "options",
    [
        {"quant_type": "nf4"},
        {"quant_type": "fp4", "compress_statistics": False, "quant_storage": torch.bfloat16, "bias": False},
    ],
    ids=["nf4", "fp4"],
)
def test_plain_layers_give_eagers_gradients_from_one_trace(options):
    pipe, reference = compile_with_reference(stack(**options), 2, microbatches=3)
    for rows in (6, 9):
        assert_step_matches(pipe, reference, torch.randn(rows, 5, 8))
    assert pipe._compiler.traces == 1


def test_the_plan_counts_packed_weights_and_saves_no_unpacked_one():
    width = 512
    model = stack(width=width, depth=4, compress_statistics=False, bias=False)
    pipe = pipecompile.compile(model, 2, microbatches=2, split_at=["layers.2"])
    pipe.step(torch.randn(4, 8))
    stored = width * width // 2 + 4 * width * width // 64
    assert [layer.parameter_bytes for layer in pipe.plan.layers[1:]] == [stored] * 4
    assert sum(layer.saved_bytes for layer in pipe.plan.layers) < stored
    assert pipe.report_data()["parameters"] == 4 * width * width + 9 * width
    assert "in f32 and fp4" in pipe.report()
    executable = next(iter(pipe._session.runner._loaded))[0]
    assert sorted(executable.ranks_using(Op.CONSTANT).values()) == [[0], [0], [1], [1]]


def test_programs_share_equal_constants():
    first = shared({"a": torch.arange(4.0), "b": torch.tensor(1.0)})
    second = shared({"c": torch.arange(4.0), "d": torch.tensor(2.0), "e": torch.arange(4.0).view(2, 2)})
    assert [any(tensor is held for held in first.values()) for tensor in second.values()] == [True, False, False]


def test_eval_mode_leaves_the_weights_as_they_are():
    pipe, reference = compile_with_reference(model := stack(), 2, microbatches=2)
    x = torch.randn(4, 8)
    model.eval()
    torch.testing.assert_close(pipe(x), reference(x).detach())
    assert_same_tensors(model.state_dict(), reference.state_dict(), tolerance=0)


def test_a_weight_that_is_quantized_again_is_followed():
    pipe, reference = compile_with_reference(model := stack(), 2, microbatches=2)
    x, value = torch.randn(4, 8), torch.randn(WIDTH, WIDTH)
    assert_step_matches(pipe, reference, x)
    for twin in (model, reference):
        twin.layers[1].weight.data, twin.layers[1].weight.quant_state = bnb.functional.quantize_4bit(value)
    assert_step_matches(pipe, reference, x)
    for twin in (model, reference):
        twin.layers[1].weight.quant_state.absmax.mul_(0.5)
    assert_step_matches(pipe, reference, x)


def repacked():
    model = stack()
    weight = model.layers[0].weight
    weight.data, _ = bnb.functional._convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    return model


def in_8_bits():
    model = stack()
    model.layers[1] = bnb.nn.Linear8bitLt(WIDTH, WIDTH, has_fp16_weights=False).to("cpu")
    return model


class Branching(nn.Sequential):
    def forward(self, x):
        y = self[0](x)
        return 2 * y if y.abs().max().item() > 1 else y


def in_an_eager_module():
    model = stack()
    model.layers[1] = Branching(model.layers[1])
    return model


def with_an_embedding():
    model = stack()
    model.table = bnb.nn.Embedding4bit(10, WIDTH).to("cpu")
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (Stack, "has not been quantized yet"),
        (repacked, "has repacked layers.0.weight"),
        (in_an_eager_module, "cannot run eagerly, as it has a quantized weight"),
        (with_an_embedding, "table.weight is a 4-bit weight outside a Linear4bit"),
        (in_8_bits, "layers.1.weight is quantized to 8 bits"),
        (lambda: stack(quant_storage=torch.float32).requires_grad_(), "cannot be trained"),
    ],
)
def test_other_weights_are_refused(build, message):
    with pytest.raises(pipecompile.CaptureError, match=message):
        pipecompile.compile(build(), 2).step(torch.randn(4, 8))


def test_a_checkpoint_loads_only_beside_the_same_scales(tmp_path):
    model = stack(quant_storage=torch.bfloat16)  # some of the packed bytes read as NaN
    twin, reference, x = copy.deepcopy(model), copy.deepcopy(model), torch.randn(4, 8)
    with pipecompile.compile(model, 2, master_weights=True) as pipe:
        optimizer = pipe.optimizer(torch.optim.SGD(model.parameters(), lr=0.1))
        pipe.step(x)
        optimizer.step()
        pipe.save(tmp_path)
        reference.load_state_dict(pipe.state_dict())
    for ours, theirs in zip(reference.layers, twin.layers, strict=True):
        assert ours.weight.view(torch.uint8).equal(theirs.weight.view(torch.uint8))
    with pipecompile.compile(twin, 3, master_weights=True) as pipe:
        pipe.load(tmp_path)
        assert_step_matches(pipe, reference, x)
    with pytest.raises(pipecompile.CheckpointError, match="was quantized otherwise"):
        pipecompile.compile(stack(quant_storage=torch.bfloat16), 2).load(tmp_path)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """The folder of a model whose attention has biases."""
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = Qwen2ForCausalLM(Qwen2Config(vocab_size=CLASSES, num_hidden_layers=2, use_cache=False, **sizes))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return folder


def quantized(folder, dtype=torch.float32, **options):
    options = {f"bnb_4bit_{name}": value for name, value in ({"quant_type": "nf4"} | options).items()}
    config = BitsAndBytesConfig(load_in_4bit=True, **options)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, dtype=dtype, device_map="cpu")


def with_lora(model, **options):
    torch.manual_seed(0)
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
    return get_peft_model(model, config).train()


def batch_of(rows=4, length=7):
    tokens = torch.randint(CLASSES, (rows, length))
    return {"input_ids": tokens, "labels": tokens}


@pytest.mark.filterwarnings("ignore:Merge lora module to 4-bit")
def test_qlora_trains_and_its_adapter_loads_in_plain_transformers(base, tmp_path):
    model, reference = (with_lora(quantized(base, use_double_quant=True)) for _ in range(2))
    pipe, batch = pipecompile.compile(model, 2, microbatches=2), batch_of()
    optimizers = [torch.optim.SGD(twin.parameters(), lr=0.1) for twin in (model, reference)]
    optimizers[0] = pipe.optimizer(optimizers[0])
    for _ in range(2):
        assert_step_matches(pipe, reference, **batch)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    expected = reference(**batch).logits.detach()

    pipe.export_safetensors(tmp_path / "exported")
    pipe.copy_to_model()
    model.save_pretrained(tmp_path / "adapter")
    for name in ("exported", "adapter"):
        loaded = PeftModel.from_pretrained(quantized(base, use_double_quant=True).dequantize(), tmp_path / name)
        loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
        plain = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
        torch.testing.assert_close(plain(**batch).logits, expected, atol=1e-4, rtol=1e-4)

    # Merging into the 4-bit weights rounds them again, in eager too.
    model.merge_and_unload().save_pretrained(tmp_path / "4-bit")
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "4-bit", device_map="cpu").train()
    torch.testing.assert_close(plain(**batch).logits, reference.merge_and_unload()(**batch).logits, atol=1e-2, rtol=0)


@pytest.mark.slow
@pytest.mark.models
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_the_usual_recipe(base, device, use_reentrant):
    """With bfloat16 products, autocast and the model's own gradient checkpointing."""

    def build():
        model = quantized(base, torch.bfloat16, compute_dtype=torch.bfloat16, use_double_quant=True)
        model = prepare_model_for_kbit_training(model, gradient_checkpointing_kwargs={"use_reentrant": use_reentrant})
        return with_lora(model)

    pipe, reference, batch = pipecompile.compile(build(), 2, microbatches=2), build(), batch_of()
    with torch.autocast(device, torch.bfloat16):
        loss = pipe.step(**batch)
    with torch.autocast("cpu", torch.bfloat16):
        expected = reference(**batch).loss
    expected.backward()
    torch.testing.assert_close(loss, expected.detach(), rtol=1e-2, atol=0)
    gradients = {name: parameter.grad for name, parameter in reference.named_parameters() if parameter.requires_grad}
    assert_same_tensors(pipe.gradients(), gradients, tolerance=5e-2)


@pytest.mark.cuda_trace
def test_a_model_that_was_quantized_on_the_gpu():
    pipe, reference = compile_with_reference(Stack().cuda(), 2, microbatches=2)
    assert_step_matches(pipe, reference, torch.randn(4, 5, 8, device="cuda"))


@pytest.mark.slow
def test_dora(base):
    model, reference = (with_lora(quantized(base), use_dora=True) for _ in range(2))
    assert_step_matches(pipecompile.compile(model, 2, microbatches=2), reference, **batch_of())


@pytest.mark.slow
def test_an_exported_model_keeps_its_scales(base, tmp_path):
    model, batch = quantized(base, use_double_quant=True).train(), batch_of()
    pipe = pipecompile.compile(model, 2)
    expected = pipe(**batch).logits
    pipe.export_safetensors(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cpu").train()
    torch.testing.assert_close(loaded(**batch).logits, expected)


@pytest.mark.slow
@pytest.mark.processes
def test_on_worker_processes(base):
    model, reference = (with_lora(quantized(base, use_double_quant=True)) for _ in range(2))
    with pipecompile.compile(model, 2, microbatches=2, device="cpu") as pipe:
        assert_step_matches(pipe, reference, **batch_of())
