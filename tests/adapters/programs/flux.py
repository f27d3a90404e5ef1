"""diffusers' Flux on its default and "flash" back ends, and a VAE with a head of 512."""

import diffusers
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from comparing import compare

torch.manual_seed(0)
torch.backends.cudnn.enabled = False  # It takes seconds to load.
with torch.device("cuda"):
    transformer = diffusers.FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, num_attention_heads=2, joint_attention_dim=32,
        pooled_projection_dim=32,
    ).half()  # fmt: skip
    vae = diffusers.AutoencoderKL(block_out_channels=(512,), latent_channels=16).half()
    grid = torch.cartesian_prod(torch.zeros(1), torch.arange(16.0), torch.arange(16.0))
    inputs = {
        "hidden_states": torch.randn(2, 256, 64).half(),
        "encoder_hidden_states": torch.randn(2, 77, 32).half(),
        "pooled_projections": torch.randn(2, 32).half(),
        "timestep": torch.rand(2).half(),
        "img_ids": grid,
        "txt_ids": torch.zeros(77, 3),
    }
weight = transformer.transformer_blocks[0].attn.to_q.weight


def results():
    latents = transformer(**inputs).sample
    images = vae.decode(latents.view(2, 32, 32, 16).permute(0, 3, 1, 2)).sample
    (gradient,) = torch.autograd.grad(images[:, 0].sum(), weight)
    return {"latents": latents, "images": images, "gradient": gradient}


with sdpa_kernel(SDPBackend.MATH):
    expected = results()
compare(results(), expected, 1e-2)
transformer.set_attention_backend("flash")
vae.set_default_attn_processor()
compare(results(), expected, 1e-2)
