"""`quantize=` with `calibration=`: the text to calibrate on, and the walk through the layers."""

import random
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeAlias, cast

import torch
from torch import Tensor

from torch_lm_utils import native
from torch_lm_utils.arguments import token_ids
from torch_lm_utils.decoder.backends.eager import TorchBackend
from torch_lm_utils.decoder.backends.native import NativeBackend
from torch_lm_utils.decoder.observing import Passage
from torch_lm_utils.display import format_bytes
from torch_lm_utils.errors import Error, UnsupportedError
from torch_lm_utils.models.config.decoder import DecoderConfig
from torch_lm_utils.models.weights import Weights, check_quantize, layer_prefix, shared_inputs
from torch_lm_utils.precision import no_autocast
from torch_lm_utils.progress import progress
from torch_lm_utils.quant.calibration import Moments, quantize_together
from torch_lm_utils.quant.layout import INT4, INT8, Layout
from torch_lm_utils.quant.quantizer import Jobs, allocate_for, quantize
from torch_lm_utils.sampling.sampler import Sampler
from torch_lm_utils.sequence.engine import Engine
from torch_lm_utils.sequence.log import Inputs
from torch_lm_utils.sequence.sequence import TokenSequence
from torch_lm_utils.sequence.settings import Settings
from torch_lm_utils.sequence.stepping import as_array, next_logits
from torch_lm_utils.text.tokenizer.assets import TextAssets

Calibration: TypeAlias = str | Sequence[str] | None

_PASSAGE_TOKENS = 256
_PASSAGES = 32
"""How many the model writes for itself."""
_WRITTEN_AT_ONCE = 8
"""More would be little faster, and each has a KV cache."""
_FEW_TOKENS, _MANY_TOKENS = 100, 100_000
"""Given texts outside this range get a warning."""
_SMALL_SHARE = 0.1
"""Beside experts, mixers that are under this share of the weights keep 8 bits."""
_CPU = torch.device("cpu")


def check_calibration(kind: str | None, calibration: Calibration) -> None:
    """Refuse wrong `quantize=` and `calibration=` arguments."""
    check_quantize(kind)
    if calibration is None:
        return
    if kind is None:
        raise ValueError("calibration needs quantize='int4' or quantize='int8'.")
    if isinstance(calibration, str):
        if calibration != "auto":
            raise ValueError(f"calibration must be 'auto' or a list of texts, not {calibration!r:.60}.")
    elif not (isinstance(calibration, Sequence) and all(isinstance(text, str) for text in calibration)):
        raise TypeError("calibration must be 'auto' or a list of strings.")
    elif not any(map(str.strip, calibration)):
        raise ValueError("calibration has no text in it.")


@no_autocast()
def calibrated(
    weights: Weights, assets: TextAssets, kind: str, calibration: str | Sequence[str], int4: Layout = INT4
) -> Weights:
    """Quantise float `weights` to `kind`, on the CPU, to suit the model's own text or the given ones.

    `int4` is the layout that `"int4"` stands for, since an export's runtime may need another.
    """
    if weights.is_quantized:
        raise UnsupportedError(
            f"calibration needs float weights, and these are {' + '.join(weights.formats())}. "
            "Load the original checkpoint."
        )
    weights, config = weights.to(_CPU), weights.config
    backend = (NativeBackend if native.module else TorchBackend)(config)
    length = min(_PASSAGE_TOKENS, config.max_length)
    if calibration == "auto":
        texts = own_texts(Engine(weights.quantized(kind), assets, backend), length)
    else:
        texts = _cut_texts(assets, calibration, length, weights.vocab_size)
        _warn_of_length(sum(map(len, texts)), config)
    passages = [Passage(backend, weights, ids) for ids in texts]

    jobs = _with_more_bits(config, weights.to_quantize(kind, int4=int4))
    groups = [own for paths in shared_inputs(config) if (own := [path for path in paths if path in jobs])]
    in_layers = {path: jobs.pop(path) for group in groups for path in group}
    results = allocate_for(in_layers) | quantize(jobs)  # The others, such as the head, are rounded plainly.
    for index in progress(range(config.num_hidden_layers), "Calibrating", unit="layer"):
        in_layer = [group for group in groups if group[0].startswith(layer_prefix(index))]
        for group, moments in zip(in_layer, _observe(weights, passages, index, in_layer), strict=True):
            matrices = {path: cast(Tensor, weights.linears[path].weight) for path in group}
            results |= quantize_together(matrices, results, moments)
    return weights.with_matrices(results)


