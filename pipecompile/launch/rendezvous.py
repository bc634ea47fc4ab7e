"""Connect the processes of a torchrun job to each other, with three sockets for each pair.

torchrun's store outlives a restart, and its nodes count restarts differently, so an address in the store may be a dead
process's. So each process draws a token, and accepts only the callers that have read it from the store.
"""

from __future__ import annotations

import ipaddress
import itertools
import json
import os
import secrets
import socket
import struct
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import timedelta
from enum import IntEnum
from functools import cache

import torch.distributed as dist

from pipecompile.launch.cluster import Failure, summary
from pipecompile.launch.link import Link

LEAST_SECONDS = 30.0
"""Processes do not start together, however short a time-out suits their steps."""
_GREETING = struct.Struct("!16sIB")
"""The listener's token, the caller's rank, and the socket's `_Use`."""
_WELCOME = b"\x01"
_ABSENT = "not listening"
_numbers = itertools.count()


class _Use(IntEnum):
    CALLS = 0
    WATCHDOG = 1
    READS = 2


@dataclass(frozen=True)
class Sockets:
    """This process's connections to the others of its job."""

    index: int
    store: dist.Store
    address: str
    """Of this machine, on the network that reaches the others."""
    for_calls: dict[int, Link]
    """By peer."""
    for_watchdog: dict[int, Link]
    """By peer. They are idle until something goes wrong, so that the kernel can test them with keep-alive probes."""
    for_reads: dict[int, Link]
    """By peer."""

    def close(self) -> None:
        for link in (*self.for_calls.values(), *self.for_watchdog.values(), *self.for_reads.values()):
            link.close()


def rendezvous(timeout: float) -> Sockets:
    """Connect to all other processes. Every process must call this, as often as the others."""
    attempt = _Rendezvous(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), max(timeout, LEAST_SECONDS))
    try:
        return attempt.connect()
    except BaseException as error:
        for connection in attempt.sockets.values():
            connection.close()
        if not isinstance(error, (OSError, dist.DistError)):
            raise
        raise attempt.failure(error).error() from None


class _Rendezvous:
    """Each rank dials the ranks below it, in order, and then accepts those above it."""

    def __init__(self, index: int, ranks: int, seconds: float) -> None:
        self._index, self._ranks, self._seconds = index, ranks, seconds
        self._deadline = time.monotonic() + seconds
        self._prefix = f"pipecompile/{next(_numbers)}"
        self._master = os.environ["MASTER_ADDR"].strip("[]")
        self._token = secrets.token_bytes(16)
        self._lost: int | None = None
        self.sockets: dict[tuple[int, _Use], socket.socket] = {}
        """By the peer and the use."""

    def connect(self) -> Sockets:
        store = _job_store(self._seconds)
        self._store = dist.PrefixStore(self._prefix, store)
        family, address = _route_to(self._master, int(os.environ["MASTER_PORT"]))
        is_hidden = _is_loopback(address) and not _is_loopback(self._master) and _has_other_nodes(self._ranks)
        host = None if is_hidden else address  # the master's name means loopback only on the master itself
        with socket.create_server((host or "", 0), family=family, backlog=len(_Use) * self._ranks) as listener:
            self._store.set(str(self._index), json.dumps([host, listener.getsockname()[1], self._token.hex()]))
            for peer, use in itertools.product(range(self._index), _Use):
                while not self._dial(peer, use):
                    self._check()
                    time.sleep(0.02)
            listener.settimeout(0.25)
            while self._missing():
                if not self._accept(listener):
                    self._check()
        self._store.set(str(self._index), _ABSENT)
        for connection in self.sockets.values():
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        own_addresses = [connection.getsockname()[0] for connection in self.sockets.values()]
        reachable = next((own for own in own_addresses if not _is_loopback(own)), address)
        return Sockets(self._index, store, reachable, *map(self._links, _Use))

    def _links(self, use: _Use) -> dict[int, Link]:
        peers = [peer for peer in range(self._ranks) if peer != self._index]
        return {peer: Link(self.sockets[peer, use]) for peer in peers}

    def failure(self, error: BaseException) -> Failure:
        if self._lost is not None:
            return Failure(self._lost, "has ended while the ranks were connecting. See its output.", True)
        rank = min(self._missing(), default=self._index)
        if isinstance(error, TimeoutError):
            text = (
                f"has not joined within {self._seconds:g} seconds: it has ended, has not called compile(), or cannot "
                "be reached. Every rank must make the same calls. If it is only slow, raise timeout."
            )
        else:
            text = f"has not joined, and rank {self._index} can wait no longer. See its node's log.\n{summary(error)}"
        return Failure(rank, text, True)

    def _missing(self) -> list[int]:
        last = max(_Use)
        return [peer for peer in range(self._ranks) if peer != self._index and (peer, last) not in self.sockets]

    def _check(self) -> None:
        """Raise if the time is up, or if the store or a connected peer has ended."""
        if time.monotonic() > self._deadline:
            raise TimeoutError
        self._store.check([str(self._index)])  # raises if the store has ended with its node
        for (peer, use), connection in self.sockets.items():
            connection.setblocking(False)
            with suppress(BlockingIOError):
                if use is _Use.CALLS and not connection.recv(1, socket.MSG_PEEK):
                    self._lost = peer
                    raise ConnectionResetError

    def _entry(self, peer: int) -> str:
        """Where a peer listens, as it has written that to the store."""
        return self._store.get(str(peer)).decode() if self._store.check([str(peer)]) else _ABSENT

    def _dial(self, peer: int, use: _Use) -> bool:
        if (entry := self._entry(peer)) == _ABSENT:
            return False
        host, port, token = json.loads(entry)
        with ExitStack() as cleanup:
            try:
                connection = cleanup.enter_context(socket.create_connection((host or self._master, port), 2))
                connection.sendall(_GREETING.pack(bytes.fromhex(token), self._index, use))
            except OSError:
                return False
            while (answer := _read(connection, len(_WELCOME))) is None:  # it is still dialing others
                self._check()
                if self._entry(peer) not in (entry, _ABSENT):
                    return False
            if answer == _WELCOME:
                self.sockets[peer, use] = connection
                cleanup.pop_all()
            return answer == _WELCOME

    def _accept(self, listener: socket.socket) -> bool:
        with ExitStack() as cleanup, suppress(TimeoutError, ConnectionError, struct.error):
            connection = cleanup.enter_context(listener.accept()[0])
            connection.settimeout(2)
            token, peer, use = _GREETING.unpack(_read(connection, _GREETING.size) or b"")
            if secrets.compare_digest(token, self._token):
                connection.sendall(_WELCOME)
                self.sockets[peer, _Use(use)] = connection
                cleanup.pop_all()
                return True
        return False


@cache
def _job_store(seconds: float) -> dist.Store:
    """The job's store. It is cached, since rank 0 may host it, and others may be at the next rendezvous already."""
    return next(dist.rendezvous("env://", timeout=timedelta(seconds=seconds)))[0]


def _read(connection: socket.socket, size: int) -> bytes | None:
    """None if nothing has come yet."""
    try:
        return connection.recv(size)
    except TimeoutError:
        return None
    except OSError:
        return b""


def _route_to(host: str, port: int) -> tuple[socket.AddressFamily, str]:
    """This machine's address on its way to a host. Nothing is sent."""
    for family, kind, _, _, target in sorted(socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)):  # IPv4 first
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(target)
            return family, probe.getsockname()[0]
    raise OSError(f"there is no route to {host}")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _has_other_nodes(ranks: int) -> bool:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) < ranks
