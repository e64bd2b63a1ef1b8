"""`quantize_module` on models that our decoder does not know, against float32 and torchao."""

import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch._inductor.exc import InductorError

import torch_lm_utils as tlu
from benchmarks.engines import interleaved_medians
from benchmarks.report import Table, verdict
from benchmarks.settings import Settings

Work = Callable[[Any], Tensor]
_GENERATION_TARGET = 2.0


class Case(NamedTuple):
    """A model, and a short and a long piece of work for it, by their descriptions."""

    name: str
    model: Any
    works: dict[str, Work]


def any_module(settings: Settings) -> Iterator[Table]:
    rows = [row for case in (_gpt2, _whisper, _minilm) for row in compare(case(settings), settings.repeats)]
    note = (
        "Milliseconds. Each side has its fastest setting. Ours is int8, and torchao's is int8 weights, int8 "
        "weights and activations, or int4 weights. They run in float32 and in bfloat16, and the int8 ones in "
        "bfloat16 also under `torch.compile`. torchao gets GPT-2's `Conv1D` layers as `Linear`, which it "
        "needs. An error is that of the output, relative to float32's."
    )
    yield Table("Any module", note, rows)


@torch.no_grad()
def compare(case: Case, repeats: int, *, compiled: bool = True) -> Iterator[dict[str, str]]:
    int8, int4 = (tlu.quantize_module(deepcopy(case.model), quantize) for quantize in ("int8", "int4"))
    ours = {"int8, float32": int8, "int8, bfloat16": deepcopy(int8).bfloat16()}
    peers = dict(_torchao_variants(case.model))
    for variants in (ours, peers) if compiled else ():
        names = [name for name in variants if "int8" in name and name.endswith("bfloat16")]
        variants |= {f"{name}, compiled": _compiled(variants[name]) for name in names}
    models = {"float32": case.model, "int4": int4, **ours, **peers}
    for description, work in case.works.items():
        outputs = {}
        for name, model in models.items():
            # Inductor writes invalid C++ for torchao's dynamic int8 in Whisper's encoder.
            with suppress(InductorError) if name in peers else nullcontext():
                outputs[name] = work(model).float()  # This warms it up.
        trials = {name: partial(_milliseconds, work, models[name]) for name in outputs}
        times = {name: medians["ms"] for name, medians in interleaved_medians(trials, repeats).items()}
        our_best = min(ours, key=times.__getitem__)
        their_best = min((name for name in peers if name in times), key=times.__getitem__)
        speedup, lead = times["float32"] / times["int8, float32"], times[their_best] / times[our_best]
        errors = [_error(outputs[name], outputs["float32"]) for name in (our_best, their_best)]
        target, met = "no slower than torchao", lead >= 1
        if case.name == "distilgpt2" and description.startswith("generate"):
            target, met = (
                f"{_GENERATION_TARGET:.0f}x float32, {target}",
                met and speedup >= _GENERATION_TARGET,
            )
        yield {
            "model": case.name,
            "work": description,
            "float32": f"{times['float32']:,.1f}",
            "int8": f"{times['int8, float32']:,.1f} ({speedup:.2f}x)",
            "int4": f"{times['int4']:,.1f}",
            "our best": f"{times[our_best]:,.1f} ({our_best})",
            "torchao's best": f"{times[their_best]:,.1f} ({their_best})",
            "ratio": f"{lead:.2f}x",
            "did not compile": "; ".join(name for name in peers if name not in times),
            "errors of both": f"{errors[0]:.1%}, {errors[1]:.1%}",
        } | verdict(target, met)


def _gpt2(settings: Settings) -> Case:
    name = "distilbert/distilgpt2"
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(name), _prose(name, settings.prefill)
    works = {
        f"generate {settings.decode} tokens": partial(_generate, settings.decode, input_ids=ids[:, :8]),
        f"score {settings.prefill} tokens": lambda model: model(ids, use_cache=False).logits.log_softmax(-1),
    }
    return Case("distilgpt2", model, works)


