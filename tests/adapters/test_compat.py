"""The other libraries' signatures, conventions and return values."""

import inspect
from functools import partial

import numpy as np
import pytest
import torch

from aot_attention import InvalidArgument, Unsupported, reference
from aot_attention.compat import flash_attn, flash_attn_3, flash_mla

from .tensors import close, random, to_numpy

_TAIL_2 = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
    "alibi_slopes=None, deterministic=False, return_attn_probs=False"
)
_DESCALES = "q_descale=None, k_descale=None, v_descale=None"
_TAIL_3 = (
    f"softmax_scale=None, causal=False, qv=None, {_DESCALES}, window_size=(-1, -1), "
    "attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False, "
    "sm_margin=0, return_attn_probs=False"
)
_PACKING = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
_OPTIONAL_PACKING = "cu_seqlens_q, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None"
_CACHE = (
    "rotary_cos=None, rotary_sin=None, cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None"
)
SIGNATURES = {
    flash_attn.flash_attn_func: f"q, k, v, {_TAIL_2}",
    flash_attn.flash_attn_qkvpacked_func: f"qkv, {_TAIL_2}",
    flash_attn.flash_attn_kvpacked_func: f"q, kv, {_TAIL_2}",
    flash_attn.flash_attn_varlen_func: (
        f"q, k, v, {_OPTIONAL_PACKING}, {_TAIL_2}, block_table=None"
    ),
    flash_attn.flash_attn_varlen_qkvpacked_func: f"qkv, cu_seqlens, max_seqlen, {_TAIL_2}",
    flash_attn.flash_attn_varlen_kvpacked_func: f"q, kv, {_PACKING}, {_TAIL_2}",
    flash_attn.flash_attn_with_kvcache: (
        f"q, k_cache, v_cache, k=None, v=None, {_CACHE}, block_table=None, softmax_scale=None, "
        "causal=False, window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, "
        "alibi_slopes=None, num_splits=0, return_softmax_lse=False"
    ),
    flash_attn_3.flash_attn_func: f"q, k, v, {_TAIL_3}",
    flash_attn_3.flash_attn_varlen_func: (
        f"q, k, v, {_OPTIONAL_PACKING}, seqused_q=None, seqused_k=None, {_TAIL_3}"
    ),
    flash_attn_3.flash_attn_with_kvcache: (
        f"q, k_cache, v_cache, k=None, v=None, qv=None, {_CACHE}, page_table=None, "
        "cu_seqlens_q=None, cu_seqlens_k_new=None, max_seqlen_q=None, rotary_seqlens=None, "
        f"{_DESCALES}, softmax_scale=None, causal=False, window_size=(-1, -1), attention_chunk=0, "
        "softcap=0.0, rotary_interleaved=True, scheduler_metadata=None, num_splits=0, "
        "pack_gqa=None, sm_margin=0, return_softmax_lse=False"
    ),
    flash_mla.flash_mla_with_kvcache: (
        "q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, "
        "num_splits=None, softmax_scale=None, causal=False, is_fp8_kvcache=False, indices=None, "
        "attn_sink=None, extra_k_cache=None, extra_indices_in_kvcache=None, topk_length=None, "
        "extra_topk_length=None"
    ),
}


def ints(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def expect(function, *args, **kwargs):
    """The reference's results, for tensors."""

    def host(value):
        return to_numpy(value) if isinstance(value, torch.Tensor) else value

    results = getattr(reference, function)(
        *map(host, args), **{k: host(v) for k, v in kwargs.items()}
    )
    if isinstance(results, tuple):
        return [torch.tensor(np.float32(result), device=args[0].device) for result in results]
    return torch.tensor(np.float32(results), device=args[0].device)


def all_close(actual, expected, tolerance=2e-2):
    for pair in zip(actual, expected, strict=True):
        close(*pair, tolerance)


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda f: f"{f.__module__[21:]}.{f.__name__}")
def test_signature(function):
    """The forks' keywords come after the original's parameters, and have their own tests."""
    parameters = inspect.signature(function).parameters.values()
    parameters = [each for each in parameters if each.kind != each.KEYWORD_ONLY]
    bare = [str(parameter.replace(annotation=parameter.empty)) for parameter in parameters]
    assert ", ".join(bare) == SIGNATURES[function]


