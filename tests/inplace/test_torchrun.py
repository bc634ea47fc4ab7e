"""Under torchrun, what only one process does is served or raises."""

import pytest

from tests.support.launching import run, torchrun


@pytest.mark.slow
def test_a_script_in_which_the_processes_differ(tmp_path):
    assert run(*torchrun(2), "tests/scripts/in_place.py", str(tmp_path)).splitlines() == ["done", "done"]
