"""A model that asks for FlashAttention trains, generates and batches."""

import torch
import transformers
from transformers.generation.continuous_batching import continuous_api

from comparing import compare

# After its warm-up, transformers clears its inputs on the default stream, and fills them on another
# without waiting. On a busy GPU the two may swap, whatever the attention is.
reset = continuous_api.ContinuousBatchProcessor.reset
continuous_api.ContinuousBatchProcessor.reset = lambda self: (reset(self), torch.cuda.synchronize())

torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=300, hidden_size=512, intermediate_size=256, num_hidden_layers=2,
    num_attention_heads=4, num_key_value_heads=2, initializer_range=0.05, attention_dropout=0.1,
)  # fmt: skip
model = transformers.AutoModelForCausalLM.from_config(
    config, dtype=torch.float16, attn_implementation="flash_attention_2"
).cuda()
ids = torch.randint(3, 300, (3, 200), device="cuda")
mask = torch.arange(200, device="cuda") >= torch.tensor([[0], [45], [170]], device="cuda")
weight = model.model.layers[0].self_attn.k_proj.weight
assert model.train()(ids, labels=ids).loss.isfinite()
model.eval()

settings = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": -1, "pad_token_id": 0}
generated = model.generate(
    ids, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **settings
)
batched = model.generate_batch(
    [row[keep].tolist() for row, keep in zip(ids, mask, strict=True)],
    transformers.GenerationConfig(**settings),
    transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=128),
    progress_bar=False,
)
batched = torch.tensor([result.generated_tokens for result in batched.values()], device="cuda")


def results():
    logits = model(ids, attention_mask=mask).logits[mask]
    return {"logits": logits, "gradient": torch.autograd.grad(logits[:, 0].sum(), weight)[0]}


def logits_of(new):
    whole = torch.cat([ids, new], 1), torch.cat([mask, torch.ones_like(new).bool()], 1)
    return model(*whole).logits[:, -5:-1]


actual = results() | {"generate": torch.stack(generated.logits, 1)}
model.set_attn_implementation("eager")
expected = results() | {"generate": logits_of(generated.sequences[:, -4:])}
# Each token that batching chose is the eager model's best, or as good to within rounding.
actual["generate_batch"] = logits_of(batched).gather(2, batched[..., None])[..., 0]
expected["generate_batch"] = logits_of(batched).amax(2)
compare(actual, expected, 1e-2)
