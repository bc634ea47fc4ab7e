from datetime import timedelta

import torch
import torch.distributed as dist

from pipecompile.compat.distributed import gloo_group_at, storage_info


def test_a_gloo_group_at_an_address_works_and_has_its_time_out():
    group = gloo_group_at("127.0.0.1", dist.HashStore(), 0, 1, timedelta(seconds=7))
    group.allreduce([total := torch.ones(1)]).wait()
    assert total == 1 and group.options._timeout == timedelta(seconds=7)


def test_storage_info_takes_its_fields_in_this_order():
    info = storage_info("save/rank-0.distcp", 3, 4)
    assert (info.relative_path, info.offset, info.length) == ("save/rank-0.distcp", 3, 4)
