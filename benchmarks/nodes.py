"""Train on two torchrun nodes in network namespaces of their own; then cut their link, and restart after a kill.

    sudo python -m benchmarks.nodes [--only cut restart] [--timeout 600]

Every step's gradients are compared with eager's. It needs Linux, root and iproute2, and removes its namespaces.
"""

import argparse
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.jobs import Job, clean_up_at_sigterm, until
from tests.support.launching import TORCHRUN

SCRIPT = Path(__file__).with_name("faulty_script.py")
ADDRESSES = ("10.231.0.1", "10.231.0.2")
PORT = 29500
START_SECONDS = 240


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@contextmanager
def two_hosts():
    """Yields the namespaces' names. Each has an end of one cable, called eth0, and no other way out."""
    names = [f"pipecompile-{os.getpid()}-{node}" for node in range(2)]
    with ExitStack() as cleanup:
        for name in names:
            ip("netns", "add", name)
            cleanup.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            for interface in ("lo", "eth0"):
                ip("-n", name, "link", "set", interface, "up")
        yield names


@contextmanager
def training(args, flags, *options):
    """One rank on each host. `flags` gives a node's flags for torchrun."""
    with two_hosts() as hosts, tempfile.TemporaryDirectory() as folder:
        launchers = [["ip", "netns", "exec", hosts[node], *TORCHRUN, "--nnodes=2", *flags(node)] for node in range(2)]
        script = [SCRIPT, "endless", folder, "--ranks=2", f"--timeout={args.timeout}", *options]
        with Job(launchers, script, folder) as job:
            try:
                assert all(job.read(f"trained_{rank}", START_SECONDS) for rank in range(2)), "the nodes did not train"
                yield job, hosts
            except AssertionError as error:
                raise SystemExit(f"{job.log()[-6000:]}\nFAILED: {error}") from None


def static(node):
    return [f"--node-rank={node}", f"--master-addr={ADDRESSES[0]}", f"--master-port={PORT}"]


def elastic(node):
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint={ADDRESSES[0]}:{PORT}", "--rdzv-id=job"]
    return [*meeting, f"--rdzv-conf=is_host={int(node == 0)}", f"--local-addr={ADDRESSES[node]}"]


def cut(args):
    with training(args, static) as (job, hosts):
        assert job.read("trained_0")["ranks_per_node"] == 1, "the plan does not know of the nodes"
        print("two nodes train with eager's gradients", flush=True)
        ip("-n", hosts[1], "link", "set", "eth0", "down")
        start = time.time()
        for rank in range(2):
            outcome = job.read(f"outcome_{rank}", args.timeout + 30)
            assert outcome is not None, f"rank {rank} hangs"
            assert (outcome["error"], outcome["rank"]) == ("RankError", 1 - rank), outcome["text"]
            print(f"{outcome['at'] - start:.1f} s after the cut, on rank {rank}: {outcome['text']}", flush=True)
        assert until(lambda: not any(Path(f"/proc/{pid}").exists() for pid in job.pids()), 30), "a rank has not ended"


def restart(args, rendezvous):
    def flags(node):
        return [*rendezvous(node), "--max-restarts=2"]

    with training(args, flags, "--fault=kill", "--culprit=1") as (job, _):
        killed = job.read("struck", 30)["time"]
        assert until(job.has_ended, START_SECONDS), "the job has not ended"
        outcomes = [job.read(f"outcome_{rank}") for rank in range(2)]
        assert all(each and each["text"] == "trained again" for each in outcomes), outcomes
        assert [node.returncode for node in job.nodes] == [0, 0], "torchrun has failed"
        seconds = max(each["time"] for each in outcomes) - killed
        print(
            f"{rendezvous.__name__} rendezvous: both nodes had trained again {seconds:.0f} s after a kill", flush=True
        )


def main():
    cases = {
        "cut": cut,
        "restart-static": lambda args: restart(args, static),
        "restart-elastic": lambda args: restart(args, elastic),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[""], help=f"parts of the names {', '.join(cases)}")
    parser.add_argument("--timeout", type=float, default=600)
    args = parser.parse_args()
    if os.geteuid() != 0 or shutil.which("ip") is None:
        parser.error("network namespaces need root, and the ip command of iproute2")
    clean_up_at_sigterm()
    for name, case in cases.items():
        if any(part in name for part in args.only):
            case(args)


if __name__ == "__main__":
    main()
