"""Match the tensors in the files with the model's, and check that each one fits."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from pipecompile.compat import hugging_face, tracing
from pipecompile.errors import CheckpointError
from pipecompile.loading.files import Header
from pipecompile.loading.recording import DeferredRecorder
from pipecompile.runtime.deferred import DeferredTensor

logger = logging.getLogger("pipecompile")


class Matching:
    """The model's tensors, by the keys that they have in the files.

    A *key* names a tensor in a state dict or a file. A tied tensor has several, and an unsaved buffer has none.
    """

    def __init__(self, model: nn.Module, headers: Mapping[str, Header]) -> None:
        self._headers = headers
        self._unread = set(headers)
        with tracing.compiling():  # or an earlier pipeline would warn that the model is being saved
            state = {key: value for key, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
        self.saved = {id(tensor) for tensor in (*state.values(), *model.parameters())}
        """The ids of the tensors that a file of the whole model would hold."""
        prefix, self.core = hugging_face.core_of(model)
        if prefix and any(key.startswith(prefix) and key in state for key in headers):
            prefix, self.core = "", model  # the files are the wrapper's own
        self._tensors: dict[str, list[Tensor]] = {}
        self.keys: dict[int, str] = {}
        """By a tensor's id, its first key in the files' terms."""
        for key, tensor in state.items():
            if not key.startswith(prefix):
                continue
            if prefix or key not in headers:
                key = hugging_face.unwrapped(key.removeprefix(prefix))
            self._tensors.setdefault(key, []).append(tensor)
            self.keys.setdefault(id(tensor), key)

    def deferred_tensors(self, replaceable: Iterable[Tensor]) -> dict[int, DeferredTensor]:
        """By id, for the tensors that the files hold. One that is `replaceable` is left out if its shape differs."""
        recorder, optional = DeferredRecorder(seed=0), set(map(id, replaceable))
        found: dict[int, list[Tensor]] = {}
        conversions = list(self._conversions())
        with recorder.recording():
            for key, value in self._convert(recorder, conversions):
                for tensor in self._tensors.get(key, ()):
                    if value.shape == tensor.shape:
                        fitted = value if value.stride() == tensor.stride() else recorder.blank(tensor).copy_(value)
                        found.setdefault(id(tensor), []).append(fitted.to(tensor.dtype))
                    elif id(tensor) in optional:
                        logger.warning("pipecompile: %s has another shape in the files, and keeps its own values", key)
                    else:
                        raise CheckpointError(
                            f"{key} has the shape {list(tensor.shape)} in the model, but {list(value.shape)} in the "
                            "files. Build the model from the configuration that they were saved with. To start that "
                            "module afresh, build it on the CPU and the rest on the meta device."
                        )
            return {key: deferred for key, values in found.items() if (deferred := recorder.deferred(*values))}

    def unused_keys(self) -> list[str]:
        return sorted(key for key in self._unread if not hugging_face.is_obsolete(self.core, key))

    def _conversions(self) -> Iterable[tuple[str, hugging_face.Conversion]]:
        if hugging_face.is_pretrained(self.core):
            wanted = {key: tensors[0] for key, tensors in self._tensors.items()}
            return hugging_face.conversions(self.core, self._headers, wanted)
        targets = {key: key if key in self._tensors else hugging_face.unwrapped(key) for key in self._headers}
        return [
            (target, hugging_face.renaming(key, target)) for key, target in targets.items() if target in self._tensors
        ]

    def _convert(
        self, recorder: DeferredRecorder, conversions: Iterable[tuple[str, hugging_face.Conversion]]
    ) -> Iterator[tuple[str, Tensor]]:
        for target, conversion in conversions:
            try:
                converted = conversion(partial(self._read, recorder, self._tensors[target][0].dtype))
            except (RuntimeError, ValueError, LookupError, AttributeError) as error:
                raise CheckpointError(
                    f"{target} cannot be put together from its parts in the files: one is missing or has another "
                    f"shape ({error}). Build the model from the configuration that they were saved with."
                ) from error
            yield from converted.items()

    def _read(self, recorder: DeferredRecorder, dtype: torch.dtype, key: str) -> Tensor:
        header = self._headers[key]
        self._unread.discard(key)
        if header.dtype != dtype and dtype_family(header.dtype) != dtype_family(dtype):
            raise CheckpointError(
                f"{key} is {header.dtype} in the files and {dtype} in the model, and a cast would change its meaning. "
                "Use weights that are not quantized, or give the model's tensor that dtype."
            )
        return recorder.read(header.stored, header.shape, header.dtype).to(dtype)


def dtype_family(dtype: torch.dtype) -> str:
    """A cast within a family keeps a tensor's meaning. Eight-bit floats come with scales, so each is its own."""
    if dtype.is_floating_point:
        return "float" if dtype.itemsize > 1 else str(dtype)
    return "complex" if dtype.is_complex else "integer"
