"""Ctrl-C is held back, abandons a step, and leaves the ranks. The checks under torchrun are in ctrl_c.py."""

import os
import signal
import threading

import pytest

from pipecompile.launch.interrupts import StepAbandoned, uninterrupted
from tests.support.interrupting import assert_abandons_a_step, compile_pressing, handling_sigint
from tests.support.launching import run, torchrun


@pytest.fixture(autouse=True)
def default_handler():
    with handling_sigint():
        yield
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def press():
    signal.raise_signal(signal.SIGINT)


def test_the_first_is_raised_when_the_outermost_section_ends():
    reached = []
    with pytest.raises(KeyboardInterrupt), uninterrupted() as ctrl_c:
        uninterrupted()(press)()
        reached.append((ctrl_c.abandons("run"), ctrl_c.abandons("step_optimizer")))
    assert reached == [(True, False)]
    with uninterrupted() as ctrl_c:
        assert not ctrl_c.is_held


def test_the_second_is_raised_at_once():
    reached = []
    with pytest.raises(KeyboardInterrupt) as caught, uninterrupted():
        for count in range(2):
            press()
            reached.append(count)
    assert reached == [0] and caught.value.__context__ is None


def test_another_error_does_not_swallow_it():
    with pytest.raises(KeyboardInterrupt) as caught, uninterrupted():
        press()
        raise ValueError
    assert isinstance(caught.value.__context__, ValueError)


def test_an_abandoned_step_becomes_the_interrupt_with_its_notes():
    with pytest.raises(KeyboardInterrupt) as caught, uninterrupted():
        try:
            with uninterrupted():
                press()
                raise StepAbandoned(0, "has abandoned the step")
        except StepAbandoned as error:
            error.add_note("the gradients are kept")
            raise
    assert caught.value.__notes__ == ["the gradients are kept"]


def test_the_scripts_own_handler_is_called_afterwards_and_abandons_nothing():
    calls = []
    with handling_sigint(lambda number, frame: calls.append(number)), uninterrupted() as ctrl_c:
        press()
        assert not calls and not ctrl_c.abandons("run")
    assert calls == [signal.SIGINT]


def test_an_ignored_signal_and_other_threads_are_left_alone():
    with handling_sigint(signal.SIG_IGN), uninterrupted():
        press()
    handlers = []
    thread = threading.Thread(target=uninterrupted()(lambda: handlers.append(signal.getsignal(signal.SIGINT))))
    thread.start()
    thread.join()
    assert handlers == [signal.default_int_handler]


@pytest.mark.parametrize("launch", ["strict", pytest.param("workers", marks=[pytest.mark.processes, pytest.mark.slow])])
def test_a_step_is_abandoned_and_the_ranks_go_on(launch, tmp_path):
    pipe, reference = compile_pressing(tmp_path)
    with pipe:
        assert_abandons_a_step(pipe, reference, tmp_path, [os.getpid()])


@pytest.mark.slow
def test_under_torchrun_all_processes_stop_together(tmp_path):
    output = run(*torchrun(2), "tests/scripts/ctrl_c.py", tmp_path)
    assert sorted(output.splitlines()) == ["rank 0 is done", "rank 1 is done"]
