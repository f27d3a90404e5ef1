"""How the other libraries are called. Each does its once-a-step planning before it is timed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from importlib import import_module, metadata
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import latent
from .contenders import Backward, Contender, Forward, Trainer, timed_or_kept
from .inputs import Inputs
from .masks import flex_block_mask
from .suite import LATENT, ROTARY, Case

NAMES = ("cuDNN", "FA2", "FA3", "FlashMLA", "Flex", "Efficient", "Math")
# Two builds of FA3, which cannot share a process. Only the first has FP8, and only the second has
# paging, windows and the backward pass.
FORWARD_FA3, FULL_FA3 = "fa3-fwd", "xformers"
FLASH_MLA = "sgl-flash-mla"
_NOT_IN_SDPA = (
    *("FP8", "MLA", "paging", "windows", "patterns"),
    *("ragged batches", "deterministic option"),
)


class CannotRun(Exception):
    """A peer lacks something that the case needs."""


class Peer(NamedTuple):
    forward: Contender
    backward: Trainer


def choose_fa3(cases: Sequence[Case]) -> str:
    """The build of FA3 for a group."""
    needs_more = any(case.page or case.window or case.is_backward for case in cases)
    return FULL_FA3 if needs_more else FORWARD_FA3


def usual_for(cases: Sequence[Case]) -> list[str]:
    """A group's peers. The last three of NAMES run only where the faster ones cannot."""
    if all(case.is_patterned for case in cases):
        return ["Flex"]
    if all(case.dtype == "fp32" or (case.d > 256 and case.dv == case.d) for case in cases):
        return ["cuDNN", "Efficient", "Math"]
    return ["cuDNN", "FA2", "FA3", "FlashMLA"]


def select(names: Sequence[str], fa3_build: str) -> dict[str, Peer]:
    known = {
        "cuDNN": Peer(cudnn, partial(_through_autograd, cudnn)),
        "FA2": Peer(fa2, partial(_through_autograd, fa2)),
        "FA3": Peer(partial(fa3, fa3_build), partial(fa3_backward, fa3_build)),
        "FlashMLA": Peer(flash_mla, partial(_through_autograd, flash_mla)),
        "Flex": Peer(flex, partial(_through_autograd, flex)),
        "Efficient": Peer(efficient, partial(_through_autograd, efficient)),
        "Math": Peer(math, partial(_through_autograd, math)),
    }
    return {name: known[name] for name in names}


def cudnn(case: Case, inputs: Inputs) -> Forward:
    _lacks(case, *_NOT_IN_SDPA, name="torch's cuDNN call")
    return _through_torch(SDPBackend.CUDNN_ATTENTION, case, inputs)


