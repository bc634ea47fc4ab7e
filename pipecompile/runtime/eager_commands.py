"""The commands by which the driver has the ranks check a step's eager modules against the whole batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pipecompile.ir.eager import EagerCall, Seeds
from pipecompile.ops.bindings import bindings, code_identity
from pipecompile.runtime.eager_log import EagerLog, LoggedCall
from pipecompile.runtime.joined_call import Finding, JoinedCall
from pipecompile.runtime.rank import Rank

MOST_SENT_BYTES = 2**26
"""A replica's calls travel through the driver to the first replica, which is too slow for more than this."""

LoggedCalls = Mapping[str, Mapping[int, LoggedCall]]
"""As `EagerLog.calls`."""


class EagerReport(NamedTuple):
    """The findings by the calls' names, and fields of `EagerLog`."""

    findings: dict[str, Finding]
    changes: dict[str, str]
    with_gradient: set[str]
    unused_once: set[str]


def code_of(call: EagerCall) -> dict[str, str | None]:
    """The identity of each function that a module's code names, as this process has it."""
    reached = bindings(call.call.references, call.users_modules.__contains__)
    return {binding.path: code_identity(binding.read()) for binding in reached}


def adopt_eager_calls(rank: Rank, calls: Mapping[str, EagerCall]) -> dict[str, dict[str, str | None]]:
    """Returns `code_of` each."""
    rank.adopt_modules(calls)
    return {name: code_of(call) for name, call in calls.items()}


def failed_eager_call(rank: Rank) -> str | None:
    """The name of the first call whose error the latest step held back."""
    return next(iter(rank.eager_log.errors), None)


def logged_eager_calls(rank: Rank, is_wanted: bool) -> LoggedCalls | None:
    """None if they are too large to send."""
    calls = rank.eager_log.calls if is_wanted else {}
    size = sum(logged.nbytes for by_row in calls.values() for logged in by_row.values())
    return calls if size <= MOST_SENT_BYTES else None


def check_eager_calls(
    rank: Rank, sizes: Mapping[str, Mapping[int, Any]], others: Sequence[LoggedCalls], microbatches: int, seeds: Seeds
) -> EagerReport:
    """Check those of this rank's calls that `sizes` names, together with other replicas', and drop the log.

    `sizes` has the whole batch's value of each operand that is a number. After a failed step a call may lack some of
    its `microbatches`, and is then passed over.
    """
    log, rank.eager_log = rank.eager_log, EagerLog()
    findings = {}
    for name in sizes:
        by_row = {row: logged for calls in (log.calls, *others) for row, logged in calls.get(name, {}).items()}
        if name in log.calls and name not in log.local and len(by_row) == microbatches:
            parts = [by_row[row] for row in sorted(by_row)]
            joined = JoinedCall(rank.eager_calls[name], parts, log.common[name], sizes[name], seeds, rank.state.device)
            if finding := joined.check():
                findings[name] = finding
    return EagerReport(findings, log.changes, log.with_gradient, log.unused_once)
