"""A loaded model: immutable weights, and the ways to run them."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from operator import length_hint
from typing import TYPE_CHECKING, Any, Self, Unpack

import torch
from torch import Tensor

from torch_lm_utils.arguments import count_of, hidden_rows, id_list, token_ids
from torch_lm_utils.chunks.chunk import DecoderChunk
from torch_lm_utils.chunks.programs import ProgramSource, trace_floats
from torch_lm_utils.decoder.binding import check_requantized, fold
from torch_lm_utils.display import Summarized, Summary, format_bytes
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.export.stages import head_stage
from torch_lm_utils.generation.batch import Batch
from torch_lm_utils.generation.generation import Generation
from torch_lm_utils.generation.options import Options
from torch_lm_utils.lora import Adapter
from torch_lm_utils.models.config.decoder import DecoderConfig
from torch_lm_utils.models.readers.checkpoint import named_weights
from torch_lm_utils.models.weight_map import WeightMap
from torch_lm_utils.models.weights import layout_for
from torch_lm_utils.read_only import ReadOnly
from torch_lm_utils.runtime.calibration import WIDTHS, Calibration, calibrated, check_calibration
from torch_lm_utils.runtime.exporting import export_model, make_plan
from torch_lm_utils.runtime.saving import save_model
from torch_lm_utils.runtime.session import Session, Tokens, feed_together
from torch_lm_utils.runtime.to_transformers import to_transformers
from torch_lm_utils.sequence.engine import Engine
from torch_lm_utils.sequence.sequence import TokenSequence
from torch_lm_utils.sequence.session_file import restore_session
from torch_lm_utils.sequence.settings import Settings
from torch_lm_utils.storage.overwriting import FileStamp, Target
from torch_lm_utils.storage.system.paths import StrPath
from torch_lm_utils.text.chat.conversation import Conversation
from torch_lm_utils.text.templates.messages import Message
from torch_lm_utils.text.tokenizer.tokenizer import Tokenizer
from torch_lm_utils.training.checkpoints import checkpoints_in
from torch_lm_utils.training.examples import Examples
from torch_lm_utils.training.loop import Recipe, examples_loss, finetune
from torch_lm_utils.training.new_adapter import portable_adapter
from torch_lm_utils.training.reporting import Printer, Step
from torch_lm_utils.training.scoring import Scored, score

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from transformers import PreTrainedModel


class Model(Summarized, ReadOnly):
    """A language model's weights, which never change. Get one from `load_model`.

    It holds no cache and no active adapter, so threads can share it. Wherever a method takes an `adapter`,
    that comes from `load_adapter`, and `AdapterError` is raised if it does not fit the model.
    """

    def __init__(
        self,
        name: str,
        engine: Engine,
        origin: Mapping[str, str] | None = None,
        sources: frozenset[FileStamp] = frozenset(),
    ) -> None:
        """`origin` has the arguments with which `load_model` finds it again, and `sources` are its files."""
        self._name, self._engine, self._origin, self._sources = name, engine, origin, sources

    @property
    def config(self) -> DecoderConfig:
        """The sizes and settings of the text decoder."""
        return self._engine.weights.config

    @property
    def tokenizer(self) -> Tokenizer:
        """Its tokenizer and chat template. Raises `UnsupportedError` if the model came with none."""
        return self._engine.assets.tokenizer

    @property
    def device(self) -> torch.device:
        """Where the weights are, and so where results will be."""
        return self._engine.weights.device

    @property
    def backend(self) -> str:
        """`"native"` or `"torch"`, or for an export its runtime, `"executorch"` or `"onnx"`."""
        return self._engine.backend.name

    @cached_property
    def weights(self) -> Mapping[str, Tensor]:
        """A read-only mapping from the names in transformers' `state_dict()` to copies of those tensors.

        A quantised matrix is dequantised to float32 when it is asked for. A multimodal checkpoint has only
        its text decoder, named as in a text-only model. An export raises `UnsupportedError`.
        """
        return WeightMap(self._engine.folded())

    def session(
        self,
        *,
        adapter: Adapter | None = None,
        token_batch: int | None = None,
        chunks: int = 1,
        max_length: int | None = None,
        cache_dtype: torch.dtype | None = None,
        slide: bool = False,
        keep_first: int | None = None,
    ) -> Session:
        """Start an empty sequence. Its KV cache grows as it is used.

        Args:
            adapter: From `load_adapter`.
            token_batch: The tokens in each step of a prompt; 512 by default.
            chunks: How many ranges of layers a step runs, one after another.
            max_length: The most tokens that it holds; the model's own limit by default.
            cache_dtype: `torch.float16`, `torch.bfloat16`, `torch.float32`, or `torch.int8`, which is faster
                in a long context. The default is float16, or float32 for a model whose keys are too large for
                that. Such a model refuses int8.
            slide: Go on past `max_length`, with each token seeing only the last `max_length`.
            keep_first: With `slide`, this many of those are always the sequence's first tokens. By default
                that is 4, because models lean on them, and in a chat the whole system prompt.

        Raises:
            ValueError: A count is out of range, or `keep_first` is given without `slide`.
        """
        settings = Settings.checked(
            self.config,
            token_batch=token_batch,
            chunks=chunks,
            max_length=max_length,
            cache_dtype=cache_dtype,
            slide=slide,
            keep_first=keep_first,
        )
        return Session(TokenSequence(self._engine, adapter, settings), Conversation())

    def restore(self, path: StrPath, *, adapter: Adapter | None = None) -> Session:
        """Open a session that `Session.save` wrote. Its cache is read, so nothing is computed again.

        Args:
            path: The file.
            adapter: The one that the session had, which the file does not hold.

        Raises:
            FormatError: The file is damaged, or is from another model or another quantisation.
            AdapterError: The session had another adapter.
        """
        return Session(*restore_session(self._engine, path, adapter))

    def generate(self, prompt: str | Tokens, *, adapter: Adapter | None = None, **options: Any) -> Generation:
        """Continue a text in a fresh session.

        Args:
            prompt: A text, or token ids `[n]`. No chat template is applied.
            adapter: The adapter to use, if any.
            options: As in `Session.generate`, such as `max_new_tokens`, `temperature`, `seed` and `stop`.

        Returns:
            A `Generation`. Iterate over it for the text as it comes, or read its `.text`.

        Raises:
            ValueError: The prompt is empty, or an option or an id is out of range.
            ContextOverflowError: The prompt is longer than the model allows.
        """
        return self.session(adapter=adapter).generate(prompt, **options)

    def chat(
        self, message: str | Sequence[Message], *, adapter: Adapter | None = None, **options: Any
    ) -> Generation:
        """Reply to a message in a fresh session.

        Args:
            message: What the user says, or a whole conversation as dicts with a role and a content.
            adapter: The adapter to use, if any.
            options: As in `Session.chat`, such as `system`, `tools`, `max_new_tokens` and `temperature`.

        Returns:
            A `Generation`. Iterate over it for the text as it comes, or read its `.text`.

        Raises:
            UnsupportedError: The model has no template, or no place for a part of a message.
            ContextOverflowError: The conversation is longer than the model allows.
        """
        return self.session(adapter=adapter).chat(message, **options)

    def feed_batch(self, sessions: Sequence[Session], tokens: Sequence[Tokens]) -> Tensor:
        """`Session.feed` for several sessions, sharing each pass over the weights. If it fails, none changes.

        A pass takes at most 512 tokens in all, or one session's `token_batch` if that is more.

        Args:
            sessions: Different sessions of this model, with any lengths and adapters.
            tokens: For each session, ids `[n]` or embeddings `[n, hidden]`.

        Returns:
            The logits for each session's next token, float32 `[len(sessions), vocab]`.

        Raises:
            ValueError: The lists differ in length, or the adapters have vocabularies of different sizes.
        """
        self._check_batch(sessions, tokens)
        return feed_together(sessions, tokens)

    def batch(self) -> Batch:
        """Give an empty `Batch`. The generations that are added to it share each pass over the weights."""
        return Batch(self._engine)

    def generate_batch(
        self, sessions: Sequence[Session], prompts: Sequence[str | Tokens], **options: Unpack[Options]
    ) -> list[Generation]:
        """`Session.generate` for several sessions, sharing each pass over the weights.

        Args:
            sessions: Different sessions of this model, with any lengths and adapters.
            prompts: For each session, a text or ids `[n]`.
            options: As in `Session.generate`, for all of them.

        Returns:
            A `Generation` for each session. Reading any of them advances all.

        Raises:
            ValueError: The lists differ in length, or a session is there twice or is another model's.
        """
        self._check_batch(sessions, prompts)
        batch, generations = self.batch(), []
        try:
            for session, prompt in zip(sessions, prompts, strict=True):
                generations.append(batch.add(session.generate(prompt, **options)))
        except BaseException:
            for generation in generations:  # Or each would still run when its session is next used.
                generation.cancel()
            raise
        return generations

    def score(self, ids: Tokens, *, adapter: Adapter | None = None, start: int = 1) -> Tensor:
        """Compute the log-probability of each token, given those before it.

        The result is differentiable in the adapter's parameters, so any loss on it trains the adapter.

        Args:
            ids: Token ids `[n]`.
            adapter: The adapter to use, if any.
            start: The first token to score, such as the length of a prompt. It is at least 1.

        Returns:
            float32 `[n - start]`, for `ids[start:]`.

        Raises:
            ValueError: An id or `start` is out of range.
            ContextOverflowError: There are more ids than the model allows.
        """
        tokens = id_list(ids)
        targets = range(count_of("start", start, 1, max(len(tokens), 1)), len(tokens))
        return score(self._engine, adapter, [Scored(tokens, targets)])

    def loss(
        self, examples: Examples, *, adapter: Adapter | None = None, max_length: int | None = None
    ) -> float:
        """The mean loss over all target tokens of the examples, which are as in `finetune`.

        Args:
            examples: Dicts, or the path of a file of them.
            adapter: The adapter to use, if any.
            max_length: Cut each example to this many tokens.
        """
        return examples_loss(self._engine, adapter, examples, max_length)

    def finetune(
        self,
        examples: Examples,
        *,
        adapter: Adapter | None = None,
        epochs: int = 3,
        batch_size: int = 8,
        learning_rate: float = 1e-3,
        held_out: float | Examples = 0.1,
        max_length: int | None = None,
        seed: int = 0,
        out: StrPath | None = None,
        resume: bool = False,
        overwrite: bool = False,
        on_step: Callable[[Step], object] | None = None,
    ) -> Adapter:
        """Train a LoRA adapter on the replies in some examples, with exactly the ids that `chat` would use.

        Args:
            examples: Dicts, or the path of JSON Lines or a JSON array. Each has `messages` (and `tools`),
                `conversations`, `instruction` and `output`, `prompt` and `completion`, or `text`.
            adapter: One from `new_adapter` or `load_adapter`, whose tensors are trained in place. By default
                a new one of rank 16.
            epochs: How often each example is seen.
            batch_size: The most examples in a step.
            learning_rate: AdamW's highest, which it reaches after a tenth of the steps.
            held_out: The share of the examples that is scored and not trained on, or other examples for that.
            max_length: Cut each example to this many tokens. By default none is cut.
            seed: Decides the new adapter's factors, the held-out part and the order of the examples.
            out: A PEFT folder to write after each epoch, each minute, and when training ends or is stopped.
            resume: Go on with the unfinished run in `out`, if there is one.
            overwrite: As in `Adapter.save`.
            on_step: Called before the first step and after each, in place of printing. Its argument has the
                step's `number`, the `total`, its `tokens`, its `loss` and at times a `held_out_loss`.

        Returns:
            The trained adapter.

        Raises:
            FormatError: An example cannot be read. Like all errors about examples, it comes before training.
            ContextOverflowError: An example is too long, or has no target left within `max_length`.
            FileExistsError: `out` holds something that may not be replaced.
            Error: The loss is no longer finite. `adapter` and `out` hold the last values for which it was.
        """
        recipe = Recipe(epochs, batch_size, learning_rate, held_out, max_length, seed)
        adapter = portable_adapter(self, seed=seed) if adapter is None else adapter
        checkpoints = checkpoints_in(out, resume=resume, overwrite=overwrite)
        return finetune(self._engine, adapter, examples, recipe, checkpoints, on_step or Printer())

    def embed(self, ids: Tokens, *, adapter: Adapter | None = None) -> Tensor:
        """Look up token embeddings, scaled as the family does before its first layer.

        Args:
            ids: Token ids `[n]`.
            adapter: It matters only if it changes the embedding.

        Returns:
            float32 `[n, hidden]`, which `Session.feed` and a chunk take.

        Raises:
            ValueError: An id is outside the vocabulary.
        """
        weights = self._engine.bind(adapter, per_token=length_hint(ids) == 1).weights
        return self._engine.backend.embed(weights, token_ids(ids, weights.vocab_size))

    def per_layer_inputs(
        self, ids: Tokens, *, embeddings: Tensor | None = None, adapter: Adapter | None = None
    ) -> Tensor:
        """Compute the second input that the chunks of Gemma 4 E2B and E4B take, beside `embed(ids)`.

        Args:
            ids: Token ids `[n]`.
            embeddings: `[n, hidden]`, in place of `embed(ids)` if media has replaced some of its rows. The
                config's placeholder tokens then count as the padding token, as in transformers.
            adapter: The one that the chunks have.

        Returns:
            float32 `[n, layers, size]`.

        Raises:
            UnsupportedError: The model has no per-layer inputs.
        """
        config, backend = self.config, self._engine.backend
        weights = self._engine.bind(adapter, per_token=length_hint(ids) == 1).weights
        if not config.per_layer_inputs:
            raise UnsupportedError(f"This {config.model_type} model has no per-layer inputs.")
        size, padding = config.per_layer_inputs.size, config.per_layer_inputs.padding_id
        placeholders = () if embeddings is None else (config.placeholder_id, config.audio_placeholder_id)
        tokens = [padding if token in placeholders else token for token in id_list(ids)]
        rows = backend.input_rows(weights, token_ids(tokens, weights.vocab_size))
        if embeddings is not None:
            given = hidden_rows(embeddings, config.hidden_size, self.device)
            if len(given) != len(rows):
                raise ValueError(f"There are {len(given)} embeddings for {len(rows)} ids.")
            rows[:, : config.hidden_size] = given
        if not len(rows):
            return rows.new_empty(0, config.num_hidden_layers, size)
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
        """Take some layers as a unit that runs a fixed number of rows at a time, as on a device.

        Args:
            layers: Consecutive layers, such as `range(4, 8)`.
            token_batch: The rows in each run.
            cache_length: How many earlier tokens each token can see.
            adapter, cache_dtype: As in `session`.
            programs: By token batch, what to run in place of the backend: an exported program, its file, a
                callable with the inputs and outputs of `export()`, or a pair of a program and a callable that
                stands for it.

        Returns:
            A `DecoderChunk` with an empty cache.

        Raises:
            ValueError: The layers or a count are out of range.
        """
        return DecoderChunk(self._engine, adapter, layers, token_batch, cache_length, cache_dtype, programs)

    def head(self, hidden: Tensor, *, adapter: Adapter | None = None) -> Tensor:
        """Apply the final norm and the output projection. On an earlier layer's output, that is a logit lens.

        Args:
            hidden: A layer's output, `[..., hidden]`.
            adapter: It matters only if it changes the final norm or the head.

        Returns:
            float32 logits `[..., vocab]`.

        Raises:
            ValueError: The last axis is not the hidden size.
        """
        weights = self._engine.bind(adapter, per_token=True).weights
        flat = hidden.reshape(-1, hidden.shape[-1]) if isinstance(hidden, Tensor) and hidden.ndim else hidden
        rows = hidden_rows(flat, self.config.hidden_size, self.device)
        logits = self._engine.backend.head(weights, rows) if len(rows) else rows.new_empty(0)
        return logits.view(*hidden.shape[:-1], weights.vocab_size)

    def export_head(self, *, token_batch: int = 1, adapter: Adapter | None = None) -> "ExportedProgram":
        """Export `head` with `torch.export`, in ATen operators only.

        Args:
            token_batch: The fixed number of rows.
            adapter: An adapter to build in.

        Returns:
            A program from `[1, token_batch, hidden]` to `[1, token_batch, vocab]`.
        """
        weights = self._engine.bind(adapter).weights
        return trace_floats(head_stage(weights, count_of("token_batch", token_batch, 1)), weights)

    def merged(
        self, adapter: Adapter, *, quantize: str | None = None, calibration: Calibration = None
    ) -> "Model":
        """Fold an adapter into a copy of the weights. This model stays as it is.

        Args:
            adapter: From `load_adapter`.
            quantize: As in `load_model`, to quantise the result. What is quantised already stays so.
            calibration: As in `load_model`. It needs a float model.

        Returns:
            A new `Model`, which shares the weights that the adapter leaves alone.

        Raises:
            AdapterError: The adapter does not fit, or quantising a second time would round most of it away.
        """
        if adapter is None:
            raise TypeError("merged needs an adapter.")
        check_calibration(quantize, calibration)
        binding = self._engine.bind(adapter)
        weights = fold(binding.weights)
        if quantize and calibration:
            weights = calibrated(weights, binding.assets, WIDTHS[quantize], calibration).to(self.device)
        else:
            weights = weights.quantized(layout_for(quantize), mixed=True)
        check_requantized(binding.weights, weights)
        backend = type(self._engine.backend)(weights.config)
        engine = Engine(weights, binding.assets, backend, self._engine.vision)
        return Model(f"{self._name}, merged", engine, sources=self._sources)

    def to_transformers(self) -> "PreTrainedModel":
        """Give a transformers model over these weights, for hooks, gradients, pipelines, PEFT and TRL.

        Its matrices are shared, and quantised ones stay packed and frozen. A write to one gives that model
        its own floats, and this one stays as it is. Of a multimodal checkpoint, it is the text decoder alone.

        Returns:
            A float32 causal language model in eval mode, with any adapter from the model's own folder merged.

        Raises:
            UnsupportedError: transformers is not installed, or its version lacks this family.
        """
        model: PreTrainedModel = to_transformers(
            self._engine.folded(), self._engine.bind(None).assets, self._origin
        )
        return model

    def save(self, folder: StrPath, *, overwrite: bool = False) -> None:
        """Write a self-contained folder for `load_model`. transformers reads it too, unless it is quantised.

        Of a multimodal checkpoint, only the text decoder is written.

        Args:
            folder: Gets `config.json`, `model.safetensors` and the tokenizer's files, all or none of them.
                An earlier `Model.save` in it is replaced, and unrelated files stay.
            overwrite: Also replace any other model in the folder, even the one that this was read from.

        Raises:
            FileExistsError: The folder holds this model's source, or files of a model that we did not save.
            ValueError: `folder` is named like a file, as `model.gguf` is.
        """
        save_model(self._engine.folded(), self._engine.assets, Target(folder, overwrite, self._sources))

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
        overwrite: bool = False,
    ) -> None:
        """Write all that an app needs to run this model on a device's runtime. See docs/export.md.

        Args:
            folder: Gets the programs, their description in `export.json`, and the tokenizer, in one step.
                An earlier export in it is replaced, and unrelated files stay.
            runtime: `"litert-lm"` for one `model.litertlm` that LiteRT-LM runs as it is; or `"executorch"`
                (lowered to XNNPACK) or `"onnx"`, for programs that `load_model` runs. Each needs an extra.
            token_batches: The fixed numbers of tokens that a run can take. They share the weights.
            cache_length: The most tokens in a sequence. It is cut to the model's own limit.
            chunks: How many programs the layers are cut into. More need less memory. LiteRT-LM takes one.
            quantize: `"int8"` or `"int4"`. Without it, int8 and int4 weights stay so, and others are float32.
            calibration: As in `load_model`.
            lora_rank: Adds inputs for any plain LoRA adapter of up to this rank, on every projection.
                For LiteRT-LM it is rounded up to 16 or 32.
            adapter: An adapter to merge into the weights.
            overwrite: Also replace a checkpoint, a `config.json` or a tokenizer that is in the folder.

        Raises:
            UnsupportedError: The model has experts, or the runtime is not installed or cannot do as asked.
            FileExistsError: The folder holds such files. Nothing has changed.
        """
        check_calibration(quantize, calibration)
        binding = self._engine.bind(adapter)
        plan = make_plan(binding.weights, runtime, quantize, token_batches, cache_length, chunks, lora_rank)
        origin = {**(self._origin or {}), "has_adapter": adapter is not None}
        target = Target(folder, overwrite)
        export_model(plan, binding.weights, binding.assets, target, quantize, calibration, origin)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _check_batch(self, sessions: Sequence[Session], inputs: Sequence[object]) -> None:
        if isinstance(inputs, str) or not sessions or len(sessions) != len(inputs):
            raise ValueError(f"A batch needs a list of inputs, one for each of its {len(sessions)} sessions.")
        for session in sessions:
            if not isinstance(session, Session) or session._sequence.engine is not self._engine:
                raise ValueError("Every session of a batch must come from this model.")
        if len(set(sessions)) != len(sessions):
            raise ValueError("A session can be in a batch only once. Use fork() for a second copy.")

    def _summary(self) -> Summary:
        facts = {
            "source": self._name + (", with its adapter" if self._engine.adapter else ""),
            **config_facts(self.config),
            **self._weight_facts(),
            "backend": f"{self.backend} on {self.device}",
        }
        return Summary("Model", facts)

    def _weight_facts(self) -> dict[str, object]:
        weights = self._engine.weights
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
