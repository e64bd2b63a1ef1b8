"""A loaded model: immutable weights, and the ways to run them."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn, Self, Unpack
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from torch_lm_utils.arguments import count_of, hidden_rows, token_ids
from torch_lm_utils.decoder.binding import bind, fold
from torch_lm_utils.decoder.chunk import DecoderChunk
from torch_lm_utils.decoder.engine import Engine
from torch_lm_utils.decoder.export import ProgramSource, export_head
from torch_lm_utils.decoder.quantize import quantize_weights
from torch_lm_utils.display import Summarized, Summary, format_bytes
from torch_lm_utils.lora import Adapter
from torch_lm_utils.models.checkpoint import fingerprint, named_tensors
from torch_lm_utils.models.config import DecoderConfig
from torch_lm_utils.models.weights import storage_kinds
from torch_lm_utils.runtime.context import edited, next_logits
from torch_lm_utils.runtime.generation import Generation, Options, join_batch
from torch_lm_utils.runtime.saving import save_model
from torch_lm_utils.runtime.session import Session, Tokens
from torch_lm_utils.runtime.session_file import restore_session
from torch_lm_utils.runtime.settings import Settings
from torch_lm_utils.storage.source import StrPath
from torch_lm_utils.text.assets import TextAssets
from torch_lm_utils.text.chat_template import Message
from torch_lm_utils.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from torch.export import ExportedProgram


class Model(Summarized):
    """Get one from `load_model`. It holds no cache and no active adapter, so threads can share it."""

    def __init__(self, name: str, engine: Engine, assets: TextAssets) -> None:
        self._name, self._engine, self._assets = name, engine, assets
        self._bindings: WeakKeyDictionary[Adapter, tuple[Engine, TextAssets]] = WeakKeyDictionary()

    @property
    def config(self) -> DecoderConfig:
        return self._engine.config

    @property
    def tokenizer(self) -> Tokenizer:
        return self._assets.tokenizer

    @property
    def device(self) -> torch.device:
        return self._engine.weights.device

    @property
    def backend(self) -> str:
        """`"native"` or `"torch"`."""
        return self._engine.backend

    def session(
        self,
        *,
        adapter: Adapter | None = None,
        token_batch: int | None = None,
        chunks: int = 1,
        max_length: int | None = None,
        cache_dtype: torch.dtype | None = None,
        slide: bool = False,
    ) -> Session:
        """An empty sequence, fed `token_batch` tokens a step through `chunks` ranges of layers.

        Past `max_length` tokens it overflows or, with `slide`, each token sees the last `max_length`.
        """
        return Session(self, adapter, Settings(token_batch, chunks, max_length, cache_dtype, bool(slide)))

    def restore(self, path: StrPath, *, adapter: Adapter | None = None) -> Session:
        """The session that `Session.save` wrote, with this model and this adapter."""
        return restore_session(self, path, adapter)

    def generate(self, prompt: str | Tokens, *, adapter: Adapter | None = None, **options: Any) -> Generation:
        """`Session.generate` in a fresh session."""
        return self.session(adapter=adapter).generate(prompt, **options)

    def chat(
        self, message: str | Sequence[Message], *, adapter: Adapter | None = None, **options: Any
    ) -> Generation:
        """`Session.chat` in a fresh session."""
        return self.session(adapter=adapter).chat(message, **options)

    def feed_batch(self, sessions: Sequence[Session], tokens: Sequence[Tokens]) -> Tensor:
        """Feed `tokens[i]` to `sessions[i]` in one pass over the weights: `[len(sessions), vocab]`."""
        self._check_batch(sessions, tokens)
        edits = [(each._context, each.position, each._inputs(tokens[i])) for i, each in enumerate(sessions)]
        return edited(edits, lambda: next_logits([session._context for session in sessions]))

    def generate_batch(
        self, sessions: Sequence[Session], prompts: Sequence[str | Tokens], **options: Unpack[Options]
    ) -> list[Generation]:
        """`Session.generate` for each session. Reading any of the generations advances all of them."""
        self._check_batch(sessions, prompts)
        generations = [
            session.generate(prompt, **options) for session, prompt in zip(sessions, prompts, strict=True)
        ]
        join_batch(generations)
        return generations

    def embed(self, ids: Tokens, *, adapter: Adapter | None = None) -> Tensor:
        """The first layer's input for token ids: float32 `[n, hidden]`."""
        engine, _ = self._bound(adapter)
        return engine.embed(token_ids(ids, engine.weights.vocab_size))

    def chunk(
        self,
        layers: range,
        *,
        token_batch: int,
        cache_length: int,
        adapter: Adapter | None = None,
        cache_dtype: torch.dtype | None = None,
        programs: Mapping[int, ProgramSource] | None = None,
    ) -> DecoderChunk:
        """These layers with an empty cache. `programs`, by token batch, run in place of the backend."""
        engine, _ = self._bound(adapter)
        return DecoderChunk(engine, layers, token_batch, cache_length, cache_dtype, programs)

    def head(self, hidden: Tensor, *, adapter: Adapter | None = None) -> Tensor:
        """The final norm and the head: the last layer's output `[..., hidden]` to logits `[..., vocab]`."""
        engine, _ = self._bound(adapter)
        flat = hidden.reshape(-1, hidden.shape[-1]) if isinstance(hidden, Tensor) and hidden.ndim else hidden
        rows = hidden_rows(flat, self.config.hidden_size, self.device)
        logits = engine.head([engine], [len(rows)], rows) if len(rows) else rows.new_empty(0)
        return logits.view(*hidden.shape[:-1], engine.weights.vocab_size)

    def export_head(self, *, token_batch: int = 1, adapter: Adapter | None = None) -> "ExportedProgram":
        """`head` as a program of ATen operators: `[1, token_batch, hidden]` to `[1, token_batch, vocab]`."""
        return export_head(self._bound(adapter)[0], count_of("token_batch", token_batch, 1))

    def merged(self, adapter: Adapter, *, quantize: str | None = None) -> "Model":
        """A model with `adapter` folded into its weights. It shares those that the adapter leaves alone."""
        if adapter is None:
            raise TypeError("merged needs an adapter.")
        engine, assets = self._bound(adapter)
        weights = quantize_weights(fold(engine.weights), quantize)
        return Model(f"{self._name}, merged", type(engine)(weights), assets)

    def save(self, folder: StrPath) -> None:
        """Write a self-contained folder for `load_model`. transformers reads it too, if not quantised."""
        save_model(self._engine.weights, self._assets, folder)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Model and its sessions cannot be pickled. Call load_model in each process, which shares the "
            "mapped weights, and use Model.save or Session.save for files."
        )

    def _bound(self, adapter: Adapter | None) -> tuple[Engine, TextAssets]:
        """The engine and the tokenizer for an adapter. They are made once, and live as long as it does."""
        if adapter is None:
            return self._engine, self._assets
        if not isinstance(adapter, Adapter):
            raise TypeError(f"adapter must come from load_adapter, but is {type(adapter).__name__}.")
        if adapter not in self._bindings:
            engine = type(self._engine)(bind(self._engine.weights, adapter), self._engine)
            self._bindings[adapter] = engine, self._assets.overlaid(adapter.tokenizer_files)
        return self._bindings[adapter]

    @cached_property
    def _fingerprint(self) -> str:
        return fingerprint(self._engine.weights)

    def _check_batch(self, sessions: Sequence[Session], inputs: Sequence[object]) -> None:
        if isinstance(inputs, str) or not sessions or len(sessions) != len(inputs):
            raise ValueError(f"A batch needs a list of inputs, one for each of its {len(sessions)} sessions.")
        if not all(isinstance(session, Session) and session._model is self for session in sessions):
            raise ValueError("Every session of a batch must come from this model.")
        if len(set(sessions)) != len(sessions):
            raise ValueError("A session can be in a batch only once. Use fork() for a second copy.")
        if len({session._context.engine.weights.vocab_size for session in sessions}) > 1:
            raise ValueError(
                "The sessions' adapters have vocabularies of different sizes, so cannot share a batch."
            )

    def _summary(self) -> Summary:
        config, weights = self.config, self._engine.weights
        size = sum(tensor.nbytes for tensor in named_tensors(weights).values())
        facts = {
            "source": self._name,
            "family": config.model_type,
            "layers": config.num_hidden_layers,
            "hidden size": f"{config.hidden_size:,}",
            "heads": f"{config.num_attention_heads} query, {config.num_key_value_heads} KV",
            "head size": config.head_dim,
            "vocabulary": f"{config.vocab_size:,}",
            "max length": f"{config.max_length:,}",
            "weights": f"{' + '.join(storage_kinds(weights))}, {format_bytes(size)}",
            "backend": f"{self.backend} on {self.device}",
        }
        return Summary("Model", facts)
