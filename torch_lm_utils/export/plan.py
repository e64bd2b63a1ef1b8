"""The options of an export, and the stages that they cut a model into."""

from dataclasses import dataclass, replace
from itertools import pairwise

from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.export.lora_inputs import lora_inputs
from torch_lm_utils.export.runtimes.base import Runtime
from torch_lm_utils.export.signature import FolderSignature
from torch_lm_utils.export.stages import Stage, embedding_stage, head_stage, layers_stage, per_layer_stage
from torch_lm_utils.models.config.decoder import DecoderConfig
from torch_lm_utils.models.weights import Weights

MAX_TOKEN_BATCH = 4096
MAX_TOKEN_BATCHES = 16


@dataclass(frozen=True)
class Plan:
    runtime: Runtime
    token_batches: tuple[int, ...]
    cache_length: int
    chunks: tuple[range, ...]
    lora_rank: int | None

    @property
    def capacity(self) -> int:
        """The entries in a cache, which has room for the padding after the last token."""
        return self.cache_length + max(self.token_batches) - 1

    def stages(self, weights: Weights) -> list[Stage]:
        """For each token batch, its stages in the order in which they run. `export.json` has this order."""
        config, attention = weights.config, self.runtime.fused_attention(weights.config)
        stages = []
        for tokens in self.token_batches:
            stages.append(embedding_stage(weights, tokens))
            if config.per_layer_inputs:
                stages.append(per_layer_stage(weights, tokens))
            for i, layers in enumerate(self.chunks):
                signature = FolderSignature(
                    config,
                    layers,
                    tokens,
                    self.cache_length,
                    capacity=self.capacity,
                    in_place=bool(attention),
                    trims_caches=self.runtime.has_dynamic_shapes,
                )
                stages.append(layers_stage(f"chunk_{i}", weights, signature, attention))
            stages.append(head_stage(weights, tokens))
        return [replace(stage, lora=lora_inputs(weights, stage.paths, self.lora_rank)) for stage in stages]


def cut(config: DecoderConfig, count: int) -> tuple[range, ...]:
    """Cut the layers into `count` nearly equal chunks, keeping layers that share a KV cache together."""
    layers = config.num_hidden_layers
    sources = [block.kv_source for block in config.attention_layers.values() if block.kv_source is not None]
    last = min(sources, default=layers - 1)  # No chunk can start later.
    if count > last + 1:
        raise UnsupportedError(
            f"This {config.model_type} model can be exported in at most {last + 1} chunks, not {count}: "
            f"layers {last} to {layers - 1} share caches, and so stay together."
        )
    starts = [min(layers * i // count, last * i // max(count - 1, 1)) for i in range(count)]
    return tuple(range(*ends) for ends in pairwise([*starts, layers]))
