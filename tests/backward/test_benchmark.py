"""The backward benchmark's own check, on the CPU."""

import pytest

from aot_attention import reference

torch = pytest.importorskip("torch")

from benchmarks import backward, contenders, inputs, suite  # noqa: E402

SHAPE = {"h": 4, "hk": 2, "d": 32, "causal": True}
CASES = {
    "dense": {"b": 2, "sq": 40},
    "window": {"b": 1, "sq": 40, "window": 7},
    "blocks": {"b": 1, "sq": 256, "kept_blocks": 1, "causal": False, "with_forward": True},
    "documents": {"lengths": [9, 30, 1], "as_ranges": True},
    "packed": {"lengths": [9, 30, 1], "function": "attention_varlen_backward"},
}


def test_the_backward_pass_counts_two_and_a_half_forward_passes():
    assert suite.parse("backward", SHAPE | CASES["dense"]).flops == 2.5 * 2 * 2 * 4 * 40 * 40 * 32


@pytest.mark.parametrize("kind", CASES)
def test_the_check_accepts_the_reference_of_our_call_and_nothing_else(kind, monkeypatch):
    monkeypatch.setattr(contenders, "aot_attention", reference)
    torch.manual_seed(0)
    case = suite.parse("backward", SHAPE | CASES[kind])
    given = inputs.make_inputs(case, "cpu")
    given = given._replace(q=given.q.float(), k=given.k.float(), v=given.v.float())
    grad_out = torch.randn_like(given.q)
    right = contenders.our_backward(case, given)(grad_out)
    dq, dk, dv = (torch.from_numpy(x).bfloat16() for x in right)
    expected = backward.expected_gradients(case, given, grad_out)
    assert backward.fault(case, (dq, dk, dv), expected) is None
    assert "k is off by" in backward.fault(case, (dq, dk * 1.05, dv), expected)
    dv[0, 0, 0] = torch.nan
    assert "v is not finite" in backward.fault(case, (dq, dk, dv), expected)
