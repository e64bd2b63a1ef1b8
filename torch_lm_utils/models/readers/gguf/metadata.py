"""Typed access to an architecture's keys. It tracks which were read, so that the rest can be refused."""

from typing import Any

import numpy as np

from torch_lm_utils.errors import FormatError, UnsupportedError
from torch_lm_utils.models.config.fields import MAX_LAYERS, MAX_LENGTH, Fields
from torch_lm_utils.models.readers.gguf.architectures import ARCHITECTURES
from torch_lm_utils.models.readers.gguf.ollama import in_llama_cpp_layout
from torch_lm_utils.storage.formats.gguf_file import GgufFile
from torch_lm_utils.storage.sources.model_source import check_is_model

ADVICE = "Load the model's safetensors checkpoint instead."
_RISK = f"It could change the results. {ADVICE}"
# These change nothing for text, or only repeat the sizes of tensors, which are checked.
_HARMLESS = (
    *("vocab_size", "feed_forward_length", "attention.head_dim"),
    *("attention.value_length", "attention.value_length_swa"),
    *("ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.inner_size", "ssm.time_step_rank"),
    *("expert_feed_forward_length", "expert_shared_feed_forward_length", "full_attention_interval"),
    *("rope.dimension_sections", "rope.section_order", "n_deepstack_layers", "deepstack_mapping"),
    *("rope.scaling.finetuned", "rope.scaling.original_context_length", "attention.layer_norm_epsilon"),
    *("pooling_type", "tensor_data_layout", "use_parallel_residual"),
)
# A key that the family does not use is accepted if it has this value, which has no effect.
_NEUTRAL = {
    **dict.fromkeys(("expert_count", "expert_used_count", "expert_shared_count"), 0),
    **dict.fromkeys(("expert_group_count", "expert_group_used_count"), 0),
    **dict.fromkeys(("attention.max_alibi_bias", "attention.clamp_kqv", "attention.sliding_window"), 0),
    **dict.fromkeys(("attention.causal", "expert_weights_norm"), True),
    **dict.fromkeys(("expert_weights_scale", "rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor"), 1),
    "expert_gating_func": 1,  # Softmax. 2 is sigmoid.
    # Only Ollama writes these.
    "ssm.v_head_reordered": True,
    "norm_top_k_prob": True,
    "rope.scaling.mscale": 1,
}


class Metadata:
    """The keys of `file` that start with its architecture's name, looked up without that prefix."""

    def __init__(self, file: GgufFile) -> None:
        check_is_model(file)
        everything = Fields(file.fields, file.origin)
        name = everything.choice("general.architecture", ARCHITECTURES)
        # The matrices of such a file work on inputs that have gone through a Hadamard transform.
        for key in file.fields:
            if key.startswith("prism."):
                raise everything.unsupported(key, _RISK)
        file, prefix = in_llama_cpp_layout(file, name), f"{name}."
        values = {key.removeprefix(prefix): file.fields[key] for key in file.fields if key.startswith(prefix)}
        self.file, self.architecture = file, ARCHITECTURES[name]
        self._fields = Fields(values, file.origin, prefix).over(self.architecture.assumed)
        self._unread = set(values)
        self.blocks = self.integer("block_count", high=MAX_LAYERS)
        self.layers = self.blocks - self.integer("nextn_predict_layers", 0, low=0, high=self.blocks - 1)
        """The decoder's layer count. Later blocks are for multi-token prediction, and are not used."""

    def is_set(self, key: str) -> bool:
        """Whether the key is there and not 0, which llama.cpp writes for "none"."""
        return self.value(key) not in (None, 0)

    def value(self, key: str, default: Any = None) -> Any:
        """A value of any type."""
        self._unread.discard(key)
        return self._fields.values.get(key, default)

    def integer(self, key: str, default: int | None = None, *, low: int = 1, high: int = MAX_LENGTH) -> int:
        """A whole number. Without a `default`, the key is required."""
        return self._with(key, default).integer(key, low=low, high=high)

    def number(self, key: str, default: float | None = None) -> float:
        """A positive float32, as the shortest decimal that rounds to it."""
        return float(str(np.float32(self._with(key, default).number(key))))

    def optional(self, key: str) -> float | None:
        """A positive number, if the key is set."""
        return self.number(key) if self.is_set(key) else None

    def each_layer(self, key: str, default: int | None = None) -> list[int]:
        """A size for each layer, from a list or from one number for all."""
        if not isinstance(self.value(key), list):
            return [self.integer(key, default)] * self.layers
        entries = self._fields.entries(key, self.blocks, "block")
        return [listed.integer(name, low=0) for listed, name in entries[: self.layers]]

    def pattern(self, key: str, default: int | None = None) -> list[bool]:
        """A flag for each layer, from a list, or from a period whose last layer is false. 0 has no end."""
        flags = self.value(key)
        if not isinstance(flags, list):
            period = self.integer(key, default, low=0)
            return [not period or (index + 1) % period != 0 for index in range(self.layers)]
        if len(flags) != self.blocks or any(flag not in (0, 1) for flag in flags):
            raise self._fields.invalid(key, f"a list of {self.blocks} flags, one for each block")
        return [bool(flag) for flag in flags[: self.layers]]

    def has_tensor(self, *endings: str) -> bool:
        """Whether the name of any tensor ends in one of these ways."""
        return any(name.endswith(endings) for name in self.file.tensors)

    def rows(self, name: str) -> int:
        """The number of rows in a matrix that the file must have."""
        if name not in self.file.tensors or len(self.file.tensors[name].shape) != 2:
            raise FormatError(f"{self.file.origin} has no matrix {name}, so it is not a whole model.")
        return self.file.tensors[name].shape[0]

    def refuse_unread(self) -> None:
        """Refuse any key that was not asked for, unless it is known to leave the results as they are."""
        unknown = self._unread.difference(_HARMLESS)
        required = {key: _NEUTRAL.get(key) for key in unknown} | dict(self.architecture.fixed)
        for key, value in self._fields.values.items():
            if key in required and value != required[key]:
                raise self.unsupported(key)

    def unsupported(self, key: str, advice: str = _RISK) -> UnsupportedError:
        return self._fields.unsupported(key, advice)

    def _with(self, key: str, default: Any) -> Fields:
        return Fields({key: self.value(key, default)}, self._fields.origin, self._fields.path)
