"""vLLM's MLA layer, on the backend, gives attention to the keys and values that it expands to."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from vllm.distributed import parallel_state
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.linear import ColumnParallelLinear

from adapters.tensors import close, random, to_numpy
from aot_attention import reference

from .runner import REQUESTS

HEADS, SCALE = 2, 0.12
# vLLM puts short queries first. Over 128 tokens are expanded, with and without earlier ones.
STEPS = [{1: 5, 0: 130}, {1: 1, 2: 20, 0: 140}, {0: 3, 1: 3, 2: 3}, {0: 1, 1: 1, 2: 1}]
hopper = pytest.mark.parametrize("arch", ["sm_90"], indirect=True)


def layer(latent=512, rope=64, **named):
    with mock.patch.object(parallel_state, "_TP", mock.Mock(rank_in_group=0, world_size=1)):
        expand = ColumnParallelLinear(latent, HEADS * 256, bias=False)
    weights = torch.randn(expand.weight.shape, generator=torch.manual_seed(1), device="cpu")
    expand.weight.copy_(weights / latent**0.5)
    return MLAAttention(HEADS, SCALE, 128, rope, 128, None, latent, expand, **named)


def sequences(device, latent=512, rope=64):
    shapes = (HEADS, 128 + rope), (latent,), (1, rope)
    return [random(device, REQUESTS, 280, *shape) for shape in shapes]


def serve(engine, steps, inputs, spare_tokens=0):
    return engine.serve(steps, *inputs, spare_tokens=spare_tokens, shape=HEADS * 128)


def expected(engine, request, length, q, latent, rope):
    q, latent, rope = (x[request, None, :length].float() for x in (q, latent, rope))
    k, v = (latent @ engine.layer.kv_b_proj.weight.float().T).unflatten(2, (HEADS, 256)).chunk(2, 3)
    k = torch.cat([k, rope.expand(-1, -1, HEADS, -1)], 3)
    out, lse = reference.attention(
        *map(to_numpy, (q, k, v)), scale=SCALE, causal=True, return_lse=True
    )
    return torch.tensor(out[0]).flatten(1), lse[0].T


def check(engine, outputs, inputs):
    for request, out in enumerate(outputs):
        close(out.cpu(), expected(engine, request, len(out), *inputs)[0], 3e-2)


def test_mixed_batches(runner, device):
    engine, inputs = runner(layer, model="deepseek_v3"), sequences(device)
    assert engine.layer.prefill_backend.get_name() == "AOT_ATTENTION"
    check(engine, serve(engine, STEPS, inputs), inputs)


@hopper
def test_decodes_padded_for_a_graph(runner, device):
    engine, inputs = runner(layer, model="deepseek_v3"), sequences(device)
    steps = [{0: 20, 1: 3}, {0: 1, 1: 1}, {0: 2, 1: 2}]
    check(engine, serve(engine, steps, inputs, spare_tokens=2), inputs)


@hopper
@pytest.mark.parametrize("widths", [(256, 64), (512, 0)])
def test_other_widths(runner, device, widths):
    engine, inputs = (
        runner(partial(layer, *widths), model="deepseek_v3"),
        sequences(device, *widths),
    )
    check(engine, serve(engine, [{0: 130}, {0: 2}, {0: 1}], inputs), inputs)


@hopper
def test_an_fp8_cache(runner, device):
    engine, inputs = runner(layer, model="deepseek_v3", kv_cache_dtype="fp8"), sequences(device)
    engine.layer._k_scale_float = engine.layer._k_scale.fill_(0.25).item()
    for x in inputs[1:]:  # vLLM gives a prompt its own latents unrounded
        x.copy_((x * 4).to(torch.float8_e4m3fn).float() / 4)
    check(engine, serve(engine, STEPS, inputs), inputs)


@hopper
@pytest.mark.parametrize("count", [1, 3])
def test_the_lse_is_what_context_parallelism_merges(runner, device, count):
    engine, inputs, results = runner(layer, model="deepseek_v3"), sequences(device), []
    attend = engine.layer.impl.forward_mqa
    engine.layer.impl.forward_mqa = lambda *given: results.append(attend(*given)) or results[-1]
    serve(engine, [{0: 20, 1: 20}, {0: count, 1: count}], inputs)
    lses = [expected(engine, request, 20 + count, *inputs)[1][20:] for request in (0, 1)]
    close(results[-1][1].cpu(), torch.tensor(np.concatenate(lses)), 1e-2)


@hopper
def test_batch_invariant_mode_gives_a_token_the_same_bits(runner, device, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    # vLLM's own products are invariant only on a GPU, so these stand for their results.
    q, inputs = random(device, REQUESTS, 140, HEADS, 576), sequences(device)

    def latent_outputs(steps):
        engine, outputs = runner(layer, model="deepseek_v3"), []
        attend = engine.layer.impl.forward_mqa
        for counts in steps:

            def spy(_, *rest, rows=engine.take(q, counts, 0), own=counts[0]):  # noqa: B008
                out, lse = attend(rows, *rest)
                outputs.append(out[:own])
                return out, lse

            engine.layer.impl.forward_mqa = spy
            serve(engine, [counts], inputs)
        return torch.cat(outputs)

    crowded = latent_outputs([{0: 70, 1: 5}, {0: 62, 1: 1}, {0: 1, 1: 1}])
    assert torch.equal(crowded, latent_outputs([{0: 133}]))
