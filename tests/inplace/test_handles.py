"""All that a script does to the weights and gradients of a model in place has eager's effect."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import pipecompile
from pipecompile import PipeCompileError, PipeCompileWarning
from pipecompile.inplace import model as in_place_model
from tests.support.in_place import Classifier, assert_as_eager, batch, count_commands, in_place, loss_of, train
from tests.support.models import TiedLM, text


def clipping(model):
    norms = []

    def clip():
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
        norms.append(nn.utils.clip_grad_norm_(model.head.parameters(), 0.01, norm_type=float("inf"), foreach=False))
        nn.utils.clip_grad_value_(model.parameters(), 0.005)

    train(model, before=clip)
    return norms


def editing_gradients(model):
    def edit():
        model.head.weight.grad /= 8
        model.head.bias.grad = torch.ones(3)
        model.body[0].weight.grad[2:] = 0
        model.body[0].bias.grad.data = model.body[0].bias.grad.sign()
        model.body[2].bias.grad.add_(torch.arange(8.0))
        model.body[2].weight.grad = None

    train(model, before=edit)


def keeping_gradients(model):
    loss_of(model).backward()
    kept, view = model.head.weight.grad, model.head.bias.grad[1:]
    assert kept is model.head.weight.grad
    loss_of(model, 1).backward()
    model.zero_grad()
    loss_of(model, 2).backward()
    return kept, view


def zeroing(model):
    loss_of(model).backward()
    model.zero_grad(set_to_none=False)
    loss_of(model, 1).backward()
    model.head.zero_grad()


def descent_by_hand(model):
    for seed in range(2):
        loss_of(model, seed).backward()
        with torch.no_grad():
            model.head.weight -= 0.1 * model.head.weight.grad
        for weight in model.body.parameters():
            weight.data.add_(weight.grad, alpha=-0.1)
            weight.grad.zero_()


def writing_data(model):
    def write():
        model.head.weight.data.clamp_(-0.1, 0.1)
        model.body[0].weight.data[0, 1:] = 3
        model.body[0].weight.data.T[3] += 1
        model.head.bias.data = model.head.bias.data * 2
        model.state_dict()["body.2.bias"].copy_(torch.arange(8.0))
        nn.init.normal_(model.body[0].bias)

    write()
    train(model, after=write)


def swapping_data(model):
    train(model)
    backup = [weight.data for weight in model.parameters()]
    for weight in model.parameters():
        weight.data = torch.full_like(weight, 0.1)
    loss = loss_of(model).item()
    for weight, data in zip(model.parameters(), backup, strict=True):
        weight.data = data
    train(model)
    return loss


def sharing_memory(model):
    train(model)
    array, other = model.head.bias.detach().numpy(), nn.Parameter(torch.zeros(8))
    other.data = model.body[0].bias.data
    array[0] = 5
    train(model)
    return array.tolist(), other.data.clone()


def state_dicts(model):
    train(model)
    best, live = copy.deepcopy(model.state_dict()), model.state_dict()
    train(model)
    torch.save(live, stream := io.BytesIO())
    model.load_state_dict(best)
    train(model, steps=1)
    saved = torch.load(io.BytesIO(stream.getvalue()))
    assert {type(tensor) for tensor in saved.values()} == {torch.Tensor}
    return saved, live


def assigning_a_state_dict(model):
    train(model)
    model.load_state_dict({name: 2 * value for name, value in model.state_dict().items()}, assign=True)
    train(model)


def copies(model):
    train(model)
    twin = copy.deepcopy(model)
    torch.save(model, stream := io.BytesIO())
    train(model)
    loaded = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)
    assert {type(weight) for weight in (*twin.parameters(), *loaded.parameters())} == {nn.Parameter}
    return loss_of(twin), loss_of(loaded)


def moving_average(model):
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    train(model, steps=3, after=lambda: average.update_parameters(model))
    return average.state_dict()


def as_one_vector(model):
    train(model)
    vector = nn.utils.parameters_to_vector(model.parameters()).detach() / 2
    nn.utils.vector_to_parameters(vector, model.parameters())
    train(model)
    vector.mul_(2)
    model.head.weight.data[1].add_(1)
    train(model)
    loss_of(model).backward()
    return (
        vector.clone(),
        torch.from_numpy(model.head.weight.detach()[1:].numpy()).clone(),
        model.head.bias._grad.clone(),
    )


def replacing_a_module(model):
    train(model)
    old, model.head = model.head, nn.Linear(8, 3)
    train(model)
    return old.state_dict()


def changing_the_dtype(model):
    train(model)
    loss_of(model.to("cpu")).backward()
    x, y = batch()
    model.double()(x.double(), y)["loss"].backward()


def looking(model):
    train(model)
    weight = model.head.weight
    assert isinstance(weight, nn.Parameter) and weight.is_leaf and weight.requires_grad
    assert repr(weight).startswith("Parameter containing:\ntensor([[")
    return weight.tolist(), weight.norm(), weight.std(), weight[1, 2].item(), float(f"{weight[0, 0]:.3f}")


@pytest.mark.parametrize(
    "script",
    [
        clipping,
        editing_gradients,
        keeping_gradients,
        zeroing,
        descent_by_hand,
        writing_data,
        swapping_data,
        sharing_memory,
        state_dicts,
        assigning_a_state_dict,
        copies,
        moving_average,
        as_one_vector,
        replacing_a_module,
        changing_the_dtype,
        looking,
    ],
)
def test_a_script_gives_eagers_results(script):
    assert_as_eager(script)


def test_tied_and_sharded_weights_in_two_replicas():
    tokens = text()

    def script(model):
        optimizer, norms = torch.optim.SGD(model.parameters(), lr=0.1), []
        for _ in range(2):
            model(**tokens)["loss"].backward()
            norms += [model.head.weight.grad.norm(), nn.utils.clip_grad_norm_(model.parameters(), 0.1)]
            optimizer.step()
            model.head.weight.data.mul_(0.9)
            model.head.weight.data[3] = 1
        return norms

    assert_as_eager(script, TiedLM, gpus=4, replicas=2, split_layers={"head": 2})


def test_the_common_operators_fetch_nothing(monkeypatch):
    fetched = count_commands(monkeypatch, "fetch")
    with in_place(model := Classifier()):
        clipping(model)
        zeroing(model)
        model.body[0].weight.data.add_(model.body[0].weight.grad, alpha=-1).clamp_(-1, 1)
        model.to("cpu").float()
        assert not fetched


def test_no_copy_of_the_weights_stays_in_the_script():
    model = Classifier()
    memory = [weakref.ref(weight.untyped_storage()) for weight in model.parameters()]
    with in_place(model):
        train(model)
        memory.append(weakref.ref(model.head.weight.untyped_storage()))
        train(model)
        assert [storage() for storage in memory] == [None] * 7


def test_the_model_keeps_its_pipeline_alive():
    in_place(model := Classifier())
    gc.collect()
    before = loss_of(model).item()
    train(model)
    assert loss_of(model).item() < before


def test_compiling_again_goes_on_from_the_trained_weights():
    reference = copy.deepcopy(model := Classifier())
    first = in_place(model)
    train(model)
    train(reference)
    with pipecompile.compile(model, 2, hardware="a100", loss_fn=lambda output, _: output["loss"]) as second:
        torch.testing.assert_close(second.step(*batch(), target=None), loss_of(reference).detach())
    with pytest.raises(PipeCompileError, match="closed"):
        first.step(*batch())


def test_a_model_on_the_meta_device_gets_values():
    with torch.device("meta"):
        model = Classifier()
    with in_place(model):
        reference = copy.deepcopy(model)
        train(model)
    train(reference)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_close_warns_where_the_values_do_not_fit(monkeypatch):
    monkeypatch.setattr(in_place_model, "HOST_SHARE", 0)
    pipe = in_place(model := Classifier())
    train(model)
    with pytest.warns(PipeCompileWarning, match="left on the meta device"):
        pipe.close()
    assert all(weight.is_meta for weight in model.parameters())


def test_two_weights_cannot_come_to_share_memory():
    with in_place(model := Classifier()), pytest.raises(PipeCompileError, match="cannot share memory"):
        model.body[0].bias.data = model.body[2].bias.data
