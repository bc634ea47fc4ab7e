"""Seeded random models that are edited between steps, as a training script might, beside their eager twins.

The pipeline must give eager's results, or raise a PipeCompileError, or have warned that it may not.
"""

import contextlib
import random
import re
import traceback
import warnings
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from pipecompile import PipeCompileError, PipeCompileWarning
from tests.support.eager import assert_same_tensors, eager_step, gradients_of
from tests.support.models import WIDTH
from tests.support.random_blocks import BLOCK_FEATURES, SETTINGS, Block, RandomBlocks, multiplier
from tests.support.random_models import COUPLED_LOSSES, random_batch
from tests.support.twins import Twins

ONLY_SLOW = re.compile("exact, but|which is slow|weights are behind")
"""Warnings that excuse no difference."""
DIVERGED = 1e6
"""Above this loss, rounding has grown past the tolerances."""


def scale_output(factor, module, args, output):
    return output * factor


def shift_input(module, args):
    return (args[0] + 0.25, *args[1:])


def scale_gradients(module, gradients, arriving):
    return tuple(None if gradient is None else 3 * gradient for gradient in gradients)


def remove_hooks(model, block, rng):
    for module in model.modules():
        while handles := vars(module).get("handles"):
            module._forward_hooks.pop(handles.pop(), None)


def add_hook(model, block, rng):
    module = rng.choice([block, block.linear, model.embed])
    handle = module.register_forward_hook(partial(scale_output, rng.uniform(0.5, 2)))
    vars(module).setdefault("handles", []).append(handle.id)


def swap_blocks(model, block, rng):
    model.blocks[0], model.blocks[-1] = model.blocks[-1], model.blocks[0]


def first_weight(module):
    return next(module.parameters())


def set_closure_variable(model, block, rng):
    block.closure.__closure__[0].cell_contents = rng.random()


def like(model, tensor):
    return tensor.to(model.embed.weight.dtype)


def plain_linear(block):
    """One whose weight is still a parameter."""
    layers = [layer for layer in block.modules() if type(layer) is nn.Linear and "weight" in layer._parameters]
    return layers[0]


