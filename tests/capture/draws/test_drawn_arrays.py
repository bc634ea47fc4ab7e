"""Masks that NumPy draws for each batch, as SpecAugment's are."""

import numpy as np
import pytest
import torch
from torch import nn

import pipecompile
from tests.support.draws import assert_seeded_step_matches
from tests.support.eager import assert_step_matches, compile_with_reference
from tests.support.models import WIDTH, Net, rows
from tests.support.sweeps import cases


def spans(shape, lengths=None):
    mask = np.zeros(shape, dtype=bool)
    width = 1 + int(2 * np.random.rand())
    for row, length in enumerate([shape[1]] * shape[0] if lengths is None else lengths.tolist()):
        start = np.random.randint(length)
        mask[row, start : start + width] = True
    return mask


def mask_times(net, h, lengths):
    h[torch.tensor(spans(h.shape[:2], lengths=lengths), device=h.device)] = net.token
    return h


def mask_features(net, h, lengths):
    return h.masked_fill(torch.from_numpy(spans((h.shape[0], WIDTH))).to(h.device)[:, None], 0)


def add_noise(net, h, lengths):
    return h + torch.as_tensor(np.random.normal(size=WIDTH), dtype=h.dtype, device=h.device)


def mask_and_drop(net, h, lengths):
    h = mask_times(net, h, lengths)
    return h if np.random.random() < 0.5 else net.c(h)


def augmented(augment, **extras):
    def body(net, x, lengths):
        return net.d(net.b(augment(net, net.a(x), lengths)).tanh()).square().mean()

    return Net(body, token=nn.Parameter(torch.ones(WIDTH)), **extras)


AUGMENTS = {"times": mask_times, "features": mask_features, "noise": add_noise, "with layer drop": mask_and_drop}


@pytest.mark.models
@pytest.mark.parametrize("name", cases(AUGMENTS, ["features", "with layer drop"]))
def test_each_step_gets_eagers_array_from_one_trace(name):
    pipe, reference = compile_with_reference(augmented(AUGMENTS[name]), 2, microbatches=3)
    for seed, (count, length) in enumerate([(WIDTH, WIDTH), (WIDTH, WIDTH), (7, 5), (6, 9)]):
        assert_seeded_step_matches(pipe, reference, seed, rows(count, length), torch.randint(1, length, [count]))
    assert pipe._compiler.traces == 1


def test_replicas_get_their_own_rows_and_eager_modules_can_follow():
    inner = Net(lambda net, h: h * net.a.bias[0].item())
    model = augmented(lambda net, h, lengths: net.inner(mask_times(net, h, lengths)), inner=inner)
    pipe, reference = compile_with_reference(model, 4, replicas=2, microbatches=2)
    np.random.seed(0)
    loss = pipe.step(x := rows(8, 5), lengths := torch.randint(1, 5, [8]))
    np.random.seed(0)
    torch.testing.assert_close(loss, reference(x, lengths).detach())


def test_numbers_from_a_seed_that_the_model_sets_stay_constants():
    def seeded_noise(net, h, lengths):
        np.random.seed(3)
        return add_noise(net, h, lengths) if np.random.rand() < 0.9 else h

    pipe, reference = compile_with_reference(augmented(seeded_noise), 2, microbatches=2)
    for seed in (3, 4):
        np.random.seed(seed)
        assert_step_matches(pipe, reference, rows(4, 5), torch.ones(4))


def some_columns():
    return np.arange(1 + np.random.randint(WIDTH))


def test_a_result_of_another_shape_is_an_error():
    model = augmented(lambda net, h, lengths: h * torch.tensor(some_columns()).sum())
    pipe = pipecompile.compile(model, 2, microbatches=2)
    np.random.seed(0)
    with pytest.raises(pipecompile.CaptureError, match=r"some_columns, called at .*arrays.py:\d+, returned an array"):
        for _ in range(9):
            pipe.step(rows(4, 5), torch.ones(4))


def from_generator(generator):
    return generator.random(WIDTH) * np.random.rand()


def from_activations(h):
    return h.detach().cpu().numpy() * np.random.rand()


def marks(lengths):
    lengths += 1
    return np.ones(WIDTH) * np.random.rand()


NOT_REPEATED = {
    "a generator": lambda net, h, lengths: h * torch.tensor(from_generator(net.generator)).float(),
    "activations": lambda net, h, lengths: h * torch.tensor(from_activations(h)).float(),
    "a written argument": lambda net, h, lengths: h * torch.tensor(marks(lengths)).float() * lengths[:, None, None],
}


@pytest.mark.parametrize("name", cases(NOT_REPEATED, ["a generator"]))
def test_a_call_that_the_driver_cannot_repeat_is_refused(name):
    model = augmented(NOT_REPEATED[name], generator=np.random.default_rng(0))
    with pytest.raises(pipecompile.CaptureError, match=r"(random|reads a value).*, at .*test_drawn_arrays.py:\d+"):
        pipecompile.compile(model, 2).step(rows(4, 5), torch.ones(4))