def test_version_2_gives_an_empty_row_positive_infinity_and_version_3_negative(device):
    q, kv = random(device, 2, 12, 4, 64), random(device, 2, 9, 2, 2, 64)
    k, v = kv.unbind(2)
    slopes = torch.rand(4, device=device)
    ours = {"scale": 0.2, "window": (3, 1), "softcap": 5.0, "return_lse": True}
    out, lse = expect("attention", q, k, v, alibi_slopes=slopes, **ours)
    assert lse.isneginf().any()
    tail = (0.0, 0.2, False, (3, 1), 5.0, slopes, False, True)
    for results in (
        flash_attn.flash_attn_func(q, k, v, *tail),
        flash_attn.flash_attn_kvpacked_func(q, kv, *tail),
    ):
        all_close(results, (out, lse.nan_to_num(neginf=torch.inf), q.new_empty(0)))
    theirs = {"window_size": (3, 1), "softcap": 5.0, "return_attn_probs": True}
    for splits in (1, 2):
        results = flash_attn_3.flash_attn_func(q, k, v, 0.2, num_splits=splits, **theirs)
        all_close(results, expect("attention", q, k, v, **ours))


def test_stacked_and_packed_forms(device):
    qkv, offsets = random(device, 1, 20, 3, 2, 64), ints(device, 0, 7, 20)
    q, k, v = qkv.unbind(2)
    expected = expect("attention", q, k, v, causal=True)
    close(flash_attn.flash_attn_qkvpacked_func(qkv, causal=True), expected)
    close(flash_attn_3.flash_attn_qkvpacked_func(qkv, causal=True), expected)
    close(
        flash_attn_3.flash_attn_qkvpacked_func(qkv.flatten(2, 3), None, True, num_heads_q=2),
        expected,
    )

    expected = expect("attention_varlen", q[0], k[0], v[0], offsets, offsets, window=(None, 2))
    packing, window = (offsets, offsets, 13, offsets[2]), {"window_size": (-1, 2)}
    for out in (
        flash_attn.flash_attn_varlen_func(q[0], k[0], v[0], *packing, **window),
        flash_attn.flash_attn_varlen_kvpacked_func(q[0], qkv[0, :, 1:], *packing, **window),
        flash_attn.flash_attn_varlen_qkvpacked_func(qkv[0], offsets, 13, **window),
        flash_attn_3.flash_attn_varlen_func(q[0], k[0], v[0], *packing, **window),
    ):
        close(out, expected)


def test_a_block_table_under_packed_queries(device):
    q, pages = random(device, 9, 2, 64), random(device, 4, 16, 2, 64)
    packing = ints(device, 0, 4, 9), ints(device, 0, 30, 40)
    table = ints(device, (3, 1), (0, 2))
    out = flash_attn.flash_attn_varlen_func(q, pages, pages, *packing, 5, 30, block_table=table)
    close(out, expect("attention_varlen", q, pages, pages, *packing, page_table=table))


def test_used_queries_and_descales(device):
    q, k, v = (random(device, 2, 10, 2, 64).to(torch.float8_e4m3fn) for _ in "qkv")
    offsets, used = ints(device, 0, 10, 20), (ints(device, 4, 10), ints(device, 7, 9))
    descales = {f"{name}_descale": torch.rand(2, 2, device=device) + 0.2 for name in "qkv"}
    scales = {name.replace("de", ""): value for name, value in descales.items()}
    expected = expect(
        "attention", q, k, v, seqused_q=used[0], seqused_k=used[1], causal=True, **scales
    )
    flat = [tensor.flatten(0, 1) for tensor in (q, k, v)]
    out = flash_attn_3.flash_attn_varlen_func(
        *flat, offsets, offsets, 10, 10, *used, causal=True, **descales
    )
    assert out.dtype == torch.bfloat16
    close(out, expected.flatten(0, 1), 6e-2)