EDITS = {
    "eval": lambda model, block, rng: rng.choice([model, block]).eval(),
    "train": lambda model, block, rng: model.train(),
    "freeze": lambda model, block, rng: rng.choice([block, block.linear, model.embed]).requires_grad_(False),
    "unfreeze": lambda model, block, rng: model.requires_grad_(True),
    "a number": lambda model, block, rng: setattr(block, "scale", rng.choice([2, 2.0, True, -0.5])),
    "an entry": lambda model, block, rng: block.options.update(wave=not block.options["wave"]),
    "a nested entry": lambda model, block, rng: block.options["gains"].reverse(),
    "a config": lambda model, block, rng: setattr(block.config, "temperature", rng.random()),
    "a closure": lambda model, block, rng: setattr(block, "closure", multiplier(rng.random())),
    "a closure's variable": set_closure_variable,
    "a class attribute": lambda model, block, rng: setattr(Block, "GAIN", rng.random()),
    "an attribute over the class's": lambda model, block, rng: setattr(block, "GAIN", rng.random()),
    "a global": lambda model, block, rng: SETTINGS.update(offset=rng.random()),
    "a feature": lambda model, block, rng: setattr(block, "feature", rng.choice(BLOCK_FEATURES)),
    "a loss": lambda model, block, rng: model.losses.append(rng.choice(COUPLED_LOSSES)),
    "a skip": lambda model, block, rng: model.skips.__setitem__(-1, rng.randrange(3)),
    "write a plain tensor": lambda model, block, rng: block.table.mul_(2),
    "write a plain tensor's data": lambda model, block, rng: block.table.data.mul_(2),
    "replace a plain tensor": lambda model, block, rng: setattr(block, "table", like(model, torch.rand(WIDTH))),
    "write a buffer": lambda model, block, rng: rng.choice([block.shift, block.calls]).add_(2),
    "write a buffer's data": lambda model, block, rng: rng.choice([block.shift, block.calls]).data.add_(2),
    "replace a buffer": lambda model, block, rng: setattr(block, "shift", like(model, torch.rand(WIDTH))),
    "write a parameter": lambda model, block, rng: nn.init.normal_(first_weight(block.linear), std=0.3),
    "write a parameter's data": lambda model, block, rng: first_weight(block.linear).data.clamp_(-0.2, 0.2),
    "assign a parameter's data": lambda model, block, rng: setattr(model.head.weight, "data", model.head.weight / 2),
    "replace a parameter": lambda model, block, rng: setattr(block.shared, "bias", nn.Parameter(block.table * 1)),
    "remove a parameter": lambda model, block, rng: setattr(block.shared, "bias", None),
    "tie": lambda model, block, rng: setattr(model.head, "weight", model.embed.weight),
    "untie": lambda model, block, rng: setattr(model.head, "weight", nn.Parameter(model.head.weight.detach() * 1)),
    "share a layer": lambda model, block, rng: setattr(block, "linear", rng.choice(model.blocks).linear),
    "replace a layer": lambda model, block, rng: setattr(block, "linear", like(model, nn.Linear(WIDTH, WIDTH))),
    "add a layer": lambda model, block, rng: setattr(block, "adapter", like(model, nn.Linear(WIDTH, WIDTH))),
    "wrap a layer": lambda model, block, rng: setattr(block, "linear", nn.Sequential(block.linear, nn.Softsign())),
    "an activation": lambda model, block, rng: setattr(block, "activation", rng.choice([nn.SiLU(True), nn.ELU()])),
    "a layer's forward": lambda model, block, rng: setattr(block.activation, "forward", torch.sin),
    "swap blocks": swap_blocks,
    "drop a block": lambda model, block, rng: len(model.blocks) > 2 and model.blocks.pop(1),
    "weight norm": lambda model, block, rng: parametrizations.weight_norm(plain_linear(block)),
    "prune": lambda model, block, rng: prune.l1_unstructured(plain_linear(block), "weight", 0.3),
    "a forward hook": add_hook,
    "remove forward hooks": remove_hooks,
    "a pre-hook": lambda model, block, rng: rng.choice([block, block.linear]).register_forward_pre_hook(shift_input),
    "a backward hook": lambda model, block, rng: block.linear.register_full_backward_hook(scale_gradients),
    "a parameter's hook": lambda model, block, rng: model.head.weight.requires_grad_().register_hook(multiplier(2)),
    "a non-linear hook": lambda model, block, rng: first_weight(block.linear).requires_grad_().register_hook(torch.sin),
    "float64": lambda model, block, rng: model.double(),
}
"""Each is made to both models, with the same random numbers."""


class Decay(torch.optim.SGD):
    """It also shrinks the parameters that have no gradient."""

    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.mul_(0.9)
        super().step()


OPTIMIZERS = [torch.optim.SGD, partial(torch.optim.SGD, momentum=0.9, weight_decay=0.1), Decay]


class Outcome(NamedTuple):
    verdict: str
    """Allowed are "equal", "warned", "refused" and "eager fails". Faults are "silently different" and "crashed"."""
    history: list[str]
    detail: str = ""

    @property
    def is_fault(self):
        return self.verdict in ("silently different", "crashed")


class EagerFailsError(Exception):
    """The edits have made a model that cannot run or train."""


@contextlib.contextmanager
def in_eager():
    try:
        yield
    except Exception as error:
        raise EagerFailsError(repr(error)) from error


