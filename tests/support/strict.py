"""All ranks in one process, on a transport that allows nothing that NCCL might not.

Each rank is a thread, and only one runs at a time, so runs repeat. Posting a transfer blocks until the peer posts
the other half. Shapes and dtypes must match, a receive buffer holds garbage until it is waited for, a send buffer
must not change until then, and each transfer is waited for exactly once. A deadlock raises at once. So does
a transfer in a direction that `open_connections` has not used, for which NCCL would allocate memory.

The same holds for a collective: posting it blocks until the whole group has posted one with the same shapes, dtypes and
roots. Its tensors hold garbage and must not change until the wait, and after a reduction only the roots' are of use.
"""

import threading
from functools import reduce

import torch

from pipecompile.launch import wire
from pipecompile.launch.cluster import results, serve
from pipecompile.launch.interrupts import uninterrupted
from pipecompile.runtime.abandoning import abandoning_when
from pipecompile.runtime.connections import open_connections
from pipecompile.runtime.rank import Rank
from pipecompile.runtime.transport import as_bytes


def contents(tensor):
    return as_bytes(tensor.detach().contiguous()).cpu().numpy().tobytes()


def fill(tensor, data):
    if data:
        tensor.detach().copy_(torch.frombuffer(bytearray(data), dtype=tensor.dtype).view(tensor.shape))
    return tensor


class StrictTransport:
    def __init__(self, cluster, rank):
        self.cluster, self.rank = cluster, rank
        self.open = 0

    def send(self, tensor, peer):
        assert tensor.is_contiguous()
        data = (tensor.shape, tensor.dtype, as_bytes(tensor).cpu().numpy().tobytes())  # no tensor: ranks count those
        self._meet("send", peer, data)

        def check():
            assert as_bytes(tensor).cpu().numpy().tobytes() == data[-1], "a send buffer changed before its wait"

        return self._once(check)

    def recv(self, tensor, peer):
        assert tensor.is_contiguous()
        as_bytes(tensor).fill_(255)  # NaN, or -1
        *header, data = self._meet("recv", peer, None)
        assert header == [tensor.shape, tensor.dtype], "a message does not fit its buffer"
        return self._once(lambda: data and as_bytes(tensor).copy_(torch.frombuffer(bytearray(data), dtype=torch.uint8)))

    def reduce(self, parts, group):
        return self._collective("reduce", parts, group)

    def broadcast(self, parts, group):
        return self._collective("broadcast", parts, group)

    def _collective(self, action, parts, group):
        cluster, replica = self.cluster, group.index(self.rank)
        if cluster.is_opening:
            cluster.opened_groups.add(group)
        assert group in cluster.opened_groups, f"the group of the ranks {list(group)} was not opened"
        assert all(0 <= root < len(group) for _, root in parts)
        header = action, [(tensor.shape, tensor.dtype, root) for tensor, root in parts]
        posts = self._meet_all(group, (header, [contents(tensor) for tensor, _ in parts]))
        assert all(other == header for other, _ in posts), "the ranks of a group have posted different collectives"
        for tensor, root in parts:
            if action == "reduce" or root != replica:
                fill(tensor, b"\xff" * tensor.nbytes)
        left = [contents(tensor) for tensor, _ in parts]

        def finish():
            assert [contents(tensor) for tensor, _ in parts] == left, "a tensor changed before its collective's wait"
            for index, (tensor, root) in enumerate(parts):
                if action == "broadcast":
                    fill(tensor, posts[root][1][index])
                elif root == replica:
                    terms = [fill(torch.empty_like(tensor), values[index]) for _, values in posts]
                    tensor.detach().copy_(reduce(torch.add, terms))

        return self._once(finish)

    def _meet_all(self, group, post):
        """Returns what each rank of the group has posted."""
        cluster = self.cluster
        mine = {"action": "a collective", "peer": list(group), "data": post}
        everyone = [mine if rank == self.rank else cluster.blocked.get(rank) for rank in group]
        if not all(each is not None and each["peer"] == mine["peer"] for each in everyone):
            return self._block(mine)
        posts = [each["data"] for each in everyone]
        for rank, each in zip(group, everyone, strict=True):
            each["data"] = posts
            cluster.blocked.pop(rank, None)
        cluster.turn.notify_all()
        return posts

    def _once(self, finish):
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
        return self._block({"action": action, "peer": peer, "data": data})

    def _block(self, mine):
        cluster = self.cluster
        cluster.blocked[self.rank] = mine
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
        self.opened, self.opened_groups = set(), set()
        self.command, self.is_opening = None, False

    @uninterrupted()
    def call(self, command, arguments, facts=dict):
        replies = [None] * len(self.ranks)
        requests = [wire.loads(wire.dumps(arguments(rank))) for rank in range(len(self.ranks))]
        self.busy = len(self.ranks)
        self.command = command.__name__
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


def count_reductions(monkeypatch):
    """A list that gets the name of the running command, whenever any rank posts a reduction of gradients."""
    commands, post = [], StrictTransport.reduce

    def noting(transport, parts, group):
        if not transport.cluster.is_opening:
            commands.append(transport.cluster.command)
        return post(transport, parts, group)

    monkeypatch.setattr(StrictTransport, "reduce", noting)
    return commands
