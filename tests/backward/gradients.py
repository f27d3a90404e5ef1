"""Runs a backward function on host arrays, and judges it against the float64 reference.

`out` and `lse` come from the reference, rounded, so that a fault here is the backward pass's own.
The rule is that of checking.py, with three times the baseline's error. The baseline rounds the
operands and the result of each of its matrix products. Float32 is also allowed 1e-5 of the largest
gradient, and 1e-6 of the terms that cancel in the softmax's gradient.
"""

from typing import NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np

import aot_attention
from aot_attention import reference
from aot_attention.reference import _softmax
from checking import _compare, _to_precision, float32_allowance, guarded, normal, upload

_BACKWARD_ONLY = ("grad_", "deterministic", "return_grad_bias")


class Result(NamedTuple):
    gradients: object
    plan: object

    @property
    def main_kernel(self):
        launched = [step.kernel for step in self.plan._steps if hasattr(step, "kernel")]
        return next(kernel for kernel in launched if "tile_keys" in kernel.config)


class Case:
    """The forward call's arguments, and those of the backward call alone. It may be run again."""

    def __init__(self, q, k, v, *offsets, grad_out=None, layout=lambda array: array, **options):
        forward = "attention_varlen" if offsets else "attention"
        forward = "selected_attention" if "block_indices" in options else forward
        self.name, self.options, self.dtype = f"{forward}_backward", options, q.dtype
        shared = {key: x for key, x in options.items() if not key.startswith(_BACKWARD_ONLY)}
        out, lse = getattr(reference, forward)(q, k, v, *offsets, return_lse=True, **shared)
        if grad_out is None:
            grad_out = normal(np.random.default_rng(1), out.shape, q.dtype)
        saved = layout(out.astype(q.dtype)), layout(lse.astype(np.float32))
        self.args = (grad_out, q, k, v, *saved, *offsets)

    def on_device(self):
        """The arguments, with outputs and workspace full of NaN between guard bytes."""
        options = dict(self.options)
        sources = dict(zip("qkv", self.args[1:4], strict=True), sinks=options.get("sinks"))
        bias = options.get("bias")
        if bias is not None and bias.dtype != bool and options.get("return_grad_bias", True):
            sources["bias"] = bias
        for name, source in sources.items():
            if source is not None:
                options.setdefault(f"grad_{name}", guarded(source.shape, source.dtype))
        args, options = list(map(upload, self.args)), {k: upload(x) for k, x in options.items()}
        plan = aot_attention.explain(getattr(aot_attention, self.name), *args, **options)
        options["workspace"] = upload(guarded((plan.workspace_bytes,), "uint8"))
        return args, options, plan

    def run(self):
        args, options, plan = self.on_device()
        returned = getattr(aot_attention, self.name)(*args, **options)
        options["workspace"].numpy()  # checks its guards
        arrays = (None if array is None else array.numpy() for array in returned)
        return Result(aot_attention.Gradients(*arrays), plan)

    def judge(self, gradients):
        function = getattr(reference, self.name)
        expected = function(*self.args, **self.options)
        exact_products, dtype = _softmax.dot_products, self.dtype
        with mock.patch.multiple(
            _softmax,
            dot_products=lambda a, b: _to_precision(exact_products(a, b), dtype),
            weighted_sum=lambda a, b: _to_precision(_to_precision(a, dtype) @ b, dtype),
        ):
            baseline = function(*self.args, **self.options)
        uncancelled = dtype == np.float32 and self._without_the_mean(function)
        for name, actual, right, plain in zip(
            expected._fields, gradients, expected, baseline, strict=True
        ):
            assert (actual is None) == (right is None), name
            if right is not None:
                assert np.isfinite(right).all(), "the test's own inputs give no finite result"
                step = float(ml_dtypes.finfo(dtype).eps) * np.abs(right).max(initial=0)
                allowance = 3 * np.abs(plain - right).max(initial=0) + step
                if uncancelled:
                    allowance += float32_allowance(right)
                    allowance += float32_allowance(getattr(uncancelled, name)) / 10
                _compare(f"grad_{name}", actual, right, allowance)

    def _without_the_mean(self, function):
        """The gradients if the softmax's did not subtract `sum(grad_out * out)`."""
        means = np.nan_to_num((self.args[0] * self.args[4]).sum(-1).swapaxes(-1, -2))
        grad_lse = means + self.options.get("grad_lse", 0)
        return function(*self.args, **self.options | {"grad_lse": grad_lse})


def check(*args, **options):
    case = Case(*args, **options)
    result = case.run()
    case.judge(result.gradients)
    return result
