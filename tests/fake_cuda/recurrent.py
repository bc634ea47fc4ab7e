"""CUDA's fused recurrent cells. A cell leaves what its derivative needs in a workspace."""

from functools import partial

import torch

from tests.fake_cuda.stand_ins import narrowed, widened

aten = torch.ops.aten


def bypass_cudnn():
    """cuDNN's recurrent layers start the library outside any kernel, so on real tensors they loop over the cells."""
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        setattr(torch._VF, name, partial(without_cudnn, getattr(torch._VF, name)))


def without_cudnn(layer, x, *args):
    is_traced = torch._is_functional_tensor(x)
    was_enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = was_enabled and is_traced
    try:
        return layer(x, *args)
    finally:
        torch.backends.cudnn.enabled = was_enabled


def biased(gates, bias):
    return widened(gates) if bias is None else widened(gates) + bias


def lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    admit, forget, candidate, emit = (biased(from_input, input_bias) + biased(from_hidden, hidden_bias)).chunk(4, 1)
    admit, forget, candidate, emit = admit.sigmoid(), forget.sigmoid(), candidate.tanh(), emit.sigmoid()
    new_cell = forget * cell + admit * candidate
    return narrowed((emit * new_cell.tanh(), new_cell, torch.cat([admit, forget, candidate, emit], 1)), cell)


def lstm_cell_backward(of_hidden, of_new_cell, cell, new_cell, workspace, has_bias):
    admit, forget, candidate, emit = widened(workspace).chunk(4, 1)
    of_hidden, of_new_cell = (0 if each is None else widened(each) for each in (of_hidden, of_new_cell))
    squashed = widened(new_cell).tanh()
    of_cell = of_new_cell + of_hidden * emit * (1 - squashed**2)
    of_gates = [
        of_cell * candidate * admit * (1 - admit),
        of_cell * cell * forget * (1 - forget),
        of_cell * admit * (1 - candidate**2),
        of_hidden * squashed * emit * (1 - emit),
    ]
    of_gates = torch.cat(of_gates, 1)
    return narrowed((of_gates, of_cell * forget, of_gates.sum(0) if has_bias else None), cell)


def gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    input_reset, input_update, input_candidate = biased(from_input, input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_candidate = biased(from_hidden, hidden_bias).chunk(3, 1)
    reset, update = (input_reset + hidden_reset).sigmoid(), (input_update + hidden_update).sigmoid()
    candidate = (input_candidate + reset * hidden_candidate).tanh()
    workspace = torch.cat([reset, update, candidate, widened(hidden), hidden_candidate], 1)
    return narrowed((candidate + update * (hidden - candidate), workspace), hidden)


def gru_cell_backward(gradient, workspace, has_bias):
    reset, update, candidate, hidden, hidden_candidate = widened(workspace).chunk(5, 1)
    of_update = gradient * (hidden - candidate) * update * (1 - update)
    of_candidate = gradient * (1 - update) * (1 - candidate**2)
    of_reset = of_candidate * hidden_candidate * reset * (1 - reset)
    of_input_gates = torch.cat([of_reset, of_update, of_candidate], 1)
    of_hidden_gates = torch.cat([of_reset, of_update, of_candidate * reset], 1)
    of_biases = (of_input_gates.sum(0), of_hidden_gates.sum(0)) if has_bias else (None, None)
    return narrowed((of_input_gates, of_hidden_gates, gradient * update, *of_biases), workspace)


KERNELS = {
    aten._thnn_fused_lstm_cell.default: lstm_cell,
    aten._thnn_fused_lstm_cell_backward_impl.default: lstm_cell_backward,
    aten._thnn_fused_gru_cell.default: gru_cell,
    aten._thnn_fused_gru_cell_backward.default: gru_cell_backward,
    aten._cudnn_rnn_flatten_weight.default: lambda weights, *settings: weights[0].new_empty(0),
}
