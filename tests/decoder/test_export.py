"""What `export` gives, called directly."""

import pytest
import torch

import torch_lm_utils as tlu
from support.adapters import ATTENTION, litert_tensors
from support.chunks import one_shot, random_rows, refused, run_all
from support.parity import assert_close
from support.tiny import reference_logits

LAYERS = range(1, 3)
SHAPE = {"token_batch": 4, "cache_length": 10}


def shapes(program, names):
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    return [(name, list(values[name].shape), values[name].dtype) for name in names]


def assert_only_aten(program):
    targets = {str(node.target) for node in program.graph.nodes if node.op == "call_function"}
    assert {target for target in targets if not target.startswith("aten.")} <= {"<built-in function getitem>"}
    assert not program.range_constraints


@pytest.mark.parametrize(
    ("family", "options", "extras"),
    [
        ("llama", {}, {"mask": [1, 1, 4, 14], "rotary": [1, 2, 4, 20]}),
        (
            "gemma3_text",
            {"split_rotary": True},
            dict.fromkeys(["mask", "sliding_mask"], [1, 1, 4, 14])  # noqa: RUF024
            | dict.fromkeys(["cos", "sin", "sliding_cos", "sliding_sin"], [1, 1, 4, 20]),  # noqa: RUF024
        ),
    ],
)
def test_inputs_and_outputs_are_those_of_the_mediatek_runner(saved, family, options, extras):
    program = tlu.load_model(saved(family)[1]).chunk(LAYERS, **SHAPE).export(**options)
    hidden = ("hidden", [1, 4, 54], torch.float32)
    caches = [(f"{kind}_cache_{layer}", [1, 2, 10, 20], torch.float16) for kind in "kv" for layer in LAYERS]
    extras = [(name, shape, torch.float32) for name, shape in extras.items()]
    signature = program.graph_signature
    assert shapes(program, signature.user_inputs) == [hidden, *extras, *caches]
    assert [slot[1:] for slot in shapes(program, signature.user_outputs)] == [
        slot[1:] for slot in (hidden, *caches)
    ]
    assert_only_aten(program)


def test_a_runner_of_ones_own_needs_only_a_mask_builder_and_a_rotary_table(saved):
    oracle, folder = saved()
    model, rows = tlu.load_model(folder), random_rows(20)
    step = model.chunk(LAYERS, **SHAPE, cache_dtype=torch.float32).export().module()
    masks, table = (
        tlu.MaskBuilder(10, window=11, masked_value=-100),
        tlu.RotaryTable.from_config(model.config),
    )
    caches, outputs = [torch.zeros(1, 2, 10, 20)] * 4, []
    for seen in range(0, 20, 4):
        mask, rotary = masks.build(4, seen)[None, None], table.lookup(seen, 4)[None]
        hidden, *caches = step(rows[None, seen : seen + 4], mask, rotary, *caches)
        outputs.append(hidden[0])
    assert_close(torch.cat(outputs), one_shot(oracle, LAYERS, rows, 10))


def test_export_inputs_suit_the_last_export_and_change_nothing(saved, adapted, target):
    oracle, adapter = adapted(target_modules=ATTENTION)
    model, rows = tlu.load_model(saved()[1], **target), random_rows(16)
    chunk = model.chunk(LAYERS, **SHAPE, adapter=adapter, cache_dtype=torch.float32)
    run_all(chunk, rows[:13])
    chunk.set_right_padding(1)
    before = repr(chunk)
    program = chunk.export(lora_rank=4, mask_dtype=torch.bool, split_rotary=True)
    hidden, *_ = program.module()(*chunk.export_inputs(torch.cat([rows[13:], rows[:1] * torch.nan])))
    assert_close(hidden[0, :3], one_shot(oracle, LAYERS, rows, 10)[13:])
    assert repr(chunk) == before


def test_lora_inputs_have_literts_names_and_layout(saved, adapted):
    oracle, adapter = adapted(target_modules=["q_proj", "o_proj"])
    chunk = tlu.load_model(saved()[1]).chunk(range(2, 3), **SHAPE, adapter=adapter)
    program, expected = chunk.export(lora_rank=6), litert_tensors(oracle, "torch")
    inputs = dict(zip(program.graph_signature.user_inputs, chunk.export_inputs(random_rows(4)), strict=True))
    lora = {name: value for name, value in inputs.items() if tlu.is_lora_input_name(name)}
    assert list(lora) == [f"lora_atten_{part}_{side}_prime_weight_2" for part in "qkvo" for side in "ab"]
    for name, value in lora.items():
        own, padding = value.split([4, 2], dim=1 if "_a_" in name else 0)
        assert_close(own, expected.get(name, torch.zeros_like(own)), 1e-6)
        assert not padding.any()
    assert_only_aten(program)


