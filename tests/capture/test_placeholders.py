"""Images that belong to rows through placeholder tokens."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import pipecompile
from pipecompile.ir.sizes import selection_symbol
from tests.support.eager import assert_step_matches, compile_with_reference

pytestmark = pytest.mark.models

PLACEHOLDER = 9


def scatter(h, mask, features):
    return h.masked_scatter(mask[..., None], features)


def scatter_in_place(h, mask, features):
    return h.clone().masked_scatter_(mask[..., None].expand_as(h).contiguous(), features)


def assign(h, mask, features):
    h = h.clone()
    h[mask, :] = features.flatten(0, 1)
    return h


def assign_by_places(h, mask, features):
    return h.index_put(torch.where(mask), features.flatten(0, 1))


def add_to_flat(h, mask, features):
    flat, mask = h.flatten(0, 1).clone(), mask.flatten()
    flat[mask] = 0.5 * flat[mask] + features.reshape(-1, 8)
    return flat.view_as(h)


class Tower(nn.Module):
    """From [images, 1, 4, 2] to two features for each."""

    def __init__(self):
        super().__init__()
        self.patches, self.norm, self.project = nn.Conv2d(1, 8, 2, 2), nn.GroupNorm(2, 8), nn.Linear(8, 8)

    def forward(self, images):
        h = self.norm(self.patches(images)).flatten(2).transpose(1, 2)
        heads = self.project(h).view(h.shape[0], 2, -1, 4).transpose(1, 2)
        return h + F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).reshape(h.shape[0], 2, -1)


class Model(nn.Module):
    def __init__(self, merge=scatter, after_tower=lambda features: features):
        super().__init__()
        self.tower, self.embed, self.body, self.head = Tower(), nn.Embedding(10, 8), nn.Linear(8, 8), nn.Linear(8, 10)
        self.merge, self.after_tower = merge, after_tower

    def forward(self, tokens, images, labels=None):
        features = self.after_tower(self.tower(images))
        h = self.merge(self.embed(tokens), tokens == PLACEHOLDER, features)
        logits = self.head(self.body(h).tanh().cumsum(1))
        return (logits, features) if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def batch(images, per_image=2):
    tokens = torch.randint(PLACEHOLDER, (len(images), 7))
    for row, count in zip(tokens, images, strict=True):
        row[1 : 1 + int(per_image * count)] = PLACEHOLDER
    return {
        "tokens": tokens,
        "images": torch.randn(int(sum(images)), 1, 4, 2),
        "labels": torch.randint(10, tokens.shape),
    }


def pipelined(model, gpus=2, **options):
    options = {"microbatches": 4, "schedule": "1f1b", "hardware": "a100", **options}
    return compile_with_reference(model, gpus, **options)


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


def assert_pipelines(pipe, reference, *batches):
    for arguments in batches:
        assert_step_matches(pipe, reference, **arguments)
        assert pipe.plan.microbatches > 1
        assert pipe._session.latest.staged.trace.joint.coupled is None


@pytest.mark.parametrize("merge", [scatter, assign, *slow(scatter_in_place, assign_by_places, add_to_flat)])
def test_each_microbatch_gets_its_own_images(merge):
    """The first batch has as many images as rows, by accident. The cut lies inside the tower."""
    pipe, reference = pipelined(Model(merge), split_at=["tower.project"])
    assert_pipelines(pipe, reference, *map(batch, ([2, 0, 0, 2], [1, 1, 1, 1], [0, 3, 0, 0], [1, 0, 2, 0, 0, 3])))
    assert pipe._compiler.traces == 1


@pytest.mark.parametrize("merge", [scatter, *slow(assign)])
def test_one_image_and_none(merge):
    pipe, reference = pipelined(Model(merge))
    assert_pipelines(pipe, reference, batch([0, 0, 1, 0]), batch([1, 0, 0, 0]), batch([1, 2, 0, 0]))
    assert pipe._compiler.traces == 2


def test_a_batch_with_an_empty_tensor_of_images():
    model = Model()
    model.tower = nn.Sequential(nn.Flatten(2), nn.Linear(8, 8))
    pipe, reference = pipelined(model)
    assert_pipelines(pipe, reference, batch([0, 0, 0, 0]))


class Spectrum(nn.Module):
    def forward(self, h):
        return torch.fft.irfft(torch.fft.fft(h, dim=1).abs(), h.shape[-1])


FAIL_WITHOUT_SAMPLES = {
    "frozen batch norm": lambda: nn.BatchNorm2d(8).eval(),
    "instance norm": lambda: nn.InstanceNorm2d(8, affine=True),
    "pixel shuffle": lambda: nn.Sequential(nn.PixelShuffle(2), nn.Conv2d(2, 2, 1), nn.PixelUnshuffle(2)),
    "fft": lambda: nn.Sequential(nn.Flatten(2), Spectrum(), nn.Unflatten(2, (4, 1))),
}


@pytest.mark.parametrize("name", slow(*FAIL_WITHOUT_SAMPLES))
def test_a_microbatch_without_images_skips_the_kernels_that_need_some(name):
    model = Model()
    model.tower.patches = nn.Conv2d(1, 8, (1, 2), (1, 2), bias=False)
    model.tower.norm = nn.Sequential(FAIL_WITHOUT_SAMPLES[name](), nn.MaxPool2d((2, 1)))
    assert_pipelines(*pipelined(model), batch([0, 2, 1, 0]))


@pytest.mark.parametrize("summary", [torch.max, *slow(torch.mean, torch.amin)])
def test_an_assertion_passes_over_a_microbatch_without_images(summary):
    def checked(features):
        if not 0 < summary(features.abs()) < 1e6:
            raise ValueError("out of range")
        return features

    pipe, reference = pipelined(Model(after_tower=checked))
    arguments = batch([0, 2, 1, 0])
    assert_pipelines(pipe, reference, arguments)
    with pytest.raises(pipecompile.RankError, match="out of range"):
        pipe.step(**arguments | {"images": arguments["images"] * torch.nan})


def test_the_images_may_be_the_first_argument():
    pipe, reference = pipelined(Model())
    for images in ([0, 1, 2, 0], [1, 1, 1, 1], [2, 0, 1, 2]):
        arguments = batch(images)
        assert_pipelines(pipe, reference, {"images": arguments.pop("images"), **arguments})
    assert pipe._compiler.traces == 1


def test_replicas_get_only_their_own_images():
    pipe, reference = pipelined(Model(), gpus=4, replicas=2, microbatches=2)
    assert_pipelines(pipe, reference, batch([0, 0, 2, 1]), batch([1, 2, 0, 1, 0, 1]))


def test_a_forward_call_joins_the_features_in_order():
    pipe, reference = pipelined(Model())
    for images in ([0, 2, 0, 1], [1, 1, 0, 3]):
        arguments = batch(images)
        del arguments["labels"]
        torch.testing.assert_close(pipe(**arguments), reference(**arguments))
    assert pipe._compiler.traces == 1


def test_the_plan_covers_the_fullest_microbatch():
    pipe, reference = pipelined(Model())
    assert_pipelines(pipe, reference, batch([0, 3, 0, 1]))
    assert dict(pipe.plan.binding.sizes)[selection_symbol(0).name] == 3


def test_a_table_of_the_whole_batchs_images_is_shared_out_with_them():
    def with_numbers(features):
        return features * torch.arange(features.shape[0], device=features.device).flip(0)[:, None, None]

    pipe, reference = pipelined(Model(after_tower=with_numbers))
    assert_pipelines(pipe, reference, batch([0, 2, 0, 1]), batch([1, 1, 0, 3]))
    assert pipe._compiler.traces == 1


def test_a_mask_may_be_built_under_vmap():
    def merge(h, mask, features):
        sees = torch.vmap(lambda row: row.new_ones(()) & (row[:, None] == row))(mask)
        return sees.float() @ scatter(h, mask, features)

    assert_pipelines(*pipelined(Model(merge)), batch([0, 2, 0, 1]))


def reverse(features):
    return features.flip(0)


def loop(features):
    return torch.stack([feature * (index + 1) for index, feature in enumerate(features)])


@pytest.mark.parametrize(
    ("after_tower", "options", "cause"),
    [
        (reverse, {}, r"flip at .*test_placeholders.py:\d+"),
        (reverse, {"coupled_losses": "per_microbatch"}, r"flip at .*test_placeholders.py:\d+"),
        (loop, {}, r"the model's code fixes their number, at .*test_placeholders.py:\d+"),
    ],
)
def test_a_tower_that_mixes_images_runs_whole_in_every_microbatch(after_tower, options, cause):
    pipe, reference = pipelined(Model(after_tower=after_tower), **options)
    with pytest.warns(pipecompile.PipeCompileWarning, match=f"'images' cannot be shared out among the rows: {cause}"):
        assert_pipelines(pipe, reference, batch([0, 1, 2, 1]), batch([2, 2, 0, 0]))


@pytest.mark.slow
def test_an_image_whose_placeholders_lie_in_two_rows():
    pipe, reference = pipelined(Model())
    assert_pipelines(pipe, reference, batch([1, 0, 1, 1]))
    with pytest.warns(pipecompile.PipeCompileWarning, match="not in proportion to each row's placeholders"):
        assert_pipelines(pipe, reference, batch([0.5, 1.5, 0, 1]))


@pytest.mark.slow
def test_more_images_than_placeholders_leave_the_last_unused():
    pipe, reference = pipelined(Model())
    assert_pipelines(pipe, reference, batch([1, 0, 1, 0]))
    with pytest.warns(pipecompile.PipeCompileWarning, match="cannot be shared out"):
        assert_pipelines(pipe, reference, batch([1, 0, 1, 0]) | {"images": torch.randn(4, 1, 4, 2)})


def test_a_coupled_loss_leaves_the_images_with_their_rows():
    def loss_fn(output, target):
        return output[0].mean(1).var(0).sum()

    model = Model()
    pipe, reference = pipelined(model, loss_fn=loss_fn)
    arguments = batch([0, 2, 1, 0])
    arguments["target"] = arguments.pop("labels")
    assert_step_matches(pipe, reference, loss_fn=loss_fn, **arguments)
    assert pipe.plan.microbatches == 4


@pytest.mark.slow
def test_exports_trace_the_images_again(tmp_path):
    pipe = pipecompile.compile(Model(), 2, example_inputs=batch([0, 2, 1, 0]), hardware="a100")
    pipe.export_ir(tmp_path)
    assert any("fill_placeholders" in path.read_text() for path in tmp_path.rglob("*") if path.is_file())
