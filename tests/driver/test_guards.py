"""Without `inplace`, every route to a stale weight or a missing gradient warns. With it, each gives eager's result."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

import pipecompile
from pipecompile import PipeCompileWarning
from tests.support.habits import GRADIENT_USES, WEIGHT_READS, EagerPipeline, Script, X, Y, saved
from tests.support.in_place import OPTIONS, Classifier, in_place
from tests.support.sweeps import cases

BEHIND = r"weights are behind.*load_state_dict\(pipe\.state_dict\(\)\).*inplace=True"


def apart(model, **options):
    return pipecompile.compile(model, **OPTIONS | options)


def assert_as_eager(script, compile=in_place):
    results = []
    for each in (compile, EagerPipeline):
        torch.manual_seed(0)
        results.append(script(each))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def kinds(model):
    return {type(tensor) for tensor in (*model.parameters(), *model.buffers())}


# Stale weights


def test_every_read_of_a_stale_weight_warns():
    """A warning that is an error is raised every time, so one script serves for all."""
    script = Script(apart).train()
    for name, read in WEIGHT_READS.items():
        with pytest.raises(PipeCompileWarning, match=BEHIND):
            read(script)
            pytest.fail(f"{name} is silent")


@pytest.mark.parametrize("name", cases(WEIGHT_READS, ["data", "a view that was held", "compiled again"]))
def test_in_place_a_read_gives_eagers_value(name):
    assert_as_eager(lambda compile: WEIGHT_READS[name](Script(compile).train()))


def test_it_warns_once_for_computing_and_once_for_saving_and_again_after_a_copy_back():
    script = Script(apart)
    for copy_back in (script.pipe.copy_to_model, lambda: script.model.load_state_dict(script.pipe.state_dict())) * 2:
        with pytest.warns(PipeCompileWarning, match=BEHIND) as caught:
            for _ in range(2):
                script.train()
                script.model.head(torch.ones(8))
                script.model.state_dict()
        assert [warning.filename for warning in caught] == [__file__] * 2
        copy_back()
        torch.testing.assert_close(script.model.state_dict(), script.pipe.state_dict())


def test_what_reads_no_stale_value_is_quiet():
    script = Script(apart).train()
    script.step()
    model, weight = script.model, script.weight
    assert isinstance(weight, nn.Parameter) and not isinstance(model.body[1].calls, nn.Parameter)
    assert (weight.shape, weight.data.dtype, weight.numel(), len(weight)) == ((3, 8), torch.float32, 24, 3)
    assert weight.requires_grad and weight.is_leaf and weight.device.type == "cpu" and "Linear" in repr(model)
    assert model.body[0](X).shape == (6, 8) and model.body[1].gain.sum() == 8 and model.body[0].weight.grad is None
    assert torch.zeros_like(weight).shape == weight.new_ones(3, 8).to(weight).type_as(weight).shape
    model.train().to("cpu").float().head.requires_grad_(True)
    torch.optim.lr_scheduler.StepLR(torch.optim.AdamW(model.parameters()), 1)
    script.update()
    model.zero_grad()
    assert weight.grad is None

    state = script.pipe.state_dict()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        tensor.data.copy_(state[name])
    torch.testing.assert_close(model.state_dict(), script.pipe.state_dict())


def test_a_watched_model_computes_and_copies_as_a_plain_one():
    script = Script(apart).train()
    script.pipe.copy_to_model()
    model, plain = script.model, copy.deepcopy(script.model)
    assert kinds(plain) == kinds(saved(model)) == {nn.Parameter, torch.Tensor} and not vars(plain.head.weight)
    assert b"pipecompile" not in pickle.dumps([model, model.state_dict()])
    assert repr(script.weight) == repr(plain.head.weight) and repr(model.state_dict()) == repr(plain.state_dict())
    assert type(script.weight * 2) is torch.Tensor and type(type(script.weight)(torch.ones(2))) is nn.Parameter
    assert all(isinstance(nn.Parameter(each), nn.Parameter) for each in (script.weight, script.weight.data))
    for net in (model, plain):
        loss = net(X, Y)["loss"]
        net.head.weight.data.mul_(2)  # autograd does not see this
        loss.backward()
        torch.optim.AdamW(net.parameters(), fused=True).step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    torch.testing.assert_close(script.pipe.state_dict(), plain.state_dict())
    torch.testing.assert_close(torch.vmap(model.head)(torch.ones(2, 8)), plain.head(torch.ones(2, 8)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_pytorchs_own_tracers_take_a_watched_model():
    script, h = Script(apart).train(), torch.randn(2, 8)
    head = script.model.head
    head.register_buffer("shift", torch.ones(3))
    head.register_forward_hook(lambda module, args, output: output + module.shift)
    script.pipe.copy_to_model()
    compiled = torch.compile(head, backend="aot_eager", fullgraph=True)
    for traced in (torch.jit.trace(head, h), torch.export.export(head, (h,)).module(), compiled):
        torch.testing.assert_close(traced(h), head(h))
    compiled = torch.compile(head, backend="aot_eager")
    compiled(h)
    script.train()
    with pytest.warns(PipeCompileWarning, match=BEHIND):
        compiled(h)


def test_tensors_are_plain_once_the_pipeline_is_closed_and_they_are_not_stale():
    script = Script(apart).train()
    model, state = script.model, script.pipe.state_dict()
    script.pipe.close()
    assert kinds(model.body[0]) == {nn.Parameter}
    with pytest.warns(PipeCompileWarning, match="before closing"):
        model(X)
    model.load_state_dict(state)
    assert kinds(model) == {nn.Parameter, torch.Tensor} and not vars(script.weight)


def test_a_dropped_model_is_freed():
    script = Script(apart)
    script.pipe.load_state_dict({"head.weight": torch.ones(3, 8)}, strict=False)
    weight = weakref.ref(script.weight)
    del script
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("closes", [False, True])
def test_a_model_in_place_does_not_start_from_stale_weights_in_silence(closes):
    script = Script(apart).train()
    if closes:
        script.pipe.close()
    with pytest.warns(PipeCompileWarning, match="the new pipeline starts from the old value"):
        pipe = in_place(script.model)
    script.model(X, Y)["loss"].backward()
    pipe.close()
    assert kinds(script.model) == {nn.Parameter, torch.Tensor}


def test_compiling_again_with_the_exported_weights_is_quiet(tmp_path):
    script = Script(apart).train()
    script.pipe.export_safetensors(tmp_path)
    torch.testing.assert_close(apart(script.model, weights=tmp_path).state_dict(), script.pipe.state_dict())


def test_a_stale_model_in_the_loss_of_another_pipeline_warns():
    script = Script(apart).train()
    teacher = script.model.head
    pipe = apart(Classifier(), loss_fn=lambda output, target: (output["logits"] * teacher(output["features"])).mean())
    teacher.requires_grad_(False)
    with pytest.warns(PipeCompileWarning, match=BEHIND):
        pipe.step(X, target=Y)


# Missing gradients


def test_every_use_of_a_missing_gradient_warns():
    script = Script(apart)
    script.step()
    for name, use in GRADIENT_USES.items():
        with pytest.raises(PipeCompileWarning, match=r"gradient.*pipe\..*inplace=True"):
            use(script)
            script.optimizer.step()
            pytest.fail(f"{name} is silent")
    script.optimizer.zero_grad()
    script.train()


def test_a_missing_gradient_warns_once_for_each_step():
    script = Script(apart)
    with pytest.warns(PipeCompileWarning, match=r"pipe\.clip_grad_norm_") as caught:
        for _ in range(2):
            script.step()
            nn.utils.clip_grad_norm_(script.model.parameters(), 1.0)
    assert [warning.filename for warning in caught] == [__file__] * 2


@pytest.mark.parametrize("name", cases(GRADIENT_USES, ["clipping the norm", "the model's zero_grad"]))
def test_in_place_a_use_of_the_gradients_has_eagers_effect(name):
    def run(compile):
        script = Script(compile)
        script.step()
        GRADIENT_USES[name](script)
        script.update()
        return script.pipe.state_dict()

    assert_as_eager(run)


# Writes


def write_to_source(weight):
    weight.data = source = weight.data.clone()
    return lambda: source[17, 5].add_(9)


def write_to_array(weight):
    row = weight.data.numpy()[17]
    return lambda: row.__setitem__(5, 7)


def write_to_held(weight):
    held = weight.data.data[17]
    return lambda: held[5].fill_(3)


WRITES = [lambda weight: lambda: weight.data[17, 5].add_(2), write_to_held, write_to_array, write_to_source]
"""Each returns a write to one element."""


@pytest.mark.parametrize("compile", [apart, in_place])
def test_a_write_to_one_element_of_a_large_weight_is_taken_over(compile, monkeypatch):
    monkeypatch.setattr("pipecompile.driver.records.sampled_bytes", lambda tensor: b"")  # as on a GPU

    def run(compile):
        pipe, outputs = compile(model := nn.Sequential(nn.Linear(4, 99), nn.Linear(99, 99))), []
        for prepare in WRITES:
            write = prepare(model[1].weight)
            pipe(X)
            with torch.no_grad():
                write()
            outputs.append(pipe(X))
        return outputs

    assert_as_eager(run, compile)


def restore_best(script):
    best = script.train().pipe.state_dict()
    script.train().model.load_state_dict(best)
    return script.pipe


def test_saving_after_the_model_was_given_older_weights_warns(tmp_path):
    script = Script(apart)
    pipe = restore_best(script)
    for save in (pipe.state_dict, lambda: pipe.save(tmp_path), lambda: pipe.export_safetensors(tmp_path)):
        with pytest.raises(PipeCompileWarning, match=r"was changed in the model.*inplace=True"):
            save()
    pipe.load_state_dict(script.model.state_dict())
    torch.testing.assert_close(pipe.state_dict(), script.model.state_dict())
    assert_as_eager(lambda compile: restore_best(Script(compile)).state_dict())


# Optimizers


class Gained(torch.optim.Optimizer):
    """It refuses the parameters of one shape."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "refused": None})
        self.gain = 1.0

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            if any(p.shape == group["refused"] for p in group["params"]):
                raise ArithmeticError("not this one")
            for p in group["params"]:
                p -= group["lr"] * self.gain * p.grad


