"""Runs, trains and generates with small random transformers models, against their eager attention.

    python -m benchmarks.architectures [NAME ...] [--publish docs/transformers.md]

architectures.toml lists them. Each keeps its default options and head dims: only its sizes shrink.
"""

import argparse
import copy
import multiprocessing
import os
import re
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

# Otherwise an import that looks for a GPU starts CUDA, which a forked worker then cannot use.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

import torch
import transformers

from aot_attention import Unsupported
from aot_attention.transformers import register

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

LIST = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
KINDS = {name: kind for kind, names in LIST["models"].items() for name in names}
STEPS = ("run", "train", "generate")
TOLERANCES = {"float32": 1e-3, "float16": 3e-2}  # of the relative error
LENGTH, VOCABULARY, HEADS = 37, 320, 4
_AUTO = {
    "decoder": "AutoModelForCausalLM",
    "encoder": "AutoModel",
    "encoder-decoder": "AutoModelForSeq2SeqLM",
    "speech-to-text": "AutoModelForSpeechSeq2Seq",
    "audio": "AutoModel",
    "vision": "AutoModel",
    "image-and-text": "AutoModel",
    "vision-language": "AutoModelForImageTextToText",
}


class Result(NamedTuple):
    name: str
    errors: dict[str, float]  # of each step that passed
    fault: str  # what stopped it, if anything did


def small_config(name: str) -> Any:
    defaults = transformers.AutoConfig.for_model(name)
    return type(defaults)(**_shrink(defaults, LIST["settings"].get(name, {})))


