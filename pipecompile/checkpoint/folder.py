"""A checkpoint's folder, which a save changes in one rename. Only the first process runs this code.

    path/.metadata                      names the data files, and so points at the save that counts
    path/pipecompile-<random>/          one save: manifest.json, and a .distcp file from each process

A save fills a new subfolder and then replaces `.metadata`. The first save does all that in a hidden folder, which it
then renames to `path`; so if that exists, it loads.
"""

from __future__ import annotations

import errno
import fcntl
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pipecompile.checkpoint.manifest import Entries, manifest_of, metadata_of, read_manifest
from pipecompile.errors import CheckpointError
from pipecompile.runtime.checkpoint_files import DAMAGED, SHARED, Saved

POINTER, MANIFEST = ".metadata", "manifest.json"
_SAVE = re.compile(r"pipecompile-[0-9a-f]{16}")
_FILE_OF_A_SAVE = re.compile(r"manifest\.json|\.metadata|(rank-\d+|driver)\.distcp")


def data_file(save: Path, rank: int | None) -> str:
    return str(save / ("driver.distcp" if rank is None else f"rank-{rank}.distcp"))


@contextmanager
def new_save(path: Path) -> Iterator[Path]:
    """Yields the subfolder to fill and `commit`. Afterwards, whatever happened, only the save that counts is left."""
    root = path if path.exists() else path.with_name(f".{path.name[:200]}.pipecompile-draft")
    if (root / POINTER).exists() and (not _saves(root) or any(root.glob("*.distcp"))):
        raise CheckpointError(f"{root} holds a checkpoint that pipecompile did not write. Save to another folder.")
    root.mkdir(parents=True, exist_ok=True)
    with locked(root, path):
        try:
            _tidy(root)
            save = root / f"pipecompile-{secrets.token_hex(8)}"
            save.mkdir()
            yield save
        finally:
            with suppress(OSError):  # what stays is removed by the next save
                if root != path and root.exists():
                    (root / POINTER).unlink(missing_ok=True)
                    _tidy(root)
                    root.rmdir()
                else:
                    _tidy(path)


def commit(save: Path, entries: Entries, path: Path) -> None:
    """Everything reaches the disk before the rename that makes it count, and that before the old save goes."""
    root, metadata = save.parent, metadata_of(entries)
    _write(save / MANIFEST, manifest_of(entries, metadata))
    _write(save / POINTER, metadata)
    sync_folder(save)
    sync_folder(root)
    os.replace(save / POINTER, root / POINTER)
    sync_folder(root)
    if root != path:
        os.rename(root, path)
        sync_folder(path.parent)


def read_pointer(path: Path) -> bytes:
    if _SAVE.fullmatch(path.name) or path.is_file():
        raise CheckpointError(f"{path} is not a checkpoint's folder; pass the path that was given to pipe.save()")
    if not path.exists():
        raise CheckpointError(f"{path} does not exist; pass the path that was given to pipe.save(). {SHARED}")
    if not (path / POINTER).exists():
        raise CheckpointError(
            f"{path} holds no checkpoint: it has no {POINTER}. Either no save there was completed, or a copy left out "
            "hidden files. For safetensors files use compile(..., weights=path)."
        )
    return (path / POINTER).read_bytes()


def read_entries(path: Path, pointer: bytes) -> dict[str, Saved]:
    if current := _named_in(pointer, _saves(path)):
        return read_manifest(current[0] / MANIFEST, pointer)
    if _saves(path) or _SAVE.search(pointer.decode("latin-1")):
        raise CheckpointError(f"{path / POINTER} is damaged, or the subfolder that it names is missing. {DAMAGED}")
    raise CheckpointError(
        f"{path} was not written by pipe.save(). Read it into a state dict with torch.distributed.checkpoint.load(), "
        "and pass that to pipe.load_state_dict()."
    )


@contextmanager
def locked(folder: Path, path: Path) -> Iterator[None]:
    """Two writers would take each other's files for leftovers. On a file system without locks this does nothing."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(f"another process is writing to {path}. Give each run its own folder.") from None
        except OSError:
            pass
        yield
    finally:
        with suppress(OSError):  # closing alone would leave it locked for a process that was forked meanwhile
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot, and need not
            raise
    finally:
        os.close(descriptor)


def _tidy(root: Path) -> None:
    """Remove the saves that do not count. While the pointer is damaged, any of them may be worth rescuing."""
    saves = _saves(root)
    has_pointer = (root / POINTER).exists()
    current = _named_in((root / POINTER).read_bytes(), saves) if has_pointer else []
    if has_pointer and not current:
        return
    if obsolete := [save for save in saves if save not in current]:
        sync_folder(root)  # a save may have been killed between its rename and its sync
    for save in obsolete:
        with suppress(OSError):
            for file in save.iterdir():
                if _FILE_OF_A_SAVE.fullmatch(file.name):
                    file.unlink()
            save.rmdir()


def _saves(root: Path) -> list[Path]:
    return [path for path in sorted(root.iterdir()) if _SAVE.fullmatch(path.name) and path.is_dir()]


def _named_in(pointer: bytes, saves: list[Path]) -> list[Path]:
    return [save for save in saves if save.name.encode() in pointer]


def _write(path: Path, data: bytes) -> None:
    with path.open("xb") as stream:
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())
