"""All ranks in one process, on a transport that allows nothing that NCCL might not.

Each rank is a thread, and only one runs at a time, so runs repeat. Posting a transfer blocks until the peer posts
the other half. Shapes and dtypes must match, a receive buffer holds garbage until it is waited for, a send buffer
must not change until then, and each transfer is waited for exactly once. A deadlock raises at once. So does
a transfer in a direction that `open_connections` has not used, for which NCCL would allocate memory.
"""

import threading

import torch

from pipecompile.launch import wire
from pipecompile.launch.cluster import results, serve
from pipecompile.launch.interrupts import uninterrupted
from pipecompile.runtime.abandoning import abandoning_when
from pipecompile.runtime.connections import open_connections
from pipecompile.runtime.rank import Rank
from pipecompile.runtime.transport import as_bytes


class StrictTransport:
    def __init__(self, cluster, rank):
        self.cluster, self.rank = cluster, rank
        self.open = 0

    def send(self, tensor, peer):
        data = (tensor.shape, tensor.dtype, as_bytes(tensor).cpu().numpy().tobytes())  # no tensor: ranks count those
        self._meet("send", peer, data)

        def check():
            assert as_bytes(tensor).cpu().numpy().tobytes() == data[-1], "a send buffer changed before its wait"

        return self._once(tensor, check)

    def recv(self, tensor, peer):
        as_bytes(tensor).fill_(255)  # NaN, or -1
        *header, data = self._meet("recv", peer, None)
        assert header == [tensor.shape, tensor.dtype], "a message does not fit its buffer"
        return self._once(
            tensor, lambda: data and as_bytes(tensor).copy_(torch.frombuffer(bytearray(data), dtype=torch.uint8))
        )

    def _once(self, tensor, finish):
        assert tensor.is_contiguous()
        self.open += 1
        pending = [finish]

        def wait():
            assert pending, "a transfer was waited for twice"
            pending.pop()()
            self.open -= 1

        return wait

    def _meet(self, action, peer, data):
        cluster = self.cluster
        assert peer != self.rank
        direction = (self.rank, peer) if action == "send" else (peer, self.rank)
        if cluster.is_opening:
            cluster.opened.add(direction)
        assert direction in cluster.opened, "the connection from rank {} to rank {} was not opened".format(*direction)
        theirs = cluster.blocked.get(peer)
        if theirs is not None and theirs["peer"] == self.rank and theirs["action"] != action:
            del cluster.blocked[peer]
            theirs["data"] = theirs["data"] if data is None else data
            cluster.turn.notify_all()
            return theirs["data"]
        mine = cluster.blocked[self.rank] = {"action": action, "peer": peer, "data": data}
        cluster.turn.notify_all()
        state = torch.get_rng_state()  # a real rank has a generator of its own
        cluster.turn.wait_for(
            lambda: cluster.blocked.get(self.rank) is not mine or len(cluster.blocked) == cluster.busy
        )
        torch.set_rng_state(state)
        assert cluster.blocked.get(self.rank) is not mine, f"deadlock: {cluster.describe()}"
        return mine["data"]


class StrictCluster:
    threads = 1
    index = None

    def __init__(self, ranks, device="cpu"):
        self.device = torch.device(device)
        self.transports = [StrictTransport(self, rank) for rank in range(ranks)]
        self.ranks = [Rank(rank, self.device, transport) for rank, transport in enumerate(self.transports)]
        self.turn = threading.Condition()
        self.blocked = {}
        self.busy = 0
        self.opened = set()
        self.is_opening = False

    @uninterrupted()
    def call(self, command, arguments, facts=dict):
        replies = [None] * len(self.ranks)
        requests = [wire.loads(wire.dumps(arguments(rank))) for rank in range(len(self.ranks))]
        self.busy = len(self.ranks)
        self.is_opening = command.__name__ == open_connections.__name__

        def work(index):
            with self.turn:
                replies[index] = serve(index, self.device, lambda: command(self.ranks[index], *requests[index]))
                self.busy -= 1
                self.blocked.pop(index, None)
                self.turn.notify_all()

        threads = [threading.Thread(target=work, args=(index,), daemon=True) for index in range(len(self.ranks))]
        with (
            torch.random.fork_rng([]),
            uninterrupted() as ctrl_c,
            abandoning_when(lambda: ctrl_c.abandons(command.__name__)),
        ):
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        values = results(replies)
        assert not any(transport.open for transport in self.transports), "a transfer was never waited for"
        return values

    @uninterrupted()
    def read(self, command, arguments):
        def reply(index):
            own = wire.loads(wire.dumps(arguments[index]))
            return serve(index, self.device, lambda: command(self.ranks[index], *own))

        return dict(zip(arguments, results([reply(index) for index in arguments]), strict=True))

    def describe(self):
        return "; ".join(f"rank {rank} in {at['action']} with {at['peer']}" for rank, at in self.blocked.items())

    def from_first(self, compute):
        return compute()

    def gather(self, value):
        return [value]

    def agree(self, facts):
        pass

    def linger(self):
        pass

    def close(self):
        pass
