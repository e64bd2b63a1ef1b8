"""llama.cpp through its C interface, as the peer to compare with.

It must be compiled for the machine that runs it:

    CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" pip install --no-binary llama-cpp-python llama-cpp-python
"""

import ctypes
import sys
import time
import weakref
from collections.abc import Sequence
from pathlib import Path

import llama_cpp
import numpy as np
import torch

_LOG_LEVEL_ERROR = 4


@llama_cpp.llama_log_callback
def _log_errors(level: int, text: bytes, _: object) -> None:
    if level == _LOG_LEVEL_ERROR:
        sys.stderr.write(text.decode(errors="replace"))


llama_cpp.llama_log_set(_log_errors, None)
llama_cpp.llama_backend_init()


def system_info() -> str:
    """The version, and the instruction sets that it was compiled for."""
    features = llama_cpp.llama_print_system_info().decode().replace(" = 1 |", "").strip()
    return f"llama-cpp-python {llama_cpp.__version__}, {features}"


class LlamaCpp:
    """A GGUF model, with torch's thread count. `sequences` share the `context`. `lora` is an adapter."""

    def __init__(
        self,
        path: Path,
        *,
        context: int = 1024,
        sequences: int = 1,
        flash_attention: bool = False,
        lora: Path | None = None,
    ) -> None:
        model_options = llama_cpp.llama_model_default_params()
        model_options.n_gpu_layers = 0
        start = time.perf_counter()
        model = llama_cpp.llama_model_load_from_file(bytes(path), model_options)
        self.load_seconds = time.perf_counter() - start
        if not model:
            raise RuntimeError(f"llama.cpp could not load {path}")
        self._vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

        options = llama_cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = context
        options.n_seq_max = sequences
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.flash_attn_type = (
            llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
            if flash_attention
            else llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        self._context = llama_cpp.llama_init_from_model(model, options)
        if not self._context:
            raise RuntimeError(f"llama.cpp could not make a context for {path}")
        weakref.finalize(self, _free, self._context, model)

        if lora is not None:
            adapter = llama_cpp.llama_adapter_lora_init(model, bytes(lora))
            if not adapter:
                raise RuntimeError(f"llama.cpp could not load the adapter {lora}")
            adapters = (llama_cpp.llama_adapter_lora_p_ctypes * 1)(adapter)
            llama_cpp.llama_set_adapters_lora(self._context, adapters, 1, (ctypes.c_float * 1)(1.0))

    def reset(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)

    def feed(self, ids: Sequence[int], *, all_logits: bool = False) -> torch.Tensor:
        """Float32 logits `[vocab]` after the last id, or `[len(ids), vocab]`."""
        self._decode(ids, all_logits)
        shape = (len(ids), self._vocab) if all_logits else (self._vocab,)
        return torch.from_numpy(
            np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape).copy()
        )

    def seconds(self, steps: Sequence[Sequence[int]]) -> float:
        """Feed each list of ids in turn. Only the time inside llama.cpp counts."""
        return sum(self._decode(ids, all_logits=False) for ids in steps)

    def batch_seconds(self, parts: Sequence[Sequence[int]], position: int) -> float:
        """Feed some ids to each sequence from this position on, in one batch, with logits after the last."""
        batch = llama_cpp.llama_batch_init(sum(map(len, parts)), 0, 1)
        for sequence, ids in enumerate(parts):
            for offset, token in enumerate(ids):
                i = batch.n_tokens
                batch.token[i], batch.pos[i] = token, position + offset
                batch.logits[i] = offset == len(ids) - 1
                batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
                batch.n_tokens += 1
        seconds = self._run(batch)
        llama_cpp.llama_batch_free(batch)
        return seconds

    def _decode(self, ids: Sequence[int], all_logits: bool) -> float:
        tokens = (llama_cpp.llama_token * len(ids))(*ids)
        batch = llama_cpp.llama_batch_get_one(tokens, len(ids))
        if all_logits:
            batch.logits = (ctypes.c_int8 * len(ids))(*[1] * len(ids))
        return self._run(batch)

    def _run(self, batch: llama_cpp.llama_batch) -> float:
        start = time.perf_counter()
        status = llama_cpp.llama_decode(self._context, batch)
        llama_cpp.llama_synchronize(self._context)
        seconds = time.perf_counter() - start
        if status:
            raise RuntimeError(f"llama_decode failed with status {status}")
        return seconds


def _free(context: int, model: int) -> None:
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
