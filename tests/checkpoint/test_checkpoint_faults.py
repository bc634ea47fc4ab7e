"""A save that fails loses nothing, and a load that fails changes nothing."""

import errno
import io
import json
import os
import pickle
import shutil
from functools import cache, partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import pipecompile
from pipecompile import CheckpointError, PipeCompileError
from pipecompile.checkpoint import folder
from pipecompile.runtime import checkpoint_files
from tests.support.models import WIDTH, TiedLM, text
from tests.support.resuming import Run, assert_identical
from tests.support.sweeps import sweep

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def contents(path):
    return {file.relative_to(path): file.is_file() and file.read_bytes() for file in sorted(path.rglob("*"))}


@cache
def shared_run():
    return Run(2)


@pytest.fixture
def run(tmp_path):
    """It was saved in tmp_path / "c" a step ago."""
    run = shared_run()
    run.train(1)
    run.save(tmp_path / "c")
    run.train(1)
    return run


def steps_of(run):
    return run.schedulers[0].last_epoch


def before_file_operations(patch, action):
    def wrapped(function, *args, **kwargs):
        action()
        return function(*args, **kwargs)

    for name in ("mkdir", "fsync", "replace", "rename", "unlink", "rmdir"):
        patch.setattr(os, name, partial(wrapped, getattr(os, name)))
    patch.setattr(io, "open", partial(wrapped, io.open))
    add_bytes = checkpoint_files.DataFileWriter.add_bytes
    patch.setattr(checkpoint_files.DataFileWriter, "add_bytes", lambda *args: wrapped(add_bytes, *args))


@cache
def tiny():
    run = Run(2, lambda: nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)), loss_fn=nn.MSELoss())
    run.batch = lambda: {"input": torch.randn(2, 2), "target": torch.randn(2, 2)}
    run.train(1)
    return run


def which(run, path, states):
    if not path.exists():
        return "none"
    found = repr(run.load(path).state())
    return next(name for name, state in states.items() if repr(state) == found)


@pytest.mark.parametrize("is_first", sweep([False, True], quick=1))
def test_a_kill_before_any_file_operation_leaves_the_old_or_the_new(tmp_path, is_first):
    """A kill runs no clean-up, so what it leaves is what the folder holds at that moment."""
    run, live, moments = tiny(), tmp_path / "live", []
    states = {"old": run.state()}
    live.mkdir()
    if not is_first:
        run.save(live / "c")
    run.train(1)
    states["new"] = run.state()
    is_busy = []

    def look():
        if not is_busy:
            is_busy.append(True)
            if (now := contents(live)) not in moments:
                moments.append(now)
            is_busy.clear()

    with pytest.MonkeyPatch.context() as patch:
        before_file_operations(patch, look)
        run.save(live / "c")
    look()

    outcomes = []
    for index, moment in enumerate(moments):
        (root := tmp_path / str(index)).mkdir()
        for name, data in moment.items():
            (root / name).mkdir() if data is False else (root / name).write_bytes(data)
        outcomes.append(which(run, root / "c", states))
        run.save(root / "c")
        assert os.listdir(root) == ["c"] and len(os.listdir(root / "c")) == 2
    before = "none" if is_first else "old"
    assert len(moments) > 10 and outcomes == [before] * outcomes.count(before) + ["new"] * outcomes.count("new")
    assert outcomes[0] == before and outcomes[-1] == "new"


def test_a_full_disk_at_any_file_operation_loses_nothing(tmp_path):
    run, path = tiny(), tmp_path / "c"
    run.save(path)
    failures = 0
    for turn in range(1000):
        old, left = contents(tmp_path), [turn]

        def fill(left=left):
            left[0] -= 1
            if left[0] == -1:
                raise OSError(errno.ENOSPC, "No space left on device")

        with pytest.MonkeyPatch.context() as patch:
            before_file_operations(patch, fill)
            try:
                run.pipe.save(path, run.optimizers, turn)
            except CheckpointError as error:
                assert "No space left" in str(error)
                failures += 1
        assert contents(tmp_path) == old or run.pipe.load(path, run.optimizers) == turn
        if left[0] >= 0:
            break
        run.save(path)
    assert failures > 15 and len(os.listdir(path)) == 2


