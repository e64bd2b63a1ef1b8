"""The models, adapters and text that the comparison runs on."""

import hashlib
import inspect
import itertools
import json.decoder
import shutil
from functools import cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open

import torch_lm_utils as tlu

CACHE = Path.home() / ".cache" / "torch_lm_utils-benchmarks"

SMALL = "SmolLM2-135M-Instruct"
MEDIUM = "SmolLM2-360M-Instruct"
SPARSE = "granite-3.1-1b-a400m-instruct"
LARGE = "Llama-3.2-1B's shape"
WINDOWED = "Gemma-3-270M's shape"
HYBRIDS = QWEN, GEMMA, LFM = "Qwen3.5-0.8B's shape", "Gemma-4-E2B's shape", "LFM2-1.2B's shape"

# Models that are timed on random weights.
_SHAPES: dict[str, dict[str, object]] = {
    LARGE: {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500000.0,
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    WINDOWED: {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_hidden_layers": 18,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "sliding_window": 512,
    },
    QWEN: {
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]},
    },
    GEMMA: {
        "model_type": "gemma4_text",
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_hidden_layers": 35,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
    },
    LFM: {
        "model_type": "lfm2",
        "hidden_size": 2048,
        "num_hidden_layers": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
}


@cache
def checkpoint(name: str) -> Path:
    """The local folder of one of the models."""
    if name in _SHAPES:
        return _random_checkpoint(CACHE / name.replace("'s ", "-"), _SHAPES[name])
    owner = "ibm-granite" if name == SPARSE else "HuggingFaceTB"
    return Path(snapshot_download(f"{owner}/{name}", allow_patterns=["*.json", "model.safetensors"]))


def cache_key(folder: Path, maker: str) -> str:
    """For a file that is made from the checkpoint in `folder`. `maker` changes when the result would."""
    stamps = [(str(path.resolve()), path.stat().st_mtime_ns) for path in sorted(folder.glob("*.safetensors"))]
    return hashlib.sha256(repr([stamps, maker]).encode()).hexdigest()[:16]


def prose_ids(count: int, model: str = SMALL) -> list[int]:
    """The first `count` tokens of prose.txt, which repeats only after more than 1,024."""
    ids = _encode(Path(__file__).with_name("prose.txt").read_text(encoding="utf-8"), model)
    return list(itertools.islice(itertools.cycle(ids), count))


def held_out_texts(count: int, model: str) -> dict[str, list[int]]:
    """`count` tokens of prose and of code, which calibration does not see."""
    return {"prose": prose_ids(count, model), "code": _encode(inspect.getsource(json.decoder), model)[:count]}


def _encode(text: str, model: str) -> list[int]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(checkpoint(SMALL if model in _SHAPES else model) / "tokenizer.json"))
    return tokenizer.encode(text).ids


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


def _random_checkpoint(folder: Path, fields: dict[str, object]) -> Path:
    from transformers import AutoConfig, AutoModelForCausalLM

    if (folder / "config.json").exists():
        return folder
    config = AutoConfig.for_model(**fields, dtype="bfloat16")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: torch.empty(weight.shape, dtype=torch.bfloat16).normal_(std=0.02, generator=generator)
        if weight.ndim > 1
        else torch.ones(weight.shape, dtype=torch.bfloat16)
        for name, weight in model.state_dict().items()
        if not (name == "lm_head.weight" and config.tie_word_embeddings)
    }
    folder.mkdir(parents=True, exist_ok=True)
    tlu.save_tensors(weights, folder / "model.safetensors", metadata={"format": "pt"})
    _add_tokenizer(folder, config)
    config.save_pretrained(folder)  # Last, so that it marks a complete folder.
    return folder


def _add_tokenizer(folder: Path, config: Any) -> None:
    """llama.cpp's converter insists on one, and for Gemma 4 on one of its own kind and size."""
    if config.model_type != "gemma4_text":
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(checkpoint(SMALL) / name, folder / name)
        return
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    pieces = ["<pad>", "<eos>", "<bos>", "\n", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += map(str, range(config.vocab_size - len(pieces)))
    tokenizer = Tokenizer(
        models.BPE({piece: i for i, piece in enumerate(pieces)}, [("1", "0")], byte_fallback=True)
    )
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback()])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<bos>", eos_token="<eos>").save_pretrained(
        folder
    )
