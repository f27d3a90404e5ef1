"""A padded batch through a small random Llama. Run: python examples/transformers_generate.py

A real model takes the same argument: from_pretrained(..., attn_implementation=register()).
"""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from aot_attention.transformers import register


def main(device: str = "cuda") -> None:
    config = LlamaConfig(
        vocab_size=1000,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        pad_token_id=0,
        eos_token_id=None,
    )
    model = AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16, attn_implementation=register()
    ).to(device)
    prompts = torch.tensor([[5, 17, 240, 9, 33], [0, 0, 0, 71, 8]], device=device)
    print(model.generate(prompts, attention_mask=prompts != 0, max_new_tokens=8).tolist())


if __name__ == "__main__":
    main()
