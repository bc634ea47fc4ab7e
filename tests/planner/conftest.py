import pytest

from pipecompile.planner import planning


@pytest.fixture(autouse=True)
def brief_searches(monkeypatch):
    monkeypatch.setattr(planning, "SEARCH_SECONDS", 0.3)
    monkeypatch.setattr(planning, "LARGE_SEARCH_SECONDS", 0.3)
    monkeypatch.setattr(planning, "RECUT_SECONDS", 0.3)
