"""Tell an installed library's files from the user's own."""

from __future__ import annotations

import csv
import os
import site
import sys
import sysconfig
from functools import cache
from pathlib import Path

_USUAL_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_USUAL_NAMES = {"site-packages", "dist-packages"}


@cache
def is_installed(file: str) -> bool:
    """Whether a file belongs to an installed library.

    A library may be anywhere on `sys.path`: by a .pth file, a cluster's PYTHONPATH or `pip install --target`.
    An editable install does not count, since its files are there to be changed.
    """
    if file.startswith(_USUAL_FOLDERS):
        return True
    path = Path(os.path.abspath(file))
    for folder in (Path(os.path.abspath(entry)) for entry in sys.path):
        if folder in path.parents:
            is_recorded = path.relative_to(folder).as_posix() in _recorded_files(folder)
            if is_recorded or folder.name in _USUAL_NAMES:
                return True
    return False


@cache
def _recorded_files(folder: Path) -> frozenset[str]:
    """The Python files that an installer has put into this folder, by its own lists."""
    files: set[str] = set()
    for record in folder.glob("*.dist-info/RECORD"):
        rows = csv.reader(record.read_text(encoding="utf-8").splitlines())
        files.update(row[0] for row in rows if row and row[0].endswith(".py"))
    return frozenset(files)


def is_users_code(file: str | None, module: str | None) -> bool:
    """Whether code is the user's own, and neither Python's, PyTorch's, ours nor an installed library's."""
    if (module or "").split(".")[0] in ("pipecompile", "torch", *sys.stdlib_module_names):
        return False
    return file is None or not is_installed(file)
