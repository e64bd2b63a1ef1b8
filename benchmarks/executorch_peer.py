"""ExecuTorch's own Llama export, behind the interface of `Engine`."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file

from benchmarks.checkpoints import CACHE
from benchmarks.engines import WallClock

TOKEN_BATCH, CACHE_LENGTH = 128, 1024
_EXPORTER = "executorch.examples.models.llama.export_llama"
# Its recipe for phones: int8 activations on int4 weights, all that XNNPACK takes, and its own attention.
_RECIPE = (
    "--model smollm2 -kv --use_sdpa_with_kv_cache -X --xnnpack-extended-ops -qmode 8da4w -G 32 -E 8,0 "
    f"-d fp32 --max_seq_length {TOKEN_BATCH + 1} --max_context_length {CACHE_LENGTH}"
)
_META_NAMES = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{name}_proj": f"attention.w{name}" for name in "qkvo"},
    **{f"mlp.{name}_proj": f"feed_forward.w{i}" for i, name in enumerate(("gate", "down", "up"), 1)},
}


class ExecuTorchLlama(WallClock):
    """It gives only the last token's logits."""

    def __init__(self, folder: Path) -> None:
        from executorch.extension.pybindings.portable_lib import _load_for_executorch  # isort: skip
        import executorch.extension.llm.custom_ops.custom_ops
        import executorch.kernels.quantized  # noqa: F401

        self.path = CACHE / f"{folder.name}-8da4w.pte"
        if not self.path.exists():
            _export(folder, self.path)
        self._module, self._position = _load_for_executorch(str(self.path)), 0

    def reset(self) -> None:
        self._position = 0

    def feed(self, ids: Sequence[int]) -> torch.Tensor:
        for batch in torch.tensor([ids]).split(TOKEN_BATCH, dim=1):
            [logits] = self._module.forward([batch, torch.tensor([self._position])])
            self._position += batch.shape[1]
        return logits[0]


def _export(folder: Path, path: Path) -> None:
    config, tensors = json.loads((folder / "config.json").read_text()), {}
    heads = config["num_attention_heads"]
    for name, tensor in load_file(folder / "model.safetensors").items():
        for ours, theirs in _META_NAMES.items():
            name = name.replace(ours, theirs)
        if name.endswith(("wq.weight", "wk.weight")):  # Meta's rope pairs neighbouring rows.
            tensor = (
                tensor.unflatten(0, (-1, 2, config["hidden_size"] // heads // 2))
                .transpose(1, 2)
                .flatten(0, 2)
            )
        tensors[name] = tensor.float()
    sizes = {
        "dim": config["hidden_size"],
        "hidden_dim": config["intermediate_size"],
        "n_heads": heads,
        "n_kv_heads": config["num_key_value_heads"],
        "n_layers": config["num_hidden_layers"],
        "norm_eps": config["rms_norm_eps"],
        "rope_theta": config["rope_theta"],
        "vocab_size": config["vocab_size"],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        torch.save(tensors | {"output.weight": tensors["tok_embeddings.weight"]}, Path(scratch, "model.pth"))
        Path(scratch, "params.json").write_text(json.dumps(sizes), encoding="utf-8")
        command = f"-m {_EXPORTER} {_RECIPE} -c model.pth -p params.json -n out.pte"
        subprocess.run([sys.executable, *command.split()], cwd=scratch, check=True, stdout=subprocess.DEVNULL)
        Path(scratch, "out.pte").rename(path)
