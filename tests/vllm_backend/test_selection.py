"""Users select the backend by name, and vLLM's own checks say what it declines."""

import pickle

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import _cached_get_attn_backend, get_attn_backend

import _aot_attention_vllm

from .runner import configure


@pytest.fixture
def select(tmp_path):
    def select(model="qwen3", head_size=128, dtype=torch.bfloat16, cache="auto", **needs):
        _cached_get_attn_backend.cache_clear()
        with set_current_vllm_config(configure(tmp_path, model)):
            return get_attn_backend(head_size, dtype, cache, **needs)

    return select


def test_the_command_line_takes_the_name(tmp_path):
    configure(tmp_path)
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    flags = ["--model", str(tmp_path), "--skip-tokenizer-init"]
    parsed = parser.parse_args([*flags, "--attention-backend", "AOT_ATTENTION"])
    config = EngineArgs.from_cli_args(parsed).create_engine_config()
    assert config.attention_config.backend is AttentionBackendEnum["AOT_ATTENTION"]


def test_a_process_that_has_loaded_no_plugin_can_unpickle_the_name():
    _aot_attention_vllm.register()
    pickled = pickle.dumps(AttentionBackendEnum["AOT_ATTENTION"])
    assert b"AttentionBackendEnum" not in pickled
    assert pickle.loads(pickled) is AttentionBackendEnum["AOT_ATTENTION"]


def test_one_name_serves_models_with_and_without_mla(select):
    builder = select().get_builder_cls()
    assert builder.get_cudagraph_support(None, None) is AttentionCGSupport.ALWAYS
    assert select("deepseek_v3", 576, use_mla=True).is_mla()


@pytest.mark.parametrize(
    ("needs", "reason"),
    [
        ({"head_size": 100}, "head_size not supported"),
        ({"head_size": 520}, "head_size not supported"),
        ({"dtype": torch.float32}, "dtype not supported"),
        ({"cache": "fp8_e5m2"}, "kv_cache_dtype not supported"),
        ({"cache": "fp8", "head_size": 72}, "multiple of 16"),
        ({"cache": "float16"}, "must have the model's dtype"),
        ({"use_mm_prefix": True}, "multimodal"),
        ({"cache": "float16", "use_mla": True}, "must have the model's dtype"),
        ({"use_sparse": True, "use_mla": True}, "sparse not supported"),
        ({"has_sliding_window": True, "use_mla": True}, "sliding window not supported"),
    ],
)
def test_what_it_declines(select, needs, reason):
    mla = {"model": "deepseek_v3", "head_size": 576} if "use_mla" in needs else {}
    with pytest.raises(ValueError, match=reason):
        select(**mla, **needs)


@pytest.mark.parametrize("capability", [(7, 5), (10, 0), (12, 0)])
def test_it_declines_other_gpus(select, monkeypatch, capability):
    gpu = staticmethod(lambda device_id=0: DeviceCapability(*capability))
    monkeypatch.setattr(type(current_platform), "get_device_capability", gpu)
    with pytest.raises(ValueError, match="compute capability not supported"):
        select()


def test_another_version_that_selects_it_is_told_which_it_supports(select, monkeypatch):
    monkeypatch.setattr(_aot_attention_vllm, "version", lambda name: "0.36.1")
    with pytest.raises(ValueError, match=r"supports vLLM 0\.35\.x, and this is vLLM 0\.36\.1"):
        select()
