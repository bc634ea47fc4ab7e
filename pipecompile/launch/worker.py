"""The program of a worker process. Its arguments are its parent's id, and its two sockets to that parent."""

from __future__ import annotations

import ctypes
import itertools
import os
import signal
import socket
import sys
import threading
from functools import partial

import torch
import torch.distributed as dist

from pipecompile.compat.settings import apply_settings
from pipecompile.launch import wire
from pipecompile.launch.cluster import serve
from pipecompile.launch.link import Link, Message, poll
from pipecompile.launch.stalls import TICK, Observer, backend_timeout
from pipecompile.runtime.abandoning import abandoning_when
from pipecompile.runtime.rank import Rank
from pipecompile.runtime.transport import Awaited, DistributedTransport

_PR_SET_PDEATHSIG = 1


def main(parent: int, commands: Link, questions: Link) -> None:
    if sys.platform == "linux":  # this also ends a worker that is stopped, or that holds the interpreter's lock
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    observer = Observer()
    abandoned: set[int] = set()
    threading.Thread(target=_answer, args=(parent, questions, observer, abandoned), daemon=True).start()
    store, index, ranks, device, threads, timeout = wire.loads(_next_request(commands))
    torch.set_num_threads(threads)
    observer.awaited = Awaited([peer for peer in range(ranks) if peer != index]) if ranks > 1 else None
    observer.transport = DistributedTransport(
        dist.FileStore(store, ranks), index, ranks, device, backend_timeout(timeout)
    )
    observer.awaited, observer.rank = None, Rank(index, device, observer.transport)
    commands.send(wire.dumps((Message(), None)))
    for number in itertools.count(2):  # the set-up was the first request
        request = _next_request(commands)
        with abandoning_when(partial(abandoned.__contains__, number)):
            reply = serve(index, device, partial(_run_command, observer, request))
        commands.send(wire.dumps(reply))
        del request, reply  # they may be large, and the wait for the next request long


def _next_request(commands: Link) -> Message:
    while not (messages := poll({0: commands}, (0,), None)):
        pass
    return _or_exit(messages[0])


def _or_exit(message: Message | None) -> Message:
    """End this process if the parent has closed the socket."""
    if not message:
        os._exit(0)
    return message


def _run_command(observer: Observer, request: Message) -> object:
    observer.command = None
    command, arguments, settings = wire.loads(request)
    if settings is not None:
        apply_settings(settings)
    observer.command = command.__name__
    return command(observer.rank, *arguments)


def _answer(parent: int, questions: Link, observer: Observer, abandoned: set[int]) -> None:
    """Tell the parent what this rank does whenever it asks, and note the numbers of the requests that it abandons.

    End when the parent does, even in the middle of a step.
    """
    while os.getppid() == parent:
        observer.look()
        for question in poll({0: questions}, (0,), TICK).values():
            kind, number = wire.loads(_or_exit(question))
            if kind == "abandon":
                abandoned.add(number)
            else:
                questions.send(wire.dumps((number, observer.status())))
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), *(Link(socket.socket(fileno=int(descriptor))) for descriptor in sys.argv[2:]))