def rotated(x, cos, sin, positions):
    """Interleaved pairs of the first columns, by complex multiplication."""
    width = 2 * cos.shape[1]
    pairs = torch.view_as_complex(x[..., :width].float().unflatten(-1, (-1, 2)).contiguous())
    turned = pairs * torch.complex(cos.float(), sin.float())[positions][..., None, :]
    return torch.cat([torch.view_as_real(turned).flatten(-2).to(x.dtype), x[..., width:]], -1)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("form", ["version_2", "version_3", "packed"])
def test_kvcache_rotates_appends_and_attends(device, form, causal):
    q, k, v = (random(device, 2, 3, heads, 64) for heads in (4, 2, 2))
    caches = [random(device, 3, 32, 2, 64) for _ in "kv"]
    angles = torch.rand(32, 16, device=device) * 6
    tables = angles.cos().bfloat16(), angles.sin().bfloat16()
    lengths, rows = ints(device, 20, 0), ints(device, 2, 0)

    positions = lengths[:, None] + torch.arange(3, device=device)
    after = [cache.clone() for cache in caches]
    after[0][rows[:, None], positions] = rotated(k, *tables, positions)
    after[1][rows[:, None], positions] = v
    turned = rotated(q, *tables, positions if causal else positions[:, :1])
    expected = expect(
        "attention", turned, after[0][rows], after[1][rows], seqused_k=lengths + 3, causal=causal,
        return_lse=True,
    )  # fmt: skip

    options = {"rotary_cos": tables[0], "rotary_sin": tables[1], "cache_seqlens": lengths}
    options |= {"cache_batch_idx": rows, "causal": causal, "return_softmax_lse": True}
    if form == "packed":
        q, k, v = (tensor.flatten(0, 1) for tensor in (q, k, v))
        options |= dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k_new"], ints(device, 0, 3, 6))
        expected = expected[0].flatten(0, 1), expected[1].transpose(0, 1).flatten(1)
    library = flash_attn if form == "version_2" else flash_attn_3
    results = library.flash_attn_with_kvcache(q, *caches, k, v, **options)
    assert len(results) == (2 if form == "version_2" else 4)
    all_close(results[:2], expected, 3e-2)
    all_close(caches, after)
    assert lengths.tolist() == [20, 0]


def test_kvcache_with_an_int_length_left_padding_and_pages(device):
    q, cache = random(device, 2, 1, 2, 64), random(device, 2, 32, 2, 64)
    padding, table = ints(device, 3, 25), ints(device, (1,), (0,))
    out, lse = flash_attn.flash_attn_with_kvcache(
        q, cache, cache, cache_seqlens=25, cache_leftpad=padding, block_table=table, num_splits=2,
        return_softmax_lse=True,
    )  # fmt: skip
    close(out[:1], expect("attention", q[:1], cache[1:, 3:25], cache[1:, 3:25]))
    assert not out[1].any() and lse[1].isposinf().all()


def test_mla_in_both_libraries(device):
    q, cache = random(device, 2, 2, 8, 576), random(device, 4, 64, 1, 576)
    table, lengths = ints(device, (2, 0), (1, 3)), ints(device, 100, 17)
    (q_latent, q_rope), (latent, rope) = (t.split([512, 64], -1) for t in (q, cache))
    expected = expect(
        "mla_decode", q_latent, q_rope, latent[:, :, 0], rope[:, :, 0], scale=576**-0.5,
        cache_seqlens=lengths, page_table=table, causal=True, return_lse=True,
    )  # fmt: skip
    metadata = flash_mla.get_mla_metadata(lengths, 16, 1)
    ints(device, 1, 1, 1).copy_(metadata[1])  # as SGLang does
    results = flash_mla.flash_mla_with_kvcache(
        q, cache, table, lengths, 512, *metadata, causal=True
    )
    all_close(results, expected)
    results = flash_attn_3.flash_attn_with_kvcache(
        q_rope, rope, latent, qv=q_latent, cache_seqlens=lengths, page_table=table, causal=True,
        return_softmax_lse=True,
    )  # fmt: skip
    all_close(results[:2], expected)


