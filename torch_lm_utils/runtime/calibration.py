"""`quantize=` with `calibration=`: the text to calibrate on, and the walk through the layers."""

import os
import random
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import NamedTuple, TypeAlias, cast

import torch
from torch import Tensor

from torch_lm_utils import native
from torch_lm_utils.arguments import token_ids
from torch_lm_utils.decoder.backends.eager import TorchBackend
from torch_lm_utils.decoder.backends.native import NativeBackend
from torch_lm_utils.decoder.observing import Passage
from torch_lm_utils.display import format_bytes
from torch_lm_utils.errors import Error, UnsupportedError
from torch_lm_utils.models.blocks import Dense
from torch_lm_utils.models.config.decoder import DecoderConfig
from torch_lm_utils.models.weights import (
    HEAD,
    Weights,
    blocks_of,
    layer_prefix,
    layout_for,
    outer_shapes,
    shared_inputs,
)
from torch_lm_utils.precision import no_autocast
from torch_lm_utils.progress import progress
from torch_lm_utils.quant.calibration import Moments, quantize_together, quantize_unrotated
from torch_lm_utils.quant.layout import INT3, INT4, INT5, INT6, INT8, Layout
from torch_lm_utils.quant.quantizer import allocate_for, quantize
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
_CODE_OPENINGS = (
    "import os\nimport",
    "def",
    "class",
    "#include <",
    "export function",
    "public static",
    "#!/bin/bash\n",
    '{\n  "',
)
"""How some of them begin. Left to itself a model writes mostly prose, and would round code worse."""
_WRITTEN_AT_ONCE = 8
"""More would be little faster, and each has a KV cache."""
_FEW_TOKENS, _MANY_TOKENS = 100, 100_000
"""Given texts outside this range get a warning."""
_SMALL_SHARE = 0.1
"""Beside experts, mixers that are under this share of the weights get more bits."""
_CPU = torch.device("cpu")


class Widths(NamedTuple):
    """The layouts that calibration gives a model's matrices."""

    layers: Layout
    ends: Layout
    """Of those outside the layers. The head's errors reach the logits directly."""
    values: Layout
    """Of attention's `v_proj`, where a byte removes the most error."""
    down: Layout
    """Of a dense block's `down_proj`, which comes next."""
    small_mixers: Layout
    """Of mixers beside experts, which have few of the bytes and much of the error."""


WIDTHS = {
    "int8": Widths(INT8, ends=INT8, values=INT8, down=INT8, small_mixers=INT8),
    "int6": Widths(INT6, ends=INT8, values=INT8, down=INT6, small_mixers=INT8),
    "int5": Widths(INT5, ends=INT6, values=INT6, down=INT5, small_mixers=INT6),
    "int4": Widths(INT4, ends=INT5, values=INT6, down=INT5, small_mixers=INT6),
    "int3": Widths(INT3, ends=INT4, values=INT5, down=INT3, small_mixers=INT5),
}
"""By the value of `quantize=`. No column rises as it falls, so a narrower format is never the larger one."""


def check_calibration(kind: str | None, calibration: Calibration) -> None:
    """Refuse wrong `quantize=` and `calibration=` arguments."""
    layout_for(kind)
    if calibration is None:
        return
    if kind is None:
        raise ValueError("calibration needs quantize, such as quantize='int4'.")
    if isinstance(calibration, str):
        if calibration != "auto":
            raise ValueError(f"calibration must be 'auto' or a list of texts, not {calibration!r:.60}.")
    elif not (isinstance(calibration, Sequence) and all(isinstance(text, str) for text in calibration)):
        raise TypeError("calibration must be 'auto' or a list of strings.")
    elif not any(map(str.strip, calibration)):
        raise ValueError("calibration has no text in it.")
    elif all(map(os.path.isfile, calibration)):
        raise ValueError("calibration takes texts, and these are names of files. Pass their contents.")


