"""The sweep of transformers' architectures, and what is said of models that cannot take part."""

import pytest
import transformers

from aot_attention import Unsupported
from aot_attention.transformers import _attention, register
from benchmarks import architectures

_SMALL = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 50}


@pytest.fixture(autouse=True)
def narrow_models(monkeypatch):
    monkeypatch.setattr(architectures, "HEADS", 2)


@pytest.mark.parametrize("name", ["bert", "gpt2", "t5", "gemma4_text", "deepseek_v32"])
def test_default_models_run_train_and_generate(device, name):
    """They have dropout, a head dim of 512, or an indexer that reads the mask."""
    result = architectures.check(name, device=device)
    assert not result.fault and "train" in result.errors


def test_the_sweep_notices_a_mask_that_is_lost(device, monkeypatch):
    read = _attention._read_mask
    monkeypatch.setattr(
        _attention, "_read_mask", lambda *args: read(*args).changed(window=(None, None))
    )
    assert architectures.check("starcoder2", device=device).fault == ""  # It has no window.
    assert architectures.check("mistral", device=device).fault.startswith("run: the error is")


@pytest.mark.parametrize(
    ("kind", "advice"),
    [
        ("falcon", "'sdpa' or 'flash_attention_2' under"),
        ("gpt_neo", "='flash_attention_2' under"),
        ("bloom", "Leave out"),
        ("mpnet", "Leave out"),
        ("deberta-v2", "Leave out"),
    ],
)
def test_a_model_that_would_never_call_the_kernels_is_refused(kind, advice):
    extra = {"attention_types": [[["global"], 1]], "num_layers": 1} if kind == "gpt_neo" else {}
    config = transformers.AutoConfig.for_model(kind, **_SMALL, **extra)
    with pytest.raises(Unsupported, match=f"Model cannot use a registered attention.*{advice}"):
        transformers.AutoModel.from_config(config, attn_implementation=register())
    transformers.AutoModel.from_config(config, attn_implementation="eager")


def test_a_part_that_keeps_its_own_attention_is_named():
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.MPNetConfig(**_SMALL), transformers.BertConfig(**_SMALL)
    )
    with pytest.warns(UserWarning, match="not used in MPNetModel, which has attention"):
        transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation=register())
