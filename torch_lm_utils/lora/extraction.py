"""`extract_adapter`: each difference of two checkpoints becomes LoRA, is kept whole, or is refused."""

import re
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from torch_lm_utils.arguments import count_of
from torch_lm_utils.display import listing
from torch_lm_utils.errors import AdapterError
from torch_lm_utils.lora.adapter import Adapter
from torch_lm_utils.lora.checkpoint_pair import CheckpointPair, CheckpointSource, Module
from torch_lm_utils.lora.fusion import is_stacked
from torch_lm_utils.lora.low_rank import nearest_update
from torch_lm_utils.lora.module_paths import Layers, select
from torch_lm_utils.lora.update import MAX_RANK, Update
from torch_lm_utils.models.readers.names import in_layer_order
from torch_lm_utils.progress import progress
from torch_lm_utils.storage.patterns import Patterns

# A checkpoint does not say which class a module has, so these go by its name.
_EMBEDDING = re.compile(
    r"(\b|_)(emb|embeds?|embeddings?|tok|tokens?|pos|positions?|table|wte|wpe|shared)$"
    r"|\b(embed_in|embed_tokens_per_layer|relative_attention_bias)$"
)
_CONV1D = re.compile(r"\b(c_attn|q_attn|c_fc|c_proj)$")
_COMPARED_AT_ONCE = 2**20


@torch.inference_mode(False)  # Inference tensors have no version counter to show edits.
def extract_adapter(
    tuned: CheckpointSource,
    base: CheckpointSource,
    *,
    rank: int,
    include: Patterns = None,
    exclude: Patterns = None,
    layers: Layers = None,
) -> Adapter:
    """Find the adapter that comes nearest to turning one checkpoint into another.

    Each matrix that differs gets the best update of this rank. What differs and is not low-rank is kept
    whole: norms, biases, convolutions and a resized vocabulary. Print the adapter to see those, and the share
    of each matrix's change that was kept, which is also `adapter[path].kept`.

    The checkpoints are mapped and read a few rows at a time, so they need not fit in memory.

    Args:
        tuned: The fine-tuned model, as any source of `open_tensors`, its result, a module or a state dict.
        base: The model that it was tuned from, in the same forms.
        rank: The rank of each update. A matrix with fewer rows or columns gets that many.
        include: A regular expression, or several. Only the modules whose paths have a match are compared.
        exclude: The same, for the modules to leave as they are in `base`. It wins over `include`.
        layers: The number of the layer to compare, or several. This also drops the embedding and the head.

    Returns:
        An `Adapter` for `base`. It has the tuned model's tokenizer files, if those differ.

    Raises:
        AdapterError: The two are not one model, nothing differs, or an adapter has no place for what does.
        UnsupportedError: A checkpoint is quantised.
    """
    rank = count_of("rank", rank, 1, MAX_RANK)
    pair = CheckpointPair(tuned, base)
    keys = {path: key for key, path in pair.paths.items()}
    selected = select(sorted(keys, key=in_layer_order), include, exclude, layers)
    modules = {path: _both(pair, keys[path]) for path in selected}
    vocabularies = _vocabulary_sizes(pair)
    if problems := [f"{path}: {why}" for path in modules if (why := _misfit(*modules[path], vocabularies))]:
        lines = listing(problems, "\n  ", limit=12)
        raise AdapterError(
            f"An adapter cannot hold these differences:\n  {lines}\n"
            "Is this the model that it was tuned from? To do without them, pass exclude=."
        )

    if not pair.knows_ties:
        _infer_ties(modules)
    has_conv1d = any(_is_conv1d(module) for module in pair.tuned.modules.values())
    updates = {}
    for path in progress(selected, "Extracting", unit="module"):
        after, before = modules[path]
        is_conv1d = _is_conv1d(after) or (has_conv1d and bool(_CONV1D.search(path)))
        update = _weight_update(after, before, rank, is_conv1d=is_conv1d, knows_ties=pair.knows_ties)
        update = _with_bias(update, after, before)
        if update.tensors():
            updates[path] = update
        pair.tuned.drop_pages(keys[path])
        pair.base.drop_pages(keys[path])
    if not updates:
        raise AdapterError(
            f"{pair.tuned.name} does not differ from {pair.base.name} in the modules compared."
        )

    is_same_tokenizer = pair.tuned.tokenizer_files.items() <= pair.base.tokenizer_files.items()
    return Adapter(
        updates,
        format="extracted",
        filtered_out=tuple(path for path in keys if path not in modules),
        tokenizer_files={} if is_same_tokenizer else pair.tuned.tokenizer_files,
        _base=pair.facts if pair.knows_ties else replace(pair.facts, decoder_path=None),
        _peft_fields={"fan_in_fan_out": True} if has_conv1d else {},
    )


