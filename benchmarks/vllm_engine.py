"""Starts vLLM's engine or its server, for `vllm_check` and `vllm_throughput`."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from typing import Any

# Left to itself, vLLM reports its use, and looks for its own address by way of a public host.
OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}

NO_WARMUP = {"enable_jit_warmup": False, "enable_flashinfer_autotune": False}


def _settings(compiled: bool) -> dict[str, str]:
    """Without torch.compile, vLLM cuts its piecewise graphs as it captures them."""
    return OFFLINE if compiled else OFFLINE | {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}


def start(model: str, backend: str, *, compiled: bool, **arguments: Any) -> Any:
    """An `LLM` in this process, which takes and gives token numbers."""
    os.environ.update(_settings(compiled), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from vllm import LLM

    return LLM(
        model,
        attention_backend=backend,
        dtype="bfloat16",
        skip_tokenizer_init=True,
        kernel_config=NO_WARMUP,
        gpu_memory_utilization=0.01,  # callers size the cache, so that engines can share a GPU
        **arguments,
    )


def generate(engine: Any, prompts: list[list[int]], lengths: list[int], **sampling: Any) -> Any:
    """Greedy continuations of exactly those lengths."""
    from vllm import SamplingParams

    return engine.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        [
            SamplingParams(
                temperature=0, max_tokens=length, ignore_eos=True, detokenize=False, **sampling
            )
            for length in lengths
        ],
        use_tqdm=False,
    )


@contextmanager
def server(model: str, *flags: str, compiled: bool) -> Iterator[Callable[..., Any]]:
    """Runs `vllm serve` on the loopback address. Yields a function that asks for completions."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        host, port = unused.getsockname()

    def ask(path: str, body: str | None = None) -> bytes:
        connection = HTTPConnection(host, port)
        connection.request(
            "POST" if body else "GET", path, body, {"Content-Type": "application/json"}
        )
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(f"vllm serve answered {response.status}: {response.read()!r}")
        return response.read()

    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *flags]
    command += [f"--host={host}", f"--port={port}", f"--kernel-config={json.dumps(NO_WARMUP)}"]
    with subprocess.Popen(command, env=os.environ | _settings(compiled)) as process:
        try:
            while process.poll() is None:
                with suppress(ConnectionRefusedError):
                    ask("/health")
                    break
                time.sleep(0.2)
            else:
                raise RuntimeError(f"vllm serve ended with status {process.returncode}")
            yield lambda **body: json.loads(ask("/v1/completions", json.dumps(body)))
        finally:
            process.terminate()
