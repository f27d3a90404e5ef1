"""Drives one of vLLM's attention layers as its model runner does."""

import torch
import transformers
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.models import ModelRegistry
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import KVCacheLayout, compute_layer_kv_cache_shape_bytes

import _aot_attention_vllm

NAME = "model.layers.0.attention"
REQUESTS, PAGES, PAGE_SIZE = 4, 24, 16  # PAGES is for each request
SPARE = 2  # requests and tokens, as a CUDA graph of a larger batch has


class Model(torch.nn.Module):
    """What vLLM looks for in a generative model. It would inspect one of its own in a process."""

    def __init__(self, vllm_config, prefix): ...
    def embed_input_ids(self, input_ids): ...
    def forward(self, input_ids, positions): ...
    def compute_logits(self, hidden_states): ...


ModelRegistry.register_model("OneLayerForCausalLM", Model)


def configure(folder, model="qwen3", **arguments):
    _aot_attention_vllm.register()
    transformers.AutoConfig.for_model(model, architectures=["OneLayerForCausalLM"]).save_pretrained(
        folder
    )
    arguments = EngineArgs(
        str(folder),
        attention_backend="AOT_ATTENTION",
        dtype="bfloat16",
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=PAGES * PAGE_SIZE,
        max_num_seqs=REQUESTS,
        block_size=PAGE_SIZE,
        **arguments,
    )
    return arguments.create_engine_config()


class Runner:
    def __init__(self, device, folder, make_layer, layout="LBNHC", **arguments):
        self.device, self.config = device, configure(folder, **arguments)
        self.lengths = [0] * REQUESTS
        self.table = (1 + torch.randperm(REQUESTS * PAGES, device=device).int()).view(REQUESTS, -1)
        with set_current_vllm_config(self.config), torch.device(device):
            self.layer = make_layer(cache_config=self.config.cache_config, prefix=NAME)
            self.layer.process_weights_after_loading()
            cached = self.layer.get_kv_cache_config(self.config)
            spec = cached and cached.spec
            builder = self.layer.get_attn_backend().get_builder_cls()
            self.builder = builder(spec, [NAME], self.config, torch.device(device))
            if cached:
                self.layer.bind_kv_cache(_cache(spec, KVCacheLayout[layout].stride_order))

    def slots(self, request, positions):
        return self.table[request, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE

    def metadata(self, counts, spare_tokens, **changes):
        """Gives request `i` the next `counts[i]` tokens, where `counts` is a dictionary."""
        slots = []
        for request, count in counts.items():
            slots.append(
                self.slots(
                    request, self.lengths[request] + torch.arange(count, device=self.device)
                ).long()
            )
            self.lengths[request] += count
        spare = [0] * SPARE if spare_tokens else []
        starts = torch.tensor([0, *counts.values(), *spare]).cumsum(0).int()
        lengths = torch.tensor([self.lengths[request] for request in counts] + spare).int()
        common = CommonAttentionMetadata(
            query_start_loc=starts.to(self.device),
            query_start_loc_cpu=starts,
            seq_lens=lengths.to(self.device),
            seq_lens_cpu_upper_bound=lengths,
            num_reqs=len(lengths),
            num_actual_tokens=int(starts[-1]) + spare_tokens,
            max_query_len=max(counts.values()),
            max_seq_len=int(lengths.max()),
            block_table_tensor=self.table[[*counts, *spare]],
            slot_mapping=torch.cat([*slots, slots[0].new_full((spare_tokens,), -1)]),
        )
        return common.replace(**changes)

    def run(self, common, *inputs, **named):
        with set_current_vllm_config(self.config):
            built = {NAME: self.builder.build(0, common)}
        with set_forward_context(built, self.config, slot_mapping={NAME: common.slot_mapping}):
            return self.layer(*inputs, **named)

    def serve(self, steps, *sequences, spare_tokens=SPARE, shape=None):
        """Feeds `(requests, tokens, ...)` inputs step by step. Returns each request's outputs."""
        outputs = [[] for _ in range(REQUESTS)]
        for counts in steps:
            inputs = [self.take(x, counts, spare_tokens) for x in sequences]
            named = {"output_shape": (len(inputs[0]), shape)} if shape else {}
            out = self.run(self.metadata(counts, spare_tokens), *inputs, **named)
            parts = out.split([*counts.values(), spare_tokens])
            for request, part in zip(counts, parts, strict=False):
                outputs[request].append(part)
        return [torch.cat(parts) for parts in outputs if parts]

    def take(self, sequences, counts, spare_tokens):
        rows = [sequences[i, self.lengths[i] :][:count] for i, count in counts.items()]
        return torch.cat([*rows, torch.full_like(sequences[0, :spare_tokens], torch.nan)])


def _cache(spec, order):
    """The second of two layers that share a buffer, full of NaNs."""
    shape = (2, *compute_layer_kv_cache_shape_bytes(spec, 1 + REQUESTS * PAGES))
    return torch.empty_permuted(shape, order, dtype=torch.int8).fill_(-1)[1].view(spec.dtype)
