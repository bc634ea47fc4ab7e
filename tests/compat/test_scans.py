import importlib

import pytest
import torch
from torch._higher_order_ops.associative_scan import associative_scan

from pipecompile.compat.scans import doubling_scans, refusing_scans


def test_a_scan_raises_only_inside_the_block():
    def scan():
        return associative_scan(lambda left, right: left + right, torch.ones(3), 0, combine_mode="generic")

    with refusing_scans(LookupError), pytest.raises(LookupError, match="associative_scan cannot be traced"):
        scan()
    assert scan().tolist() == [1, 2, 3]


@pytest.mark.parametrize("reverse", [False, True])
def test_a_doubling_scan_equals_pytorchs(reverse):
    def scan():
        module = importlib.import_module("torch._higher_order_ops.associative_scan")
        return module.associative_scan(torch.mm, matrices, 1, reverse, "generic")

    matrices = torch.randn(2, 7, 2)
    with doubling_scans():
        ours = scan()
    torch.testing.assert_close(ours, scan())