@pytest.mark.parametrize(("family", "targets"), [("gemma2", None), ("llama", ["lm_head"])])
def test_the_head_exports(saved, adapted, family, targets):
    oracle, adapter = adapted(family, target_modules=targets) if targets else (saved(family)[0], None)
    model, ids = tlu.load_model(saved(family)[1]), [5, 9, 100]
    hidden = model.session(adapter=adapter, cache_dtype=torch.float32).hidden_states(ids, layers=[-1])
    program = model.export_head(token_batch=3, adapter=adapter)
    assert_close(program.module()(hidden)[0], reference_logits(oracle, ids))
    assert_only_aten(program)


def test_autocast_reaches_neither_an_export_nor_its_run(saved):
    oracle, folder = saved()
    model, layers, rows = tlu.load_model(folder), range(1), random_rows(4)
    options = {"token_batch": 4, "cache_length": 6, "cache_dtype": torch.float32}
    with torch.autocast("cpu", torch.bfloat16):
        program = model.chunk(layers, **options).export()
        output = model.chunk(layers, **options, programs={4: program}).run(rows)
    assert "autocast" not in program.graph_module.code
    assert_close(output, one_shot(oracle, layers, rows, 6))


def test_the_default_mask_survives_static_quantisation(saved):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    (oracle, folder), rows = saved(), random_rows(8)
    chunk = tlu.load_model(folder).chunk(range(1), token_batch=8, cache_length=8, cache_dtype=torch.float32)
    program, inputs = chunk.export().module(), chunk.export_inputs(rows)
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
    observed = prepare_pt2e(program, xnnpack.XNNPACKQuantizer().set_global(config))
    observed(*inputs)
    output, expected = convert_pt2e(observed)(*inputs)[0][0], one_shot(oracle, range(1), rows, 8)
    assert (output - expected).norm() < 0.1 * expected.norm()


def test_export_needs_a_token_batch_within_the_cache(saved):
    chunk = tlu.load_model(saved()[1]).chunk(LAYERS, token_batch=4, cache_length=3)
    with refused(chunk, tlu.UnsupportedError, "token_batch <= cache_length, but they are 4 and 3"):
        chunk.export()


def test_export_needs_float_weights(saved):
    model = tlu.load_model(saved()[1], quantize="int8")
    chunk = model.chunk(LAYERS, **SHAPE)
    for export in (chunk.export, model.export_head):
        with refused(chunk, tlu.UnsupportedError, "needs float weights"):
            export()


@pytest.mark.parametrize(
    ("settings", "options", "error", "message"),
    [
        ({}, {"mask_dtype": torch.int32}, ValueError, "dtype must be one of"),
        ({}, {"lora_rank": 0}, ValueError, "lora_rank must be at least 1"),
        ({"target_modules": ATTENTION}, {"lora_rank": 3}, tlu.AdapterError, "has rank 4 .* at most 3"),
        ({}, {"lora_rank": 4}, tlu.AdapterError, "mlp.*lora_targets='all'"),
        ({"use_dora": True}, {"lora_rank": 4, "lora_targets": "all"}, tlu.AdapterError, "gain"),
        ({}, {"lora_rank": 4, "lora_targets": "mlp"}, ValueError, "lora_targets must be"),
        ({}, {"lora_targets": "all"}, ValueError, "needs lora_rank"),
        ({"target_modules": ATTENTION, "use_dora": True}, {"lora_rank": 4}, tlu.AdapterError, "gain"),
    ],
)
def test_what_a_program_cannot_take_is_refused(saved, adapted, settings, options, error, message):
    chunk = tlu.load_model(saved()[1]).chunk(LAYERS, **SHAPE, adapter=adapted(**settings)[1])
    with refused(chunk, error, message):
        chunk.export(**options)
    assert len(chunk.export_inputs(random_rows(4))) == 7