def test_everything_is_on_the_disk_before_it_counts(tmp_path, run, monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda file: (events.append(os.fstat(file).st_ino), fsync(file)))
    monkeypatch.setattr(os, "replace", lambda *paths: (events.append("commit"), replace(*paths)))
    run.save(path := tmp_path / "c")
    commit = events.index("commit")
    assert {each.stat().st_ino for each in (path, *path.rglob("*"))} == set(events[:commit])
    assert events[commit + 1] == path.stat().st_ino


def assert_refused(run, path, message):
    before, gradients = run.state(), run.pipe.gradients()
    with pytest.raises(CheckpointError, match=message):
        run.load(path)
    assert_identical((run.state(), run.pipe.gradients()), (before, gradients))


def test_damage_to_any_file_is_noticed(tmp_path, run):
    run.pipe.step(**text())  # a refusal keeps the gradients too
    files = [file for file in (tmp_path / "c").rglob("*") if file.is_file()]
    assert len(files) == 5
    for file in files:
        data = file.read_bytes()
        flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in (0, len(data) // 2, len(data) - 9)]
        for damaged in (data[:-1], b"", *flipped):
            file.write_bytes(damaged)
            assert_refused(run, tmp_path / "c", "cut short|damaged")
        file.unlink()
        assert_refused(run, tmp_path / "c", r"missing|has no \.metadata")
        file.write_bytes(data)
    files[0].write_bytes(b"")
    run.save(tmp_path / "c")
    assert len(os.listdir(tmp_path / "c")) == 2 and run.load(tmp_path / "c")


def test_a_newer_format_is_refused(tmp_path, run):
    (manifest,) = tmp_path.glob("c/*/manifest.json")
    manifest.write_text(json.dumps({"version": 2}))
    assert_refused(run, tmp_path / "c", "format version 2.*newer release")


@pytest.mark.parametrize(
    ("junk", "message"), [("[" * 10**5, "nested too deeply"), ("[]," * 2**21, "more than")], ids=len
)
def test_junk_in_the_manifest_is_not_parsed(tmp_path, run, junk, message):
    (manifest,) = tmp_path.glob("c/*/manifest.json")
    manifest.write_text(junk)
    assert_refused(run, tmp_path / "c", f"damaged.*{message}")


def changed(**parts):
    model = TiedLM()
    for name, part in parts.items():
        setattr(model, name, part)
    return model


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"build": partial(TiedLM, 12)}, r"embed.weight is torch.float32 \[11, 8\] there, and .* \[12, 8\]"),
        ({"build": lambda: changed(more=nn.LayerNorm(2))}, "it lacks more.bias, more.weight"),
        ({"build": lambda: changed(blocks=nn.Identity())}, "the model lacks blocks.0.0.bias, .* and 5 more"),
        ({"optimizers": lambda model: [torch.optim.SGD(model.parameters())]}, r"AdamW with 2 group\(s\), not SGD"),
        ({"optimizers": lambda model: [torch.optim.AdamW(model.parameters())]}, "not AdamW with 1"),
        (
            {"optimizers": lambda m: [torch.optim.AdamW([{"params": each.parameters()} for each in m.blocks[:2]])]},
            "in group 0 it lacks blocks.0.0.bias, and this one lacks",
        ),
        ({"optimizers": lambda m: [torch.optim.AdamW(each.parameters()) for each in m.blocks[:2]]}, "given AdamW, Ad"),
    ],
)
def test_another_models_or_optimizers_is_refused(tmp_path, options, message):
    Run(2).save(tmp_path)
    assert_refused(Run(2, seed=1, **options), tmp_path, message)


def test_two_tensors_do_not_load_into_a_tied_one(tmp_path):
    pipecompile.compile(changed(head=nn.Linear(WIDTH, 11, bias=False)), 2).save(tmp_path)
    assert_refused(Run(2), tmp_path, "two tensors there, and tied in the model")


