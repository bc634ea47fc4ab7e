"""A second model shares the ranks of a pipeline."""

import copy

import pytest
import torch
from torch import nn

from tests.support.in_place import Classifier, batch, count_commands, everything_of, in_place, train


def distil(student, teacher, teacher_first):
    x, _ = batch()
    if teacher_first:
        with torch.no_grad():
            teacher(x)
    guess = student(x)["logits"].log_softmax(1)
    with torch.no_grad():
        target = teacher(x)["logits"].softmax(1)
    (guess * target).sum().backward()
    return everything_of(student), everything_of(teacher)


@pytest.mark.parametrize("teacher_first", [False, True])
@pytest.mark.parametrize("middle", [nn.Tanh, lambda: nn.Linear(8, 8)])
def test_it_runs_between_the_two_passes_of_the_model(middle, teacher_first, monkeypatch):
    student, teacher = Classifier(), Classifier(middle())
    expected = distil(*copy.deepcopy((student, teacher)), teacher_first)
    runs = count_commands(monkeypatch, "run")
    with in_place(student, companions=[teacher]) as pipe:
        torch.testing.assert_close(distil(student, teacher, teacher_first), expected)
        assert len(runs) == 2 * (2 + teacher_first)
        assert pipe.plan.timeline[-1].kind != "F"
    assert type(teacher.head.weight) is nn.Parameter
    torch.testing.assert_close(everything_of(teacher), expected[1])


def test_the_plan_counts_a_twin_where_its_weights_are():
    def planned(*companions):
        with in_place(model := Classifier(), split_at=["body.2"]) as pipe:
            for companion in companions:
                pipe.add_companion(companion)
            train(model)
            for companion in companions:
                with torch.no_grad():
                    companion(*batch())
                assert pipe._session.companions[0].latest.plan.stages == pipe.plan.stages
        return torch.tensor(pipe.plan.peak_memory)

    twin = Classifier()
    weights = [[*twin.body[0].parameters()], [*twin.body[2].parameters(), *twin.head.parameters()]]
    assert (planned(twin) - planned()).tolist() == [sum(weight.nbytes for weight in stage) for stage in weights]


def test_a_companion_must_be_another_model():
    model = Classifier()
    with pytest.raises(ValueError, match="deepcopy"):
        in_place(model, companions=[model.body])
    with pytest.raises(TypeError, match="list of models"):
        in_place(model, companions=Classifier())
