import math
from copy import deepcopy
from decimal import ROUND_HALF_UP, Decimal

import pytest
import torch
from transformers import AutoConfig
from transformers.models.gemma3.modeling_gemma3 import Gemma3RotaryEmbedding
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from transformers.models.phi3.modeling_phi3 import Phi3RotaryEmbedding

import torch_lm_utils as tlu

TRAINED = "original_max_position_embeddings"
LENGTH = 131072
YARN = {"rope_type": "yarn", "factor": 4.0, TRAINED: 32768}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"short_factor": [1 + i / 7 for i in range(24)], "long_factor": [2.0 + i for i in range(24)]}
SCALINGS = {
    "none": None,
    "default": {"rope_type": "default"},
    "nested base": {"rope_type": "default", "rope_theta": 777.0},
    "linear": {"type": "linear", "factor": 3.0},
    "llama3": {**LLAMA3, TRAINED: 8192},
    "llama3 with no trained length": LLAMA3,
    "llama3 with no blend": {**LLAMA3, "high_freq_factor": 1.0, TRAINED: 8192},
    "yarn": YARN,
    "yarn with an implied factor": {**YARN, "factor": None, TRAINED: 4096},
    "yarn untruncated": {**YARN, "truncate": False, "beta_fast": 16, "beta_slow": 2},
    "yarn with no ramp": {**YARN, "truncate": False, "beta_fast": 4, "beta_slow": 4},
    "yarn with mscale": {**YARN, "mscale": 0.7, "mscale_all_dim": 1.3},
    "yarn with half an mscale": {**YARN, "mscale": 0.7, "mscale_all_dim": 0},
    "yarn with an amplitude": {**YARN, "attention_factor": 0.8},
    "dynamic": {"type": "dynamic", "factor": 2.0},
    "longrope": {"rope_type": "longrope", **LONGROPE, TRAINED: 4096},
    "longrope with a factor": {"rope_type": "longrope", **LONGROPE, "factor": 3.0, TRAINED: 4096},
}


def llama(scaling, **fields):
    sizes = {"head_dim": 48, "max_position_embeddings": LENGTH, "rope_theta": 5e5}
    return {"model_type": "llama", **sizes, "rope_scaling": scaling, **fields}


def reference_rows(embedding, fields, start, stop, *layer_type):
    module = embedding(AutoConfig.for_model(**deepcopy(fields)))
    return torch.cat(module(torch.empty(0), torch.arange(start, stop)[None], *layer_type))


def assert_same_rows(table, embedding, fields, *layer_type):
    """At the far end, a frequency that is one bit off misses this tolerance by orders of magnitude."""
    for start in (0, table.max_length - 40):
        expected = reference_rows(embedding, fields, start, start + 40, *layer_type)
        torch.testing.assert_close(table.lookup(start, 40), expected, atol=2e-7, rtol=0)


@pytest.mark.parametrize("scaling", SCALINGS.values(), ids=SCALINGS)
def test_rows_equal_those_of_transformers(scaling):
    fields = llama(scaling)
    for table in tlu.RotaryTable(48, LENGTH, base=5e5, scaling=scaling), tlu.RotaryTable.from_config(fields):
        assert_same_rows(table, LlamaRotaryEmbedding, fields)


def test_a_trained_length_beside_the_scaling_wins():
    fields = llama(YARN, **{TRAINED: 2048})
    assert_same_rows(tlu.RotaryTable.from_config(fields), LlamaRotaryEmbedding, fields)


@pytest.mark.parametrize("kind", ["longrope", "su", "yarn"])
def test_phi3_turns_part_of_a_head_and_has_three_names_for_longrope(kind):
    fields = {
        "model_type": "phi3",
        "hidden_size": 2048,
        "partial_rotary_factor": 0.75,
        "max_position_embeddings": LENGTH,
        "rope_scaling": {"type": kind, **LONGROPE},
    }
    table = tlu.RotaryTable.from_config(fields)
    assert (table.dim, table.max_length) == (48, 4096)
    assert_same_rows(table, Phi3RotaryEmbedding, fields)


@pytest.mark.parametrize(
    "rope",
    [
        {},
        {
            "rope_theta": 300.0,
            "rope_local_base_freq": 70.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8},
        },
        {"rope_scaling": {"type": "linear", "factor": 8}},
        {"rope_scaling": {**YARN, "truncate": False}},
        {"rope_theta": 300.0, "rope_parameters": {"sliding_attention": {**YARN, "rope_theta": 70.0}}},
        {
            "rope_parameters": {"full_attention": {"type": "linear", "factor": 2}},
            "rope_scaling": {"factor": 3},
        },
    ],
)
def test_gemma3_has_a_table_for_each_kind_of_layer(rope):
    fields = {"model_type": "gemma3_text", **rope}
    for layer, kind in (4, "sliding_attention"), (5, "full_attention"):
        assert_same_rows(
            tlu.RotaryTable.from_config(fields, layer=layer), Gemma3RotaryEmbedding, fields, kind
        )