def _shrink(config: Any, own: dict[str, Any]) -> dict[str, Any]:
    """The arguments that make a config small. `own` has the last word."""
    values, small = config.to_dict(), {}
    for key, size in LIST["sizes"].items():
        if type(values.get(key)) in (int, float) and values[key] > 0:
            small[key] = size
    for width, counts in LIST["heads"].items():
        if counts := [key for key in counts if width in values and type(values.get(key)) is int]:
            small |= dict.fromkeys(counts, HEADS) | {
                width: HEADS * (values[width] // values[counts[0]])
            }
    if "num_attention_heads" in small and values.get("num_key_value_heads"):
        is_grouped = values["num_key_value_heads"] < values["num_attention_heads"]
        small["num_key_value_heads"] = HEADS // 2 if is_grouped else HEADS
    if kinds := list(dict.fromkeys(values.get("layer_types") or ())):  # one layer of each kind
        small["layer_types"] = kinds if len(kinds) > 1 else kinds * 2
        small["num_hidden_layers"] = len(small["layer_types"])
    for key, value in values.items():
        if re.fullmatch(r".*_token_(id|index)", key) and type(value) is int and value >= 4:
            small[key] = VOCABULARY - 1 - list(values).index(key) % 100
    if "eos_token_id" in values:
        small["eos_token_id"] = 2
    small |= own
    for key in config.sub_configs:
        if (part := getattr(config, key, None)) is not None and own.get(key) is not False:
            small[key] = {"model_type": part.model_type, **_shrink(part, own.get(key, {}))}
    return small


def inputs_for(name: str, config: Any, pads_left: bool) -> dict[str, Any]:
    """Three rows, of which two are padded."""
    kind, places = KINDS[name], torch.arange(LENGTH)
    is_token = (places.flip(0) if pads_left else places) < torch.tensor([[LENGTH], [29], [18]])
    ids = torch.randint(4, 200, (3, LENGTH))
    inputs = {"input_ids": ids, "attention_mask": is_token.long()}
    if kind == "audio":
        return {
            "input_values": torch.randn(3, LENGTH * 320),
            "attention_mask": is_token.long().repeat_interleave(320, 1),
        }
    if kind == "speech-to-text":
        frames = 2 * config.max_source_positions
        inputs = {"input_features": torch.randn(3, config.num_mel_bins, frames)}
    if kind in ("encoder-decoder", "speech-to-text"):
        inputs["decoder_input_ids"] = torch.randint(4, 200, (3, 11))
    if kind in ("vision", "image-and-text", "vision-language"):
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", 56)
        pixels = {"pixel_values": torch.randn(3, 3, size, size)}
        inputs = pixels if kind == "vision" else inputs | pixels
    if kind == "vision-language":
        inputs |= _image_tokens(name, config, ids)
    return inputs


def _image_tokens(name: str, config: Any, ids: torch.Tensor) -> dict[str, Any]:
    """Makes four tokens of each row its image's, and adds what the processor would."""
    is_image = torch.zeros_like(ids)
    is_image[:, 20:24] = 1
    ids[is_image.bool()] = config.image_token_id
    if name.startswith("qwen"):
        vision = config.vision_config
        width = 3 * vision.temporal_patch_size * vision.patch_size**2
        grid = torch.tensor([[1, 4, 4]] * 3)
        return {
            "pixel_values": torch.randn(48, width),
            "image_grid_thw": grid,
            "mm_token_type_ids": is_image,
        }
    if name == "paligemma":
        return {"token_type_ids": (torch.arange(LENGTH) > 25).long().expand(3, -1)}
    return {"token_type_ids": is_image} if name == "gemma3" else {}


def _row_errors(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    difference = actual.detach().double() - expected.detach().double()
    return difference.norm(dim=-1) / expected.detach().double().norm(dim=-1)


def _share(model: Any) -> float:
    """How many of the tokens are compared. Rounding may change a router's or indexer's choice."""
    names = " ".join(type(module).__name__ for module in model.modules())
    return 0.9 if re.search("Experts|Indexer", names) else 1.0


def error(actual: torch.Tensor, expected: torch.Tensor, share: float = 1.0) -> float:
    """The largest relative error of that share of the rows."""
    errors = _row_errors(actual, expected)
    return float(errors.quantile(share)) if errors.isfinite().all() else float("inf")


def _outputs(model: Any, inputs: dict[str, Any]) -> torch.Tensor:
    """Those of the real tokens."""
    results = model(**inputs)
    if "text_embeds" in results:
        return torch.cat([results.text_embeds, results.image_embeds])
    out = results["logits" if "logits" in results else "last_hidden_state"]
    mask = inputs.get("attention_mask")
    return out[mask.bool()] if mask is not None and mask.shape == out.shape[:2] else out


def run(ours: Any, eager: Any, make_inputs: Callable[[bool], dict[str, Any]]) -> float:
    inputs = make_inputs(False)
    with torch.no_grad():
        return error(_outputs(ours, inputs), _outputs(eager, inputs), _share(eager))


def train(ours: Any, eager: Any, make_inputs: Callable[[bool], dict[str, Any]]) -> float:
    """Gradients are compared with no dropout. With the model's own, they must be finite."""
    inputs = make_inputs(False)
    actual, expected = _outputs(ours, inputs), _outputs(eager, inputs)
    errors = _row_errors(actual, expected)
    # The scale keeps float16 gradients in range.
    grad_out = torch.randn_like(expected) / (8 * expected.detach().float().norm().sqrt())
    grad_out[errors > errors.quantile(_share(eager))] = 0

    def gradients(model: Any, out: torch.Tensor) -> torch.Tensor:
        weights = [each for each in model.parameters() if each.requires_grad]
        parts = torch.autograd.grad(out, weights, grad_out, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    found = error(gradients(ours, actual), gradients(eager, expected))
    is_finite = gradients(ours, _outputs(ours.train(), inputs)).isfinite().all()
    ours.eval()
    return found if is_finite else float("inf")


def generate(ours: Any, eager: Any, make_inputs: Callable[[bool], dict[str, Any]]) -> float:
    """Ours is made to choose the eager model's tokens, so that each step's logits compare."""
    options = make_inputs(not ours.config.is_encoder_decoder)
    options |= {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "num_beams": 1}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    options["suppress_tokens"] = list(range(200, VOCABULARY))  # such as an image's
    expected = transformers.GenerationMixin.generate(eager, **options)
    options["prefix_allowed_tokens_fn"] = lambda row, so_far: [expected[0][row, len(so_far)]]
    actual = transformers.GenerationMixin.generate(ours, **options)
    return error(torch.stack(actual.logits), torch.stack(expected.logits), _share(eager))


def check(name: str, dtype: str = "float16", device: str = "cuda") -> Result:
    torch.manual_seed(0)
    implementation, calls = register(), []
    attend = transformers.AttentionInterface()[implementation]

    def counted(*args: Any, **kwargs: Any) -> Any:
        calls.append(name)
        return attend(*args, **kwargs)

    def make_inputs(pads_left: bool) -> dict[str, Any]:
        inputs = inputs_for(name, eager.config, pads_left or KINDS[name] == "vision-language")
        return {
            key: value.to(device, eager.dtype if value.is_floating_point() else None)
            for key, value in inputs.items()
        }

    transformers.AttentionInterface.register(implementation, counted)
    errors: dict[str, float] = {}
    step = "load"
    try:
        config, auto = small_config(name), getattr(transformers, _AUTO[KINDS[name]])
        with torch.device(device):
            ours, eager = (
                auto.from_config(
                    copy.deepcopy(config), attn_implementation=each, dtype=dtype
                ).eval()
                for each in (implementation, "eager")
            )
        ours, eager = ours.to(device), eager.to(device)  # A few weights ignore the default device.
        for weight in eager.parameters():
            if weight.ndim > 1 and not weight.any():  # such as a projection of an image's tokens
                torch.nn.init.normal_(weight, std=0.05)
        ours.load_state_dict(eager.state_dict())
        for function in (run, train, generate)[: 3 if ours.can_generate() else 2]:
            step, before = function.__name__, len(calls)
            found = function(ours, eager, make_inputs)
            if len(calls) == before:
                return Result(name, errors, f"{step}: it never called the kernels")
            if not found <= TOLERANCES[dtype]:
                return Result(name, errors, f"{step}: the error is {found:.2g}")
            errors[step] = found
    except Unsupported as refusal:
        return Result(name, errors, f"{step}: refused: {refusal}")
    except Exception as fault:  # One model's fault must not end the sweep.
        return Result(name, errors, f"{step}: {type(fault).__name__}: {fault}")
    finally:
        register()
    return Result(name, errors, "")


def table(results: list[Result]) -> str:
    lines = ["| Kind | Steps | Largest error | Architectures |", "| --- | --- | --- | --- |"]
    for kind in LIST["models"]:
        if passed := [each for each in results if KINDS[each.name] == kind and not each.fault]:
            steps = ", ".join(step for step in STEPS if step in passed[0].errors)
            worst = max(max(each.errors.values()) for each in passed)
            names = ", ".join(each.name for each in passed)
            lines.append(f"| {kind} | {steps} | {worst:.1e} | {names} |")
    for name, errors, fault in results:
        if fault:
            reason = re.split(r"\n|, because|\. ", fault)[0]
            lines.append(f"| {KINDS[name]} | {', '.join(errors) or 'none'} | | {name} ({reason}) |")
    count = sum(not each.fault for each in results)
    return "\n".join([f"{count} of {len(results)} pass every step.", "", *lines])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(KINDS), help="by default, all")
    parser.add_argument("--dtype", choices=list(TOLERANCES), default="float16")
    parser.add_argument("--processes", type=int, default=min(os.cpu_count() or 1, 12))
    parser.add_argument("--publish", type=Path, help="a page whose table to replace")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in KINDS]:
        parser.error(f"architectures.toml does not list {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    torch.backends.cudnn.enabled = False  # It takes seconds to load, and rounds float32 to TF32.
    results = []
    # The workers inherit the imports. CUDA starts only in them.
    with ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("fork")) as pool:
        for result in pool.map(partial(check, dtype=arguments.dtype), arguments.names):
            figures = [f"{step} {found:.1e}" for step, found in result.errors.items()]
            print(f"{result.name:24}", *figures, result.fault, flush=True)
            results.append(result)
    card = torch.cuda.get_device_name()
    text = f"{card}, {arguments.dtype}, transformers {transformers.__version__}: {table(results)}"
    print(f"\n{text}")
    if arguments.publish:
        head, _, tail = arguments.publish.read_text(encoding="utf-8").split("<!-- sweep -->")
        page = f"{head}<!-- sweep -->\n{text}\n<!-- sweep -->{tail}"
        arguments.publish.write_text(page, encoding="utf-8")
    return int(sum(bool(each.fault) for each in results) > 0.05 * len(results))


if __name__ == "__main__":
    sys.exit(main())
