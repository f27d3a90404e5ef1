"""Tells the user, as a model is built, that it will never call the kernels.

transformers accepts a registered name for every model, and has no hook for such a check. So two
methods of `PreTrainedModel` are wrapped. They change nothing for a model with another name.
"""

import inspect
import sys
import warnings
from functools import cache, partial, wraps
from types import FrameType
from typing import Any, NoReturn

from transformers import PreTrainedModel

from .._errors import Unsupported

_REGISTRY = "ALL_ATTENTION_FUNCTIONS"


@cache
def check_models(name: str) -> None:
    """Checks every model that is built from now on with this `attn_implementation`."""
    choose, finish = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.post_init

    @wraps(choose)
    def get_correct_attn_implementation(model: Any, *args: Any, **kwargs: Any) -> Any:
        chosen = choose(model, *args, **kwargs)
        if chosen == name:
            _fill_class_tables(type(model), name)
        return chosen

    @wraps(finish)
    def post_init(model: Any) -> None:
        models = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
        named = [part for part in models if part.config._attn_implementation == name]
        if named and not _is_part_of_another(model):
            _check_layers(named, name)
        finish(model)

    PreTrainedModel.get_correct_attn_implementation = get_correct_attn_implementation
    PreTrainedModel.post_init = post_init


def _fill_class_tables(model: type, name: str) -> None:
    """Falcon and its like look their attention's class up by name, which would be a KeyError."""
    for base in model.__mro__:
        for label, table in _globals_of(base).items():
            if label.endswith("ATTENTION_CLASSES") and isinstance(table, dict):
                table[name] = partial(_refuse, model)


def _is_part_of_another(model: Any) -> bool:
    """A part does not know its owner, whose constructor is still running."""
    frame: FrameType | None = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__init__":
            owner = frame.f_locals.get("self")
            if isinstance(owner, PreTrainedModel) and owner is not model:
                return True
        frame = frame.f_back
    return False


def _check_layers(models: list[Any], name: str) -> None:
    """`models` are those of a model and its parts that have the name, outermost first."""
    idle = [model for model in models if not _calls_registry(model)]
    if len(idle) == len(models):
        _refuse(type(models[0]))
    names = {
        type(model).__name__
        for model in idle
        if any("Attention" in type(layer).__name__ for layer in model.modules())
    }
    if names:
        warnings.warn(
            f"{name} is not used in {', '.join(sorted(names))}, which has attention of its own. "
            "The rest of the model uses it.",
            stacklevel=2,
        )


def _calls_registry(model: Any) -> bool:
    classes = {base for layer in model.modules() for base in type(layer).__mro__}
    return any(_names_registry(each) for each in classes - set(PreTrainedModel.__mro__))


def _names_registry(layer: type) -> bool:
    """transformers' own layers name it in a method. Other code may do so in any function."""
    if not layer.__module__.startswith("transformers.") and _REGISTRY in _globals_of(layer):
        return True
    methods = [inspect.unwrap(each) for each in vars(layer).values() if inspect.isfunction(each)]
    return any(_REGISTRY in each.__code__.co_names for each in methods if inspect.isfunction(each))


def _globals_of(layer: type) -> dict[str, Any]:
    return getattr(sys.modules.get(layer.__module__), "__dict__", {})


def _refuse(model: Any, *args: Any, **kwargs: Any) -> NoReturn:
    flags = {"sdpa": model._supports_sdpa, "flash_attention_2": model._supports_flash_attn}
    ways = " or ".join(repr(way) for way, is_supported in flags.items() if is_supported)
    advice = (
        f"To reach the kernels, load it with attn_implementation={ways} under "
        "`python -m aot_attention run`."
        if ways
        else "Leave out attn_implementation."
    )
    raise Unsupported(
        f"{model.__name__} cannot use a registered attention function, because its layers do not "
        f"call transformers' AttentionInterface. {advice}"
    )
