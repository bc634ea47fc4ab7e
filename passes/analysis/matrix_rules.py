"""Axis rules for linear algebra, whose operators treat each matrix of a stack by itself.

A signature labels the last dimensions of each operand and each result, as that of a NumPy gufunc does. The dimensions
before those are the stack, and are broadcast together. `_` is needed whole, and a scalar has no last dimensions:

    cholesky_solve   _k,__->_k     each column k of the right-hand side is solved for by itself
    linalg_inv_ex    __->__,       the second result is a status for each matrix
"""

from __future__ import annotations

from pipecompile.passes.analysis.axis_labels import AxisLabels, Dims, OperatorCall, broadcast
from pipecompile.passes.analysis.placements import Shape

SIGNATURES = {
    **dict.fromkeys(("tril", "triu", "cholesky_inverse", "linalg_matrix_exp"), "__->__"),
    **dict.fromkeys(("linalg_inv_ex", "linalg_cholesky_ex"), "__->__,"),
    **dict.fromkeys(("linalg_eig", "_linalg_eigh"), "__->_,__"),
    **dict.fromkeys(("_cdist_forward", "_euclidean_dist"), "m_,n_->mn"),
    "_linalg_eigvals": "__->_",
    "_linalg_det": "__->,__,_",
    "_linalg_slogdet": "__->,,__,_",
    "_linalg_svd": "__->__,_,__",
    "linalg_qr": "__->__,__",
    "linalg_lu": "__->__,__,__",
    "linalg_lu_factor_ex": "__->__,_,",
    "lu_unpack": "__,_->__,__,__",
    "linalg_householder_product": "__,_->__",
    "linalg_pinv": "__,,->__",
    "cholesky_solve": "_k,__->_k",
    "triangular_solve": "_k,__->_k,__",
}


def by_signature(signature: str, call: OperatorCall) -> AxisLabels:
    """A call may leave out the last operands and results."""
    operand_labels, result_labels = (side.split(",") for side in signature.split("->"))
    operands = list(zip((operand.shape for operand in call.operands), operand_labels, strict=False))
    stack = range(max(len(shape) - len(last) for shape, last in operands))

    def labels_of(shape: Shape, last: str) -> Dims:
        if len(shape) < len(last):  # an empty result, which was not asked for
            return ()
        leading = broadcast(shape[: len(shape) - len(last)], stack)
        return [*leading, *(None if label == "_" else label for label in last)]

    return AxisLabels([labels_of(*operand) for operand in operands], list(map(labels_of, call.results, result_labels)))


def solve(call: OperatorCall) -> AxisLabels | None:
    """AX = B for each column of B, or XA = B for each row. A's factors may be operands or further results."""
    matrices, right = call.operands[0].shape, call.operands[-1].shape
    side = "_k" if call.given["left"] else "k_"
    takes_vectors = "A" in call.given  # linalg.solve tells vectors from matrices by B's shape
    if takes_vectors and (len(right) == 1 or right == matrices[:-1]):
        side = "_"
    elif takes_vectors and len(right) == len(matrices) - 1:
        return None  # a shard's shapes might make it decide otherwise
    pivots = "_," if "pivots" in call.given else ""
    return by_signature(f"__,{pivots}{side}->{side},__,_,", call)


def trilinear(call: OperatorCall) -> AxisLabels:
    """nn.Bilinear's einsum. Each operand names the dimensions that it lacks, and the result those that are summed."""
    rank = call.rank + len(call.given["expand1"])

    def lacking(argument: str) -> Dims:
        absent = [dim % rank for dim in call.given[argument]]
        return [dim for dim in range(rank) if dim not in absent]

    return AxisLabels([lacking("expand1"), lacking("expand2"), lacking("expand3")], [lacking("sumdim")], "sum")
