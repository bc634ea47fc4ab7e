"""The training script that failures.py and nodes.py start. It brings a fault on one rank, and notes what each sees."""

import argparse
import copy
import ctypes
import os
import signal
import time
import warnings
from functools import partial
from pathlib import Path

import torch
from torch import nn

import pipecompile
from tests.support.jobs import note

WIDTH = 8
GIL_SECONDS = 16


def strike(fault, folder, x):
    note(folder, "struck")
    if fault == "raise":
        raise ValueError("this layer gave up")
    if fault == "memory":
        x.new_empty(2**48)
    elif fault == "device":
        x[torch.full((1,), 10**6, device=x.device)]
    elif fault == "gil":
        ctypes.PyDLL(None).sleep(GIL_SECONDS)
    elif fault == "sleep":
        time.sleep(3600)
    elif fault == "spin":
        torch.cuda._sleep(10**11)
    elif fault == "hold":
        ctypes.PyDLL(None).sleep(3600)
    elif fault == "kill_node":
        os.kill(os.getppid(), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)
    else:
        os.kill(os.getpid(), {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}[fault])


@torch.library.custom_op("benchmarks::tripwire", mutates_args=())
def tripwire(x: torch.Tensor, folder: str, layer: int) -> torch.Tensor:
    if (trigger := Path(folder, f"trigger_{layer}")).exists():
        fault = trigger.read_text()
        trigger.unlink()
        strike(fault, folder, x)
    return x.clone()


tripwire.register_fake(lambda x, folder, layer: torch.empty_like(x))
tripwire.register_autograd(lambda ctx, gradient: (gradient, None, None))


class Layer(nn.Module):
    def __init__(self, folder, index):
        super().__init__()
        self.linear, self.folder, self.index = nn.Linear(WIDTH, WIDTH), folder, index
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return tripwire(self.linear(x).tanh(), self.folder, self.index)


