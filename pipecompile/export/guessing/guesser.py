"""Try one input guess after another until one compiles."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch

from pipecompile.capture.batch import NO_TARGET, Batch, read_batch
from pipecompile.capture.trace import Trace
from pipecompile.capture.tracer import ModelAndLoss, NoLossError
from pipecompile.codegen.text import dtype_name
from pipecompile.compat.logs import quiet_logs
from pipecompile.compiler.executable import Executable
from pipecompile.compiler.options import Options
from pipecompile.compiler.strategy import USUAL_MICROBATCHES_PER_RANK
from pipecompile.errors import CaptureError, PipeCompileError
from pipecompile.export.guessing.input_guesses import InputGuess, input_guesses
from pipecompile.export.guessing.resizing import resized
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import body, ctx_op, operands, tensor_type
from pipecompile.ir.sizes import ROWS, concrete, length_symbol


@dataclass(frozen=True)
class CompiledGuess:
    executable: Executable
    batch: Batch
    unlabelled: Batch
    """The batch without labels, if the model can do without."""
    description: str


@dataclass(frozen=True)
class Guesser:
    model_and_loss: ModelAndLoss
    options: Options
    compile: Callable[[Batch, bool], Executable]
    """Takes a batch, and whether to train on it."""
    trace_forward: Callable[[Batch], Trace]
    rows: int | None
    """As the user asked, like `length`."""
    length: int | None

    @quiet_logs()
    def guess(self) -> CompiledGuess:
        """Compile the first guess that works, with a loss if any labels give one. An error has the first failure."""
        failure = None
        for guess in input_guesses(self.model_and_loss.model, self.rows or self._usual_rows(), self.length):
            unlabelled = self._batch(guess, {})
            for batch, training in self._batches_to_try(guess, unlabelled):
                try:
                    executable = self.compile(batch, training)
                except (CaptureError, ValueError) as error:
                    if failure is None and not isinstance(error, NoLossError):
                        cause = str(error).partition("\n")[0].rstrip(".")
                        failure = f"with a guess {_describe(guess, batch)}, {cause}"
                else:
                    return CompiledGuess(executable, batch, unlabelled or batch, _describe(guess, batch))
        failure = failure or "it has no example_input_array, no dummy_inputs and no first layer of a known kind"
        raise PipeCompileError(
            f"the model has seen no batch, and its inputs cannot be guessed: {failure}. "
            f"Give it one: pipecompile.compile(model, gpus={self.options.gpus}, example_inputs=batch)"
        )

    def _usual_rows(self) -> int:
        """One row for each micro-batch of each replica."""
        options = self.options
        return max(options.microbatches or 0, USUAL_MICROBATCHES_PER_RANK * options.ranks) * options.replicas

    def _batches_to_try(self, guess: InputGuess, unlabelled: Batch | None) -> Iterator[tuple[Batch, bool]]:
        """Each batch with whether to train on it: first those that may give a loss, then the forward pass alone."""
        labelled = list(filter(None, (self._batch(guess, labels) for labels in guess.labels)))
        plain = [] if unlabelled is None else [unlabelled]
        if self.model_and_loss.loss_fn is None:
            for batch in labelled or plain:
                yield batch, True
        elif unlabelled is not None:
            for target in self._targets(unlabelled):
                if (with_target := self._batch(guess, {}, target)) is not None:
                    yield with_target, True
        for batch in plain or labelled:
            yield batch, False

    def _targets(self, batch: Batch) -> Iterator[torch.Tensor]:
        """Targets for `loss_fn`: a tensor like the model's first output, and then class numbers for that output."""
        try:
            graph = self.trace_forward(batch).joint.graph
        except CaptureError:
            return
        first = next((node for node in body(graph) if ctx_op(node) is Op.OUTPUT), None)
        if first is None:
            return
        output = tensor_type(operands(first)[0])
        shape = tuple(concrete(size, batch.sizes) for size in output.shape)
        yield torch.zeros((), dtype=output.dtype, device="cpu").expand(shape)
        for without_classes in dict.fromkeys([shape[:-1], shape[:1] + shape[2:]]):
            yield torch.zeros(without_classes, dtype=torch.long, device="cpu")

    def _batch(self, guess: InputGuess, labels: Mapping[str, object], target: object = NO_TARGET) -> Batch | None:
        """None if the model's `forward` does not take these arguments."""
        kwargs = {**guess.kwargs, **labels}
        try:
            batch = read_batch(self.model_and_loss.model, guess.args, kwargs, target, self.options.batch_axes)
        except (TypeError, ValueError):
            return None
        asked = {ROWS: self.rows, length_symbol(0): self.length}
        sizes = {symbol: size for symbol, size in asked.items() if size and symbol in batch.sizes}
        return batch if guess.is_sized or not sizes else resized(batch, sizes)


def check_count(name: str, count: object) -> None:
    """Check a size that the user asks of a guess. None leaves it to the guess."""
    if count is None:
        return
    if type(count) is not int:
        raise TypeError(f"{name} must be a count from 1, not {count!r}")
    if count < 1:
        raise ValueError(f"{name} must be a count from 1, not {count!r}")


def _describe(guess: InputGuess, batch: Batch) -> str:
    tensors = (f"{name} {dtype_name(tensor.dtype)}{list(tensor.shape)}" for name, tensor in batch.tensors.items())
    return f"from {guess.source}: {', '.join(tensors)}"
