"""Exports of every kind of layer and weight, on both runtimes. Each takes up to a minute."""

import json
from collections import Counter

import onnx
import pytest
import torch

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.chunks import random_rows
from support.exports import RUNTIMES, SHAPE, assert_follows, each_quantisation, run_manuals_runner
from support.gguf_files import gguf_model, write_gguf
from support.parity import dequantized, logits_of, mean_kl, random_ids, reference_greedy
from support.tiny import reference_logits, save_tiny, tiny_model
from support.tokenizers import add_tokenizer
from torch_lm_cli import main
from torch_lm_utils.quant.layout import INT4, INT8
from torch_lm_utils.runtime.calibration import WIDTHS, Widths

pytestmark = pytest.mark.release
on_both = pytest.mark.parametrize("runtime", RUNTIMES)
# Between them, these have every option of the blocks that export.
FAMILIES = ("gemma3_text", "qwen3_5_text", "gemma2", "gemma4_text", "lfm3", "phi3", "ministral3", "olmo3")


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def operators(folder):
    """How often each is in the programs of a folder, outside any delegate."""
    from executorch.exir._serialize._program import deserialize_pte_binary

    found = Counter()
    for path in folder.glob("*.onnx"):
        found.update(node.op_type for node in onnx.load(path, load_external_data=False).graph.node)
    for path in folder.glob("*.pte"):
        for plan in deserialize_pte_binary(path.read_bytes()).program.execution_plan:
            found.update(operator.name for operator in plan.operators)
    return found


@on_both
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_equals_transformers_and_peft(family, runtime, tmp_path):
    oracle, ids = tiny_model(family, num_hidden_layers=4 if family == "gemma4_text" else 3), random_ids(19)
    tunes = [(None, oracle)]
    for seed, rank in enumerate([4, 2]):
        adapted = peft_adapter(oracle, tmp_path / str(seed), seed=seed, r=rank)
        tunes.append((tlu.load_adapter(tmp_path / str(seed)), adapted))
    model, out = tlu.load_model(save_tiny(oracle, tmp_path / "model")), tmp_path / "out"
    chunks = 1 if family in ("gemma2", "gemma4_text") else 2
    model.export(out, runtime=runtime, **SHAPE, chunks=chunks, lora_rank=4)
    assert_follows(tlu.load_model(out), tunes)
    assert run_manuals_runner(out, ids, 8) == reference_greedy(oracle, ids, 8)
    assert main(["check", str(out)]) == 0


@on_both
def test_the_command_builds_any_adapter_in(runtime, tmp_path):
    oracle = tiny_model(num_hidden_layers=1)
    adapted = peft_adapter(oracle, tmp_path / "adapter", use_dora=True, modules_to_save=["lm_head"])
    model, out, adapter = (
        str(save_tiny(oracle, tmp_path / "model")),
        str(tmp_path / "out"),
        str(tmp_path / "adapter"),
    )
    assert (
        main(["export", model, out, "--runtime", runtime, "--token-batches", "8", "--adapter", adapter]) == 0
    )
    assert_follows(tlu.load_model(out), [(None, adapted)])
    assert main(["check", out]) == 2 and main(["check", out, "--adapter", adapter]) == 0
    with pytest.raises(tlu.AdapterError, match="no LoRA inputs"):
        tlu.load_model(out).session(adapter=tlu.load_adapter(adapter))


