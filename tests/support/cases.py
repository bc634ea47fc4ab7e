import pytest


def cases(table, quick):
    """A table's names, as parameters for a test. Only the `quick` ones run by default."""
    assert set(quick) <= set(table)
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in table]