def _observe(weights: Weights, passages: list[Passage], layer: int, groups: list[list[str]]) -> list[Moments]:
    """Take the passages through a layer. Gives the moments of the input of each group of its projections."""
    moments = [Moments(weights.linears[group[0]].weight.shape[1]) for group in groups]
    # A group shares its input, so only its first projection is watched. Each expert gets other tokens, so
    # there it is every projection with the first one's name.
    watched = {
        path: own
        for group, own in zip(groups, moments, strict=True)
        for path in group
        if path.rpartition(".")[2] == group[0].rpartition(".")[2]
    }
    for passage in passages:
        passage.run_layer(layer, lambda path, x: watched[path].add(x) if path in watched else None)
    return moments


def _with_more_bits(config: DecoderConfig, jobs: Jobs) -> Jobs:
    """Keep small mixers beside experts in int8: they have few of the bytes, and much of the error."""
    mixers = tuple(layer_prefix(i) + layer.mixer.block.prefix for i, layer in enumerate(config.layers))
    chosen = {path: (matrix, INT8) for path, (matrix, _) in jobs.items() if path.startswith(mixers)}
    size, whole = (sum(matrix.numel() for matrix, _ in own.values()) for own in (chosen, jobs))
    return jobs | chosen if config.experts and size < _SMALL_SHARE * whole else jobs


def own_texts(engine: Engine, length: int) -> list[list[int]]:
    """Passages of `length` tokens that the model writes at temperature 1, from a fixed seed.

    Each starts from a random token, which brings up all kinds of text.
    """
    firsts, start, texts = random.Random(0), _start(engine.assets), []
    settings = Settings.checked(engine.weights.config, max_length=length, cache_dtype=torch.float32)
    for done in progress(range(0, _PASSAGES, _WRITTEN_AT_ONCE), "Writing calibration text", unit="batch"):
        sequences = [TokenSequence(engine, None, settings) for _ in range(_WRITTEN_AT_ONCE)]
        samplers = [Sampler(seed=done + i) for i in range(_WRITTEN_AT_ONCE)]
        for sequence in sequences:
            sequence.replace(0, Inputs([*start, firsts.randrange(engine.weights.vocab_size)]))
        while sequences[0].length < length:
            rows = as_array(next_logits(sequences))
            for sequence, sample, logits in zip(sequences, samplers, rows, strict=True):
                sequence.log.append(sample(logits, sequence.log.tokens))
        texts += [sequence.log.tokens for sequence in sequences]
    return texts


def _cut_texts(assets: TextAssets, texts: Sequence[str], length: int, vocab_size: int) -> list[list[int]]:
    """The texts as passages of up to `length` tokens, each of which begins as a text does."""
    start = _start(assets)
    step = length - len(start)
    encoded = (
        token_ids(assets.tokenizer.encode(text, add_special_tokens=False), vocab_size) for text in texts
    )
    return [[*start, *ids[first : first + step]] for ids in encoded for first in range(0, len(ids), step)]


def _warn_of_length(tokens: int, config: DecoderConfig) -> None:
    """A file's name in place of its text, or a whole data set, would otherwise show only much later."""
    if tokens < _FEW_TOKENS:
        problem = "which is too few to learn from. Give the text itself (not a file's name), about 40 kB"
    elif tokens > _MANY_TOKENS:
        size = format_bytes(4 * tokens * config.hidden_size)
        problem = f"which will be slow, and need {size} for their hidden states. About 40 kB is enough"
    else:
        return
    warnings.warn(f"the calibration text has {tokens:,} tokens, {problem}.", stacklevel=2)


def _start(assets: TextAssets) -> list[int]:
    """The beginning-of-text token, if the model has a tokenizer that adds one."""
    with suppress(Error):
        return assets.tokenizer.encode("")[:1]
    return []
