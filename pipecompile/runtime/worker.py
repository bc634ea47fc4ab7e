"""The program of a worker process: `python -m pipecompile.runtime.worker FD`, where FD is a socket to its parent."""

from __future__ import annotations

import os
import shutil
import sys
import threading
import time
from functools import partial
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

from pipecompile.runtime import wire
from pipecompile.runtime.cluster import Failure, serve
from pipecompile.runtime.rank import Rank
from pipecompile.runtime.settings import apply_settings
from pipecompile.runtime.transport import DistributedTransport


def main(connection: Connection) -> None:
    _reply(connection, b"", None)
    parent, folder, index, ranks, device, threads, timeout = wire.loads(connection.recv_bytes())
    threading.Thread(target=_end_with, args=(parent, folder), daemon=True).start()
    torch.set_num_threads(threads)
    store = dist.FileStore(os.path.join(folder, "store"), ranks)
    rank = Rank(index, device, DistributedTransport(store, index, ranks, device, timeout))
    while True:
        try:
            request = connection.recv_bytes()
            _reply(connection, *serve(index, device, partial(_obey, rank, request)))
        except (EOFError, OSError):
            _end(folder)
        del request


def _reply(connection: Connection, data: bytes, failure: Failure | None) -> None:
    connection.send_bytes(wire.dumps(failure))
    connection.send_bytes(data)


def _obey(rank: Rank, request: bytes) -> object:
    command, arguments, settings = wire.loads(request)
    apply_settings(settings)
    return command(rank, *arguments)


def _end_with(parent: int, folder: str) -> None:
    """Even in the middle of a step, and even if a fork of the parent keeps the socket open."""
    while os.getppid() == parent:
        time.sleep(0.5)
    _end(folder)


def _end(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