@pytest.mark.parametrize("library", [flash_attn, flash_attn_3])
def test_the_call_that_vllm_makes(device, library):
    q, (k, v), sinks = random(device, 7, 4, 64), random(device, 2, 4, 16, 2, 64), random(device, 4)
    offsets, lengths = ints(device, 0, 5, 7), ints(device, 20, 0)
    table, ones = ints(device, (3, 1), (0, 2)), torch.ones(2, 2, device=device)
    paging = {"seqused_k": lengths, "causal": True}
    expected = expect(
        "attention_varlen", q, k, v, offsets, None, page_table=table, window=(9, 0), sinks=sinks,
        return_lse=True, **paging,
    )  # fmt: skip
    plan = flash_attn_3.get_scheduler_metadata(2, 5, 32, 4, 2, 64, cache_seqlens=lengths)
    call = partial(
        library.flash_attn_varlen_func, q=q, k=k, v=v, out=torch.empty_like(q), max_seqlen_q=5,
        cu_seqlens_q=offsets, max_seqlen_k=20, alibi_slopes=None, window_size=[9, 0], softcap=0,
        block_table=table, scheduler_metadata=plan, q_descale=ones, k_descale=ones, v_descale=ones,
        num_splits=0, return_softmax_lse=True, q_v=None, cp_world_size=1, cp_rank=0,
        cp_tot_seqused_k=None, dynamic_causal=None, mask_mod=None, aux_tensors=None, **paging,
    )  # fmt: skip
    results = call(s_aux=sinks, fa_version=3)
    assert results[0] is call.keywords["out"]
    all_close(results, expected)
    assert [call(fa_version=n)[1][0, -1].item() for n in (2, 3)] == [torch.inf, -torch.inf]
    with pytest.raises(InvalidArgument, match="sinks and s_aux mean the same"):
        call(sinks=sinks, s_aux=sinks)
    with pytest.raises(InvalidArgument, match="fa_version must be 2, 3 or 4"):
        call(fa_version=1)
    for name in ("cp_world_size", "cp_rank", "dynamic_causal", "mask_mod", "aux_tensors"):
        with pytest.raises(Unsupported, match=f"{name} must be"):
            call(**{name: 2})


@pytest.mark.parametrize("library", [flash_attn, flash_attn_3])
def test_the_forks_sinks_and_out(device, library):
    q, k, sinks = random(device, 2, 3, 4, 64), random(device, 2, 9, 2, 64), random(device, 4) + 2
    expected = expect("attention", q, k, k, sinks=sinks, return_lse=True)
    for function in (library.flash_attn_func, library.flash_attn_with_kvcache):
        out = torch.empty_like(q)
        results = function(q, k, k, sinks=sinks, out=out, return_softmax_lse=True)
        all_close((out, results[1]), expected)


def test_combine(device):
    outs, lses = (
        random(device, *shape, dtype=torch.float32) for shape in [(3, 2, 5, 4, 64), (3, 2, 5, 4)]
    )
    out, lse = flash_attn_3.flash_attn_combine(outs, lses, out_dtype=torch.bfloat16)
    assert out.dtype == torch.bfloat16
    all_close((out, lse), ((lses.softmax(0)[..., None] * outs).sum(0), lses.logsumexp(0)))


def test_what_is_lacking_is_refused(device):
    q, table = random(device, 1, 4, 2, 64), random(device, 9, 8)
    for error, message, function, options in [
        (InvalidArgument, "dropout must", flash_attn.flash_attn_func, {"dropout_p": 1.5}),
        (InvalidArgument, "chunk must", flash_attn_3.flash_attn_func, {"attention_chunk": -2}),
        (InvalidArgument, "sm_margin must", flash_attn_3.flash_attn_func, {"sm_margin": -2}),
        (InvalidArgument, "qv must have", flash_attn_3.flash_attn_func, {"qv": q[..., :8]}),
        (
            InvalidArgument,
            "need cache_seqlens",
            flash_attn.flash_attn_with_kvcache,
            {"k": q, "v": q},
        ),
        (InvalidArgument, "given together", flash_attn.flash_attn_with_kvcache, {"k": q}),
        (
            InvalidArgument,
            "need new keys",
            flash_attn.flash_attn_with_kvcache,
            {"rotary_cos": table, "rotary_sin": table},
        ),
    ]:
        with pytest.raises(error, match=message):
            function(q, q, q, **options)
    with pytest.raises(InvalidArgument, match=r"qkv must have shape \(batch, seqlen, 3"):
        flash_attn.flash_attn_qkvpacked_func(q)


