import pytest
import torch

from pipecompile.compat.optimizers import has_hooks, has_scheduler, own_attributes


def sgd():
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)])


def test_a_scheduler_is_seen_and_its_marks_are_not_the_optimizers_own():
    optimizer = sgd()
    optimizer.decay = 0.5
    assert not has_scheduler(optimizer)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step()
    assert has_scheduler(optimizer)
    assert own_attributes(optimizer) == {"decay": 0.5}


@pytest.mark.parametrize("event", ["step", "state_dict", "load_state_dict"])
@pytest.mark.parametrize("when", ["pre", "post"])
def test_every_kind_of_hook_is_seen(event, when):
    optimizer = sgd()
    handle = getattr(optimizer, f"register_{event}_{when}_hook")(print)
    assert has_hooks(optimizer)
    handle.remove()
    assert not has_hooks(optimizer)
