"""Small random models give the eager implementation's results, which run in float32."""

import copy
import itertools

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM
from transformers.masking_utils import create_causal_mask

from aot_attention import Unsupported
from aot_attention.transformers import register

from .tensors import needs_torch

_SIZES = {
    "vocab_size": 97,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "initializer_range": 0.08,  # large enough that a wrong mask shows
}
_DECODER = {**_SIZES, "num_key_value_heads": 2, "head_dim": 64, "eos_token_id": None}
_CONFIGS = {
    "llama": (AutoModelForCausalLM, _DECODER),
    "gemma2": (
        AutoModelForCausalLM,
        {
            **_DECODER,
            "sliding_window": 6,
            "attn_logit_softcapping": 1.0,
            "query_pre_attn_scalar": 24,
        },
    ),
    "gpt_oss": (
        AutoModelForCausalLM,
        {**_DECODER, "sliding_window": 6, "num_local_experts": 2, "num_experts_per_tok": 2},
    ),
    "llama4_text": (
        AutoModelForCausalLM,
        {**_DECODER, "attention_chunk_size": 8, "moe_layers": [], "intermediate_size_mlp": 96},
    ),
    "bert": (AutoModel, _SIZES),
    "modernbert": (AutoModel, {**_SIZES, "local_attention": 6}),
    "t5": (
        AutoModelForSeq2SeqLM,
        {"vocab_size": 97, "d_model": 64, "d_kv": 64, "d_ff": 64, "num_layers": 1, "num_heads": 2},
    ),
}
DECODERS = ["llama", "gemma2", "gpt_oss"]
LENGTH = 21


def models(kind, device):
    """Ours and the eager one. Only our attention rounds to 16 bits, so the two agree closely."""
    if kind == "t5":  # Older ones have an attention of their own.
        pytest.importorskip("transformers", minversion="5.17")
    auto, settings = _CONFIGS[kind]
    config = transformers.AutoConfig.for_model(kind, **settings)
    eager = auto.from_config(copy.deepcopy(config), attn_implementation="eager")
    ours = auto.from_config(config, attn_implementation=register())
    for name, parameter in eager.named_parameters():
        if name.endswith(("sinks", "relative_attention_bias.weight")):
            torch.nn.init.normal_(parameter, std=2.0)
    ours.load_state_dict(eager.state_dict())
    return ours.to(device).eval(), eager.to(device).eval()


@pytest.fixture
def float32_models(monkeypatch):
    """Lets a float32 model call the kernels in float16."""
    from aot_attention.transformers._attention import attend as in_float16

    def attend(module, query, key, value, *args, **kwargs):
        out, _ = in_float16(module, query.half(), key.half(), value.half(), *args, **kwargs)
        return out.float(), None

    monkeypatch.setattr("aot_attention.transformers._attend", attend)
    monkeypatch.setattr("aot_attention.transformers._attention.attend", attend)


def tokens(device, batch=3, length=LENGTH):
    return torch.randint(1, 97, (batch, length), device=device)


def padding(kind, device):
    positions, lengths = torch.arange(LENGTH), torch.tensor([[LENGTH], [13], [2]])
    masks = {
        "ones": positions < LENGTH + lengths,
        "left": positions >= LENGTH - lengths,
        "right": positions < lengths,
        "holes": positions % (lengths + 1) != 1,
    }
    return masks[kind].long().to(device) if kind else None


def assert_close(actual, expected, where=None, tolerance=4e-3):
    if where is not None:
        actual, expected = actual[where.bool()], expected[where.bool()]
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


@pytest.mark.parametrize("kind", [*DECODERS, "llama4_text", "bert", "modernbert"])
def test_every_kind_of_padding(device, float32_models, kind):
    ours, eager = models(kind, device)
    ids = tokens(device)
    for side in (None, "ones", "left", "right", "holes"):
        mask = padding(side, device)
        expected = eager(ids, attention_mask=mask)[0]
        for records_gradients in (False, True):  # which rules out the cache kernels
            with torch.set_grad_enabled(records_gradients):
                assert_close(ours(ids, attention_mask=mask)[0], expected, mask)


