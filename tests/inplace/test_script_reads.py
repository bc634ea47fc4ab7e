"""Outputs that a script holds and cannot read are not computed, so its padding is left out."""

import copy

import pytest
import torch

import pipecompile
from tests.support.eager import assert_same_tensors, eager_step, gradients_of
from tests.support.token_batches import padded
from tests.support.token_models import stock

LENGTHS = [12, 3, 7, 5, 9, 4, 6, 2]
OPTIONS = {"inplace": True, "microbatches": 3, "hardware": "h100", "schedule": "zero_bubble"}


def computed(pipe):
    return pipe.report_data()["tokens"]["computed"]


def test_an_output_that_is_used_only_for_its_loss():
    model = stock(use_cache=True)
    reference = copy.deepcopy(model)
    with pipecompile.compile(model, 2, **OPTIONS) as pipe:
        output = model(**padded(LENGTHS))
        assert output["loss"].item() == pytest.approx(eager_step(reference, **padded(LENGTHS)).item())
        output.loss.backward()
        assert computed(pipe) == 40
        assert_same_tensors(pipe.gradients(), gradients_of(reference))


def by_name(model, batch, update):
    output = model(**batch)
    update(output.loss)
    return output.logits


def by_method(model, batch, update):
    output = model(**batch)
    update(output.loss)
    return output.get("logits")


def passed_on(model, batch, update):
    output = model(**batch)
    update(output.loss)
    return (lambda each: each.logits)(output)


def through_locals(model, batch, update):
    output = model(**batch)
    update(output.loss)
    return locals()["output"].logits


def test_logits_that_the_script_may_read_outlast_the_update():
    model, batch = stock(), padded(LENGTHS)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def update(loss):
        loss.backward()
        optimizer.step()

    with pipecompile.compile(model, 2, **OPTIONS) as pipe:
        for script in (by_name, by_method, passed_on, through_locals):
            with torch.no_grad():
                expected = model(**batch).logits.clone()
            torch.testing.assert_close(script(model, batch, update).detach(), expected)
            assert computed(pipe) == 96
        assert "which is asked for, needs every position" in pipe.report_data()["tokens"]["obstacle"]


def test_logits_that_find_no_room_are_replayed_with_the_same_dropout(monkeypatch):
    monkeypatch.setattr("pipecompile.inplace.calls.LARGE_OUTPUT", 1000)
    monkeypatch.setattr("pipecompile.inplace.room.OUTPUTS_SHARE", 0)
    model, batch = stock("gpt2", resid_pdrop=0.3), padded(LENGTHS)
    with pipecompile.compile(model, 2, **OPTIONS):
        output = model(**batch)
        output.loss.backward()
        again = torch.nn.functional.cross_entropy(output.logits[:, :-1].mT, batch["labels"][:, 1:])
        torch.testing.assert_close(again.detach(), output.loss.detach())
