"""Start a script under either launch, on one node or on two, and end only what was started."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from tests.support.launching import ROOT, TORCHRUN, torchrun

LAUNCHES = ("python", "torchrun", "nodes")


def clean_up_at_sigterm():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))


def search_path():
    """For PYTHONPATH: this checkout, and then whatever was there."""
    return os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_running(pid):
    """An orphan that has ended may linger unreaped, but then it has no command line."""
    try:
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())
    except OSError:
        return False


def until(condition, seconds):
    """Returns the condition's first true value, or its last."""
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return value


def note(folder, name, **content):
    """For the script: leave a result that `Job.read` finds whole or not at all."""
    draft = Path(folder, f"{name}.{os.getpid()}")
    draft.write_text(json.dumps({"time": time.time(), "pid": os.getpid(), **content}))
    draft.replace(Path(folder, f"{name}.json"))


def commands(launch, ranks):
    """One for each node. Of two nodes the first has one rank, and the store."""
    if launch == "python":
        return [[sys.executable]]
    if launch == "torchrun":
        return [torchrun(ranks)]
    both = [*TORCHRUN, "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [[*both, f"--node-rank={node}", f"--nproc-per-node={count}"] for node, count in enumerate((1, ranks - 1))]


class Job:
    def __init__(self, launchers, script, folder):
        """`script` is the file and its arguments."""
        self.folder, self.nodes = Path(folder), []
        for node, launcher in enumerate(launchers):
            environment = os.environ | {"PYTHONPATH": search_path(), "OMP_NUM_THREADS": "1"}
            if len(launchers) > 1:
                # NCCL lets two nodes share a GPU if it takes them for two machines.
                environment |= {"NCCL_HOSTID": f"node-{node}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
            with open(self.folder / f"node_{node}.log", "w") as log:
                self.nodes.append(
                    subprocess.Popen(
                        [*launcher, *map(str, script)], env=environment, stdout=log, stderr=log, start_new_session=True
                    )
                )

    def read(self, name, seconds=0):
        """What the script has noted under a name, or None. Waiting ends early when the job has."""
        file = self.folder / f"{name}.json"
        until(lambda: file.exists() or self.has_ended(), seconds)
        return json.loads(file.read_text()) if file.exists() else None

    def pids(self):
        """Of the script's processes, and of the workers that they have noted."""
        notes = [json.loads(file.read_text()) for file in self.folder.glob("started_*.json")]
        return [pid for each in notes for pid in (each["pid"], *each.get("workers", ()))]

    def has_ended(self):
        return all(node.poll() is not None for node in self.nodes) and not any(map(is_running, self.pids()))

    def log(self):
        return "\n".join(file.read_text() for file in sorted(self.folder.glob("node_*.log")))

    def last_error(self):
        """The script's own, if it has raised one. torchrun's report of that comes later in the log."""
        errors = [line for line in self.log().splitlines() if "Error" in line and "ChildFailedError" not in line]
        return errors[-1] if errors else "it has raised no error"

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for node in self.nodes:
            node.terminate()  # torchrun ends the processes that have not noted their id yet
        for pid in self.pids():
            with contextlib.suppress(OSError):
                if str(self.folder).encode() in Path(f"/proc/{pid}/cmdline").read_bytes():
                    os.kill(pid, signal.SIGKILL)
        until(self.has_ended, 5)
        for node in self.nodes:
            node.kill()
            node.wait()