class Training:
    """Layer i is on rank i, unless there are replicas."""

    def __init__(self, args, **options):
        torch.manual_seed(0)
        self.args, self.rank = args, int(os.environ.get("RANK", 0))
        model = nn.Sequential(*(Layer(args.folder, index) for index in range(args.ranks)))
        self.reference = nn.Sequential(*(Layer("nowhere", index) for index in range(args.ranks)))
        self.reference.load_state_dict(model.state_dict())
        options = {"schedule": "1f1b", "microbatches": 4, "timeout": args.timeout, "device": args.device} | options
        cuts = [str(index) for index in range(1, args.ranks // options.get("replicas", 1))] or None
        self.pipe = pipecompile.compile(model, args.ranks, loss_fn=nn.functional.mse_loss, split_at=cuts, **options)
        self.optimizer = self.pipe.optimizer(torch.optim.Adam(model.parameters()))
        self.reference_optimizer = torch.optim.Adam(self.reference.parameters())

    def step(self):
        """With an update, and compared with eager's."""
        x, y = torch.randn(2, 9, WIDTH)
        self.pipe.step(x, target=y)
        nn.functional.mse_loss(self.reference(x), y).backward()
        expected = {name: parameter.grad for name, parameter in self.reference.named_parameters()}
        torch.testing.assert_close(self.pipe.gradients(), expected)
        for optimizer in (self.optimizer, self.reference_optimizer):
            optimizer.step()
            optimizer.zero_grad()
        workers = [process.pid for process in getattr(self.pipe._session.cluster, "_processes", ())]
        note(self.args.folder, f"started_{os.getpid()}", workers=workers)
        return workers

    def arm(self, fault):
        """The culprit's next forward pass will suffer it."""
        if self.rank == (self.args.culprit if "RANK" in os.environ else 0):
            Path(self.args.folder, f"trigger_{self.args.culprit}").write_text(fault)

    def state(self):
        return copy.deepcopy([self.pipe.state_dict(), self.optimizer.state_dict()["state"]])


def in_step(args):
    training = Training(args)
    training.step()
    training.arm(args.fault)
    training.step()


def in_collective(args):
    """Each rank is a replica. The fault strikes when the culprit has posted the first collective of a step."""
    training = Training(args, replicas=args.ranks)
    training.step()
    arguments = args.culprit, args.fault, args.folder
    training.pipe._session.commands.call(arm_collectives, lambda rank: arguments)
    training.step()


def arm_collectives(rank, culprit, fault, folder):
    def striking(parts, group):
        rank.transport.reduce = reduce
        if fault == "sleep":  # before, or the others would not need it
            strike(fault, folder, None)
        wait = reduce(parts, group)
        if fault == "raise":
            return partial(strike, fault, folder, None)
        strike(fault, folder, None)
        return wait

    if rank.index == culprit:
        reduce, rank.transport.reduce = rank.transport.reduce, striking


def between_steps(args):
    training = Training(args)
    workers = training.step()
    if workers:
        note(args.folder, "struck")
        os.kill(workers[args.culprit], {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}[args.fault])
    elif training.rank == args.culprit:
        strike(args.fault, args.folder, None)
    training.step()


def before_first_call(args):
    training = Training(args)
    if training.rank == args.culprit:
        strike(args.fault, args.folder, None)
    training.step()


def recovering(args):
    """Returns the error that the ranks have survived."""
    training = Training(args)
    training.step()
    before = training.state()
    training.pipe.step(torch.ones(9, WIDTH), target=torch.ones(9, WIDTH))  # gradients for the failure to clear
    training.pipe.load_state_dict(before[0])
    training.arm(args.fault)
    try:
        training.pipe.step(torch.ones(9, WIDTH), target=torch.ones(9, WIDTH))
    except pipecompile.RankError as error:
        seen = describe(error)
    assert training.pipe.gradients() == {}
    torch.testing.assert_close(training.state(), before, rtol=0, atol=0)
    training.step()
    return seen


def slow_planning(args):
    pauses = [3 * args.timeout]

    def cost(*shapes):
        note(args.folder, "struck")
        time.sleep(pauses.pop() if pauses else 0)
        return pipecompile.LayerCost(1e-3, 1e-3, 1e-3)

    Training(args, costs={nn.Linear: cost}).step()


def other_options(args):
    note(args.folder, "struck")
    Training(args, microbatches=2 if int(os.environ["RANK"]) == args.culprit else 4).step()


def endless(args):
    """The first attempt's culprit dies after three steps, if there is a fault."""
    training = Training(args)
    is_restarted = Path(args.folder, "struck.json").exists()
    for _ in range(3):
        training.step()
    note(args.folder, f"trained_{training.rank}", ranks_per_node=training.pipe.plan.hardware[0].ranks_per_node)
    if args.fault and not is_restarted and training.rank == args.culprit:
        strike(args.fault, args.folder, None)
    while not is_restarted:
        training.step()
    return {"error": None, "text": "trained again"}


def describe(error):
    return {"error": type(error).__name__, "rank": getattr(error, "rank", None), "text": str(error), "at": time.time()}


def main():
    stories = (in_step, in_collective, between_steps, before_first_call, recovering, slow_planning, other_options)
    stories += (endless,)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("story", choices=[story.__name__ for story in stories])
    parser.add_argument("folder")
    parser.add_argument("--fault", default="")
    parser.add_argument("--culprit", type=int, default=0)
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--timeout", type=float, default=600)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    note(args.folder, f"started_{os.getpid()}")
    warnings.filterwarnings("ignore", ".*tripwire.* may mix the rows")
    report = partial(note, args.folder, f"outcome_{os.environ.get('RANK', 0)}")
    try:
        seen = next(story for story in stories if story.__name__ == args.story)(args)
    except BaseException as error:
        report(**describe(error))
        raise
    report(**seen or {"error": None, "text": ""})


if __name__ == "__main__":
    main()