EDITS = {
    "the state": (torch.optim.Adam, lambda s: s.optimizer.state.clear()),
    "an entry": (torch.optim.Adam, lambda s: s.optimizer.state[s.weight]["exp_avg"].mul_(-3)),
    "an attribute": (Gained, lambda s: setattr(s.optimizer, "gain", 5.0)),
}


@pytest.mark.parametrize("compile", [apart, pytest.param(in_place, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_of_the_optimizer_reaches_the_ranks(name, compile):
    kind, edit = EDITS[name]

    def run(compile):
        edit(script := Script(compile, kind).train())
        return script.train().pipe.state_dict()

    assert_as_eager(run, compile)


def go_back(s):
    earlier = copy.deepcopy(s.original.state_dict())
    s.train().original.load_state_dict(earlier)
    s.optimizer.param_groups[0]["lr"] /= 2


def unfreeze(s):
    s.original.add_param_group({"params": s.model.body[0].requires_grad_(True).parameters()})


def load_into_the_returned_one(s):
    s.optimizer.load_state_dict(saved(s.optimizer).state_dict())
    s.original.param_groups[0]["lr"] /= 2


def pass_it_again(s):
    s.optimizer = s.pipe.optimizer(s.original)


@pytest.mark.parametrize("use", [go_back, unfreeze, load_into_the_returned_one, pass_it_again])
def test_the_original_optimizer_has_the_same_state_and_groups(use):
    def run(compile):
        (script := Script(compile, torch.optim.Adam).train()).pipe.copy_to_model()
        use(script)
        return script.train().pipe.state_dict(), script.original.state_dict()["state"]

    assert_as_eager(run, apart)


@pytest.mark.slow
def test_an_optimizer_without_state_outlasts_its_pipeline():
    def run(compile):
        model = Classifier()
        original = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            pipe = compile(model)
            for _ in range(2):
                pipe.step(X, Y)
                pipe.optimizer(original).step()
                pipe.optimizer(original).zero_grad()
                gc.collect()
            model.load_state_dict(pipe.state_dict())
            pipe.close()
        return model.state_dict(), original.state_dict()["state"]

    assert_as_eager(run, apart)


def test_what_the_original_optimizer_cannot_do_raises():
    script = Script(apart, torch.optim.Adam).train()
    script.original.register_step_post_hook(print)
    with pytest.raises(pipecompile.PipeCompileError, match="has hooks"):
        script.train()
    script.pipe.close()
    with pytest.raises(pipecompile.PipeCompileError, match="before closing"):
        script.original.state_dict()

    pipe = apart(model := Classifier().bfloat16(), master_weights=True)
    optimizer = pipe.optimizer(original := torch.optim.Adam(model.parameters()))
    pipe.step(X.bfloat16(), Y)
    optimizer.step()
    original.load_state_dict(optimizer.state_dict())
    with pytest.raises(pipecompile.PipeCompileError, match="rounded"):
        optimizer.step()


@pytest.mark.parametrize("compile", [apart, in_place])
def test_a_retry_after_an_optimizers_error_updates_each_parameter_once(compile):
    def run(compile):
        script = Script(compile, Gained)
        script.step()
        if compile is not EagerPipeline:
            script.optimizer.param_groups[0]["refused"] = (3,)
            with pytest.raises(pipecompile.RankError, match=r"\d of 4 parameters were updated|No parameter was"):
                script.optimizer.step()
            script.optimizer.param_groups[0]["refused"] = None
        script.update()
        return script.pipe.state_dict()

    assert_as_eager(run, compile)


# Hugging Face


IDS = torch.arange(24).reshape(4, 6)


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, initializer_range=0.5, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config)


def trained_adapter(compile):
    peft = pytest.importorskip("peft")
    pipe = compile(model := peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["v_proj"])))
    optimizer = pipe.optimizer(torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.3))
    pipe.step(input_ids=IDS, labels=IDS)
    optimizer.step()
    optimizer.zero_grad()
    return model, pipe


