"""Running a checkpoint and an adapter in transformers and PEFT."""

from pathlib import Path
from typing import Any

import torch

from torch_lm_utils.diagnostics.difference import Outputs
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.extras import import_extra
from torch_lm_utils.models.families import WRAPPERS
from torch_lm_utils.storage.formats.json_file import read_json


def reference_outputs(folder: Path, adapter: Path | None, ids: list[int], vocab_size: int) -> Outputs:
    """One float32 pass on the CPU. `adapter` is a PEFT folder, which may bring a new `vocab_size`."""
    model, hidden = _load(folder, adapter, vocab_size), []
    for module in model.modules():
        if type(module).__name__.endswith("DecoderLayer"):
            # Not output_hidden_states, whose last entry has been through the final norm.
            module.register_forward_hook(
                lambda _module, _inputs, output: hidden.append(output[0] if type(output) is tuple else output)
            )
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]
    return Outputs(torch.cat(hidden), logits)


def _load(folder: Path, adapter: Path | None, vocab_size: int) -> Any:
    peft, transformers = import_extra("peft"), import_extra("transformers")
    wrapped = read_json(folder / "config.json")["model_type"] in WRAPPERS
    auto = transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM
    try:
        model: Any = auto.from_pretrained(
            folder,
            dtype=torch.float32,
            attn_implementation="eager",  # The others leave out Gemma 2's soft cap.
            trust_remote_code=False,
            weights_only=True,
            local_files_only=True,
        )
        if hasattr(model, "set_experts_implementation"):  # The default takes only some widths.
            model.set_experts_implementation("eager")
        if model.get_input_embeddings().num_embeddings != vocab_size:
            model.resize_token_embeddings(vocab_size, mean_resizing=False)
        if adapter:
            model = peft.PeftModel.from_pretrained(model, adapter, torch_device="cpu")
    except Exception as error:  # They raise many types, and every one means the same here.
        raise UnsupportedError(
            f"There is nothing to compare with, as transformers or PEFT cannot load these files: {error}"
        ) from error
    return model.eval()
