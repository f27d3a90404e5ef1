"""Models that have attention classes of their own, and so cannot take a registered function."""

import torch
import transformers

from comparing import compare

torch.manual_seed(0)
SIZES = {"vocab_size": 300, "hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 2}
ids = torch.randint(3, 300, (2, 90), device="cuda")
mask = torch.arange(90, device="cuda") >= torch.tensor([[0], [45]], device="cuda")


def results(kind, implementation, own):
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **own, initializer_range=0.05)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=implementation, dtype=torch.float16
    )
    logits = model.cuda().eval()(ids, attention_mask=mask).logits[mask]
    (gradient,) = torch.autograd.grad(logits[:, 0].sum(), model.get_input_embeddings().weight)
    return {f"{kind} logits": logits, f"{kind} gradient": gradient}


for kind, implementation, own in [
    ("falcon", "sdpa", {}),
    ("falcon", "flash_attention_2", {}),
    ("gptj", "flash_attention_2", {}),
    ("gpt_neo", "flash_attention_2", {"attention_types": [[["global"], 2]], "num_layers": 2}),
]:
    compare(results(kind, implementation, own), results(kind, "eager", own), 2e-2)
