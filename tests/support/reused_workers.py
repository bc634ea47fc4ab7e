"""Worker processes that serve one pipeline after another, since starting them takes seconds."""

from contextlib import contextmanager
from unittest import mock

import torch

from pipecompile import PipeCompileError
from pipecompile.driver import launch
from pipecompile.launch.workers import Workers


def start_afresh(rank):
    rank.__init__(rank.index, rank.state.device, rank.transport)


class Borrowed:
    """A pipeline's view of the workers. Closing it leaves them running."""

    def __init__(self, workers):
        self._workers = workers

    def __getattr__(self, name):
        return getattr(self._workers, name)

    def close(self):
        pass


@contextmanager
def reused_workers(ranks):
    """Meanwhile every pipeline gets the same CPU workers, so only the latest can be used."""
    started = []

    def open_cluster(options, kind):
        assert (options.gpus, kind) == (ranks, "cpu")
        try:
            started[-1].call(start_afresh, lambda rank: ())
        except (IndexError, PipeCompileError):  # there are none yet, or a fatal error has ended them
            started.append(Workers(ranks, torch.device("cpu"), options.timeout))
        return Borrowed(started[-1])

    try:
        with mock.patch.object(launch, "open_cluster", open_cluster):
            yield
    finally:
        for workers in started:
            workers.close()
