"""timm's ViT, in float32 and under autocast."""

import timm
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from comparing import compare

torch.manual_seed(0)
torch.backends.cudnn.enabled = False  # It takes seconds to load.
model = timm.create_model("vit_tiny_patch16_224", depth=2).cuda()
images = torch.randn(2, 3, 224, 224, device="cuda")


def results(is_autocast):
    with torch.autocast("cuda", torch.bfloat16, enabled=is_autocast):
        out = model(images).float()
    (gradient,) = torch.autograd.grad(out.square().mean(), model.blocks[0].attn.qkv.weight)
    return {f"output, autocast {is_autocast}": out, f"gradient, autocast {is_autocast}": gradient}


for is_autocast, tolerance in ((True, 2e-2), (False, 2e-5)):
    with sdpa_kernel(SDPBackend.MATH):
        expected = results(is_autocast)
    compare(results(is_autocast), expected, tolerance)