@on_both
@each_quantisation
def test_quantised_weights_lose_about_what_our_own_do(runtime, loading, exporting, tmp_path, monkeypatch):
    # Our own calibration then gives each matrix the width that an export does.
    monkeypatch.setitem(WIDTHS, "int4", Widths(INT4, INT8, INT4, INT4, INT8))
    # Tied, so that our own model has an int8 embedding too.
    oracle, ids = tiny_model(vocab_size=280, num_hidden_layers=2, tie_word_embeddings=True), random_ids(90)
    folder, out = add_tokenizer(save_tiny(oracle, tmp_path / "model")), tmp_path / "out"
    tlu.load_model(folder, **loading).export(out, runtime=runtime, **SHAPE, **exporting)
    own, expected = tlu.load_model(folder, **loading, **exporting), reference_logits(oracle, ids)
    logits = logits_of(tlu.load_model(out), ids)
    loss = mean_kl(logits_of(own, ids), expected)
    assert mean_kl(logits, expected) < 2 * loss
    if runtime == "onnx" and "int8" not in exporting.values():  # It has the very same weights.
        own.save(tmp_path / "own")
        assert mean_kl(logits, reference_logits(dequantized(oracle, tmp_path / "own"), ids)) < loss / 5


def test_a_q4_0_file_exports_as_int4_and_is_checked_as_such(tmp_path):
    kinds = {"token_embd.weight": "Q8_0", "output.weight": "Q5_1"}
    file = write_gguf(gguf_model(num_hidden_layers=1), tmp_path / "m.gguf", lambda n: kinds.get(n, "Q4_0"))
    tlu.load_model(file).export(tmp_path / "out", runtime="onnx", token_batches=[8], cache_length=64)
    assert json.loads((tmp_path / "out/export.json").read_text())["weights"] == "int4 + int8"
    assert main(["check", str(tmp_path / "out")]) == 0


@pytest.mark.hub
@on_both
def test_smollm2_chats_in_int4_with_no_float_product(runtime, tmp_path):
    name, out = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "out"
    tlu.load_model(name).export(out, runtime=runtime, quantize="int4")
    tlu.load_model(name, quantize="int4").save(tmp_path / "own")
    assert "Paris" in tlu.load_model(out).chat("What is the capital of France?", max_new_tokens=16).text
    assert main(["check", str(out)]) == 0
    assert size_of(out) < 1.4 * size_of(tmp_path / "own")
    found = operators(out)
    if runtime == "onnx":  # For both token batches. The float products are attention's two.
        assert (found["MatMulNBits"], found["MatMul"], found["Gemm"]) == (2 * (7 * 30 + 1), 2 * 2 * 30, 0)
    else:
        assert found and not [name for name in found if name.endswith(("mm", "linear")) or "quant" in name]
    assert json.loads((out / "export.json").read_text())["weights"] == "int4 + int8"


def test_a_chunks_program_lowers_and_quantises_in_the_users_own_pipeline(tmp_path):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from executorch.exir import to_edge_transform_and_lower
    from executorch.runtime import Runtime
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    oracle = tiny_model("phi3", intermediate_size=2048, num_hidden_layers=1)
    model = tlu.load_model(save_tiny(oracle, tmp_path / "model", dtype=torch.bfloat16))
    shape, rows = {"token_batch": 4, "cache_length": 8, "cache_dtype": torch.float32}, random_rows(4)
    chunk = model.chunk(range(1), **shape)
    program, inputs = chunk.export(), chunk.export_inputs(rows)
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=True)
    prepared = prepare_pt2e(program.module(), xnnpack.XNNPACKQuantizer().set_global(config))
    prepared(*inputs)
    quantized, expected, sizes = torch.export.export(convert_pt2e(prepared), inputs), chunk.run(rows), []
    for own, tolerance in ((program, 1e-3), (quantized, 0.2)):
        edge = to_edge_transform_and_lower(own, partitioner=[XnnpackPartitioner()])
        targets = [str(node.target) for node in edge.exported_program().graph.nodes]
        assert not [target for target in targets if "mm." in target or "linear" in target]
        lowered = edge.to_executorch().buffer
        loaded = Runtime.get().load_program(lowered)
        method = loaded.load_method("forward")
        driven = model.chunk(range(1), **shape, programs={4: lambda *given, run=method.execute: run(given)})
        torch.testing.assert_close(driven.run(rows), expected, atol=tolerance, rtol=0)
        sizes.append(len(lowered))
    assert sizes[1] < 0.4 * sizes[0]
