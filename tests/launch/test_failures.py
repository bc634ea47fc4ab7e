"""What a failure says. Real processes fail in test_workers.py, torchrun_script.py and benchmarks/failures.py."""

import gc
import pickle
import socket
import weakref

import pytest
import torch
from torch import nn

import pipecompile
from pipecompile.launch import wire
from pipecompile.launch.link import Link, Message, poll
from pipecompile.launch.stalls import Inquiry, Status, patience, waiting
from tests.support.eager import assert_step_matches, compile_with_reference
from tests.support.models import TiedLM, around, mlp, rows, text

armed, seen = [], []


@torch.library.custom_op("tests::fragile", mutates_args=())
def fragile(x: torch.Tensor, phase: str) -> torch.Tensor:
    if phase in armed:
        seen.append(weakref.ref(x))
        raise torch.OutOfMemoryError("no room")
    return x.clone()


fragile.register_fake(lambda x, phase: torch.empty_like(x))
fragile.register_autograd(lambda ctx, gradient: (fragile(gradient, "backward"), None))


def first_lines(caught):
    return str(caught.value).partition("\n\n")[0].splitlines()


def test_an_error_begins_with_the_module_the_line_and_the_original_message():
    pipe = pipecompile.compile(TiedLM(), 3, microbatches=2)
    with pytest.raises(pipecompile.RankError) as caught:
        pipe.step(torch.full((4, 5), 99), text(4)["labels"])
    place, source, message = first_lines(caught)
    assert place.startswith(f"rank {pipe.stages[0].rank} failed in forward of stage 0, micro-batch 0, at embed (models")
    assert source == "    logits = self.head(self.blocks(self.embed(tokens)))"
    assert message == "IndexError: index out of range in self"


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_running_out_of_memory_frees_the_step_and_is_not_fatal(phase):
    def middle(net, h):
        return fragile(h * 2, "forward") + 1

    pipe, reference = compile_with_reference(around(middle), 3, microbatches=1)
    pipe.step(rows())
    armed.append(phase)
    gc.disable()
    try:
        with pytest.raises(pipecompile.RankError) as caught:
            pipe.step(rows())
        assert seen.pop()() is None
    finally:
        gc.enable()
        armed.clear()
    place, source, message, loss = first_lines(caught)
    assert loss.startswith("The gradients of earlier batches were cleared")
    assert f"in {phase}" in place and place.endswith(f"test_failures.py:{middle.__code__.co_firstlineno + 1}")
    assert (source, message) == ('    return fragile(h * 2, "forward") + 1', "torch.OutOfMemoryError: no room")
    assert_step_matches(pipe, reference, rows())


@pytest.mark.parametrize(
    "allocation",
    ["Executor._buffer", pytest.param("Executor._pack", marks=pytest.mark.slow), "_on_device"],
)
def test_running_out_of_memory_outside_a_task_is_not_fatal(allocation, monkeypatch):
    def fail_once(*arguments):
        patch.undo()
        raise torch.OutOfMemoryError("no room")

    pipe, reference = compile_with_reference(mlp(), 3, microbatches=2)
    with monkeypatch.context() as patch, pytest.raises(pipecompile.RankError, match=r"transfer|inputs") as caught:
        patch.setattr(f"pipecompile.runtime.executor.{allocation}", fail_once)
        pipe.step(rows())
    assert "stopped" not in str(caught.value)
    assert_step_matches(pipe, reference, rows())


class Picky(nn.Linear):
    def forward(self, x):
        largest = max(x.flatten().tolist())
        assert largest < 100, "too large"
        return super().forward(x)


def test_an_error_in_a_module_that_runs_eagerly_gives_its_own_line():
    pipe = pipecompile.compile(around(lambda net, h: net.inner(h), inner=Picky(8, 8)), 2, microbatches=1)
    pipe.step(rows())
    pipe.load_state_dict({"b.bias": torch.full([8], 1000.0)}, strict=False)
    with pytest.raises(pipecompile.RankError) as caught:
        pipe.step(rows())
    place, source = first_lines(caught)[:2]
    assert place.endswith(f"at test_failures.py:{Picky.forward.__code__.co_firstlineno + 2}")
    assert source == '    assert largest < 100, "too large"'


