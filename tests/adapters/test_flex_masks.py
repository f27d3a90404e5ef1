"""FlexAttention's masks as ours. The reference shows which keys our arguments keep."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask

from aot_attention import explain, reference
from aot_attention.torch import _flex, attention, from_flex_mask

PAGE = Path(__file__).parents[2] / "docs/flex_attention.md"
SETUP, *RECIPES = re.findall(
    r"```python\n(.*?)```",
    PAGE.read_text().split("## Common masks")[1].split("\n## ")[0],
    re.DOTALL,
)


def rule_name(recipe):
    return re.search(r"def (\w+)", recipe)[1]


def kept_by(options, batch, heads, queries, keys):
    """With equal scores and the identity for v, the output shows the mask."""
    options = {n: x.numpy() if torch.is_tensor(x) else x for n, x in options.items()}
    q, k = (np.zeros((batch, rows, heads, 1), bfloat16) for rows in (queries, keys))
    v = np.broadcast_to(np.eye(keys, dtype=q.dtype)[:, None], (batch, keys, heads, keys))
    explain(attention, q, k, k, **options, device="sm_90")  # It checks shapes and dtypes.
    return torch.from_numpy(reference.attention(q, k, v, **options) > 0).transpose(1, 2)


@pytest.mark.parametrize("recipe", RECIPES, ids=rule_name)
def test_the_pages_recipes_and_the_helper_give_flex_attentions_mask(recipe):
    names = {}
    exec(SETUP.replace('"cuda"', '"cpu"') + recipe, names)
    shape = (2, 2, names["seqlen"], names["seqlen"])
    rule = names[rule_name(recipe)]
    expected = create_mask(rule, *shape, "cpu")
    assert kept_by(names["options"], *shape).equal(expected)
    converted = from_flex_mask(create_block_mask(rule, *shape, "cpu"))
    assert kept_by(converted, *shape).equal(expected)
    assert ("bias" in converted) == ("bias" in names["options"])


@pytest.mark.parametrize("block_size", [128, (32, 256)])
@pytest.mark.parametrize(
    ("rule", "names"),
    [
        (lambda b, h, i, j: (j <= i - 20 * b) & (j > i - 70), {"key_ranges"}),
        (lambda b, h, i, j: (i // 128 + j // 128 + h) % 2 == 0, {"block_mask"}),
        (lambda b, h, i, j: (j // 128 != h) & (j <= i), {"block_mask", "key_ranges"}),
        (lambda b, h, i, j: (i + j) % 3 == h, {"block_mask", "bias"}),
    ],
)
def test_the_helper_uses_the_least_that_will_do(rule, names, block_size, monkeypatch):
    monkeypatch.setattr(_flex, "_SCORES_AT_ONCE", 1)
    shape = (2, 2, 200, 270)
    options = from_flex_mask(create_block_mask(rule, *shape, "cpu", block_size))
    assert options.keys() - {"mask_block"} == names
    assert kept_by(options, *shape).equal(create_mask(rule, *shape, "cpu"))


def test_blocks_that_are_not_listed_are_hidden_and_full_ones_ignore_the_rule():
    counts, partial, full = torch.ones(1, 1, 2), [[[[0, 1], [1, 0]]]], [[[[1, 0], [0, 1]]]]
    lists = (counts, torch.tensor(partial), counts * torch.tensor([1, 0]), torch.tensor(full))
    mask = BlockMask.from_kv_blocks(*[x.int() for x in lists], mask_mod=lambda b, h, i, j: j <= i)
    expected = torch.block_diag(*[torch.ones(128, 128)] * 2).tril().bool()
    expected[:128, 128:] = True
    assert kept_by(from_flex_mask(mask), 1, 1, 256, 256)[0, 0].equal(expected)
