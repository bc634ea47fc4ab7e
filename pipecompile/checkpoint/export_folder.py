"""An export's folder, where new files take the place of an earlier export's. Only the first process runs this code."""

from __future__ import annotations

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipecompile.checkpoint.folder import locked, sync_folder
from pipecompile.loading.files import INDEX, SINGLE
from pipecompile.utils.files import check_replaceable

_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_STAGING_PREFIX = ".pipecompile-export-"


@contextmanager
def staging_folder(folder: Path) -> Iterator[Path]:
    """Yields a hidden subfolder to fill and `publish`, and removes it afterwards."""
    folder.mkdir(parents=True, exist_ok=True)
    check_replaceable(folder, [file.name for file in folder.iterdir() if _WEIGHTS.fullmatch(file.name)])
    with locked(folder, folder):
        for old in folder.glob(_STAGING_PREFIX + "[0-9a-f]" * 16):
            shutil.rmtree(old, ignore_errors=True)
        staging = folder / (_STAGING_PREFIX + secrets.token_hex(8))
        staging.mkdir()
        try:
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def publish(staging: Path, folder: Path) -> None:
    """The file that a reader opens first goes first and comes last, so no reader mixes old shards with new ones."""
    names = [
        str(file.relative_to(staging)) for file in staging.rglob("*") if file.is_file() and file.suffix != ".distcp"
    ]
    if "README.md" in names and (folder / "README.md").exists():
        names.remove("README.md")  # PEFT writes a blank one
    config = folder / "config.json"
    if config.name in names and config.exists() and b'"model_type"' not in config.read_bytes():
        check_replaceable(folder, [config.name])
    for name in names:
        with (staging / name).open("rb") as stream:
            os.fsync(stream.fileno())

    if any(map(_WEIGHTS.fullmatch, names)):
        for name in sorted(filter(_WEIGHTS.fullmatch, os.listdir(folder)), key=_is_opened_first, reverse=True):
            (folder / name).unlink()
    for name in sorted(names, key=_is_opened_first):
        (folder / name).parent.mkdir(exist_ok=True)
        (staging / name).replace(folder / name)
    sync_folder(folder)


def _is_opened_first(name: str) -> bool:
    return name in (SINGLE, INDEX)
