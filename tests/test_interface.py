"""Programs are written against these names and arguments. Add to interface.txt; never change a line of it."""

import inspect
import subprocess
import sys
from pathlib import Path

import torch_lm_utils as tlu
from torch_lm_utils.evaluation import TorchLM
from torch_lm_utils.generation.options import Options
from torch_lm_utils.text.tokenizer.tokenizer import Tokenizer

# Users get these from a function or a method, so their constructors are not promised.
HANDED_OUT = (
    tlu.Adapter,
    tlu.Batch,
    tlu.DecoderChunk,
    tlu.Generation,
    tlu.Model,
    tlu.Session,
    tlu.TensorMap,
    Tokenizer,
)


def arguments(function):
    signature = inspect.signature(function)
    kept = [
        each.replace(annotation=each.empty) for name, each in signature.parameters.items() if name != "self"
    ]
    return str(signature.replace(parameters=kept, return_annotation=signature.empty))


def describe(name, value):
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from describe(f"{name}.{member}", getattr(value, member))
    elif not inspect.isclass(value):
        yield name + (arguments(value) if callable(value) else "")
    elif issubclass(value, Exception):
        yield f"{name} < {value.__base__.__name__}"
    else:
        yield name if value in HANDED_OUT else name + arguments(value)
        for member in sorted(vars(value)):
            if not member.startswith("_"):
                yield from describe(f"{name}.{member}", getattr(value, member))


def interface():
    options = [f"option {name}" for name in Options.__annotations__]
    return [
        *describe("tlu", tlu),
        *describe("Tokenizer", Tokenizer),
        *options,
        f"TorchLM{arguments(TorchLM)}",
    ]


def test_the_public_names_and_signatures_are_the_promised_ones():
    assert interface() == Path(__file__).with_name("interface.txt").read_text().splitlines()


def test_importing_registers_the_ops_and_loads_no_heavy_module():
    heavy = {"huggingface_hub", "jinja2", "matplotlib", "peft", "tokenizers", "torch._dynamo", "transformers"}
    heavy |= {"lm_eval"}
    code = "import torch_lm_utils, sys, torch; torch.ops.torch_lm_utils.expand_buffer; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not heavy & set(loaded.split())