def generated(model):
    return model.generate(input_ids=IDS, max_new_tokens=1, output_logits=True, return_dict_in_generate=True).logits[0]


@pytest.mark.slow
def test_generating_merging_and_saving_a_stale_adapter_warn(tmp_path):
    model, _ = trained_adapter(apart)
    for use in (lambda: generated(model), lambda: model.save_pretrained(tmp_path), model.merge_and_unload):
        with pytest.raises(PipeCompileWarning, match=BEHIND):
            use()


@pytest.mark.slow
@pytest.mark.parametrize("compile", [apart, in_place])
def test_an_adapter_that_is_up_to_date_generates_saves_and_merges(compile, tmp_path):
    def run(compile):
        model, pipe = trained_adapter(compile)
        pipe.copy_to_model()
        logits = generated(model)
        model.save_pretrained(tmp_path)
        model.merge_adapter()
        return logits, pipe(input_ids=IDS).logits, copy.deepcopy(model.merge_and_unload().state_dict())

    assert_as_eager(run, compile)


@pytest.mark.slow
def test_a_trainer_on_a_model_that_is_not_in_place(tmp_path):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")

    def run(compile, on_ranks=False):
        pipe = compile(model := llama())
        pipe(input_ids=IDS)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        arguments = transformers.TrainingArguments(tmp_path, max_steps=2, use_cpu=True, report_to=[], disable_tqdm=True)
        data = [{"input_ids": row, "labels": row} for row in IDS]
        optimizers = pipe.optimizer(optimizer) if on_ranks else optimizer, None
        transformers.Trainer(model, arguments, train_dataset=data, optimizers=optimizers).train()
        return pipe.state_dict()

    assert_as_eager(run, apart)  # it trains in this process, and the ranks take the result over
    with pytest.raises(PipeCompileWarning, match=r"gradients of their own.*inplace=True"):
        run(apart, on_ranks=True)
