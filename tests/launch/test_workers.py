"""The launch from plain python: real worker processes on gloo."""

import ipaddress
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import pipecompile
from tests.support.eager import assert_same_tensors, assert_step_matches, compile_with_reference
from tests.support.launching import ROOT
from tests.support.models import TiedLM, mlp, rows, text

pytestmark = pytest.mark.processes


def workers(pipe):
    return pipe._session.cluster._processes


def is_running(pid):
    """An orphan that has ended may linger unreaped, but then it has no command line."""
    try:
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())
    except OSError:
        return False


def listening_addresses(pid):
    """Of the process's sockets that wait for connections or datagrams."""
    own = {os.readlink(file) for file in Path(f"/proc/{pid}/fd").iterdir()}
    found = []
    for table in ("tcp", "tcp6", "udp", "udp6"):
        file = Path(f"/proc/{pid}/net/{table}")
        for row in map(str.split, file.read_text().splitlines()[1:] if file.exists() else ()):
            if f"socket:[{row[9]}]" in own and (row[3] == "0A" or table.startswith("udp")):
                words = textwrap.wrap(row[1].partition(":")[0], 8)
                found.append(ipaddress.ip_address(b"".join(int(word, 16).to_bytes(4, sys.byteorder) for word in words)))
    named = [row for row in map(str.split, Path(f"/proc/{pid}/net/unix").read_text().splitlines()[1:]) if row[7:]]
    return found + [row[7] for row in named if f"socket:[{row[6]}]" in own]


def test_training_a_failed_step_and_closing(tmp_path):
    class LocalSGD(torch.optim.SGD):  # no worker can import it
        pass

    pipe, reference = compile_with_reference(
        model := TiedLM(), 3, example_inputs=text(), schedule="interleaved", device="cpu"
    )
    optimizers = [pipe.optimizer(LocalSGD(model.parameters(), 0.1)), LocalSGD(reference.parameters(), 0.1)]
    assert workers(pipe) == []
    with pipe:
        for count in (6, 1, 9):
            with pytest.raises(pipecompile.RankError, match=r"(?s)rank 2 failed.*Traceback.*Target 99") as caught:
                pipe.step(text(count)["tokens"], torch.full((count, 5), 99))
            assert caught.value.rank == 2
            assert_step_matches(pipe, reference, **text(count))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert_same_tensors(pipe.state_dict(), reference.state_dict())
        for process in workers(pipe):
            addresses = listening_addresses(process.pid)
            assert addresses and all(getattr(address, "is_loopback", False) for address in addresses), addresses
        tokens = text()["tokens"]
        torch.testing.assert_close(pipe(tokens), reference(tokens))
        pipe.save(tmp_path, optimizers[0], "extra")
        pipe.load_state_dict(TiedLM().state_dict())
        assert pipe.load(tmp_path, optimizers[0]) == "extra"
        assert_same_tensors(pipe.state_dict(), reference.state_dict())
    assert [process.poll() is not None for process in workers(pipe)] == [True] * 3


def test_64_mib_messages_both_ways_and_then_a_killed_worker():
    model = nn.Sequential(nn.Linear(1, 4096), nn.Linear(4096, 1))
    options = {"loss_fn": nn.functional.mse_loss, "microbatches": 3, "split_at": ["1"], "device": "cpu"}
    pipe, reference = compile_with_reference(model, 2, **options)
    x = torch.randn(3, 4096, 1)
    assert_step_matches(pipe, reference, x, target=x + 1, loss_fn=options["loss_fn"])
    assert "64.0 MiB" in pipe.report()

    workers(pipe)[1].kill()
    with pytest.raises(pipecompile.RankError, match="rank 1 was killed by signal 9"):
        pipe.step(x, target=x)
    assert workers(pipe)[0].poll() is not None
    with pytest.raises(pipecompile.PipeCompileError, match="ranks have stopped"):
        pipe.step(x, target=x)


@pytest.mark.slow
def test_a_stalled_worker_is_named_at_the_timeout():
    pipe = pipecompile.compile(mlp(), 2, device="cpu", timeout=3)
    pipe.step(rows())
    workers(pipe)[1].send_signal(signal.SIGSTOP)
    with pytest.raises(pipecompile.RankError, match="rank 1 has stalled") as caught:
        pipe.step(rows())
    assert caught.value.rank == 1
    caught.match(r"rank 0 has waited \d s for rank 1 in rank.wait_.*\n  rank 1 gives no answer")
    assert all(process.poll() is not None for process in workers(pipe))


@pytest.mark.slow
def test_workers_outlive_the_thread_that_started_them_and_end_at_a_second_ctrl_c():
    pipe = pipecompile.compile(mlp(), 1, device="cpu")
    starter = threading.Thread(target=pipe.step, args=(rows(),))
    starter.start()
    starter.join()
    pipe.step(rows())
    workers(pipe)[0].send_signal(signal.SIGSTOP)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    for seconds in (0.5, 1.5):
        threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        pipe.step(rows())
    signal.signal(signal.SIGINT, before)
    assert workers(pipe)[0].poll() is not None


@pytest.mark.slow
def test_a_stopped_worker_does_not_outlive_a_killed_parent():
    script = """
        import os, signal, pipecompile
        from tests.support.models import mlp, rows
        pipe = pipecompile.compile(mlp(), 1, device="cpu")
        pipe.step(rows())
        print(pid := pipe._session.cluster._processes[0].pid, flush=True)
        os.kill(pid, signal.SIGSTOP)
        os.kill(os.getpid(), 9)
    """
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)], cwd=ROOT, stdout=subprocess.PIPE, timeout=120
    )
    pid = done.stdout.decode().strip()
    deadline = time.monotonic() + 20
    while is_running(pid) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not is_running(pid)


def test_too_few_gpus_compile_but_do_not_run(caplog):
    ranks = torch.cuda.device_count() + 1
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(ranks)))
    pipe = pipecompile.compile(model, ranks, example_inputs=rows(), device="cuda")
    assert len(pipe.stages) == ranks
    with pytest.raises(pipecompile.PipeCompileError, match='device="cpu"'):
        pipe(rows())
    pipecompile.compile(model, ranks)
    notes = [record for record in caplog.records if record.name == "pipecompile"]
    assert len(notes) == (0 if torch.cuda.is_available() else 1)