def _both(pair: CheckpointPair, key: str) -> tuple[Module, Module]:
    """The module after tuning and before. One that tuning added, such as a classifier, was empty."""
    after = pair.tuned.modules[key]
    return after, pair.base.modules.get(key, Module(after.path))


def _vocabulary_sizes(pair: CheckpointPair) -> set[tuple[int, int]]:
    """The rows of each embedding, after tuning and before."""
    tables = [(_table(after), _table(before)) for after, before in map(partial(_both, pair), pair.paths)]
    return {(len(new), len(old)) for new, old in tables if new is not None and old is not None}


def _infer_ties(modules: dict[str, tuple[Module, Module]]) -> None:
    """Take a matrix that equals an embedding for tied to it, where the embedding is kept whole."""
    embeddings = [(_table(after), _table(before)) for after, before in modules.values()]
    tables = [(new, old) for new, old in embeddings if new is not None and old is not None]
    changed = [old for new, old in tables if _differs(new, old)]
    for path, (after, before) in modules.items():
        if _table(after) is not None:
            continue
        if before.weight is None and _is_among(after.weight, [new for new, _ in tables]):
            modules[path] = after, before._replace(weight=after.weight)  # The base stores the pair once.
        elif _is_among(before.weight, changed):
            modules[path] = after, Module(path)  # LoRA would add to the embedding's new values.


def _is_among(weight: Tensor | None, tables: list[Tensor]) -> bool:
    return not all(_differs(table, weight) for table in tables)


def _misfit(after: Module, before: Module, vocabularies: set[tuple[int, int]]) -> str | None:
    if after.other is not None and _differs(after.other, before.other):
        return "is no module's weight or bias"
    for new, old in ((after.weight, before.weight), (after.bias, before.bias)):
        if new is None or old is None or new.shape == old.shape:
            continue
        if new.shape[1:] != old.shape[1:] or (len(new), len(old)) not in vocabularies:
            return f"is {list(new.shape)}, and {list(old.shape)} in the base"
    has_new_bias = before.weight is not None and before.bias is None and after.bias is not None
    if has_new_bias and after.matrix is None:
        return "has a bias that the base lacks"
    return None


def _weight_update(after: Module, before: Module, rank: int, *, is_conv1d: bool, knows_ties: bool) -> Update:
    new, old = after.weight, before.weight
    if new is None:
        return Update()
    needs_lora_bias = before.bias is None and after.bias is not None and bool(after.bias.any())
    if not (needs_lora_bias or _differs(new, old)):
        return Update()
    _check_finite(new, after.path)
    is_embedding = _table(after) is not None
    if old is not None and is_embedding and not knows_ties:  # A base weight reaches whatever is tied to it.
        return Update(base_weight=_copy(new), embedding=True)
    is_linear = new.ndim == 2 or (new.ndim == 3 and is_stacked(after.path))
    if old is None or old.shape != new.shape or not is_linear:
        return Update(weight=_copy(new))
    _check_finite(old, before.path)
    if is_embedding or is_conv1d:
        new, old = new.mT, old.mT
    return replace(nearest_update(new, old, rank), embedding=is_embedding)


def _with_bias(update: Update, after: Module, before: Module) -> Update:
    """PEFT replaces a module as a whole, so a replaced weight brings its bias, changed or not."""
    bias = after.bias
    if bias is None:
        return update
    _check_finite(bias, after.path)
    if update.weight is None and before.weight is not None and before.bias is None:
        return replace(update, b_bias=bias.float().clone()) if bias.any() else update
    if update.weight is not None or _differs(bias, before.bias):
        return replace(update, bias=bias.float().clone())
    return update


def _table(module: Module) -> Tensor | None:
    """Its weight, if it is an embedding."""
    return module.matrix if module.bias is None and _EMBEDDING.search(module.path) else None


def _is_conv1d(module: Module) -> bool:
    """Whether its bias shows that its weight is `[in, out]`, as in GPT-2. A square one does not show that."""
    if module.matrix is None or module.bias is None:
        return False
    rows, columns = module.matrix.shape
    return rows != columns and module.bias.shape == (columns,)


def _differs(new: Tensor, old: Tensor | None) -> bool:
    """A tensor that was only saved in another dtype has not changed."""
    if old is None or old.shape != new.shape:
        return True
    pieces = zip(*(tensor.reshape(-1).split(_COMPARED_AT_ONCE) for tensor in (new, old)), strict=True)
    return not all(torch.equal(after, before.to(after.dtype)) for after, before in pieces)


def _check_finite(tensor: Tensor, path: str) -> None:
    if not all(bound.isfinite() for bound in tensor.aminmax()):
        raise AdapterError(f"{path} has NaN or infinity. Did training diverge?")


def _copy(weight: Tensor) -> Tensor:
    """As in a loaded adapter, a 16-bit weight keeps its dtype, and no later write reaches it."""
    dtype = weight.dtype if weight.element_size() == 2 else torch.float32
    return weight.to(dtype, copy=True, memory_format=torch.contiguous_format)