def stalled_rank(*ranks, seconds=10, is_slow_work=False):
    """Each rank waits for the ranks in a tuple, works, or is silent."""
    inquiry, notes = Inquiry(len(ranks), 10, False), []
    for rank, state in enumerate(ranks):
        if state != "silent":
            works = Status("works", is_slow_work=is_slow_work)
            inquiry.hear(rank, inquiry.number, works if state == "works" else waiting(state, seconds - rank, "", False))
    failure = inquiry.failure(notes.append)
    return notes if failure is None else failure.rank


def test_the_rank_at_the_end_of_the_waits_is_the_one_that_has_stalled():
    assert stalled_rank((1,), (2,), (3,), "works") == 3
    assert stalled_rank("works", (0,), (1,), (2,), seconds=20) == 0
    assert stalled_rank((1, 2, 3), (2,), "silent", (2,)) == 2
    assert stalled_rank((1, 2), "works", "silent") == 2
    assert stalled_rank((1,), (3,), "silent", "works") == 3
    assert stalled_rank((1,), (0,)) == 1
    assert stalled_rank((1,), "silent", seconds=9) == []


def test_slow_work_is_waited_for_but_not_for_ever():
    assert stalled_rank((1,), "works", is_slow_work=True) == ["rank 1 works"]
    assert stalled_rank((1,), "works", is_slow_work=True, seconds=patience(10)) == 1


def test_an_answer_to_an_earlier_inquiry_does_not_count():
    inquiry = Inquiry(1, 10, False)
    inquiry.hear(0, inquiry.number - 1, waiting((1,), 99, "", False))
    assert not inquiry.is_over and inquiry.failure(print) is None


def test_links_carry_large_messages_both_ways_at_once_and_tell_of_their_end():
    links = dict(enumerate(map(Link, socket.socketpair())))
    large = bytes(range(256)) * 2**14
    sent, heard = [[b"short"], [large], [b""], [b"a", large, b"", large[1:]], [b"last"]], {0: [], 1: []}
    for message in sent:
        for link in links.values():
            link.send(Message(message))
    while min(map(len, heard.values())) < len(sent):
        for end, message in poll(links, links, 10).items():
            heard[end].append(list(map(bytes, message)))
    assert heard == {0: sent, 1: sent}
    links.pop(1).close()
    assert poll(links, links, 10) == {0: None}
    links[0].close()


def test_an_optimizer_class_of_the_script_can_be_sent_once_it_has_been_used():
    class Own(torch.optim.Optimizer):
        def step(self):
            return "stepped"

    Own([torch.zeros(1)], {})  # this wraps its step in a function that refers to all global hooks
    assert b"_global_optimizer_pre_hooks" not in wire.dumps(Own)[0]
    assert wire.loads(wire.dumps(Own))([torch.zeros(1)], {}).step() == "stepped"


def test_loading_a_plan_runs_no_code_from_the_file(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    pipe, file = pipecompile.compile(mlp(), 2, example_inputs=rows()), tmp_path / "plan.json"
    pipe.plan.save(file)
    code, pieces = f"open('{tmp_path / 'ran'}', 'w')", file.read_text().split('"')
    places = {pieces[at]: at for at in range(1, len(pieces), 2)}.values()  # each text in the file, once
    edits = ['"'.join([*pieces[:at], code, *pieces[at + 1 :]]).encode() for at in places]
    loaded = 0
    for content in (pickle.dumps(Payload()), *edits):
        file.write_bytes(content)
        try:
            pipecompile.compile(mlp(), 2, plan=pipecompile.Plan.load(file)).step(rows())
            loaded += 1
        except pipecompile.PlanError:
            pass
    assert 0 < loaded < len(edits)
    assert not (tmp_path / "ran").exists()
