"""The classes behind vLLM's AOT_ATTENTION backend. `_aot_attention_vllm` registers the name."""

from vllm.config import get_current_vllm_config_or_none

from .attention import AotAttentionBackend
from .backend import Backend


def backend_for_current_model() -> type[Backend]:
    """vLLM has one class for a name, and a class is either for MLA or not."""
    model = getattr(get_current_vllm_config_or_none(), "model_config", None)
    if model is None or not model.use_mla:
        return AotAttentionBackend
    from .mla import AotMLABackend  # which registers a prefill backend too

    return AotMLABackend
