"""The backward benchmark's own check, on the CPU."""

import pytest

from aot_attention import reference

torch = pytest.importorskip("torch")

from benchmarks import backward, inputs, suite  # noqa: E402


def test_the_check_accepts_the_reference_and_nothing_else():
    torch.manual_seed(0)
    case = suite.parse("backward", {"b": 2, "sq": 40, "h": 4, "hk": 2, "d": 32, "causal": True})
    assert case.flops == 2.5 * 2 * 2 * 4 * 40 * 40 * 64 / 2
    given = inputs.make_inputs(case, "cpu")
    grad_out = torch.randn_like(given.q)
    arrays = (x.float() for x in (grad_out, given.q, given.k, given.v))
    right = reference.attention_backward(*arrays, None, None, causal=True)
    dq, dk, dv = (torch.from_numpy(x).bfloat16() for x in right[:3])
    expected = backward.expected_gradients(case, given, grad_out)
    assert backward.fault((dq, dk, dv), expected, "bf16") is None
    assert "k is off by" in backward.fault((dq, dk * 1.05, dv), expected, "bf16")
    dv[0, 0, 0, 0] = torch.nan
    assert "v is not finite" in backward.fault((dq, dk, dv), expected, "bf16")
