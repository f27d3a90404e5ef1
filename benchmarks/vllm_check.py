"""Holds vLLM's whole engine, on the AOT_ATTENTION backend, to transformers in float32.

    python -m benchmarks.vllm_check [CASE ...]

Each case runs in a process of its own. docs/vllm.md describes the cases and the bounds.
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

from .vllm_engine import generate, server, start

NEW_TOKENS = 40
TRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGINE = {
    "kv_cache_memory_bytes": 1 << 28,
    "max_model_len": 2048,
    "max_num_seqs": 12,
    "max_num_batched_tokens": 256,
    "logprobs_mode": "raw_logits",
}
SMALL = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,  # scores spread over a few units, so that a wrong key shows
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = SMALL | {"num_key_value_heads": 2, "head_dim": 128}
# Every token takes every expert, so that rounding cannot change a route.
MODELS: dict[str, dict[str, Any]] = {
    "qwen3": GROUPED,
    "gemma2": GROUPED | {"sliding_window": 100, "attn_logit_softcapping": 3.0},
    "bloom": {key: SMALL[key] for key in ("vocab_size", "hidden_size", "initializer_range")},
    "gpt_oss": GROUPED
    | {"head_dim": 64, "sliding_window": 128, "num_local_experts": 4, "num_experts_per_tok": 4}
    | {"max_position_embeddings": 131072},
    "deepseek_v3": SMALL
    | {
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": 256,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 128,
        "n_routed_experts": 4,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "initializer_range": 0.08,
    },
}
QUESTIONS = (
    "What is the capital of France?",
    "Explain why the sky is blue.",
    "Write a Python function that reverses a list.",
    "Give me three ideas for a dinner with lentils.",
)


@dataclass(frozen=True)
class Case:
    model: str  # a key of MODELS, for random weights, or TRAINED
    config: dict[str, Any] = field(default_factory=dict)
    graphs: str = "FULL_AND_PIECEWISE"
    cache: str = "auto"
    drafts: int = 0
    invariant: bool = False
    served: bool = False


CASES = {
    "qwen3": Case("qwen3"),
    "qwen3-mixed-graphs": Case("qwen3", graphs="FULL"),
    "qwen3-drafts": Case("qwen3", drafts=3),
    "qwen3-fp8": Case("qwen3", cache="fp8"),
    "qwen3-512": Case("qwen3", {"head_dim": 512}),
    "qwen3-invariant": Case("qwen3", invariant=True),
    "gemma2": Case("gemma2"),
    "bloom": Case("bloom"),
    "gpt-oss": Case("gpt_oss", graphs="FULL"),
    "deepseek": Case("deepseek_v3"),
    "deepseek-fp8": Case("deepseek_v3", cache="fp8"),
    "deepseek-invariant": Case("deepseek_v3", invariant=True),
    "smollm2": Case(TRAINED),
    "smollm2-served": Case(TRAINED, served=True),
}


def save_random_model(case: Case, folder: str) -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(case.model, **MODELS[case.model] | case.config)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.normal_(weight, mean=5, std=2)
    model.bfloat16().save_pretrained(folder)


def random_prompts() -> list[list[int]]:
    """Short ones, ones that take several steps, and a shared prefix for every other."""
    rng = random.Random(0)
    vocabulary = range(3, 512)
    shared = rng.choices(vocabulary, k=300)
    lengths = (1, 30, 220, 500, 900) * 4
    return [shared * (i % 2) + rng.choices(vocabulary, k=n) for i, n in enumerate(lengths)]


def chat_prompts(model: str) -> list[list[int]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    notes = [" ".join(f"Note {i}: {i} squared is {i * i}." for i in range(n)) for n in (0, 20, 60)]
    chats = [
        [{"role": "system", "content": f"Be helpful. {note}"}, {"role": "user", "content": text}]
        for note in notes
        for text in QUESTIONS
    ]
    return list(tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"])


def reference_logits(
    folder: str, dtype: torch.dtype, prompts: list[list[int]], answers: list[list[int]], fp8: bool
) -> torch.Tensor:
    """transformers' logits at each of the engine's choices: `(choices, vocabulary)`."""

    class RoundingCache(transformers.DynamicCache):  # type: ignore[misc]
        def update(self, k: torch.Tensor, v: torch.Tensor, *rest: Any, **named: Any) -> Any:
            return tuple(x.to(torch.float8_e4m3fn).to(dtype) for x in (k, v))

    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    ).cuda()
    rows = []
    for prompt, answer in zip(prompts, answers, strict=True):
        tokens = torch.tensor([prompt + answer]).cuda()
        with torch.no_grad():
            logits = model(tokens, past_key_values=RoundingCache() if fp8 else None).logits
        rows.append(logits[0, len(prompt) - 1 : -1].float().cpu())
    return torch.cat(rows)


@dataclass
class Answers:
    tokens: list[list[int]]
    logits: list[float]  # of those tokens
    cached: int  # prompt tokens that came from the prefix cache
    same_alone: int | None = None  # requests whose every logit is the same outside the crowd


def all_logits(result: Any) -> list[dict[int, float]]:
    return [{token: x.logprob for token, x in step.items()} for step in result.outputs[0].logprobs]


def graphs(case: Case) -> dict[str, Any]:
    return {
        "cudagraph_mode": case.graphs,
        "prefill_cudagraph_capture_token_sizes": [8, 64, 256],
        "decode_cudagraph_capture_request_sizes": [1, 4, 12],
    }


def from_engine(case: Case, folder: str, prompts: list[list[int]], compiled: bool) -> Answers:
    os.environ["VLLM_BATCH_INVARIANT"] = str(int(case.invariant))
    # The model drafts for itself, in chunks of another shape than it verifies in.
    drafts = {"model": folder, "num_speculative_tokens": case.drafts, "method": "draft_model"}
    engine = start(
        folder,
        "AOT_ATTENTION",
        compiled=compiled,
        compilation_config=graphs(case),
        kv_cache_dtype=case.cache,
        max_logprobs=-1,
        speculative_config=drafts | {"attention_backend": "AOT_ATTENTION"} if case.drafts else None,
        **ENGINE,
    )
    results = generate(engine, prompts, [NEW_TOKENS] * len(prompts), logprobs=-case.invariant)
    tokens = [list(result.outputs[0].token_ids) for result in results]
    logits = [
        step[token]
        for result, own in zip(results, tokens, strict=True)
        for step, token in zip(all_logits(result), own, strict=True)
    ]
    answers = Answers(tokens, logits, sum(result.num_cached_tokens for result in results))
    if case.invariant:
        answers.same_alone = 0
        for prompt, crowded in zip(prompts, results, strict=True):
            engine.reset_prefix_cache()
            (alone,) = generate(engine, [prompt], [NEW_TOKENS], logprobs=-1)
            answers.same_alone += all_logits(alone) == all_logits(crowded)
    return answers


def from_server(case: Case, folder: str, prompts: list[list[int]], compiled: bool) -> Answers:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in ENGINE.items()]
    flags += ["--attention-backend", "AOT_ATTENTION", "--enable-prompt-tokens-details"]
    flags += ["--gpu-memory-utilization=0.01", f"--compilation-config={json.dumps(graphs(case))}"]
    greedy = {"temperature": 0, "max_tokens": NEW_TOKENS, "ignore_eos": True, "logprobs": 0}
    with server(folder, *flags, compiled=compiled) as complete, ThreadPoolExecutor(8) as users:
        replies = list(
            users.map(lambda x: complete(prompt=x, return_token_ids=True, **greedy), prompts)
        )
    choices = [reply["choices"][0] for reply in replies]
    print(f"{QUESTIONS[0]} {choices[0]['text']!r}")
    return Answers(
        [choice["token_ids"] for choice in choices],
        [logit for choice in choices for logit in choice["logprobs"]["token_logprobs"]],
        sum(reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies),
    )


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def check(case: Case, folder: str, prompts: list[list[int]], compiled: bool) -> dict[str, Any]:
    # A batch-invariant engine replaces torch's products, which the reference must not use.
    answers = apart(from_server if case.served else from_engine, case, folder, prompts, compiled)
    exact = reference_logits(folder, torch.float32, prompts, answers.tokens, fp8=False)
    rounded = reference_logits(folder, torch.bfloat16, prompts, answers.tokens, case.cache == "fp8")
    rounding, spread = (rounded - exact).abs(), exact.std(1).mean()
    chosen = torch.tensor(answers.tokens).view(-1, 1)
    theirs = exact.gather(1, chosen)[:, 0]
    gaps, errors = exact.amax(1) - theirs, (torch.tensor(answers.logits) - theirs).abs()
    usual = rounding.gather(1, chosen).mean()
    close = torch.maximum(gaps, errors).max() <= 2 * rounding.max() and errors.mean() <= 2 * usual
    telling = usual < spread / 5 and answers.cached > 0
    return {
        "passed": bool(close and telling) and answers.same_alone in (None, len(prompts)),
        "tokens": len(gaps),
        "float32's choice": int((gaps == 0).sum()),
        "worst gap": round(gaps.max().item(), 3),
        "worst error": round(errors.max().item(), 3),
        "transformers' worst": round(rounding.max().item(), 3),
        "mean error": round(errors.mean().item(), 3),
        "transformers' mean": round(usual.item(), 3),
        "spread": round(spread.item(), 2),
        "cached prompt tokens": answers.cached,
        "requests": len(prompts),
        "same alone": answers.same_alone,
    }


def run(case: Case, trained: str, compiled: bool) -> dict[str, Any]:
    if case.model not in MODELS:
        return check(case, trained, chat_prompts(trained), compiled)
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(case, folder)
        return check(case, folder, random_prompts(), compiled)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    add("--trained", default=TRAINED, metavar="MODEL", help="a folder with SmolLM2's files")
    add("--no-compile", action="store_true", help="start without torch.compile")
    add("--jobs", type=int, default=1, metavar="N", help="engines at once, of about 2 GB each")
    add("--json", type=Path, metavar="FILE", help="also write the figures there")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    results = {}

    def run_apart(name: str) -> None:
        try:
            results[name] = apart(run, CASES[name], arguments.trained, not arguments.no_compile)
        except Exception as error:
            traceback.print_exc()
            results[name] = {"passed": False, "error": repr(error)}
        print(f"{name}: {results[name]}", flush=True)

    with ThreadPoolExecutor(arguments.jobs) as jobs:
        list(jobs.map(run_apart, arguments.cases or CASES))
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1), encoding="utf-8")
    return 0 if all(result["passed"] for result in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
