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

Message = bytes | bytearray
SMALL = 2**16
"""Up to this many bytes, joining a message to its length is cheaper than sending the two apart."""
_LENGTH = struct.Struct("!Q")
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class Link:
    """One end of a connection. Only one thread may receive from it, and any may send."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        _sockets.add(connection)
        self.socket = connection
        self.error: OSError | None = None
        self.unsent: deque[memoryview] = deque()
        self._lock = threading.RLock()
        self._buffer, self._filled = bytearray(_LENGTH.size), 0
        self._has_length = False
        """Whether the buffer is for a message, or for the length that comes before one."""

    def send(self, data: Message) -> None:
        """Queue a message. `poll` sends what the socket does not take at once, and tells if the other end is gone."""
        length = _LENGTH.pack(len(data))
        with self._lock:
            self.unsent.extend(map(memoryview, [length + data] if len(data) <= SMALL else [length, data]))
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

    def receive(self) -> bytearray | None:
        """The next message if all of it has come. Raises EOFError once the other end is gone."""
        try:
            while True:
                while self._filled < len(self._buffer):
                    count = self.socket.recv_into(memoryview(self._buffer)[self._filled :])
                    if count == 0:
                        raise EOFError
                    self._filled += count
                full, is_message = self._buffer, self._has_length
                self._buffer = bytearray(_LENGTH.size if is_message else _LENGTH.unpack(full)[0])
                self._filled, self._has_length = 0, not is_message
                if is_message:
                    return full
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


def poll(links: Mapping[int, Link], sources: Container[int], seconds: float | None) -> dict[int, bytearray | None]:
    """Wait until some bytes have moved. Returns the completed messages, and None for a source that is gone."""
    poller, keys = select.poll(), {}
    for key, link in links.items():
        events = select.POLLIN if key in sources else 0
        if link.unsent:
            events |= select.POLLOUT
        if events:
            poller.register(link.socket, events)
            keys[link.socket.fileno()] = key
    messages: dict[int, bytearray | None] = {}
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


def _close_copies() -> None:
    """A forked data loader must not keep the links of a dead process open."""
    for connection in list(_sockets):
        connection.close()


os.register_at_fork(after_in_child=_close_copies)
