"""What it takes beyond LoRA to teach a base model to chat: the rows of its tokens, and where to stop."""

import json
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lm_utils.decoder.linear import look_up
from torch_lm_utils.lora.adapter import Adapter
from torch_lm_utils.lora.module_paths import bare
from torch_lm_utils.lora.update import Update
from torch_lm_utils.models.weights import EMBEDDING, HEAD, Weights
from torch_lm_utils.sequence.engine import Binding
from torch_lm_utils.text.tokenizer.assets import TextAssets
from torch_lm_utils.training.scoring import Scored

# SmolLM2-135M's <|im_end|> has a cosine of 0.9999 with an unused token, and of 0.99 in the Instruct model.
_TWIN_COSINE = 0.998
# Of a usual row's length.
_BLANK_LENGTH = 1e-3
_SAMPLED_ROWS = 256


def with_end_tokens(adapter: Adapter, assets: TextAssets, end_tokens: Set[int]) -> Adapter:
    """The adapter, with a generation config if `chat` would not stop at these tokens without one."""
    if end_tokens <= assets.eos_token_ids:
        return adapter
    config = assets.generation_config.json() | {"eos_token_id": sorted(assets.eos_token_ids | end_tokens)}
    files = {**adapter.tokenizer_files, "generation_config.json": json.dumps(config, indent=2).encode()}
    return replace(adapter, tokenizer_files=files)


def with_untrained_rows(adapter: Adapter, binding: Binding, sequences: Sequence[Scored]) -> Adapter:
    """The adapter, with PEFT's trainable tokens for the added tokens that the model has never learnt.

    Tokens that pretraining never saw all end up with the same row in the head, or with zeros. No change to
    the layers can then make one of them likelier than the others, so the model could not end its turn.
    """
    weights = binding.weights
    added = binding.assets.tokenizer._backend.get_added_tokens_decoder()
    tokens = [token for token in sorted(added) if token < weights.vocab_size]
    if {bare(EMBEDDING), HEAD} & set(map(bare, adapter)):
        return adapter
    read = {token for ids, _ in sequences for token in ids}.intersection(tokens)
    written = {ids[position] for ids, targets in sequences for position in targets}.intersection(tokens)
    untrained = _blank(weights, EMBEDDING, read) | _blank(weights, HEAD, written)
    if written:
        untrained |= _twins(weights, written, tokens)
    if not untrained:
        return adapter

    updates, ids = dict(adapter), tuple(sorted(untrained))
    for path in [EMBEDDING] if weights.is_tied else [EMBEDDING, HEAD]:
        rows, blank = _rows(weights, path, ids), _blank(weights, path, ids)
        # The gradient of a norm explodes at a row of zeros.
        rows[torch.tensor([token in blank for token in ids])] = _usual_rows(weights, path).mean(0)
        updates[path] = Update(token_ids=ids, token_rows=rows)
    return replace(adapter, _updates=updates)


def _twins(weights: Weights, tokens: Set[int], among: Sequence[int]) -> set[int]:
    """Those `tokens` whose row in the head is nearly that of another one `among` these."""
    cosines = F.normalize(_rows(weights, HEAD, tokens)) @ F.normalize(_rows(weights, HEAD, among)).T
    counts = (cosines > _TWIN_COSINE).sum(1).tolist()
    return {token for token, count in zip(tokens, counts, strict=True) if count > 1}


def _blank(weights: Weights, path: str, tokens: Iterable[int]) -> set[int]:
    shortest = _BLANK_LENGTH * _usual_rows(weights, path).norm(dim=1).median()
    return {token for token in tokens if _rows(weights, path, [token]).norm() < shortest}


def _usual_rows(weights: Weights, path: str) -> Tensor:
    return _rows(weights, path, range(0, weights.vocab_size, max(weights.vocab_size // _SAMPLED_ROWS, 1)))


def _rows(weights: Weights, path: str, tokens: Iterable[int]) -> Tensor:
    return look_up(weights.linears[path], torch.tensor(list(tokens), dtype=torch.long, device=weights.device))
