"""A summary as sentences, which the terminal and the page share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby

from pipecompile.codegen.text import counted
from pipecompile.costs.links import HOST, LINK, NETWORK
from pipecompile.export.report.figures import Figures
from pipecompile.export.report.summary import Summary
from pipecompile.ir.gpu_presets import WITHOUT_BFLOAT16
from pipecompile.ir.tokens import Savings
from pipecompile.utils.quantities import format_bytes, format_seconds

MAX_LISTED = 5
MAX_DESCRIBED = 2
"""Of the weights that each get a sentence."""
_ROUTES = {LINK: "between ranks", NETWORK: "between machines", HOST: "to the host"}


def headline(summary: Summary) -> str:
    figures = summary.figures
    return (
        f"{summary.model} on {counted(figures.gpus, f'{summary.hardware} rank')} "
        f"({counted(summary.replicas, 'replica')} x {figures.depth} deep): schedule {summary.schedule}, "
        f"{counted(summary.microbatches, 'micro-batch', 'es')}"
    )


def overview(summary: Summary) -> dict[str, str]:
    """The figures that people compare, by their labels."""
    figures = summary.figures
    lines = {"Iteration" if summary.training else "Forward": _iteration(summary), "Throughput": _throughput(figures)}
    if figures.mfu is not None:
        lines["MFU"] = f"{figures.mfu:.1%} of the dense 16-bit peak (simulated)"
    lines["Peak memory"] = _peak_memory(summary)
    lines["Host memory"] = _host_memory(summary)
    return lines


def _iteration(summary: Summary) -> str:
    figures = summary.figures
    total = f"{seconds(figures.iteration_time)} (simulated)"
    if not summary.training:
        return total
    return (
        f"{total}: step {seconds(summary.step_time)}, exposed reduction {seconds(figures.exposed_reduction_time)}, "
        f"update {seconds(figures.update_time)}"
    )


def _throughput(figures: Figures) -> str:
    rate, unit, padding = figures.rows_per_second_per_gpu, "rows", ""
    if figures.tokens_per_second_per_gpu is not None:
        rate, unit = figures.tokens_per_second_per_gpu, "tokens"
        padding = "; any padding counts" if figures.counts_padding else "; padding does not count"
    return f"{_rate(rate)} {unit} a second per GPU (simulated), {_rate(rate * figures.gpus)} in all{padding}"


def _peak_memory(summary: Summary) -> str:
    figures = summary.figures
    text = f"{format_bytes(figures.peak_memory)} on rank {figures.fullest_rank} (estimated)"
    headroom, limit = figures.memory_headroom, summary.ranks[figures.fullest_rank].memory_limit
    if headroom is None or limit is None:
        return f"{text}, with no limit"
    if headroom < 0:
        return f"{text}, {format_bytes(-headroom)} over its limit of {format_bytes(limit)}"
    return f"{text}, which leaves {format_bytes(headroom)} ({headroom / limit:.0%}) of {format_bytes(limit)}"


def _host_memory(summary: Summary) -> str:
    most = max(summary.ranks, key=lambda rank: rank.host_memory)
    if not most.host_memory:
        return "none, since nothing is offloaded"
    limit = "" if most.host_memory_limit is None else f", which may take {format_bytes(most.host_memory_limit)}"
    total = summary.replicas * sum(rank.host_memory for rank in summary.ranks)
    return f"{format_bytes(most.host_memory)} offloaded by rank {most.rank}{limit}; {format_bytes(total)} in all"


def activations(summary: Summary) -> str:
    """Takes the place of their table where that is too long."""
    stages = summary.stages
    recomputing = sum(stage.recompute > 0 for stage in stages)
    offloading = sum(stage.offloaded_microbatches > 0 for stage in stages)
    if not (recomputing or offloading):
        return "Activations: none is recomputed or offloaded."
    share = sum(stage.recompute for stage in stages) / (sum(stage.time for stage in stages) or 1)
    cost = f", which is {share:.0%} of the work" if recomputing else ""
    return f"Activations: {recomputing} of {counted(len(stages), 'stage')} recompute{cost}, and {offloading} offload."


def findings(summary: Summary) -> Iterator[str]:
    if summary.measured_step_time is not None:
        yield f"Measured: {seconds(summary.measured_step_time)} per step, in the latest profile."
    yield f"Bottleneck: {summary.bottleneck}"
    if summary.idle_replicas:
        yield (
            f"The batch gives work to only {summary.replicas - summary.idle_replicas} of the {summary.replicas} "
            "replicas. The figures per GPU count the idle ones too."
        )
    if summary.hardware in WITHOUT_BFLOAT16 and "bf16" in summary.dtypes:
        yield f"The {summary.hardware} has no fast bfloat16 products, so these times hold only for float16."
    yield from _tokens(summary.tokens)
    yield _gain(summary)
    yield _costs(summary)
    if summary.links:
        yield _links(summary)
    if summary.guessed_inputs:
        yield (
            f"The inputs are guessed, {summary.guessed_inputs}. The first real batch is planned anew; to plan for it "
            "now, pass example_inputs."
        )
    if not summary.training:
        yield "This is the forward pass alone, since these inputs gave no loss."
    if summary.uncosted:
        yield (
            f"No cost is known for {_listed(summary.uncosted)}, so the plan guesses: it counts only the data moved. "
            "Give a cost in costs=."
        )
    if summary.eager_modules:
        yield f"What cannot be traced runs eagerly: {_listed(summary.eager_modules)}."
    yield from _sharded_weights(summary)
    shared = list(summary.shared_weights.items())
    for name, ranks in shared[:MAX_DESCRIBED]:
        yield f"{name} is shared by {_ranks(ranks)}."
    if len(shared) > MAX_DESCRIBED:
        yield f"Ranks share {counted(len(shared) - MAX_DESCRIBED, 'more weight')}."
    if summary.reduction_time and summary.training:
        yield f"Sharing weights adds {seconds(summary.reduction_time)} to each update (simulated)."
    if summary.unsplittable:
        yield f"The batch cannot be split: {summary.unsplittable}."
    if summary.coupled:
        yield f"{summary.coupled}. That part runs once, on the whole batch, after all forward tasks."
    if summary.local_terms:
        yield f"{summary.local_terms}. That term of the loss is computed within each micro-batch."
    if summary.interaction:
        yield f"Only one micro-batch gives the whole batch's gradients: {summary.interaction}."


def seconds(time: float) -> str:
    if time == 0:
        return "0"
    return f"{time * 1e6:.1f} us" if time < 1e-4 else format_seconds(time)


def _tokens(savings: Savings | None) -> Iterator[str]:
    if savings is None:
        return
    positions = f"{savings.positions:,} positions"
    because = f": {savings.obstacle}" if savings.obstacle else ""
    if savings.counted == savings.positions and not savings.is_sliced:
        yield f"Tokens: all {positions} are computed{because or ', since too few are padding or have ignored labels'}."
        return
    dead = 1 - savings.computed / savings.positions
    how = "sliced along the sequence" if savings.is_sliced else "with no attention across them"
    yield (
        f"Tokens: of {positions}, the layers run on {savings.computed:,}, which saves {dead:.0%}, and the head on "
        f"{savings.counted:,}. They form {counted(savings.documents, 'document')}, {how}."
    )
    if because:
        yield f"No more is saved{because}."


def _ranks(ranks: Sequence[int]) -> str:
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {runs(ranks)}"


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MAX_LISTED} more" if len(names) > MAX_LISTED else ""
    return ", ".join(names[:MAX_LISTED]) + more


def _sharded_weights(summary: Summary) -> Iterator[str]:
    sharded = list(summary.split_weights.items())
    for name, shards in sharded[:MAX_DESCRIBED]:
        text = f"{name} is split into {len(shards)} shards of about {shards[-1].stop // len(shards):,} rows"
        ranks = sorted({rank for shard in shards for rank in shard.ranks})
        text += f", on {_ranks(ranks)}." if ranks else "."
        shared = sum(len(shard.ranks) > 1 for shard in shards)
        if shared:
            text += f" Ranks share {shared} of them."
        yield text
    if len(sharded) > MAX_DESCRIBED:
        yield f"Also sharded: {counted(len(sharded) - MAX_DESCRIBED, 'more weight')}."


def _gain(summary: Summary) -> str:
    baseline = summary.baseline
    text = f"Gain: {summary.gain:.2f}x the speed of 1F1B with equal cuts, which takes {seconds(baseline.step_time)}"
    if baseline.recomputes:
        return f"{text} with everything recomputed, so that it fits (simulated)."
    if baseline.fits:
        return f"{text} (simulated)."
    return f"{text} but does not fit: it needs {format_bytes(baseline.peak_memory)} (simulated)."


def _costs(summary: Summary) -> str:
    sources = ", ".join(f"{share:.0%} {name}" for name, share in summary.cost_sources.items())
    lengths = "".join(f", length {length}" for length in summary.lengths)
    work = f"micro-batches of {counted(summary.rows, 'row')}{lengths}"
    if summary.planned_tokens:
        work = f"the first batch's tokens, with memory for {summary.planned_tokens:,} in each micro-batch"
    if summary.dtypes:
        work = f"{number(summary.parameters)} parameters in {' and '.join(summary.dtypes)} and {work}"
    return f"Costs: {sources or 'those that the plan was made with'}, for {work}."


def _links(summary: Summary) -> str:
    parts = []
    for kind, link in summary.links.items():
        parts.append(f"{_rate(link.bandwidth / 1e9)} GB/s {_ROUTES[kind]} ({link.source})")
    return f"Links: {', '.join(parts)}."


def runs(numbers: Sequence[int]) -> str:
    """As in "0, 1, 4-7"."""
    parts: list[str] = []
    for _, pairs in groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0]):
        run = [str(value) for _, value in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return ", ".join(parts)


def _rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def number(count: int) -> str:
    if count < 10**6:
        return f"{count:,}"
    return f"{count / 1e6:.1f} M" if count < 10**9 else f"{count / 1e9:.2f} B"