def efficient(case: Case, inputs: Inputs) -> Forward:
    """It has no grouped heads, so the call repeats the keys and values, as a model would."""
    _lacks(case, *_NOT_IN_SDPA, name="torch's memory-efficient call")
    if case.hk == case.h:
        return _through_torch(SDPBackend.EFFICIENT_ATTENTION, case, inputs)

    def call() -> Tensor:
        k, v = (array.repeat_interleave(case.h // case.hk, 2) for array in (inputs.k, inputs.v))
        return efficient(replace(case, hk=case.h), inputs._replace(k=k, v=v))()

    return call


def math(case: Case, inputs: Inputs) -> Forward:
    _lacks(case, *_NOT_IN_SDPA, name="torch's math call")
    return _through_torch(SDPBackend.MATH, case, inputs)


def flex(case: Case, inputs: Inputs) -> Forward:
    from torch.nn.attention.flex_attention import flex_attention

    if inputs.pattern is None:
        raise CannotRun("FlexAttention is called only with a pattern")
    _lacks(case, "dropout", "bias", "windows", name="FlexAttention's call")
    torch.compiler.reset()  # After a few kinds of call, it would run uncompiled.
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    options = {"block_mask": flex_block_mask(case, inputs.pattern), "enable_gqa": case.hk != case.h}
    q, k, v = (array.transpose(1, 2) for array in (inputs.q, inputs.k, inputs.v))
    return lambda: compiled(q, k, v, **options).transpose(1, 2)


def fa2(case: Case, inputs: Inputs) -> Forward:
    lacking = ("FP8", "MLA", "paging", "bias", "patterns", "narrower V", "deterministic option")
    _lacks(case, *lacking, name="torch's FA2 call")
    if not (case.is_packed or case.window):
        return _through_torch(SDPBackend.FLASH_ATTENTION, case, inputs)
    starts = (inputs.cu_seqlens_q, inputs.cu_seqlens_k) if case.is_packed else (None, None)
    window = {"window_size_left": case.window - 1, "window_size_right": 0} if case.window else {}
    arguments = (inputs.q, inputs.k, inputs.v, *starts, *case.longest)
    settings = (case.dropout, case.causal, False)
    return lambda: torch.ops.aten._flash_attention_forward(*arguments, *settings, **window)[0]


def fa3(build: str, case: Case, inputs: Inputs) -> Forward:
    lacking = ("FP8",) if build == FULL_FA3 else ("fp16", "paging", "windows")
    _lacks(
        case, "bias", "mixed dtypes", "patterns", "dropout", *lacking, name=f"the FA3 of {build}"
    )
    library = _fa3_operators(build)
    q, k, v = inputs.q, inputs.k, inputs.v
    options = _fa3_options(case, inputs)
    if case.is_mla:
        options["q_v"], q, k = q[..., :LATENT], q[..., LATENT:], k[..., LATENT:]
    if case.has_cache:
        options.pop("cu_seqlens_k", None)
        options |= {"seqused_k": inputs.key_lengths, "page_table": inputs.page_table}
    if inputs.page_table is not None:
        options["scheduler_metadata"] = library.get_scheduler_metadata(
            len(case.requests),
            case.longest.sq,
            inputs.page_table.shape[1] * case.page,
            case.h,
            case.hk,
            ROTARY if case.is_mla else case.d,
            case.dv,
            q.dtype,
            inputs.key_lengths,
            cu_seqlens_q=options.get("cu_seqlens_q"),
            page_size=case.page,
            **_fa3_mask(case),
        )
    # With 0 it chooses. Its own default for a prompt without a cache is 1.
    splits = 0 if case.has_cache or case.longest.sq < case.longest.sk else 1
    return lambda: library.fwd(q, k, v, num_splits=splits, **options)[0]


def fa3_backward(build: str, case: Case, inputs: Inputs) -> Backward:
    _lacks(case, "patterns", "dropout", name=f"the FA3 of {build}")
    library, options = _fa3_operators(build), _fa3_options(case, inputs)
    operands = inputs.q, inputs.k, inputs.v
    saved = timed_or_kept(case, lambda: library.fwd(*operands, num_splits=1, **options)[:2])
    backward = partial(library.bwd, deterministic=case.deterministic, **options)
    return lambda grad_out: backward(grad_out, *operands, *saved())[:3]


def flash_mla(case: Case, inputs: Inputs) -> Forward:
    if case.function != "sparse_mla" and not (case.is_mla and case.page == latent.FLASH_MLA_PAGE):
        raise CannotRun(f"FlashMLA has only MLA with pages of {latent.FLASH_MLA_PAGE}")
    _distribution(FLASH_MLA)
    call = latent.flash_mla(import_module("flash_mla"), case, inputs)
    return lambda: call()[0]


def _through_torch(backend: SDPBackend, case: Case, inputs: Inputs) -> Forward:
    if case.causal and case.longest.sq != case.longest.sk:
        raise CannotRun("torch's causal mask is aligned top-left")
    q, k, v = (array.transpose(1, 2) for array in (inputs.q, inputs.k, inputs.v))

    def call() -> Tensor:
        with sdpa_kernel(backend):
            out = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, inputs.bias, case.dropout, case.causal, enable_gqa=case.hk != case.h
            )
        return out.transpose(1, 2)

    return call


def _through_autograd(forward: Contender, case: Case, inputs: Inputs) -> Backward:
    q, k, v = (array.detach().requires_grad_() for array in (inputs.q, inputs.k, inputs.v))
    out = timed_or_kept(case, forward(case, inputs._replace(q=q, k=k, v=v)))
    differentiate = partial(torch.autograd.grad, retain_graph=not case.with_forward)
    return lambda grad_out: differentiate(out(), (q, k, v), grad_out)


@cache
def _fa3_operators(build: str) -> Any:
    distribution = _distribution(build)
    if build == FORWARD_FA3:
        import_module("fa3_fwd._C")
        return torch.ops.fa3_fwd
    # Importing xformers would tie the benchmark to the torch release that it was built for.
    torch.ops.load_library(str(distribution.locate_file("xformers/flash_attn_3/_C.so")))
    return torch.ops.flash_attn_3


def _fa3_mask(case: Case) -> dict[str, Any]:
    return {"is_causal": case.causal, "window_size_left": case.window - 1}


def _fa3_options(case: Case, inputs: Inputs) -> dict[str, Any]:
    """Those that its forward and backward passes share."""
    options = _fa3_mask(case) | {"softmax_scale": case.d**-0.5}
    if case.is_packed:
        options |= {"cu_seqlens_q": inputs.cu_seqlens_q, "cu_seqlens_k": inputs.cu_seqlens_k}
        options["max_seqlen_q"], options["max_seqlen_k"] = case.longest
    return options


def _distribution(name: str) -> metadata.Distribution:
    try:
        return metadata.distribution(name)
    except metadata.PackageNotFoundError as error:
        raise CannotRun(f"{name} is not installed") from error


def _lacks(case: Case, *features: str, name: str) -> None:
    needed = {
        "FP8": case.kv_dtype == "e4m3",
        "fp16": case.dtype == "fp16",
        "mixed dtypes": case.kv_dtype != case.dtype,
        "MLA": case.is_mla,
        "paging": case.page,
        "windows": case.window,
        "bias": case.bias,
        "patterns": case.is_patterned,
        "dropout": case.dropout,
        "narrower V": case.dv != case.d,
        "ragged batches": case.is_packed or len(set(case.requests)) > 1,
        "deterministic option": case.deterministic,
    }
    for feature in features:
        if needed[feature]:
            raise CannotRun(f"{name} has no {feature}")
