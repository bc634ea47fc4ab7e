"""The conventions of transformers and PEFT. Neither is imported unless the model has come from it."""

from __future__ import annotations

import copy
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from pipecompile.errors import PipeCompileError

OLDEST_TRANSFORMERS = (5, 10)
"""It is an optional dependency, so an installer may never have seen this bound."""
Conversion = Callable[[Callable[[str], Tensor]], Mapping[str, Tensor]]
"""From a function that reads a key of the files, to tensors under the model's keys."""

_WRAPPERS = re.compile(r"(?<![^.])(base_layer|original_module|modules_to_save\.[^.]+|_orig_mod)\.")
_FLASH_HINTS = ("max_length_q", "max_length_k")
_LIBRARIES = frozenset({"torch", "transformers", "peft", "trl", "bitsandbytes"})
_PLAIN_LORA = ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B")


def is_pretrained(module: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def core_of(model: nn.Module) -> tuple[str, nn.Module]:
    """The module that published weights would belong to, and the prefix of its keys: what the model wraps."""
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        prefix = f"{name}." if name else ""
        if is_pretrained(module) and not prefix.startswith(tuple(found)):
            found[prefix] = module
    if not found and hasattr(model, "peft_config") and hasattr(model, "get_base_model"):
        base = model.get_base_model()  # type: ignore[operator]
        found = {f"{name}.": module for name, module in model.named_modules() if module is base}
    return found.popitem() if len(found) == 1 else ("", model)


def without_flash_hints(model: nn.Module, kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
    """Collators for packed rows add the longest document's length, as a number, and each value would need a trace.

    In transformers only flash attention reads it. So it is left out, unless the model has that, or modules of its own.
    """
    if not any(type(kwargs.get(name)) is int for name in _FLASH_HINTS):
        return kwargs
    modules = list(model.modules())
    kinds = {getattr(module.config, "_attn_implementation", None) for module in modules if is_pretrained(module)}
    libraries = {type(module).__module__.partition(".")[0] for module in modules}
    if kinds and kinds <= {"sdpa", "eager", "flex_attention"} and libraries <= _LIBRARIES:
        return {name: value for name, value in kwargs.items() if name not in _FLASH_HINTS}
    return kwargs


def document_bounds(kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
    """What those collators add for the documents' ends. It has no rows, and a length that changes with the batch."""
    given = {name: kwargs.get(name) for name in ("cu_seq_lens_k", "cu_seq_lens_q")}
    return {name: value for name, value in given.items() if isinstance(value, Tensor) and value.ndim == 1}


def unwrapped(key: str) -> str:
    """The key that a tensor had before PEFT or torch.compile wrapped its module."""
    return _WRAPPERS.sub("", key)


def _check_version() -> None:
    version = sys.modules["transformers"].__version__
    if tuple(int(part) for part in version.split(".")[:2]) < OLDEST_TRANSFORMERS:
        oldest = ".".join(map(str, OLDEST_TRANSFORMERS))
        raise PipeCompileError(
            f"reading and writing a transformers model's weights needs transformers {oldest} or newer, and this is "
            f'{version}. Run pip install "transformers>={oldest}".'
        )


def conversions(core: Any, keys: Collection[str], wanted: Mapping[str, Tensor]) -> Iterator[tuple[str, Conversion]]:
    """What `from_pretrained` would do with these keys, as conversions, each with the first key that it makes."""
    _check_version()
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    transforms = get_model_conversion_mapping(core)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    rename = partial(rename_source_key, base_model_prefix=core.base_model_prefix, meta_state_dict=dict(wanted))

    def convert(target: str, sources: list[tuple[str, str]], read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter: Any = copy.deepcopy(by_pattern[sources[0][1]])
        for key, pattern in sources:
            converter.add_tensor(target, key, pattern, partial(read, key))
        made = converter.convert(target, model=core, config=core.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}

    groups: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(keys, key=dot_natural_key):
        target, pattern = rename(key, renamings, converters)
        if target not in wanted and key in wanted:
            target, pattern = key, None
        if target in wanted and pattern is None:
            yield target, renaming(key, target)
        elif target in wanted and pattern is not None:
            groups.setdefault(target, []).append((key, pattern))
    yield from ((target, partial(convert, target, sources)) for target, sources in groups.items())


def renaming(key: str, target: str) -> Conversion:
    return lambda read: {target: read(key)}


def saved_keys(core: nn.Module, names: Mapping[str, str]) -> list[str]:
    """Of these keys, each with the name of its tensor, those that `from_pretrained` does not restore by a tie."""
    ties = getattr(core, "all_tied_weights_keys", {})
    implied = {key for key, source in ties.items() if source not in ties and names.get(key) == names.get(source)}
    implied.update(getattr(core, "_keys_to_ignore_on_save", None) or ())
    return [key for key in names if key not in implied]


def as_published(core: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The keys and the layout that `save_pretrained` would give a state dict: `conversions` in reverse."""
    _check_version()
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(core, state)


def save_configs(core: Any, folder: Path) -> None:
    from transformers.dynamic_module_utils import custom_object_save

    config = copy.deepcopy(core.config)
    config.dtype, config.architectures = core.dtype, [type(core).__name__]
    if getattr(core, "_auto_class", None) is not None:
        custom_object_save(core, folder, config=config)
    config.save_pretrained(folder)
    if core.can_generate():
        core.generation_config.save_pretrained(folder)


def is_never_saved(core: nn.Module, key: str) -> bool:
    return _is_listed(core, "_keys_to_ignore_on_load_missing", key) or _is_listed(core, "_keys_to_ignore_on_save", key)


def is_obsolete(core: nn.Module, key: str) -> bool:
    return _is_listed(core, "_keys_to_ignore_on_load_unexpected", key)


def should_be_tied(core: nn.Module, key: str) -> bool:
    ties = getattr(core, "all_tied_weights_keys", {})
    return key in (*ties, *ties.values())


def _is_listed(core: nn.Module, attribute: str, key: str) -> bool:
    return any(re.search(pattern, key) for pattern in getattr(core, attribute, None) or ())


def adapter_tensors(model: nn.Module) -> dict[int, bool]:
    """The ids of the tensors that PEFT has added, and for each whether `adapter_initializers` covers it."""
    is_plain = all(init in (True, "gaussian") for init in _lora_inits(model).values())
    found: dict[int, bool] = {}
    for layer in model.modules():
        if "base_layer" in dict(layer.named_children()):
            for name in getattr(layer, "adapter_layer_names", ()):
                part = getattr(layer, name)
                for tensor in (*part.parameters(), *part.buffers()):
                    found[id(tensor)] = is_plain and name in _PLAIN_LORA
    return found


def adapter_owner(model: nn.Module) -> nn.Module | None:
    """The module whose `save_pretrained` writes adapters, unless something outside it has tensors too."""
    adapted = (module for module in model.modules() if hasattr(module, "peft_config"))
    owner = next((module for module in adapted if hasattr(type(module), "save_pretrained")), None)
    if owner is None or not adapter_tensors(owner):
        return None
    inside = set(map(id, (*owner.parameters(), *owner.buffers())))
    return owner if inside.issuperset(map(id, (*model.parameters(), *model.buffers()))) else None


def saved_with_adapters(owner: Any) -> set[int]:
    """The ids of the adapters' tensors, and of the others that PEFT saves with them, such as a new head's."""
    from peft import get_peft_model_state_dict

    state = owner.state_dict(keep_vars=True)
    saved = (get_peft_model_state_dict(owner, dict(state), adapter) for adapter in owner.peft_config)
    return {*adapter_tensors(owner), *(id(tensor) for part in saved for tensor in part.values())}


def adapter_initializers(model: nn.Module) -> Iterator[tuple[nn.Module, Callable[[], object]]]:
    """The calls that initialize LoRA layers. PEFT moves new ones to their base's device, so on meta they are empty."""
    inits = {adapter: init for adapter, init in _lora_inits(model).items() if init in (True, "gaussian")}
    for layer in model.modules():
        if reset := getattr(type(layer), "reset_lora_parameters", None):
            yield from ((layer, partial(reset, layer, adapter, init)) for adapter, init in inits.items())


def _lora_inits(model: nn.Module) -> dict[str, object]:
    configs = (item for module in model.modules() for item in vars(module).get("peft_config", {}).items())
    return {adapter: getattr(config, "init_lora_weights", None) for adapter, config in configs}
