"""Whole workflows on a real worker with one GPU, beside the same script run plainly on that GPU."""

import copy

import pytest
import torch
import transformers

import pipecompile
from tests.support import generation, in_place, lightning_runs
from tests.support.eager import assert_same_tensors, gradients_of
from tests.support.gpu import GPU_MARKS
from tests.support.models import TiedLM, text
from tests.support.zoo import ZOO

pytestmark = [*GPU_MARKS, pytest.mark.processes]
ONE_GPU = {"gpus": 1, "device": "cuda"}
BF16 = torch.bfloat16


def on_gpu(batch):
    return {name: value.cuda() if isinstance(value, torch.Tensor) else value for name, value in batch.items()}


def test_a_loop_in_place():
    def script(model):
        optimizer, found = torch.optim.AdamW(model.parameters(), eps=1e-4, fused=True), []
        for seed in range(3):
            x, y = (each.cuda() for each in in_place.batch(seed))
            loss = model(x, y)["loss"] if seed else model(x)["logits"].square().mean()
            loss.backward()
            found += [loss.detach(), torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)]
            optimizer.step()
            optimizer.zero_grad()
        return found

    in_place.assert_as_eager(script, lambda: in_place.Classifier().cuda(), **ONE_GPU)


@pytest.mark.parametrize("fused", [False, True])
def test_a_run_with_dropout_and_master_weights_resumes_exactly(fused, tmp_path):
    batch, losses = text(8), []
    for resumes in (False, True):
        model = TiedLM(dropout=0.2).bfloat16()
        with pipecompile.compile(model, microbatches=2, master_weights=True, **ONE_GPU) as pipe:
            optimizer = pipe.optimizer(torch.optim.AdamW(model.parameters(), 0.05, fused=fused))
            if resumes:
                pipe.load(tmp_path / "saved", optimizer)
            for step in range(2 * resumes, 5):
                losses.append(pipe.step(**batch).item())
                optimizer.step()
                optimizer.zero_grad()
                if step == 1:
                    pipe.save(tmp_path / "saved", optimizer)
    assert losses[2:5] == losses[5:]


@pytest.mark.parametrize("name", ["Trainer", "SFTTrainer", "DPOTrainer"])
@pytest.mark.parametrize("precision", [None, "bf16"])
def test_trainers(name, precision, tmp_path):
    trl = pytest.importorskip("trl")
    from tests.support import trainers

    folder, tolerance = trainers.saved_llama(tmp_path), 0.1 if precision else 1e-3
    settings = {"use_cpu": False, "bf16": bool(precision), "max_steps": 2}

    def logs(wrap, output):
        if name == "Trainer":
            args = trainers.arguments(output, **settings)
            trainer = wrap(transformers.Trainer)(trainers.llama(), args, trainers.collator(), trainers.tokens())
        else:
            args = trainers.arguments(output, getattr(trl, name.replace("Trainer", "Config")), **settings)
            columns = ["text"] if name == "SFTTrainer" else ["prompt", "chosen", "rejected"]
            trainer = wrap(getattr(trl, name))(folder, args=args, train_dataset=trainers.texts(*columns))
        trainer.train()
        return trainers.logs_of(trainer)

    expected = logs(lambda kind: kind, tmp_path / "plain")
    found = logs(lambda kind: pipecompile.pipelined(kind, microbatches=2, **ONE_GPU), tmp_path / "pipelined")
    trainers.assert_same_logs(found, expected, tolerance)
    if not precision:
        trainers.assert_same_files(tmp_path / "pipelined", tmp_path / "plain")


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-4), ("bf16-mixed", 2e-2)])
def test_lightning(precision, tolerance):
    settings = {"accelerator": "cuda", "devices": 1, "precision": precision}
    piped = lightning_runs.fit(lightning_runs.strategy(gpus=1), **settings)
    lightning_runs.assert_same_run(piped, lightning_runs.fit("auto", **settings), tolerance)


def test_generation():
    reference, pipe = generation.compiled(generation.tiny().cuda(), **ONE_GPU)
    with pipe:
        for settings in ({}, {"do_sample": True}, {"num_beams": 2}):
            generation.assert_generates_as(reference, pipe, on_gpu(generation.prompts()), **settings)


def test_qlora(tmp_path):
    pytest.importorskip("bitsandbytes")
    import peft

    model, batch = ZOO["llama"](hidden_size=64, intermediate_size=128)
    model.save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )

    def build():
        torch.manual_seed(0)
        base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map=0)
        return peft.get_peft_model(base.train(), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))

    reference = build()
    reference(**on_gpu(batch)).loss.backward()
    with pipecompile.compile(build(), microbatches=2, **ONE_GPU) as pipe:
        pipe.step(**batch)
        assert_same_tensors(pipe.gradients(), gradients_of(reference), 1e-3)


def test_experts_in_bfloat16():
    """Only in bfloat16 do they use CUDA's grouped product."""
    model, batch = ZOO["mixtral"]()
    reference = copy.deepcopy(model.to(BF16)).cuda()
    reference(**on_gpu(batch)).loss.backward()
    with pipecompile.compile(model, microbatches=2, **ONE_GPU) as pipe:
        pipe.step(**batch)
        assert_same_tensors(pipe.gradients(), gradients_of(reference), 3e-2)
        assert "_grouped_mm" in pipe.stages[0].code