@no_autocast()
def calibrated(
    weights: Weights, assets: TextAssets, widths: Widths, calibration: str | Sequence[str]
) -> Weights:
    """Quantise float `weights` on the CPU, to suit the model's own text or the given ones."""
    if weights.is_quantized:
        raise UnsupportedError(
            f"calibration needs float weights, and these are {' + '.join(weights.formats())}. "
            "Load the original checkpoint."
        )
    weights, config = weights.to(_CPU), weights.config
    backend = (NativeBackend if native.module else TorchBackend)(config)
    length = min(_PASSAGE_TOKENS, config.max_length)
    if calibration == "auto":
        texts = own_texts(Engine(weights.quantized(INT4), assets, backend), length)
    else:
        texts = _cut_texts(assets, calibration, length, weights.vocab_size)
        _warn_of_length(sum(map(len, texts)), config)
    passages = [Passage(backend, weights, ids) for ids in texts]

    matrices = cast(dict[str, Tensor], weights.quantizable())
    layouts = _layouts(config, matrices, widths)
    jobs = {path: (matrix, layouts[path]) for path, matrix in matrices.items()}
    groups = [[path for path in group if path in jobs] for group in shared_inputs(config)]
    observed = {path: jobs.pop(path) for path in chain(*groups, [HEAD])}
    results = allocate_for(observed) | quantize(jobs)  # Such as an embedding that is not tied.
    for index in progress(range(config.num_hidden_layers), "Calibrating", unit="layer"):
        in_layer = [group for group in groups if group and group[0].startswith(layer_prefix(index))]
        for group, moments in zip(in_layer, _observe(weights, passages, index, in_layer), strict=True):
            results |= quantize_together({path: matrices[path] for path in group}, results, moments)
    moments = Moments(config.hidden_size)
    for passage in passages:
        moments.add(passage.head_input())
    quantize_unrotated(HEAD, matrices[HEAD], results[HEAD], moments)
    return weights.with_matrices(results)


def _observe(weights: Weights, passages: list[Passage], layer: int, groups: list[list[str]]) -> list[Moments]:
    """Take the passages through a layer. Gives the moments of the input of each group of its projections."""
    moments = [Moments(weights.linears[group[0]].weight.shape[1]) for group in groups]
    # A group shares its input, so only its first projection is watched. Each expert gets other tokens, so
    # there it is every projection with the first one's name.
    watched = {
        path: sums
        for group, sums in zip(groups, moments, strict=True)
        for path in group
        if path.rpartition(".")[2] == group[0].rpartition(".")[2]
    }
    for passage in passages:
        passage.run_layer(layer, lambda path, x: watched[path].add(x) if path in watched else None)
    return moments


def _layouts(config: DecoderConfig, matrices: Mapping[str, Tensor], widths: Widths) -> dict[str, Layout]:
    """The layout for each of the matrices, by path."""
    layouts = dict.fromkeys(matrices, widths.layers) | dict.fromkeys(outer_shapes(config), widths.ends)
    layouts |= {path: widths.values for path in matrices if path.endswith(".v_proj")}
    for prefix, block in blocks_of(config):
        if isinstance(block, Dense):
            layouts[prefix + block.names[-1]] = widths.down
    prefixes = tuple(layer_prefix(i) + layer.mixer.block.prefix for i, layer in enumerate(config.layers))
    sizes = {path: matrix.numel() for path, matrix in matrices.items()}
    mixers = [path for path in matrices if path.startswith(prefixes)]
    if config.experts and sum(sizes[path] for path in mixers) < _SMALL_SHARE * sum(sizes.values()):
        layouts |= dict.fromkeys(mixers, widths.small_mixers)
    return layouts


def own_texts(engine: Engine, length: int) -> list[list[int]]:
    """Passages of about `length` tokens that the model writes at temperature 1, from a fixed seed.

    Most start from a random token, which brings up all kinds of text.
    """
    assets, vocab_size, rng, texts = engine.assets, engine.weights.vocab_size, random.Random(0), []
    openings = [[*_start(assets), rng.randrange(vocab_size)] for _ in range(_PASSAGES)]
    with suppress(Error):  # The model may have no tokenizer.
        for index, text in zip(range(0, _PASSAGES, 4), _CODE_OPENINGS, strict=False):
            ids = [*_start(assets), *assets.tokenizer.encode(text, add_special_tokens=False)]
            if len(ids) < length and max(ids, default=vocab_size) < vocab_size:
                openings[index] = ids
    settings = Settings.checked(engine.weights.config, max_length=length, cache_dtype=torch.float32)
    for done in progress(range(0, _PASSAGES, _WRITTEN_AT_ONCE), "Writing calibration text", unit="batch"):
        sequences = [TokenSequence(engine, None, settings) for _ in range(_WRITTEN_AT_ONCE)]
        samplers = [Sampler(seed=done + i) for i in range(_WRITTEN_AT_ONCE)]
        for sequence, opening in zip(sequences, openings[done:], strict=False):
            sequence.replace(0, Inputs(opening))
        while max(sequence.length for sequence in sequences) < length:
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
    """A few words, or a whole data set, would otherwise show only much later."""
    if tokens < _FEW_TOKENS:
        problem = "which is too few to learn much from. Give the text itself, about 40 kB"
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
