"""What all sessions of a model share: its weights, its backend, and a binding for each adapter in use."""

from functools import cached_property
from typing import NamedTuple, NoReturn
from weakref import WeakKeyDictionary

import torch

from torch_lm_utils.decoder.backends.base import Backend
from torch_lm_utils.decoder.binding import bind, fold
from torch_lm_utils.decoder.kv_cache import default_cache_dtype
from torch_lm_utils.decoder.state import State
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.lora import Adapter
from torch_lm_utils.media.vision import VisionEncoder
from torch_lm_utils.models.fingerprint import fingerprint
from torch_lm_utils.models.weights import Weights
from torch_lm_utils.sequence.settings import Settings
from torch_lm_utils.text.tokenizer.assets import TextAssets


class Binding(NamedTuple):
    """The model as one adapter makes it: its weights, and its tokenizer's files."""

    weights: Weights
    assets: TextAssets
    revision: object = None
    checksum: int = 0
    """The adapter's, when this was made."""

    def is_stale(self, adapter: Adapter | None) -> bool:
        """Whether its adapter has been edited since, as far as a check that suits every token can tell."""
        return adapter is not None and adapter._revision != self.revision


class Engine:
    """A model's `weights`, with no adapter. Nothing in it belongs to a sequence, so threads can share it."""

    def __init__(
        self,
        weights: Weights,
        assets: TextAssets,
        backend: Backend,
        vision: VisionEncoder | None = None,
        adapter: Adapter | None = None,
    ) -> None:
        """`adapter` is the one from its own folder, which is bound when no other is given."""
        self.weights, self.assets, self.backend, self.vision = weights, assets, backend, vision
        self.adapter = adapter
        self._bindings: WeakKeyDictionary[Adapter, Binding] = WeakKeyDictionary()

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.weights)

    @cached_property
    def cache_dtype(self) -> torch.dtype:
        """The default for sessions and chunks."""
        return default_cache_dtype(self.weights)

    def checked_cache_dtype(self, wanted: torch.dtype | None) -> torch.dtype:
        if wanted == torch.int8 and self.cache_dtype == torch.float32:
            raise UnsupportedError(
                "cache_dtype=torch.int8 would ruin this model's results: its biases or norm gains make some "
                "channels of its keys too large even for float16. Leave cache_dtype out."
            )
        return self.cache_dtype if wanted is None else wanted

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Model, its sessions and its chunks cannot be pickled. Call load_model in each process, which "
            "shares the mapped weights, and use Model.save or Session.save for files."
        )

    def new_state(self, settings: Settings) -> State:
        config, device = self.weights.config, self.weights.device
        layers, dtype = range(config.num_hidden_layers), self.checked_cache_dtype(settings.cache_dtype)
        return State(config, layers, settings.max_length - 1, dtype, device, keep_first=settings.keep_first)

    def bind(self, adapter: Adapter | None, *, per_token: bool = False) -> Binding:
        """The adapter's binding. It is made once, and lives until the adapter is edited or freed.

        Finding every edit takes a pass over the adapter. A call made `per_token` asks only `is_stale`.
        """
        self.weights.check_files()
        adapter = self.adapter if adapter is None else adapter
        if adapter is None:
            return Binding(self.weights, self.assets)
        if not isinstance(adapter, Adapter):
            raise TypeError(f"adapter must come from load_adapter, but is {type(adapter).__name__}.")
        binding = self._bindings.get(adapter)
        if per_token and binding is not None and not binding.is_stale(adapter):
            return binding
        revision, checksum = adapter._revision, adapter._checksum
        if binding is None or (binding.revision, binding.checksum) != (revision, checksum):
            weights, assets = self._adapted(adapter), self.assets.overlaid(adapter.tokenizer_files)
            binding = self._bindings[adapter] = Binding(weights, assets, revision, checksum)
        return binding

    def folded(self) -> Weights:
        """The weights, with any adapter from the model's own folder merged into them."""
        weights = self.bind(None).weights
        return fold(weights) if weights.unadapted else weights

    def _adapted(self, adapter: Adapter) -> Weights:
        return bind(self.weights, adapter)