@pytest.mark.parametrize(
    ("kind", "cache"),  # transformers itself cannot generate with chunks and a static cache.
    [*itertools.product(DECODERS, ["dynamic", "static"]), ("llama4_text", "dynamic")],
)
def test_generate(device, float32_models, kind, cache):
    ours, eager = models(kind, device)
    options = {
        "max_new_tokens": 5,
        "do_sample": False,
        "cache_implementation": cache,
        "disable_compile": True,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    # The short prompts outgrow the window while they decode.
    for side, length in [("left", LENGTH), ("holes", LENGTH), ("ones", 3), ("left", 4)]:
        ids, mask = tokens(device, length=length), padding(side, device)[:, -length:]
        expected = eager.generate(ids, attention_mask=mask, **options)
        follow = {
            "prefix_allowed_tokens_fn": lambda row, so_far, e=expected: [e[0][row, len(so_far)]]
        }
        actual = ours.generate(ids, attention_mask=mask, **options, **follow)
        assert_close(torch.stack(actual.logits), torch.stack(expected.logits))


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize("is_static", [False, True])
def test_a_prompt_in_two_chunks(device, float32_models, side, is_static):
    ours, eager = models("gemma2", device)
    ids, mask = tokens(device), padding(side, device)
    cache = transformers.DynamicCache(config=ours.config)
    if is_static:
        cache = transformers.StaticCache(ours.config, max_cache_len=40)
    with torch.no_grad():
        chunks = [
            ours(ids[:, start:end], mask if mask is None else mask[:, :end], past_key_values=cache)[
                0
            ]
            for start, end in [(0, 4), (4, LENGTH)]
        ]
        assert_close(torch.cat(chunks, 1), eager(ids, mask)[0], mask)


def packed(lengths, device):
    positions = [torch.cat([torch.arange(n) for n in row]) for row in lengths]
    return torch.stack(positions).to(device)


@pytest.mark.parametrize("kind", DECODERS)
def test_packed_sequences_do_not_see_one_another(device, float32_models, kind):
    ours, eager = models(kind, device)
    ids, positions = tokens(device, 2), packed([(9, 1, 11), (14, 7)], device)
    offsets = torch.tensor([0, 9, 10, 21, 35, 42], device=device)
    static = transformers.StaticCache(ours.config, max_cache_len=30)
    alone = [eager(sequence[None])[0] for sequence in ids.flatten().split(offsets.diff().tolist())]
    expected = torch.cat(alone, 1).view(2, LENGTH, -1)
    with torch.no_grad():
        for options in (
            {"use_cache": False},
            {"use_cache": True},
            {"past_key_values": static},
            {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "attention_mask": ids > 0},
        ):
            assert_close(ours(ids, position_ids=positions, **options)[0], expected)


@pytest.mark.parametrize("use_cache", [True, False])
def test_repeated_positions_give_the_eager_result(device, float32_models, use_cache):
    ours, eager = models("llama", device)
    rows = [[0, 0, 0, 0, 1, 2, 3], [1, 1, 1, 0, 1, 2, 3], [0] * 7, [0, 0, 1, 1, 2, 2, 3]]
    inputs = {"position_ids": torch.tensor(rows, device=device), "use_cache": use_cache}
    ids = tokens(device, 4, 7)
    with torch.no_grad():
        assert_close(ours(ids, **inputs)[0], eager(ids, **inputs)[0])


def test_a_packed_row_may_start_with_one_token_or_end_in_padding(device, float32_models):
    ours, eager = models("llama", device)
    rows = [[5, 0, 1, 2, 3, 4, 5], [0, 0, 1, 2, 0, 1, 2], [0, 1, 2, 0, 1, 1, 1]]
    ids, positions = tokens(device, 3, 7), torch.tensor(rows, device=device)
    pieces = (tensor.flatten().split([1, 6, 1, 3, 3, 3, 4]) for tensor in (ids, positions))
    with torch.no_grad():
        alone = [eager(i[None], position_ids=p[None])[0] for i, p in zip(*pieces, strict=True)]
        assert_close(ours(ids, position_ids=positions)[0], torch.cat(alone, 1).view(3, 7, -1))


def test_position_bias_and_cross_attention(device, float32_models):
    ours, eager = models("t5", device)
    inputs = {"input_ids": tokens(device), "decoder_input_ids": tokens(device, length=9)}
    for side in (None, "left", "right"):
        mask = padding(side, device)
        assert_close(
            ours(**inputs, attention_mask=mask)[0], eager(**inputs, attention_mask=mask)[0]
        )


@pytest.mark.parametrize("side", [None, "left", "right", "holes"])
@pytest.mark.parametrize("are_spans", [True, False])
def test_blocks_of_image_tokens(device, float32_models, are_spans, side):
    """Spans are key ranges. Blocks whose tokens are scattered need a bias."""
    pytest.importorskip("transformers", minversion="5.17")  # for block_sequence_ids
    ours, eager = models("llama", device)
    ids, given, places = tokens(device), padding(side, device), torch.arange(LENGTH, device=device)
    groups = (places // 5 - 1 if are_spans else places % 5 - 1).expand(3, -1)
    masks = [
        create_causal_mask(
            m.config, m.model.embed_tokens(ids), given, None, block_sequence_ids=groups
        )
        for m in (ours, eager)
    ]
    assert (masks[0].description.ranges is not None) == are_spans
    for mask in masks:  # The second is an ordinary tensor.
        assert_close(ours(ids, mask)[0], eager(ids, masks[1])[0], given)


def test_a_mask_reads_as_the_eager_one_and_writes_to_it_count(device, float32_models):
    ours, eager = models("llama", device)
    ids, given = tokens(device), padding("right", device)
    with torch.inference_mode():
        mask, expected = (
            create_causal_mask(m.config, m.model.embed_tokens(ids), given, past_key_values=None)
            for m in (ours, eager)
        )
        moved = mask.detach().to(device, torch.float16).contiguous()
        assert isinstance(mask, torch.Tensor) and mask.shape == expected.shape
        assert mask.filled is None and moved.filled is None and moved.dtype == torch.float16
        assert (moved == 0).equal(expected == 0) and mask.mT.equal(expected.mT)
        assert torch.cat([mask, 1 + mask]).equal(torch.cat([expected, 1 + expected]))
        for each in (mask, expected):
            each[:, 0, 3:, 1].fill_(torch.finfo(each.dtype).min)
        assert_close(ours(ids, mask)[0], eager(ids, expected)[0], given)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.untyped_storage().nbytes() // result.itemsize)
        return result


@pytest.mark.parametrize("kind", ["gemma2", "llama4_text", "bert"])
def test_padding_and_packing_build_no_square_mask(device, monkeypatch, kind):
    monkeypatch.setattr("aot_attention.transformers._pattern._SLAB", 400 * 90)
    ours, length = models(kind, device)[0].bfloat16(), 400
    ids = tokens(device, 1, length)
    calls = [
        {"attention_mask": torch.arange(length, device=device)[None] % n > 6} for n in (50, 999)
    ] + [{"position_ids": packed([(100, 300)], device), "use_cache": False}]
    with torch.no_grad(), LargestTensor() as largest:
        for options in calls:
            ours(ids, **options)
    assert 0 < largest.elements < length**2


@pytest.mark.parametrize("kind", ["llama", "gemma2", "llama4_text", "modernbert"])
@needs_torch("2.5")  # 2.4 cannot trace transformers' own decorators.
def test_a_compiled_model_is_one_graph(device, kind):
    ours, eager = models(kind, device)
    compiled = torch.compile(ours.half(), fullgraph=True, backend="eager")
    ids, mask = tokens(device), padding("left", device)
    with torch.no_grad():
        assert_close(compiled(ids, mask)[0], eager(ids, mask)[0], mask, 2e-2)
        options = {}
        if kind != "modernbert":
            options = {"position_ids": packed([(9, 12)], device), "use_cache": False}
        expected = eager(ids, **options)[0]
        assert_close(compiled(ids, **options)[0], expected, None, 2e-2)
        if kind == "llama":
            assert_close(compiled(ids, **options | {"use_cache": True})[0], expected, None, 2e-2)


@needs_torch("2.5")  # 2.4 cannot trace transformers' own decorators.
def test_a_compiled_window_is_no_bias_and_leaves_no_square_mask(device):
    from torch._dynamo.backends.common import aot_autograd

    ours, shapes = models("gemma2", device)[0].half(), []

    def record(graph, inputs):
        shapes.extend(getattr(node.meta.get("val"), "shape", ()) for node in graph.graph.nodes)
        return graph

    with torch.no_grad():
        torch.compile(ours, fullgraph=True, backend=aot_autograd(fw_compiler=record))(
            tokens(device)
        )
    assert shapes and not any(shape[-2:] == (LENGTH, LENGTH) for shape in shapes)


@needs_torch("2.5")  # 2.4 cannot trace transformers' own decorators.
def test_generate_with_compiled_steps(device):
    ours = models("llama", device)[0].half()
    ids, mask = tokens(device), padding("left", device)
    settings = {"backend": "eager", "mode": None} if device == "cpu" else {}
    config = transformers.CompileConfig(fullgraph=True, **settings)
    config._compile_all_devices = True
    options = {"attention_mask": mask, "max_new_tokens": 5, "cache_implementation": "static"}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    expected = ours.generate(ids, disable_compile=True, **options)
    options["prefix_allowed_tokens_fn"] = lambda row, so_far: [expected[0][row, len(so_far)]]
    with torch._dynamo.config.patch(error_on_recompile=True):
        actual = ours.generate(ids, compile_config=config, **options)
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits), None, 2e-2)


