"""The entry point that names the AOT_ATTENTION backend to vLLM. See docs/vllm.md.

vLLM loads every installed plugin in each of its processes. This one stands outside `aot_attention`,
so that nothing of the library is imported until the backend is selected.
"""

import logging
from importlib.metadata import version
from typing import Any

NAME = "AOT_ATTENTION"
SUPPORTED = "0.35"


def register() -> None:
    """Adds the backend's name. It raises nothing, since that would stop every vLLM."""
    try:
        _member()
    except Exception as error:
        logging.getLogger(f"vllm.plugins.{__name__}").warning(
            "%s supports vLLM %s.x, and is not available in this one: %r", NAME, SUPPORTED, error
        )


def _member() -> Any:
    """The backend's member of vLLM's enumeration, which is added if it is missing."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if NAME not in AttentionBackendEnum.__members__:
        register_backend(NAME, f"{__name__}.Backend")
        # A spawned engine unpickles its config, and this member in it, before it loads plugins.
        AttentionBackendEnum[NAME].__reduce_ex__ = lambda protocol: (_member, ())
    return AttentionBackendEnum[NAME]


def __getattr__(name: str) -> Any:
    """vLLM reads `Backend` when a layer is built. One name serves models with and without MLA."""
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not (found := version("vllm")).startswith(f"{SUPPORTED}."):
        raise ImportError(f"{NAME} supports vLLM {SUPPORTED}.x, and this is vLLM {found}")
    from aot_attention._vllm import backend_for_current_model

    return backend_for_current_model()