class EditedTwins(Twins):
    def __init__(self, seed, gpus):
        self.rng, self.history = random.Random(seed), []
        self._seed, self._shape, self._extras = seed, (6, 4), set()
        options = {
            "replicas": self.rng.choice([1, 1, 1, 2]) if gpus % 2 == 0 else 1,
            "microbatches": self.rng.choice([1, 2, 3, 3]),
            "schedule": self.rng.choice(["1f1b", "gpipe", "zero_bubble"]),
            "recompute": self.rng.random() < 0.25,
        }
        self.history.append(str(options))
        super().__init__(gpus, kind=self.rng.choice(OPTIMIZERS), **options)

    def build(self):
        """Twice from one seed, since a copy would share the closures."""
        Block.GAIN, SETTINGS["offset"] = 1.0, 0.0
        models = []
        for _ in range(2):
            torch.manual_seed(self._seed)
            models.append(RandomBlocks(random.Random(self._seed)))
        return models

    def batch(self):
        tokens, labels = random_batch(*self._shape)
        batch = {"tokens": tokens, "labels": labels}
        if "weights" in self._extras:
            batch["weights"] = torch.rand(self._shape[::-1]).T
        if "temperature" in self._extras:
            batch["temperature"] = self.rng.choice([0.5, 2])
        return batch

    def change_batches(self):
        self._shape = self.rng.choice([1, 2, 4, 5, 7, WIDTH]), self.rng.choice([2, 4, 6, WIDTH])
        self._extras = set(self.rng.sample(["weights", "temperature"], self.rng.randint(0, 1)))
        self.history[-1] += f" {self._shape} {self._extras or ''}"

    def step(self):
        batch = self.batch()
        with in_eager():
            expected = eager_step(self.reference, **batch)
            assert expected.abs() < DIVERGED, "training has diverged"
        torch.testing.assert_close(self.pipe.step(**batch), expected, rtol=1e-4, atol=1e-5)
        self.check_gradients()

    def forward(self):
        batch = self.batch()
        with in_eager(), torch.no_grad():
            expected = self.reference(**batch)
        torch.testing.assert_close(self.pipe(**batch), expected, rtol=1e-4, atol=1e-5)

    def update(self):
        with in_eager():
            self.theirs.step()
        self.ours.step()

    def check_gradients(self):
        found, expected = self.pipe.gradients(), gradients_of(self.reference)
        assert found.keys() == expected.keys(), f"only one has a gradient for {found.keys() ^ expected.keys()}"
        torch.testing.assert_close(
            found, expected, rtol=1e-3, atol=1e-5 * max(map(torch.norm, expected.values())).item()
        )

    def raise_conflicts(self):
        """If both sides have written a tensor a step raises, but `state_dict` and a copy back keep the pipeline's."""
        self.pipe._session.begin()

    def check_weights(self):
        self.raise_conflicts()
        assert_same_tensors(self.pipe.state_dict(), self.reference.state_dict(), 1e-3)

    def new_optimizer(self):
        self.use_optimizer(self.rng.choice(OPTIMIZERS))

    def edit(self):
        """Mostly after a copy back to the model, without which a write to trained weights is refused."""
        name, index, seed = self.rng.choice(list(EDITS)), self.rng.randrange(6), self.rng.getrandbits(32)
        copies_back = self.rng.random() < 0.85
        self.history[-1] += f": {name}, block {index % len(self.model.blocks)}" + ", with stale weights" * (
            not copies_back
        )
        if copies_back:
            self.raise_conflicts()
            self.pipe.copy_to_model()
        for model in (self.reference, self.model):
            torch.manual_seed(seed)
            with in_eager() if model is self.reference else contextlib.nullcontext():
                EDITS[name](model, model.blocks[index % len(model.blocks)], random.Random(seed))

    def play(self, rounds):
        """Each round is a few calls and edits in any order, and then a step.

        Most have one edit, since a second one that causes a new trace would hide that the first was missed.
        """
        others = [self.update, self.update, self.zero, self.zero, self.fill_with_zeros, self.change_batches]
        others += [self.forward, self.new_optimizer, self.check_weights]
        actions = [self.step]
        for _ in range(rounds):
            between = [self.edit] * self.rng.choice([1, 1, 2]) + self.rng.sample(others, 2)
            actions += [*self.rng.sample(between, len(between)), self.step]
        for action in [*actions, self.update, self.check_weights]:
            self.history.append(action.__name__)
            action()


def play_seed(seed, gpus=2, rounds=3):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        twins = EditedTwins(seed, gpus)
        try:
            twins.play(rounds)
        except EagerFailsError as error:
            return Outcome("eager fails", twins.history, str(error))
        except PipeCompileError as error:
            return Outcome("refused", twins.history, f"{type(error).__name__}: {error}")
        except Exception as error:
            messages = [str(warning.message) for warning in caught if warning.category is PipeCompileWarning]
            excuses = [message for message in messages if not ONLY_SLOW.search(message)]
            packages = [
                frame.f_globals["__name__"].split(".")[0] for frame, _ in traceback.walk_tb(error.__traceback__)
            ]
            if not isinstance(error, AssertionError) or "pipecompile" in packages:
                return Outcome("crashed", twins.history, traceback.format_exc())
            if excuses:
                return Outcome("warned", twins.history, excuses[0])
            return Outcome("silently different", twins.history, str(error))
        finally:
            twins.pipe.close()
    return Outcome("equal", twins.history)
