import pytest
import torch
from torch._higher_order_ops.associative_scan import associative_scan

from pipecompile.compat.scans import refusing_scans


def test_a_scan_raises_only_inside_the_block():
    def scan():
        return associative_scan(lambda left, right: left + right, torch.ones(3), 0, combine_mode="generic")

    with refusing_scans(LookupError), pytest.raises(LookupError, match="associative_scan cannot be traced"):
        scan()
    assert scan().tolist() == [1, 2, 3]