def test_a_compiled_decode_step_is_one_graph(device):
    q, table = random(device, 2, 1, 2, 64), random(device, 32, 8)
    caches = [random(device, 2, 32, 2, 64) for _ in "kv"]
    for library in (flash_attn, flash_attn_3):
        function = library.flash_attn_with_kvcache
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        options = {"k": q, "v": q, "rotary_cos": table, "rotary_sin": table, "cache_seqlens": 7}
        copies = [cache.clone() for cache in caches]
        assert compiled(q, *caches, **options).equal(function(q, *copies, **options))
        assert caches[0].equal(copies[0])


def test_flash_mla_gives_an_empty_request_positive_infinity(device):
    q, cache = random(device, 4, 1, 8, 576), random(device, 2, 64, 1, 576)
    table, lengths = ints(device, *[(1, 0)] * 4), ints(device, 100, 0, 0, 0)
    out, lse = flash_mla.flash_mla_with_kvcache(q, cache, table, lengths, 512, None)
    assert lse[0].isfinite().all() and lse[1:].isposinf().all() and not out[1:].any()


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_tensor_may_stand_for_a_number(device, requires_grad):
    q = random(device, 1, 9, 2, 64).requires_grad_(requires_grad)
    wide, offsets = random(device, 1, 64, 1, 576), ints(device, 0, 9)
    mla = wide[:, :1], wide, ints(device, (0,)), ints(device, 30), 512, None

    def results(number):
        scale = {"softmax_scale": number(0.25)}
        options = {**scale, "softcap": number(2.0), "window_size": (number(3), number(-1))}
        yield flash_mla.flash_mla_with_kvcache(*mla, **scale)[0]
        for library in (flash_attn, flash_attn_3):
            yield library.flash_attn_func(q, q, q, **options)
            yield library.flash_attn_varlen_func(*[q[0]] * 3, offsets, offsets, 9, 9, **options)
            yield library.flash_attn_with_kvcache(q[:, :1], q, q, **options)

    as_tensor = partial(torch.tensor, device=device)
    all_close(results(as_tensor), results(lambda value: value), 0)
    with pytest.raises(InvalidArgument, match="softmax_scale must be one number"):
        flash_attn.flash_attn_func(q, q, q, softmax_scale=as_tensor([1.0, 2.0]))
    with pytest.raises(Unsupported, match="softmax_scale requires grad"):
        flash_attn.flash_attn_func(q, q, q, softmax_scale=as_tensor(1.0, requires_grad=True))


@pytest.mark.parametrize("form", ["version_2", "version_3", "paged", "packed", "rotary"])
def test_new_keys_must_fit_after_an_int_length(device, form):
    q = new = random(device, 2, 2, 2, 64)
    caches, options, room = [random(device, 4, 16, 2, 64) for _ in "kv"], {}, 16
    if form == "paged":
        options, room = {"page_table": ints(device, (1, 0), (2, 3))}, 32
    elif form == "packed":
        q = new = q.flatten(0, 1)
        options = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k_new"], ints(device, 0, 2, 4))
    elif form == "rotary":
        options, room = dict.fromkeys(["rotary_cos", "rotary_sin"], random(device, 10, 8)), 10
    library = flash_attn if form == "version_2" else flash_attn_3
    call = partial(library.flash_attn_with_kvcache, q, *caches, new, new, **options)
    before = [cache.clone() for cache in caches]
    for length, message in [(room, "do not fit"), (room - 1, "do not fit"), (-1, "at least 0")]:
        with pytest.raises(InvalidArgument, match=message):
            call(cache_seqlens=length)
    all_close(caches, before, 0)
    call(cache_seqlens=room - 2)
    assert caches[1][0, (room - 1) % 16].equal(new.view(2, 2, 2, 64)[0, 1])


