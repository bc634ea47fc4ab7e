"""The running side of a pipeline, which the Pipeline and its optimizers share. The last of them to go closes it."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from torch import nn

from pipecompile.compiler.executable import Executable
from pipecompile.compiler.precision import Precision
from pipecompile.driver.commands import CommandQueue
from pipecompile.driver.gradients import Gradients
from pipecompile.driver.guards import OptimizerGuard, StaleModelGuard
from pipecompile.driver.records import ShardRecord
from pipecompile.driver.runner import Runner
from pipecompile.driver.watching import unwatched
from pipecompile.driver.weights import Weights
from pipecompile.errors import PipeCompileError
from pipecompile.launch.cluster import Arguments, Cluster
from pipecompile.launch.interrupts import uninterrupted
from pipecompile.runtime.checkpoint_files import OpenFile
from pipecompile.runtime.deferred import DeferredTensor
from pipecompile.runtime.rank import Rank


class ModelKeeper(Protocol):
    """Minds how the model's own tensors relate to the ranks': they are a copy that goes stale, or they are handles."""

    def before_use(self, insist: bool) -> None:
        """Take over what the script has done to the model. Unless it may `insist`, a conflict does not raise."""

    def after_change(self) -> None:
        """The ranks have new values."""

    def close(self) -> None:
        """The ranks are about to end."""


class Session:
    def __init__(
        self,
        model: nn.Module,
        cluster: Cluster,
        deferred_tensors: Mapping[str, DeferredTensor | str],
        precision: Precision,
    ) -> None:
        self.model, self.cluster, self.precision = model, cluster, precision
        self.commands = CommandQueue(cluster)
        """Every command goes through this and never straight to `cluster`, which would overtake deferred ones."""
        self.latest: Executable | None = None
        """Of the latest step, or of the first batch before any step."""
        self.weights = Weights(model, self.commands, deferred_tensors)
        self.gradients = Gradients(self.weights, self.commands, precision)
        self.runner = Runner(self.weights, self.gradients, self.commands)
        self._finalizer = finalizer = weakref.finalize(self, cluster.close)
        self.keeper: ModelKeeper = StaleModelGuard(model, self.weights, self.gradients, lambda: finalizer.alive)
        self.optimizer_guard = OptimizerGuard(model, self.gradients)
        self.open_files: list[OpenFile] = []
        """Of checkpoints that have been loaded and not yet read."""
        self.companions: list[Session] = []
        """Of other models on the same ranks."""
        self.before_close: list[Callable[[], None]] = []
        self.generating = threading.RLock()
        """Makes threads that generate at once, as a server's do, take turns."""
        self.has_started_optimizer = False
        self._optimizer_keys = itertools.count()
        self._optimizers: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()

    @unwatched()
    def close(self) -> None:
        try:
            self.keeper.close()
            while self.before_close:
                self.before_close.pop()()
            for companion in self.companions:
                companion.close()
        finally:
            self._finalizer()
            self.open_files = []
            self.optimizer_guard.close()

    def check_open(self) -> None:
        if not self._finalizer.alive:
            raise PipeCompileError("the pipeline is closed; compile a new one")

    @uninterrupted()
    @unwatched()
    def begin(self, insist: bool = True) -> None:
        """Before any work that uses the weights."""
        self.check_open()
        self.keeper.before_use(insist)

    def spread(self, shards: Sequence[ShardRecord]) -> None:
        """Bring the copies of shards up to date that have changed on their owners, although they may be frozen."""
        if route := self.weights.broadcast_from({shard: shard.owner for shard in shards}):
            self.runner.connections.open_to_copies(shards)
            self.commands.call(Rank.broadcast, lambda rank: (route,))

    @property
    def optimizers(self) -> list[Any]:
        return list(self._optimizers.values())

    def new_optimizer_key(self, optimizer: object) -> int:
        key = next(self._optimizer_keys)
        self._optimizers[key] = optimizer
        return key

    def start_optimizer(self, arguments: Arguments) -> None:
        """The ranks also free the state of optimizers that the script has dropped."""
        alive = self.cluster.from_first(lambda: list(self._optimizers))
        self.has_started_optimizer = True
        self.commands.defer(Rank.keep_optimizers, alive)
        self.commands.call(Rank.start_optimizer, arguments)
