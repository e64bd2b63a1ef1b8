"""The models, adapters and text that the comparison runs on."""

import itertools
from functools import cache
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.torch import save_file

import torch_lm_utils as tlu

CACHE = Path.home() / ".cache" / "torch_lm_utils-benchmarks"

SMALL = "SmolLM2-135M-Instruct"
MEDIUM = "SmolLM2-360M-Instruct"
LARGE = "Llama-3.2-1B's shape"


@cache
def checkpoint(name: str) -> Path:
    """The local folder of one of the three models."""
    if name == LARGE:
        return _random_llama_1b()
    return Path(snapshot_download(f"HuggingFaceTB/{name}", allow_patterns=["*.json", "model.safetensors"]))


def prose_ids(count: int) -> list[int]:
    """The first `count` SmolLM2 tokens of prose.txt, which repeats only after more than 1,024."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(checkpoint(SMALL) / "tokenizer.json"))
    ids = tokenizer.encode(Path(__file__).with_name("prose.txt").read_text(encoding="utf-8")).ids
    return list(itertools.islice(itertools.cycle(ids), count))


def random_adapter(folder: Path, seed: int, rank: int = 16) -> tlu.Adapter:
    """A float32 adapter on all seven projections of every layer."""
    generator, state = torch.Generator().manual_seed(seed), {}
    with safe_open(folder / "model.safetensors", "pt") as file:
        for name in file.keys():  # noqa: SIM118
            if name.endswith("_proj.weight"):
                rows, columns = file.get_slice(name).get_shape()
                module = "base_model.model." + name.removesuffix(".weight")
                state[f"{module}.lora_A.weight"] = torch.randn(rank, columns, generator=generator) * 0.02
                state[f"{module}.lora_B.weight"] = torch.randn(rows, rank, generator=generator) * 0.02
    return tlu.load_adapter(state, lora_scaling=2.0)


def _random_llama_1b() -> Path:
    from transformers import LlamaConfig, LlamaForCausalLM

    folder = CACHE / "llama-1b-shape"
    if (folder / "config.json").exists():
        return folder
    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        tie_word_embeddings=True,
        dtype="bfloat16",
        rope_parameters={
            "rope_type": "llama3",
            "rope_theta": 500000.0,
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    )
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in LlamaForCausalLM(config).named_parameters()}
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: (
            torch.randn(shape, generator=generator) * 0.02 if len(shape) == 2 else torch.ones(shape)
        ).bfloat16()
        for name, shape in shapes.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    config.save_pretrained(folder)  # Last, so that it marks a complete folder.
    return folder