@pytest.mark.parametrize("is_packed", [False, True])
def test_the_signs_of_the_probabilities_are_the_dropout_mask(device, is_packed):
    """The output and its gradients follow from them. Some weights underflow, and keep a sign."""
    q, k, v = (random(device, 2, *shape, 64) for shape in [(40, 4), (70, 2), (70, 2)])
    q[:, 20] *= 40
    inputs = [tensor.requires_grad_() for tensor in (q, k, v)]
    slopes, lengths = (
        torch.rand(4, device=device) / 8,
        [(40, 70), (33, 50) if is_packed else (40, 70)],
    )
    options = {"window_size": (45, 2), "alibi_slopes": slopes, "return_attn_probs": True}
    if is_packed:
        offsets = ints(device, 0, 40, 73), ints(device, 0, 70, 120)
        rows = [x.flatten(0, 1)[:count] for x, count in zip(inputs, (73, 120, 120), strict=True)]
        out, _, signed = flash_attn.flash_attn_varlen_func(*rows, *offsets, 40, 70, 0.25, **options)
    else:
        out, _, signed = flash_attn.flash_attn_func(q, k, v, 0.25, **options)
    assert signed.shape == (2, 4, 128, 128)
    assert 0.23 < (signed < 0).sum() / (signed != 0).sum() < 0.27
    expected = []
    for i, (queries, keys) in enumerate(lengths):
        own_k, own_v = (x[i, :keys].float().repeat_interleave(2, 1) for x in (k, v))
        behind = (torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)).to(device)
        scores = torch.einsum("qhd,khd->hqk", q[i, :queries].float(), own_k) / 8
        scores = scores - slopes[:, None, None] * behind.abs()
        weights = scores.masked_fill((behind > 45) | (behind < -2), -torch.inf).softmax(-1)
        own = signed[i, :, :queries, :keys]
        close(own.abs(), weights / weights.amax(-1, keepdim=True), 5e-3)
        assert (own != 0).equal(((behind <= 45) & (behind >= -2)).expand_as(own))
        expected.append(torch.einsum("hqk,khd->qhd", weights * (own > 0) / 0.75, own_v))
    expected = torch.cat(expected).view_as(out)
    close(out, expected)
    grad_out = torch.randn_like(out)
    grad_out.view(-1, 4, 64)[[20, 60]] = 0  # The large queries magnify the output's rounding.
    gradients = (torch.autograd.grad(y, inputs, grad_out.to(y)) for y in (out, expected))
    for ours, theirs in zip(*gradients, strict=True):
        close(ours / theirs.abs().max(), theirs / theirs.abs().max())


def test_dropout_follows_torchs_generator(device):
    q, outs = random(device, 1, 9, 2, 64), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outs.append(flash_attn.flash_attn_func(q, q, q, 0.5))
    assert outs[0].equal(outs[1]) and not outs[0].equal(outs[2])


def test_attention_chunk(device):
    q, k, offsets = (
        random(device, 1, 30, 2, 64),
        random(device, 1, 41, 1, 64),
        partial(ints, device, 0),
    )
    expected = expect("attention", q, k, k, causal=True, chunk=16)
    options = {"causal": True, "attention_chunk": 16}
    close(flash_attn_3.flash_attn_func(q, k, k, **options), expected)
    close(flash_attn_3.flash_attn_with_kvcache(q[:, -2:], k, k, **options), expected[:, -2:])
    out = flash_attn_3.flash_attn_varlen_func(q[0], k[0], k[0], offsets(30), offsets(41), **options)
    close(out, expected[0])


def test_split_keys_have_a_gradient(device):
    q = random(device, 1, 9, 2, 64).requires_grad_()
    outs = [flash_attn_3.flash_attn_func(q, q, q, num_splits=count) for count in (1, 3)]
    close(*(torch.autograd.grad(out, q, q)[0] for out in outs))