@pytest.mark.parametrize("kind", ["gpt_oss", "t5"])
def test_gradients_with_checkpointing(device, float32_models, kind):
    pair, ids, mask = models(kind, device), tokens(device), padding("right", device)
    pair[0].gradient_checkpointing_enable()
    for model in pair:
        for module in model.modules():  # training mode without dropout
            module.training = isinstance(module, transformers.GradientCheckpointingLayer)
        model.config.decoder_start_token_id = 0
        labels = ids.masked_fill(mask == 0, -100)
        (model(ids, mask, labels=labels, use_cache=False).loss * 100).backward()
    for ours, eager in zip(*(model.parameters() for model in pair), strict=True):
        assert_close(ours.grad, eager.grad, tolerance=1e-2)


def test_float32_runs_as_it_is_and_under_autocast(device):
    ours, eager = models("llama", device)
    ids, mask = tokens(device), padding("left", device)
    expected = eager(ids, mask)[0]
    with torch.no_grad():
        assert_close(ours(ids, mask)[0], expected, mask, 2e-5)
    with torch.autocast(device, torch.float16):
        assert_close(ours(ids, mask)[0], expected, mask, 2e-2)
    with pytest.raises(Unsupported, match="output_attentions"):
        ours(ids, output_attentions=True)


def test_dropout_is_applied_in_training_and_repeated_by_checkpointing(device, float32_models):
    ours, ids = models("bert", device)[0], tokens(device)
    without = ours(ids)[0]
    for module in ours.modules():  # Only the attention drops anything.
        module.training = not isinstance(module, torch.nn.Dropout)

    def results():
        torch.manual_seed(1)
        ours.zero_grad()
        out = ours(ids)[0]
        (out * without.detach().flip(0)).sum().backward()
        return out, ours.embeddings.word_embeddings.weight.grad

    out, gradient = results()
    assert (out - without).abs().max() > 0.05
    ours.gradient_checkpointing_enable()
    assert_close(results()[1], gradient)