def test_what_is_no_checkpoint_is_refused(tmp_path, run):
    run.pipe.save(tmp_path / "weights")
    assert_refused(run, tmp_path / "weights", "saved with no optimizer")
    assert_refused(run, tmp_path / "nothing", "does not exist")
    assert_refused(run, tmp_path, "holds no checkpoint")
    for inner in (tmp_path / "c").iterdir():
        assert_refused(run, inner, "pass the path that was given to pipe.save")

    dcp.save({"a": torch.ones(2)}, checkpoint_id=tmp_path / "foreign", no_dist=True)
    assert_refused(run, tmp_path / "foreign", "not written by pipe.save")
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match="pipecompile did not write"):
        run.save(tmp_path / "foreign")
    assert contents(tmp_path) == before


def test_loading_unpickles_no_metadata(tmp_path, run, monkeypatch):
    steps = steps_of(run)
    for name in ("load", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    assert steps_of(run.load(tmp_path / "c")) == steps - 1


def test_bad_arguments_lose_nothing(tmp_path, run):
    (tmp_path / "file").write_text("mine")
    pipe, (opt,), before = run.pipe, run.optimizers, contents(tmp_path)
    for error, message, arguments in [
        (TypeError, "extra cannot be saved: .*state_dict", (opt, lambda: 0)),
        (TypeError, "would run torch.nn.modules.linear.Linear.*add_safe_globals", (opt, {"a": nn.Linear(1, 1)})),
        (TypeError, "not a dict. Other state.*extra=", ({"step": 1},)),
        (TypeError, "not a CosineAnnealingLR", ([opt, *run.schedulers],)),
        (ValueError, "pass what pipe.optimizer", (torch.optim.SGD(run.model.parameters()),)),
        (ValueError, "pass what pipe.optimizer", (Run(1).optimizers,)),
        (ValueError, "twice", ([opt, opt],)),
    ]:
        for path in (tmp_path / "c", tmp_path / "new"):
            with pytest.raises(error, match=message):
                pipe.save(path, *arguments)
    for error, path in [
        (TypeError, opt),
        (ValueError, ""),
        (ValueError, tmp_path / "file"),
        (ValueError, tmp_path / "file/c"),
    ]:
        with pytest.raises(error, match="path"):
            pipe.save(path)
    assert contents(tmp_path) == before
    (closed := Run(1).pipe).close()
    with pytest.raises(PipeCompileError, match="closed"):
        closed.save(tmp_path / "c")


def test_the_users_files_stay(tmp_path, run):
    path = tmp_path / "c"
    mine = [path / "notes", path / "pipecompile-logs/manifest.json", next(path.glob("pipecompile-*")) / "notes"]
    for file in mine:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    (tmp_path / "link").symlink_to(path)
    run.save(tmp_path / "link")
    assert all(file.read_text() == "mine" for file in mine) and (tmp_path / "link").is_symlink()
    shutil.move(path, tmp_path / "moved")
    assert steps_of(Run(1).load(tmp_path / "moved")) == steps_of(run)


def test_two_runs_do_not_save_to_one_folder_at_once(tmp_path, run):
    with folder.new_save(tmp_path / "c") as draft:
        with pytest.raises(CheckpointError, match="another process is writing"):
            run.save(tmp_path / "c")
        assert draft.exists()


def test_a_load_follows_a_save_that_overtakes_it(tmp_path, run, monkeypatch):
    read_entries = folder.read_entries

    def overtaken(*arguments):
        monkeypatch.setattr(folder, "read_entries", read_entries)
        entries = read_entries(*arguments)
        run.save(tmp_path / "c")
        return entries

    monkeypatch.setattr(folder, "read_entries", overtaken)
    assert steps_of(Run(2).load(tmp_path / "c")) == steps_of(run)


def test_a_rank_that_does_not_see_the_folder_says_so(tmp_path, run, monkeypatch):
    before, data_file = contents(tmp_path), folder.data_file
    monkeypatch.setattr(folder, "data_file", lambda at, rank: data_file(tmp_path / "far" if rank == 1 else at, rank))
    with pytest.raises(CheckpointError, match=r"rank 1: .*a file system that all of them share"):
        run.save(tmp_path / "c")
    assert contents(tmp_path) == before
