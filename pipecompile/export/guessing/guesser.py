"""Try the candidates until one compiles."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import torch

from pipecompile.capture.batch import NO_TARGET, Axes, Batch, read_batch
from pipecompile.capture.trace import Trace
from pipecompile.capture.tracer import ModelAndLoss, NoLossError
from pipecompile.codegen.text import dtype_name
from pipecompile.compiler.executable import Executable
from pipecompile.errors import CaptureError, PipeCompileError
from pipecompile.export.guessing.candidates import Candidate, candidates
from pipecompile.export.guessing.resizing import resized
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import body, ctx_op, operands, tensor_type
from pipecompile.ir.sizes import ROWS, concrete, length_symbol
from pipecompile.utils.logs import quiet_logs


@dataclass(frozen=True)
class Guess:
    executable: Executable
    batch: Batch
    bare: Batch
    """Without labels, if the model can do without."""
    description: str


@dataclass(frozen=True)
class Guesser:
    model_and_loss: ModelAndLoss
    compile: Callable[[Batch, bool], Executable]
    trace_forward: Callable[[Batch], Trace]
    batch_axes: Axes | None
    usual_rows: int
    rows: int | None
    length: int | None

    @quiet_logs()
    def guess(self, way_out: str) -> Guess:
        """With a loss if any labels give one. If nothing compiles, the error has the first failure."""
        failure = "it has no example_input_array, no dummy_inputs and no first layer of a known kind"
        has_failed = False
        for candidate in candidates(self.model_and_loss.model, self.rows or self.usual_rows, self.length):
            bare = self._batch(candidate, {})
            for batch, training in self._trials(candidate, bare):
                try:
                    executable = self.compile(batch, training)
                except (CaptureError, ValueError) as error:
                    if not has_failed and not isinstance(error, NoLossError):
                        cause = str(error).partition("\n")[0].rstrip(".")
                        has_failed, failure = True, f"with a guess {_describe(candidate, batch)}, {cause}"
                else:
                    return Guess(executable, batch, bare or batch, _describe(candidate, batch))
        raise PipeCompileError(f"the model has seen no batch, and its inputs cannot be guessed: {failure}. {way_out}")

    def _trials(self, candidate: Candidate, bare: Batch | None) -> Iterator[tuple[Batch, bool]]:
        """Each batch with whether to train on it."""
        labelled = list(filter(None, (self._batch(candidate, labels) for labels in candidate.labels)))
        if self.model_and_loss.loss_fn is None:
            yield from ((batch, True) for batch in (*labelled, *[bare] * (not labelled)) if batch)
        elif bare is not None:
            yield from (
                (batch, True) for target in self._targets(bare) if (batch := self._batch(candidate, {}, target))
            )
        yield from ((batch, False) for batch in ([bare] if bare else labelled))

    def _targets(self, batch: Batch) -> Iterator[torch.Tensor]:
        """Like the model's first output, and then class numbers for it."""
        with suppress(CaptureError):
            outputs = (node for node in body(self.trace_forward(batch).joint.graph) if ctx_op(node) is Op.OUTPUT)
            for output in [tensor_type(operands(node)[0]) for node in outputs][:1]:
                shape = [concrete(size, batch.sizes) for size in output.shape]
                yield torch.zeros((), dtype=output.dtype, device="cpu").expand(shape)
                for classes in dict.fromkeys([(*shape[:-1],), (*shape[:1], *shape[2:])]):
                    yield torch.zeros(classes, dtype=torch.long, device="cpu")

    def _batch(self, candidate: Candidate, labels: Mapping[str, object], target: object = NO_TARGET) -> Batch | None:
        """None if the model's `forward` does not take it."""
        try:
            batch = read_batch(
                self.model_and_loss.model, candidate.args, {**candidate.kwargs, **labels}, target, self.batch_axes
            )
        except (TypeError, ValueError):
            return None
        asked = {ROWS: self.rows, length_symbol(0): self.length}
        sizes = {symbol: size for symbol, size in asked.items() if size and symbol in batch.sizes}
        return batch if candidate.is_sized or not sizes else resized(batch, sizes)


def _describe(candidate: Candidate, batch: Batch) -> str:
    tensors = (f"{name} {dtype_name(tensor.dtype)}{list(tensor.shape)}" for name, tensor in batch.tensors.items())
    return f"from {candidate.source}: {', '.join(tensors)}"
