"""A loaded model: immutable weights, and the ways to run them."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack

import torch
from torch import Tensor

from torch_lm_utils.arguments import count_of, hidden_rows, token_ids
from torch_lm_utils.decoder.binding import fold
from torch_lm_utils.display import Summarized, Summary, format_bytes
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.export.chunk_programs import ProgramSource, export_head
from torch_lm_utils.lora import Adapter
from torch_lm_utils.models.checkpoint import named_weights
from torch_lm_utils.models.config import DecoderConfig
from torch_lm_utils.runtime.base_model import BaseModel
from torch_lm_utils.runtime.batch import Batch
from torch_lm_utils.runtime.calibration import Calibration, calibrated, check_calibration
from torch_lm_utils.runtime.chunk import DecoderChunk
from torch_lm_utils.runtime.exporting import export_model, make_plan
from torch_lm_utils.runtime.generation import Generation
from torch_lm_utils.runtime.log import TokenLog, edited, exclusively
from torch_lm_utils.runtime.options import Options
from torch_lm_utils.runtime.saving import save_model
from torch_lm_utils.runtime.session import Session, Tokens
from torch_lm_utils.runtime.session_file import restore_session
from torch_lm_utils.runtime.stepping import next_logits
from torch_lm_utils.storage.source import StrPath
from torch_lm_utils.text.messages import Message
from torch_lm_utils.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from torch.export import ExportedProgram


class Model(Summarized):
    """Get one from `load_model`. It holds no cache and no active adapter, so threads can share it.

    Every method that takes an `adapter` raises `AdapterError` if that does not fit the model.
    """

    def __init__(self, name: str, base: BaseModel, origin: Mapping[str, str] | None = None) -> None:
        """`origin` has the arguments with which `load_model` finds its files again."""
        self._name, self._base, self._origin = name, base, origin

    @property
    def config(self) -> DecoderConfig:
        """The sizes and settings of the text decoder."""
        return self._base.weights.config

    @property
    def tokenizer(self) -> Tokenizer:
        """Raises `UnsupportedError` if the model came with no `tokenizer.json`."""
        return self._base.assets.tokenizer

    @property
    def device(self) -> torch.device:
        """Where the weights are, and so where results will be."""
        return self._base.weights.device

    @property
    def backend(self) -> str:
        """`"native"` or `"torch"`, or for an export its runtime, `"executorch"` or `"onnx"`."""
        return self._base.backend.name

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
        """An empty sequence. Its cache grows as it is used.

        Args:
            adapter: From `load_adapter`.
            token_batch: The tokens in each step of a prompt; 512 by default.
            chunks: How many ranges of layers a step runs, one after another.
            max_length: The most tokens that it holds; the model's own limit by default.
            cache_dtype: `torch.float16` (the default), `torch.bfloat16` or `torch.float32`.
            slide: Go on past `max_length`, with each token seeing the last `max_length`.
        """
        log = TokenLog(
            self._base,
            adapter,
            token_batch=token_batch,
            chunks=chunks,
            max_length=max_length,
            cache_dtype=cache_dtype,
            slide=slide,
        )
        return Session(log)

    def restore(self, path: StrPath, *, adapter: Adapter | None = None) -> Session:
        """The session that `Session.save` wrote to `path`.

        Raises `FormatError` for a damaged file or another model, and `AdapterError` for another adapter.
        """
        return Session(*restore_session(self._base, path, adapter))

    def generate(self, prompt: str | Tokens, *, adapter: Adapter | None = None, **options: Any) -> Generation:
        """`Session.generate` in a fresh session."""
        return self.session(adapter=adapter).generate(prompt, **options)

    def chat(
        self, message: str | Sequence[Message], *, adapter: Adapter | None = None, **options: Any
    ) -> Generation:
        """`Session.chat` in a fresh session."""
        return self.session(adapter=adapter).chat(message, **options)

    def feed_batch(self, sessions: Sequence[Session], tokens: Sequence[Tokens]) -> Tensor:
        """Feed `tokens[i]` to `sessions[i]`, sharing each pass over the weights.

        Gives each session's next logits, `[len(sessions), vocab]`. If it fails, no session changes.
        """
        logs = self._logs_of(sessions, tokens)
        if len({log.binding.weights.vocab_size for log in logs}) > 1:
            raise ValueError(
                "The sessions' adapters have vocabularies of different sizes, so cannot be fed together."
            )

        def feed() -> Tensor:
            edits = [session._appending(own) for session, own in zip(sessions, tokens, strict=True)]
            return edited(edits, lambda: next_logits(logs))

        return exclusively(logs, feed)

    def batch(self) -> Batch:
        """An empty batch. The generations that are added to it share each pass over the weights."""
        return Batch(self._base)

    def generate_batch(
        self, sessions: Sequence[Session], prompts: Sequence[str | Tokens], **options: Unpack[Options]
    ) -> list[Generation]:
        """`Session.generate` for each session, in a new `batch`. Reading any of them advances all."""
        self._logs_of(sessions, prompts)
        batch, pairs = self.batch(), zip(sessions, prompts, strict=True)
        return [batch.add(session.generate(prompt, **options)) for session, prompt in pairs]

    def embed(self, ids: Tokens, *, adapter: Adapter | None = None) -> Tensor:
        """The first layer's input for token ids `[n]`: float32 `[n, hidden]`."""
        weights = self._base.bind(adapter).weights
        return self._base.backend.embed(weights, token_ids(ids, weights.vocab_size))

    def per_layer_inputs(
        self, ids: Tokens, *, embeddings: Tensor | None = None, adapter: Adapter | None = None
    ) -> Tensor:
        """What Gemma 4 E2B's and E4B's chunks take beside `embed(ids)`: float32 `[n, layers, size]`.

        `embeddings` `[n, hidden]` stand for `embed(ids)` if media has replaced some of its rows. Raises
        `UnsupportedError` for a model with no per-layer inputs.
        """
        weights, backend, own = (
            self._base.bind(adapter).weights,
            self._base.backend,
            self.config.per_layer_inputs,
        )
        if not own:
            raise UnsupportedError(f"This {self.config.model_type} model has no per-layer inputs.")
        rows = backend.input_rows(weights, token_ids(ids, weights.vocab_size))
        if embeddings is not None:
            given = hidden_rows(embeddings, self.config.hidden_size, self.device)
            if len(given) != len(rows):
                raise ValueError(f"There are {len(given)} embeddings for {len(rows)} ids.")
            rows[:, : self.config.hidden_size] = given
        if not len(rows):
            return rows.new_empty(0, self.config.num_hidden_layers, own.size)
        return backend.per_layer_inputs(weights, rows)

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
        """These layers with an empty cache, behind a fixed-shape interface.

        Args:
            layers: Consecutive layers, such as `range(4, 8)`.
            token_batch: The rows in each run.
            cache_length: How many earlier tokens each token can see.
            adapter, cache_dtype: As in `session`.
            programs: By token batch, what to run in place of the backend: an exported program, its file, a
                callable with the inputs and outputs of `export()`, or a pair of a program and a callable that
                stands for it.
        """
        return DecoderChunk(self._base, adapter, layers, token_batch, cache_length, cache_dtype, programs)

    def head(self, hidden: Tensor, *, adapter: Adapter | None = None) -> Tensor:
        """The final norm and the head: the last layer's output `[..., hidden]` to logits `[..., vocab]`."""
        weights = self._base.bind(adapter).weights
        flat = hidden.reshape(-1, hidden.shape[-1]) if isinstance(hidden, Tensor) and hidden.ndim else hidden
        rows = hidden_rows(flat, self.config.hidden_size, self.device)
        logits = self._base.backend.head(weights, rows) if len(rows) else rows.new_empty(0)
        return logits.view(*hidden.shape[:-1], weights.vocab_size)

    def export_head(self, *, token_batch: int = 1, adapter: Adapter | None = None) -> "ExportedProgram":
        """`head` as a program of ATen operators: `[1, token_batch, hidden]` to `[1, token_batch, vocab]`."""
        return export_head(self._base.bind(adapter).weights, count_of("token_batch", token_batch, 1))

    def merged(
        self, adapter: Adapter, *, quantize: str | None = None, calibration: Calibration = None
    ) -> "Model":
        """A model with `adapter` folded into its weights. It shares those that the adapter leaves alone.

        Args:
            adapter: From `load_adapter`.
            quantize: `"int8"` or `"int4"`, to quantise the result. What is quantised already stays so.
            calibration: As in `load_model`. It needs a float model.
        """
        if adapter is None:
            raise TypeError("merged needs an adapter.")
        check_calibration(quantize, calibration)
        binding = self._base.bind(adapter)
        weights = fold(binding.weights)
        if quantize and calibration:
            weights = calibrated(weights, binding.assets, quantize, calibration).to(self.device)
        else:
            weights = weights.quantized(quantize, mixed=True)
        backend = type(self._base.backend)(weights.config)
        return Model(f"{self._name}, merged", BaseModel(weights, binding.assets, backend))

    def save(self, folder: StrPath) -> None:
        """Write a self-contained `folder` for `load_model`. transformers reads it too, if not quantised.

        Raises `FileExistsError`, and changes nothing, if a part of another checkpoint would be left in it.
        """
        save_model(self._base.weights, self._base.assets, folder)

    def export(
        self,
        folder: StrPath,
        *,
        runtime: str,
        token_batches: Sequence[int] = (128, 1),
        cache_length: int = 1024,
        chunks: int = 1,
        quantize: str | None = None,
        calibration: Calibration = None,
        lora_rank: int | None = None,
        adapter: Adapter | None = None,
    ) -> None:
        """Write all that an app needs to run this model on a device's runtime. `load_model` runs it too.

        Args:
            folder: Gets the programs, their description in `export.json`, and the tokenizer, in one step.
                An older export in it is replaced, and other files stay.
            runtime: `"executorch"` (lowered to XNNPACK) or `"onnx"`. Each is an extra to install.
            token_batches: The fixed numbers of tokens that a run can take. They share the weights.
            cache_length: The most tokens in a sequence. It is cut to the model's own limit.
            chunks: How many programs the layers are cut into. More need less memory to export.
            quantize: `"int8"` or `"int4"`. Without it, int8 and int4 weights stay so, and others are float32.
            calibration: As in `load_model`.
            lora_rank: Adds inputs for any plain LoRA adapter of up to this rank, on every projection.
            adapter: An adapter to merge into the weights.

        Raises:
            UnsupportedError: The model has experts, or the runtime is not installed.
            FileExistsError: The folder holds a checkpoint, or another tokenizer's files. Nothing has changed.
        """
        check_calibration(quantize, calibration)
        binding = self._base.bind(adapter)
        plan = make_plan(binding.weights, runtime, token_batches, cache_length, chunks, lora_rank)
        weights = binding.weights if adapter is None else fold(binding.weights)
        origin = {**(self._origin or {}), "has_adapter": adapter is not None}
        export_model(plan, weights, binding.assets, folder, quantize, calibration, origin)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _logs_of(self, sessions: Sequence[Session], inputs: Sequence[object]) -> list[TokenLog]:
        """The sessions' logs, if they can be a batch with these inputs."""
        if isinstance(inputs, str) or not sessions or len(sessions) != len(inputs):
            raise ValueError(f"A batch needs a list of inputs, one for each of its {len(sessions)} sessions.")
        if not all(isinstance(session, Session) and session._log.base is self._base for session in sessions):
            raise ValueError("Every session of a batch must come from this model.")
        if len(set(sessions)) != len(sessions):
            raise ValueError("A session can be in a batch only once. Use fork() for a second copy.")
        return [session._log for session in sessions]

    def _summary(self) -> Summary:
        facts = {
            "source": self._name,
            **config_facts(self.config),
            **self._weight_facts(),
            "backend": f"{self.backend} on {self.device}",
        }
        return Summary("Model", facts)

    def _weight_facts(self) -> dict[str, object]:
        weights = self._base.weights
        size = sum(matrix.nbytes for matrix in named_weights(weights).values())
        formats = " + ".join(weights.formats()) + (", calibrated" if weights.is_calibrated else "")
        return {"weights": f"{formats}, {format_bytes(size)}"}


def config_facts(config: DecoderConfig) -> dict[str, object]:
    """What a model's summary says of its shape."""
    experts, recurrent = config.experts, len(config.recurrent_layers)
    return {
        "family": config.model_type,
        "layers": f"{config.num_hidden_layers}{f' ({recurrent} recurrent)' if recurrent else ''}",
        "hidden size": f"{config.hidden_size:,}",
        "heads": f"{config.num_attention_heads} query, {config.num_key_value_heads} KV",
        "head size": config.head_dim,
        **({"experts": f"{experts.chosen} of {experts.count} for each token"} if experts else {}),
        "vocabulary": f"{config.vocab_size:,}",
        "max length": f"{config.max_length:,}",
    }
