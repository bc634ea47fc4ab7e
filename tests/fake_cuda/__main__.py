"""Run a script on the fake GPU: `python -m tests.fake_cuda script.py [arguments]`."""

import runpy
import sys

from tests.fake_cuda import install

if len(sys.argv) < 2:
    sys.exit(__doc__)
install()
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
