"""The CUDA and NCCL paths. One GPU runs them, with all ranks on it; only the last test needs two."""

import copy
import gc

import pytest
import torch

import pipecompile
from pipecompile.runtime.executor import Executor
from tests.scripts.nccl_script import CASES
from tests.support import two_ranks
from tests.support.eager import assert_same_tensors, assert_step_matches
from tests.support.gpu import GPU_MARKS
from tests.support.launching import run, torchrun
from tests.support.models import TiedLM, text
from tests.support.transformer import Transformer
from tests.support.zoo import ZOO

pytestmark = GPU_MARKS


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "t5", "mixtral"])
def test_stock_models_on_one_gpu(name):
    model, inputs = ZOO[name]()
    pipe = pipecompile.compile(model, 3, microbatches=3, device="cuda")
    assert_step_matches(pipe, copy.deepcopy(model), **inputs)
    assert "CUDA" in pipe.report()


@pytest.mark.parametrize("saving", [{"recompute": True}, {"offload": True}])
def test_saving_memory_on_one_gpu_changes_no_gradient_and_lowers_the_peak(saving):
    model, batch = Transformer(4, 256, 4, 64, dropout=0.1), torch.randint(64, (2, 32, 512))
    gradients, peaks = [], []
    for options in ({}, saving):
        gc.collect()
        others = torch.cuda.memory_allocated()  # what earlier tests have left in this process
        with pipecompile.compile(model, 1, microbatches=8, schedule="gpipe", device="cuda", **options) as pipe:
            torch.manual_seed(0)
            pipe.step(*batch)
            gradients.append(pipe.gradients())
            peaks.append(pipe.profile(*batch).peak_memory[0] - others)
    assert_same_tensors(*gradients)
    assert peaks[1] < 0.6 * peaks[0]


def test_attention_dropout_repeats_under_a_seed():
    model, inputs = ZOO["llama"]()
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.5
    pipe, losses = pipecompile.compile(model, 2, device="cuda"), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        losses.append(pipe.step(**inputs))
    assert losses[0] == losses[1] != losses[2]


@pytest.mark.cuda_trace
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_the_host_never_waits_for_the_device_within_a_step(autocast, monkeypatch):
    def strictly(*arguments, advance=Executor.advance):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return advance(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    model, inputs = ZOO["llama"](num_hidden_layers=1)
    options = {"microbatches": 3, "offload": True, "split_layers": {"lm_head": 3}, "autocast": autocast}
    pipe = pipecompile.compile(model, 1, device="cuda", **options)
    monkeypatch.setattr(Executor, "advance", strictly)
    assert pipe.step(**inputs).isfinite()


@pytest.mark.parametrize("name", ["tokens", "labels"])
def test_an_index_out_of_range_is_not_fatal(name):
    model, batch = TiedLM(), text()
    pipe, reference = pipecompile.compile(model, 4, replicas=2, device="cuda"), copy.deepcopy(model)
    with pytest.raises(pipecompile.RankError, match="99 is out of bounds"):
        pipe.step(**batch | {name: torch.full_like(batch[name], 99)})
    assert_step_matches(pipe, reference, **batch)


@pytest.mark.parametrize("launch", two_ranks.LAUNCHES)
def test_two_ranks_train_over_nccl(launch):
    with two_ranks.training(launch, "cuda") as job:
        assert {case: two_ranks.error_of(job, case, 300) for case in CASES} == dict.fromkeys(CASES)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_quickstart_on_two_gpus():
    assert "2 CUDA ranks" in run(*torchrun(2), "examples/quickstart.py")