def _whisper(settings: Settings) -> Case:
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    features = torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(0)) / 2
    with torch.no_grad():
        encoded = model.get_encoder()(features).last_hidden_state

    def decode(model: Any) -> Tensor:
        outputs = transformers.modeling_outputs.BaseModelOutput(encoded.to(model.dtype))
        return _generate(settings.decode, model, encoder_outputs=outputs)

    def encode(model: Any) -> Tensor:
        return model.get_encoder()(features.to(model.dtype)).last_hidden_state

    return Case("whisper-tiny", model, {f"generate {settings.decode} tokens": decode, "encode 30 s": encode})


def _minilm(settings: Settings) -> Case:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    ids = _prose(name, settings.prose)
    batch = ids.view(-1, min(128, settings.prose))
    works = {
        "embed 1 x 16 tokens": lambda model: model(ids[:, :16]).last_hidden_state,
        f"embed {len(batch)} x {batch.shape[1]} tokens": lambda model: model(batch).last_hidden_state,
    }
    return Case("all-MiniLM-L6-v2", transformers.AutoModel.from_pretrained(name), works)


def _prose(name: str, count: int) -> Tensor:
    text = Path(__file__).with_name("prose.txt").read_text(encoding="utf-8")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids: Tensor = tokenizer(2 * text, truncation=True, max_length=count, return_tensors="pt").input_ids
    return ids


def _generate(count: int, model: Any, **inputs: Any) -> Tensor:
    """Greedily, by the plain loop and not Whisper's own. It gives the first token's log-probabilities."""
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    config = transformers.GenerationConfig(**lengths, output_logits=True, return_dict_in_generate=True)
    config.pad_token_id = model.config.eos_token_id
    output = transformers.GenerationMixin.generate(model, generation_config=config, **inputs)
    logits: Tensor = output.logits[0]
    return logits.log_softmax(-1)


def _torchao_variants(model: Any) -> Iterator[tuple[str, Any]]:
    from torchao import quantization
    from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig

    configs = {
        "int8 weights": quantization.Int8WeightOnlyConfig(),
        "dynamic int8": quantization.Int8DynamicActivationInt8WeightConfig(),
        "int4 weights": PrototypeInt4WeightOnlyConfig(),
    }

    def variant(name: str, dtype: torch.dtype) -> Any:
        copy = _with_linear_layers(deepcopy(model)).to(dtype)
        # Its int4 kernel takes only multiples of 16 rows, which the vocabularies are not.
        needs_16 = name == "int4 weights"
        quantization.quantize_(
            copy,
            configs[name],
            lambda layer, _: isinstance(layer, nn.Linear) and not (needs_16 and layer.out_features % 16),
        )
        quantization.quantize_(copy, configs["dynamic int8"], lambda layer, _: _is_float_linear(layer))
        return copy

    for dtype in (torch.float32, torch.bfloat16):
        suffix = str(dtype).removeprefix("torch.")
        for name in configs:
            if name != "int4 weights" or dtype == torch.bfloat16:  # In float32 it is 20 to 50 times slower.
                yield f"{name}, {suffix}", variant(name, dtype)


def _is_float_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) and type(layer.weight) is nn.Parameter


def _compiled(model: Any) -> Any:
    torch.compiler.config.recompile_limit = 64  # All variants share transformers' functions.
    copy = deepcopy(model)
    copy.compile()
    if copy.config.is_encoder_decoder:
        copy.get_encoder().compile()
    return copy


def _with_linear_layers(model: Any) -> Any:
    for path, layer in list(model.named_modules()):
        if isinstance(layer, transformers.Conv1D):
            linear = nn.Linear(layer.nx, layer.nf, device="meta")
            linear.weight, linear.bias = nn.Parameter(layer.weight.T.contiguous()), layer.bias
            model.set_submodule(path, linear)
    return model


def _milliseconds(work: Work, model: Any) -> dict[str, float]:
    """The mean over a fifth of a second or more."""
    start, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - start < 0.2:
        work(model)
        calls += 1
    return {"ms": 1000 * (time.perf_counter() - start) / calls}


def _error(actual: Tensor, expected: Tensor) -> float:
    centred = expected - expected.mean(-1, keepdim=True)
    return float(torch.dist(actual, expected) / centred.norm())
