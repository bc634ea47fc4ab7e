"""Replace attributes for a while."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


@contextmanager
def patched(owner: Any, attributes: Mapping[str, Any]) -> Iterator[None]:
    """Set attributes of an object, and then put back what it had itself."""
    before = dict(vars(owner))
    try:
        for name, value in attributes.items():
            setattr(owner, name, value)
        yield
    finally:
        for name in attributes:
            if name in before:
                setattr(owner, name, before[name])
            else:
                delattr(owner, name)
