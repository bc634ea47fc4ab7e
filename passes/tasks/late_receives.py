"""On GPUs, keep a receive from waiting beside a task.

A posted NCCL transfer is a kernel that holds multiprocessors until the other end posts too. An H100's matrix products
launch one block for each multiprocessor, so they can take twice as long beside such a kernel, however few it holds
(pytorch/pytorch#143988). Where a message is made while its receiver runs a task, one of the two ends has to wait:

    sender      [ F(0, 1)       ][ F(0, 2)       ]
    receiver       [ F(1, 0)       ][ F(1, 1)       ]
    early          ..............                       the receive waits beside F(1, 0)
    late                         ...                    the send waits beside F(0, 2), unless NCCL buffers it
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

from pipecompile.ir.costs import nodes_of
from pipecompile.ir.plan import HOST_ACTIONS, Event, Plan

LOST_BESIDE_A_TRANSFER = 0.5
"""The share of a task's time that is lost while a transfer waits beside it."""
BUFFERED_BYTES = 64 * 2**20
"""A send ends without its receive if it fits NCCL's buffers (NVIDIA/nccl#1025). This is 16 NVLink channels of 4 MiB.

PCIe has less, so there the send still waits, but no longer than an early receive can.
"""


def late_receives(plan: Plan, messages: Sequence[tuple[int, int]]) -> dict[int, int]:
    """By a message's number, the event after which its receive is posted, if that costs less than posting before it.

    post_recv("F0>F1", 1); forward(1, 0)   becomes   forward(1, 0); post_recv("F0>F1", 1)

    Events go by their index in the timeline. A message is its producer and its consumer, and they are given in the
    global order. That order is kept: of the messages that are made during a task, only the last ones can be late.
    """
    timeline, nodes = plan.timeline, nodes_of(plan.hardware)
    tasks: dict[int, list[int]] = defaultdict(list)
    for index, event in enumerate(timeline):
        if event.kind not in HOST_ACTIONS:
            tasks[event.rank].append(index)

    made_during: dict[int, list[int]] = defaultdict(list)
    for number, (produced, consumed) in enumerate(messages):
        producer, receiver = timeline[produced], timeline[consumed].rank
        task = tasks[receiver][bisect_left(tasks[receiver], produced)]
        if producer.rank != receiver and task != consumed and timeline[task].start < producer.end:
            made_during[task].append(number)

    late = {}
    for task, numbers in made_during.items():
        for number in reversed(numbers):
            producer, consumer = (timeline[index] for index in messages[number])
            if not _is_cheaper_late(plan, nodes, producer, timeline[task], consumer):
                break
            late[number] = task
    return late


def _is_cheaper_late(plan: Plan, nodes: Sequence[int], producer: Event, task: Event, consumer: Event) -> bool:
    size = plan.layers[plan.stages[min(producer.stage, consumer.stage)][-1]].output_bytes
    is_near = nodes[producer.rank] == nodes[consumer.rank]
    ends = plan.hardware[producer.rank], plan.hardware[consumer.rank]
    bandwidth = min(end.link_bandwidth if is_near else end.network_bandwidth or end.link_bandwidth for end in ends)

    receive_waits = producer.end - task.start
    send_waits = 0.0 if is_near and size <= BUFFERED_BYTES else task.end - producer.end
    consumer_waits = max(0.0, task.end + size / bandwidth - consumer.start)
    return LOST_BESIDE_A_TRANSFER * send_waits + consumer_waits < LOST_BESIDE_A_TRANSFER * receive_waits