@pytest.mark.parametrize(("kind", "limit"), [("longrope", 4096), ("dynamic", LENGTH)])
def test_a_refusal_comes_just_where_rows_start_to_depend_on_the_length(kind, limit):
    fields = llama({**SCALINGS[kind], TRAINED: 4096})
    table = tlu.RotaryTable.from_config(fields)
    last = table.lookup(limit - 1, 1)
    torch.testing.assert_close(last, reference_rows(LlamaRotaryEmbedding, fields, limit - 1, limit))
    longer = reference_rows(LlamaRotaryEmbedding, fields, limit - 1, limit + 1)
    assert not torch.allclose(last, longer[:, :1], atol=1e-3)
    with pytest.raises(tlu.ContextOverflowError, match=f"{kind} rope .* {limit:,}.* length of the sequence"):
        table.lookup(limit - 1, 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int16])
@pytest.mark.parametrize(("left", "right"), [(3, 0), (0, 3), (1, 2), (7, 0)])
def test_padded_rows_are_zero_and_take_no_position(dtype, left, right):
    real = 7 - left - right
    table = tlu.RotaryTable(6, 5 + real, dtype=dtype)
    rows = table.lookup(5, 7, left_pad=left, right_pad=right)
    assert (rows.shape, rows.dtype) == ((2, 7, 6), dtype)
    assert torch.equal(rows[:, left : left + real], table.lookup(5, real))
    assert not rows[:, :left].any() and not rows[:, left + real :].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats_are_rounded_once(dtype):
    rows = tlu.RotaryTable.from_config(llama(YARN), dtype=dtype).lookup(70000, 9)
    assert torch.equal(rows, reference_rows(LlamaRotaryEmbedding, llama(YARN), 70000, 70009).to(dtype))


def test_int16_rows_are_rounded_to_the_nearest_step():
    floats = reference_rows(LlamaRotaryEmbedding, llama(None), 0, 60).flatten().tolist()
    expected = [int((Decimal(value) * 32767).to_integral_value(ROUND_HALF_UP)) for value in floats]
    assert tlu.RotaryTable(48, 60, base=5e5, dtype=torch.int16).lookup(0, 60).flatten().tolist() == expected


def test_int16_refuses_an_amplitude_that_it_cannot_hold():
    with pytest.raises(tlu.UnsupportedError, match=r"attention_factor of 1\.139.*float dtype"):
        tlu.RotaryTable(48, LENGTH, scaling=YARN, dtype=torch.int16)


def test_rows_follow_from_the_frequencies_and_the_amplitude():
    table, positions = tlu.RotaryTable.from_config(llama(YARN)), torch.tensor([90000, 3, 3, 0])
    module = LlamaRotaryEmbedding(AutoConfig.for_model(**deepcopy(llama(YARN))))
    assert torch.equal(table.frequencies, module.inv_freq)
    assert table.amplitude == module.attention_scaling
    torch.testing.assert_close(table.rows(positions), torch.cat(module(torch.empty(0), positions[None])))


def test_rows_never_read_the_positions_back_from_their_device():
    rows = tlu.RotaryTable(8, 16).rows(torch.arange(3, device="meta"))
    assert (rows.device.type, rows.shape) == ("meta", (2, 3, 8))


def test_the_longest_table_reaches_its_last_position():
    last = 2**24 - 1
    rows = tlu.RotaryTable(1024, 2**24).lookup(last, 1)
    assert rows[:, 0, 0].tolist() == pytest.approx([math.cos(last), math.sin(last)], abs=1e-6)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"dim": 7}, ValueError, "dim must be even"),
        ({"dim": 10**9}, ValueError, "at most 1,024"),
        ({"dim": 8.0}, TypeError, "dim must be an integer"),
        ({"max_length": 0}, ValueError, "max_length must be at least 1"),
        ({"max_length": 2**24 + 1}, ValueError, "at most 16,777,216"),
        ({"base": math.nan}, ValueError, "base must be greater than 1"),
        ({"dtype": torch.int8}, ValueError, "dtype must be one of"),
        ({"scaling": "yarn"}, tlu.FormatError, "scaling is 'yarn', but should be an object"),
        ({"scaling": {"type": "linear"}}, tlu.FormatError, "scaling.factor is missing"),
        ({"scaling": {"factor": 2.0}}, ValueError, "a factor but no rope_type"),
        ({"scaling": {"type": "axial"}}, tlu.UnsupportedError, "scaling.type is 'axial'"),
        ({"scaling": SCALINGS["longrope"]}, tlu.FormatError, "short_factor .* a list of 4 values"),
    ],
)
def test_a_bad_table_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        tlu.RotaryTable(**{"dim": 8, "max_length": 16, **arguments})


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"position": -1}, ValueError, "position must be at least 0"),
        ({"position": 13}, tlu.ContextOverflowError, "need 17 positions, but the table's max_length is 16"),
        ({"count": 1.5}, TypeError, "count must be an integer"),
        ({"right_pad": 5}, ValueError, "more than the 4 rows"),
    ],
)
def test_a_bad_lookup_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        tlu.RotaryTable(8, 16).lookup(**{"position": 0, "count": 4, **arguments})


@pytest.mark.parametrize(
    ("config", "layer", "error", "message"),
    [
        ({"model_type": "gemma3_text"}, None, ValueError, "2 rotary tables. Pass layer="),
        ({"model_type": "smollm3"}, 3, ValueError, "Layer 3 has no rotary table"),
        ({"model_type": "llama"}, 32, ValueError, "under the model's 32 layers"),
        (AutoConfig.for_model("llama"), None, TypeError, r"config\.to_dict\(\)"),
    ],
)
def test_from_config_does_not_guess(config, layer, error, message):
    with pytest.raises(error, match=message):
        tlu.RotaryTable.from_config(config, layer=layer)
