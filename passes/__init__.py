"""The graph passes, one to a file, in the order in which they run. This folder installs as `pipecompile.passes`.

simplify ... fuse_accumulation   the same for any cuts: `prepare_graph` below
units                            where a cut may fall; the planner then chooses among those places
split_backward                   B and W
partition                        a graph per stage and phase, with send, recv, save and load
lower                            a plan becomes each rank's instructions
verify                           which cannot deadlock
"""

from pipecompile.ir.graph import Joint
from pipecompile.passes.count_labels import count_labels
from pipecompile.passes.fuse_accumulation import fuse_accumulation
from pipecompile.passes.separate_gradients import separate_gradients
from pipecompile.passes.simplify import simplify
from pipecompile.passes.split_batch import split_batch
from pipecompile.passes.split_convolutions import split_convolutions

GRAPH_PASSES = (simplify, count_labels, separate_gradients, split_convolutions, split_batch, fuse_accumulation)


def prepare_graph(joint: Joint) -> Joint:
    for graph_pass in GRAPH_PASSES:
        joint = graph_pass(joint)
        joint.graph.lint()
    return joint