@pytest.mark.parametrize("is_paged", [False, True])
def test_left_padding_under_packed_queries(device, is_paged):
    q, (k, v) = random(device, 5, 2, 64), random(device, 2, 4, 16, 1, 64)
    table = ints(device, (3, 1), (0, 2)) if is_paged else ints(device, (3,), (0,))
    first, ends = ints(device, 5, 0), ints(device, 27 if is_paged else 14, 9)
    place = {"page_table": table} if is_paged else {"cache_batch_idx": table[:, 0].contiguous()}
    out = flash_attn_3.flash_attn_with_kvcache(
        q, k, v, cache_seqlens=ends, cache_leftpad=first, cu_seqlens_q=ints(device, 0, 3, 5),
        causal=True, **place,
    )  # fmt: skip
    for i, rows in enumerate([slice(0, 3), slice(3, 5)]):
        own = [cache[table[i]].flatten(0, 1)[None, first[i] : ends[i]] for cache in (k, v)]
        close(out[None, rows], expect("attention", q[None, rows], *own, causal=True))


def test_a_cache_whose_head_dim_is_not_aligned(device):
    q, new, (k, v) = (
        random(device, 2, 1, 2, 59),
        random(device, 2, 1, 1, 59),
        random(device, 2, 2, 16, 1, 59),
    )
    out = torch.empty_like(q)
    assert flash_attn.flash_attn_with_kvcache(q, k, v, new, new, cache_seqlens=9, out=out) is out
    assert k[:, 9:10].equal(new)
    close(out, expect("attention", q, k[:, :10], v[:, :10]))
    packing, table = (ints(device, 0, 1, 2), ints(device, 0, 10, 20)), ints(device, (0,), (1,))
    close(flash_attn.flash_attn_varlen_func(q[:, 0], k, v, *packing, block_table=table), out[:, 0])


def test_fp8_keys_are_rotated(device):
    q, new, k, v = (random(device, 1, n, 1, 64).to(torch.float8_e4m3fn) for n in (2, 2, 16, 16))
    angles = torch.rand(16, 16, device=device) * 6
    cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)
    out = flash_attn_3.flash_attn_with_kvcache(q, k, v, new, new, None, cos, sin, 7, causal=True)
    turned = [rotated(x.bfloat16(), cos, sin, ints(device, 7, 8)).to(q.dtype) for x in (q, new)]
    close(k[:, 7:9], turned[1], 0)
    close(out, expect("attention", turned[0], k[:, :9], v[:, :9], causal=True), 6e-2)


def test_qv_with_packed_queries_reads_the_cache_in_place(device, monkeypatch):
    q, qv = random(device, 5, 4, 64), random(device, 5, 4, 512)
    k, v, sinks = random(device, 4, 64, 1, 64), random(device, 4, 64, 1, 512), random(device, 4)
    offsets, lengths, table = (
        ints(device, 0, 3, 5),
        ints(device, 100, 17),
        ints(device, (2, 0), (1, 3)),
    )
    options = {"page_table": table, "cu_seqlens_q": offsets, "causal": True, "sinks": sinks}
    expected = expect(
        "mla_decode", qv, q, v[:, :, 0], k[:, :, 0], scale=576**-0.5, cache_seqlens=lengths,
        **options,
    )  # fmt: skip
    monkeypatch.delattr("aot_attention.compat._flash_attn_3.joined")
    close(
        flash_attn_3.flash_attn_with_kvcache(q, k, v, qv=qv, cache_seqlens=lengths, **options),
        expected,
    )
    options["block_table"] = options.pop("page_table")
    for library in (flash_attn, flash_attn_3):
        close(
            library.flash_attn_varlen_func(q, k, v, q_v=qv, seqused_k=lengths, **options), expected
        )


def test_qv_with_several_heads_and_other_options(device):
    q, qv, k, v = (random(device, 1, *shape, 64) for shape in [(6, 4), (6, 4), (20, 2), (20, 2)])
    wide = torch.cat([q, qv], -1), torch.cat([k, v], -1), v
    expected = expect("attention", *wide, window=(5, 1), softcap=3.0)
    options, offsets = {"window_size": (5, 1), "softcap": 3.0}, partial(ints, device, 0)
    close(flash_attn_3.flash_attn_func(q, k, v, qv=qv, **options), expected)
    close(flash_attn_3.flash_attn_with_kvcache(q, k, v, qv=qv, **options), expected)
    packed = q[0], k[0], v[0], offsets(6), offsets(20)
    close(flash_attn_3.flash_attn_varlen_func(*packed, qv=qv[0], **options), expected[0])
