"""What we rely on in the private parts of `flex_attention`, `vmap` and `torch.compile`."""

import torch
from torch.nn.attention import flex_attention
from torch.utils.checkpoint import checkpoint

from pipecompile.capture.flex.blocks import as_table
from pipecompile.compat import flex
from pipecompile.compat.tracing import is_vmapped
from tests.support.flex import causal, unfused_flex


def test_a_block_masks_tuple_is_read():
    mask = flex_attention.create_block_mask(causal, None, None, 12, 8, device="cpu", BLOCK_SIZE=(4, 2))
    lists = flex.BlockLists.of(mask.as_tuple())
    assert (lists.size, lists.mask_mod, lists.is_placeholder) == ((4, 2), causal, False)
    table = as_table(lists.counts, lists.indices) | as_table(lists.full_counts, lists.full_indices)
    assert torch.equal(table, mask.to_dense())
    query = torch.ones(1, 1, 2, 2)
    assert flex.BlockLists.of(flex_attention._create_empty_block_mask(query, query).as_tuple()).is_placeholder


def test_real_tensors_go_their_own_way_and_all_is_put_back():
    before, x = dict(vars(flex_attention)), torch.randn(1, 1, 4, 8)
    with unfused_flex(), flex.replacing(None, None, None, None):
        mask = flex_attention.create_block_mask(causal, None, None, 4, 4, device="cpu")
        result = flex_attention.flex_attention(x, x, x, block_mask=mask)
    torch.testing.assert_close(result, torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True))
    assert vars(flex_attention) == before


def test_the_compilers_wrappers_are_recognized():
    def ask(*_):
        return flex.would_be_compiled()

    with torch.compiler.set_stance("force_eager"):
        assert not ask()
        assert torch.compile(ask)()
        assert not torch.compile(ask, backend="aot_eager")()
        assert not torch.compile(lambda: torch.compiler.disable(ask)())()
        assert torch.compile(lambda: checkpoint(ask, torch.ones(1), use_reentrant=False))()


def test_vmap_expands_only_what_depends_on_its_tensors():
    x, seen = torch.arange(3), []

    def double(element):
        seen.append(is_vmapped(element))
        with flex.outside_vmap():
            torch.ones(1).requires_grad_()  # it would raise inside
        return element * 2

    assert flex.vmap_unexpanded(double, x).tolist() == [0, 2, 4] and seen == [True]
    assert flex.vmap_unexpanded(lambda element: torch.ones(2), x).shape == (1, 2)
