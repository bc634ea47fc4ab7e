"""Whole messages over a stream socket, without ever blocking, so that whoever waits can also watch for trouble."""

from __future__ import annotations

import os
import select
import socket
import struct
import threading
import weakref
from collections import deque
from collections.abc import Container, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

SMALL = 2**16
"""Up to this many bytes, copying data is cheaper than sending it apart."""
_HEADER = struct.Struct("!Q?")
"""A frame's length, and whether it is the last of its message."""
_ALIGNMENT = 64
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class Message(list[Any]):
    """One or more frames, which are buffers of bytes. A large one arrives as an array that can become a tensor."""

    @property
    def nbytes(self) -> int:
        return sum(memoryview(frame).nbytes for frame in self)


class Link:
    """One end of a connection. Only one thread may receive from it, and any may send."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        _sockets.add(connection)
        self.socket = connection
        self.error: OSError | None = None
        self.unsent: deque[memoryview] = deque()
        self._lock = threading.RLock()
        self._header = bytearray(_HEADER.size)
        self._unfilled, self._is_in_frame = memoryview(self._header), False
        self._message = Message()

    def send(self, message: Message) -> None:
        """Queue a message. `poll` sends what the socket does not take at once, and tells if the other end is gone."""
        with self._lock:
            for number, frame in enumerate(message, 1):
                data = memoryview(frame)
                header = _HEADER.pack(len(data), number == len(message))
                self.unsent += [memoryview(header + data)] if len(data) <= SMALL else [memoryview(header), data]
            self.flush()

    def flush(self) -> None:
        with self._lock:
            try:
                while self.unsent:
                    count = self.socket.send(self.unsent[0])
                    self.unsent[0] = self.unsent[0][count:]
                    if not self.unsent[0]:
                        self.unsent.popleft()
            except BlockingIOError:
                pass
            except OSError as error:
                self.error = self.error or error
                self.unsent.clear()

    def receive(self) -> Message | None:
        """The next message if all of it has come. Raises EOFError once the other end is gone."""
        try:
            while True:
                while self._unfilled:
                    count = self.socket.recv_into(self._unfilled)
                    if count == 0:
                        raise EOFError
                    self._unfilled = self._unfilled[count:]
                length, is_last = _HEADER.unpack(self._header)
                self._is_in_frame = not self._is_in_frame
                if self._is_in_frame:
                    self._message.append(_new_frame(length))
                self._unfilled = memoryview(self._message[-1] if self._is_in_frame else self._header)
                if is_last and not self._is_in_frame:
                    message, self._message = self._message, Message()
                    return message
        except BlockingIOError:
            return None
        except OSError as error:
            self.error = self.error or error
            raise EOFError from error

    def hang_up(self) -> None:
        """Unlike `close`, this wakes a thread that polls the link."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()


def poll(links: Mapping[int, Link], sources: Container[int], seconds: float | None) -> dict[int, Message | None]:
    """Wait until some bytes have moved. Returns the completed messages, and None for a source that is gone."""
    poller, keys = select.poll(), {}
    for key, link in links.items():
        events = select.POLLIN if key in sources else 0
        if link.unsent:
            events |= select.POLLOUT
        if events:
            poller.register(link.socket, events)
            keys[link.socket.fileno()] = key
    messages: dict[int, Message | None] = {}
    for descriptor, _ in poller.poll(None if seconds is None else 1000 * seconds):
        key = keys[descriptor]
        link = links[key]
        if link.unsent:
            link.flush()
        try:
            if key in sources and (message := link.receive()) is not None:
                messages[key] = message
        except EOFError:
            messages[key] = None
    return messages


def _new_frame(length: int) -> Any:
    """A large one is aligned as PyTorch's own memory is."""
    if length <= SMALL:
        return bytearray(length)
    memory = np.empty(length + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:length]


def _close_copies() -> None:
    """A forked data loader must not keep the links of a dead process open."""
    for connection in list(_sockets):
        connection.close()


os.register_at_fork(after_in_child=_close_copies)
