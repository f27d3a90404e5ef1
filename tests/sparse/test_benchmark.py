"""The nsa group's inputs and its check, on the CPU."""

from operator import attrgetter

import numpy as np
import pytest

from aot_attention import reference

torch = pytest.importorskip("torch")

from benchmarks import contenders, inputs, sparse, suite  # noqa: E402

SHAPE = {"b": 1, "sq": 1300, "h": 2, "hk": 1, "d": 16}


@pytest.mark.parametrize("function", ["selected_attention", "nsa.attention"])
def test_the_check_accepts_the_reference_and_not_dense_attention(function):
    torch.manual_seed(0)
    case = suite.parse("nsa", SHAPE | {"function": function})
    given = inputs.make_inputs(case, "cpu")
    args = [x.float() if x.is_floating_point() else x for x in contenders.arguments(case, given)[0]]
    options = {}
    if function == "nsa.attention":
        for name, array in zip(("k_compressed", "v_compressed"), args[1:3], strict=True):
            options[name] = torch.from_numpy(reference.nsa.mean_pool(array)).bfloat16().float()
    expected = inputs.Expected(case, given)
    out = attrgetter(function)(reference)(*args, **options)
    assert expected.fault(torch.from_numpy(out)) is None
    assert "off by" in expected.fault(torch.from_numpy(reference.attention(*args[:3], causal=True)))


@pytest.mark.parametrize("shared", [0, 10])
def test_a_token_selects_its_own_block_the_first_and_distinct_earlier_ones(shared):
    torch.manual_seed(0)
    case = suite.parse("nsa", SHAPE | {"sq": 8192, "shared_blocks": shared})
    rows = sparse.draw_selection(case, "cpu").block_indices[0, :, 0].numpy()
    for token in (0, 200, 1023, 8191):
        chosen, own = rows[token][rows[token] >= 0], token // 64
        assert len(np.unique(chosen)) == len(chosen) == min(own + 1, 16)
        assert (chosen.min(), chosen.max()) == (0, own)
    assert len(set.intersection(*map(set, rows[-64:]))) == 2 + shared