@pytest.mark.parametrize("counts_padding", [False, True])
@pytest.mark.parametrize("side", ["left", "right"])
def test_packing_with_padding(device, float32_models, side, counts_padding):
    ours, eager = models("gemma2", device)
    lengths, ids, mask = [9, 12, 4, 9, 2], tokens(device), padding(side, device)
    is_token, positions = mask.bool(), torch.zeros_like(ids)
    positions[is_token] = packed([lengths], device)[0]
    offsets = [0, 9, 21, 25, 34, 36]
    if counts_padding:
        offsets = [0, 9, 21, 25, 42, 63] if side == "right" else [0, 9, 21, 33, 42, 63]
    offsets = torch.tensor(offsets, device=device)
    with torch.no_grad():
        alone = [eager(sequence[None])[0][0] for sequence in ids[is_token].split(lengths)]
        actual = ours(ids, mask, positions, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)[0]
    assert_close(actual[is_token], torch.cat(alone))


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_generate_batch(device, float32_models, monkeypatch, kind):
    """Prompts are cut into chunks, and outgrow the window."""
    if is_oldest := transformers.__version__.startswith("5.4."):  # Its metrics always fail.
        monkeypatch.setattr("transformers.utils.metrics._has_opentelemetry", False)
    ours, eager = models(kind, device)
    prompts = [tokens(device, 1, length) for length in (19, 3, 11)]
    settings = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(
        num_blocks=16, block_size=16, max_batch_tokens=16
    )
    results = ours.generate_batch(
        [prompt[0].tolist() for prompt in prompts], settings, batching, progress_bar=False
    )
    for prompt, result in zip(prompts, results.values(), strict=True):
        ids = torch.tensor([prompt[0].tolist() + result.generated_tokens], device=device)
        logits = eager(ids)[0][0, -6:-1]
        assert len(result.generated_tokens) == 5
        assert_close(logits.gather(1, ids[0, -5:, None])[:, 0], logits.amax(1))
    assert ours.config._attn_implementation == ("paged|" if is_oldest else "") + register()
