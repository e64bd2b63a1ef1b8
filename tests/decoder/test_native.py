"""The native module: each instruction set against transformers, and bad arguments into each entry point."""

import gc
from copy import deepcopy

import pytest
import torch

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.instruction_sets import SUPPORTED, forced
from support.parity import EXACT, assert_close, dequantized, mean_kl, random_ids
from support.tiny import reference_logits, save_tiny, tiny_model
from torch_lm_utils import native

IDS = random_ids(60)
# A prompt, the few-token tiles, and single tokens.
STEPS = (37, 8, 5, 3, 2, 1, 1, 1, 1, 1)


def test_the_native_module_is_installed():
    assert tlu.info()["backend"] == "native", native.why_missing
    assert SUPPORTED[-1] == "portable"


def test_it_finds_the_instruction_set_that_torch_finds():
    names = {"AVX512": "avx512", "AVX2": "avx2"}
    assert names.get(torch.backends.cpu.get_cpu_capability(), "portable") in SUPPORTED


def stepwise_logits(model, adapter=None):
    session = model.session(adapter=adapter, **EXACT)
    return torch.cat([session.feed(ids, all_logits=True) for ids in torch.tensor(IDS).split(STEPS)])


@pytest.fixture(
    scope="module",
    params=[
        ("llama", torch.bfloat16),
        ("gemma2", torch.float16),
        ("qwen3", torch.float32),
        ("qwen3_5_text", torch.bfloat16),
    ],
    ids=lambda case: case[0],
)
def saved(request, tmp_path_factory):
    family, dtype = request.param
    oracle = tiny_model(family)
    return oracle, save_tiny(oracle, tmp_path_factory.mktemp(family), dtype=dtype)


@pytest.mark.parametrize("name", SUPPORTED)
def test_each_instruction_set_equals_transformers_and_peft(name, saved, tmp_path):
    oracle, folder = saved
    adapted = peft_adapter(oracle, tmp_path, use_dora=True)
    with forced(name):
        assert tlu.info()["instruction_set"] == name
        model = tlu.load_model(folder, backend="native")
        assert_close(stepwise_logits(model), reference_logits(oracle, IDS))
        assert_close(stepwise_logits(model, tlu.load_adapter(tmp_path)), reference_logits(adapted, IDS))


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("name", SUPPORTED)
def test_each_instruction_set_runs_a_file_that_the_portable_one_quantized(name, kind, saved, tmp_path):
    oracle, folder = saved
    with forced("portable"):
        tlu.load_model(folder, quantize=kind).save(tmp_path)
    with forced(name):
        logits = stepwise_logits(tlu.load_model(tmp_path, backend="native"))
    expected = reference_logits(dequantized(oracle, tmp_path), IDS)
    # What is left is the rounding of activations to 8 bits, which costs about as much as int8 weights do.
    share = {"int8": 2, "int4": 0.1}[kind]
    assert mean_kl(logits, expected) < share * mean_kl(expected, reference_logits(oracle, IDS))


def test_an_instruction_set_that_the_processor_lacks_is_refused(saved):
    with forced("altivec"), pytest.raises(tlu.UnsupportedError, match=r"TORCH_LM_ISA is 'altivec'.*portable"):
        tlu.load_model(saved[1])


HIDDEN, INNER, HEADS, HEAD_DIM, VOCAB = 6, 10, 2, 4, 20


def sound_calls():
    """Each entry point, with arguments that it takes."""
    module = native.module
    kernels = module.supported_kernels()[0]

    def matrix(rows, columns):
        return module.float_matrix(torch.randn(rows, columns))

    def linear(rows, columns):
        return module.linear(matrix(rows, columns), None, None, 1.0, None, None)

    def packed():
        return [torch.zeros(2, 1, 8, 16, 4, dtype=torch.uint8), torch.zeros(2, 1, 16, dtype=torch.float16)]

    def ones(*sizes):
        return [torch.ones(size) for size in sizes]

    queries, table, silu = HEADS * HEAD_DIM, matrix(VOCAB, HIDDEN), module.Activation.silu

    def reading(*widths):
        return [linear(width, HIDDEN) for width in widths]

    attention = [
        [*reading(queries, HEAD_DIM, HEAD_DIM, HEADS), linear(HIDDEN, queries)],
        1,
        HEAD_DIM,
        0.5,
        0.0,
    ]
    attention += [*ones(queries, HEAD_DIM, HEAD_DIM, HEAD_DIM // 2), 1.0, 0.1, 4]
    convolution = [reading(3 * HIDDEN, HIDDEN), *ones((3, HIDDEN), HIDDEN)]
    delta_rule = [[*reading(18, INNER, 2, 2), linear(HIDDEN, INNER)], *ones((3, 18)), 4, *ones(2, 2, 5)]
    dense = [[*reading(INNER, INNER), linear(HIDDEN, INNER)], linear(1, HIDDEN), silu]
    experts = [
        linear(3, HIDDEN),
        [module.dense(*dense) for _ in range(3)],
        2,
        True,
        True,
        *ones(3, 3, HIDDEN, HIDDEN),
    ]
    per_layer_gate = [[linear(5, HIDDEN), linear(HIDDEN, 5)], silu]
    branch = [module.attention(*attention), *ones(HIDDEN, HIDDEN), 1.0]

    def branches(*blocks):
        return [module.branch(block, None, None, 1.0) for block in blocks]

    parallel = [branches(module.dense(*dense), module.experts(*experts))]
    layers = [
        [
            [module.branch(*branch), *branches(module.dense(*dense), module.per_layer_gate(*per_layer_gate))],
            1.0,
        ],
        [branches(module.convolution(*convolution), module.experts(*experts)), 1.0],
        [branches(module.delta_rule(*delta_rule), module.parallel(*parallel)), 1.0],
    ]
    decoder = [table, 1.0, layers, 1e-5, torch.ones(HIDDEN), linear(VOCAB, HIDDEN), 1.0, 0.0]
    states = [
        [torch.zeros(2, 1, 5, HEAD_DIM), 1, 2, torch.zeros(2, 1, 3, HEAD_DIM), 3],
        [torch.zeros(2, 2 * HIDDEN), 0, 0, None, 0],
        [torch.zeros(2, 36 + 4 * INNER), 0, 0, None, 0],
    ]
    segments = [
        [module.decoder(*decoder), module.states(states), 4, 2, 0, 1, torch.ones(2, 3, 5)] for _ in range(2)
    ]
    moves = torch.tensor([[1, 2, 31, 31, -1]], dtype=torch.int32)
    outputs = [torch.zeros(2, 3, 2, 16, dtype=torch.int32), torch.zeros(2, 3, 16, dtype=torch.int8)]
    repack = [2, torch.zeros(17, 3, 5, dtype=torch.uint8), moves, torch.zeros(3, dtype=torch.int32), outputs]
    rows, entries = (2, 5, HEADS, HEAD_DIM), (2, 5, HEAD_DIM)
    attend = [2, *ones(rows, entries, entries), 3, 0.0, *ones(rows, rows[:3])]
    deferred = [*repack[1:3], torch.zeros(3, dtype=torch.int32), torch.arange(17), [2, 32, 0], False]
    codes = torch.zeros(2, 3, 2, 16, 4, dtype=torch.uint8)
    repacked = module.quantized_matrix(codes, torch.zeros(2, 3, 16).half(), None, [2, 32, 0], 17, 96)
    return {
        "float_matrix": (module.float_matrix, ones((VOCAB, HIDDEN))),
        "quantized_matrix": (
            module.quantized_matrix,
            [*packed(), torch.zeros(2, 1, 16, dtype=torch.int8), [8, 32, 0], VOCAB, HIDDEN],
        ),
        "linear": (module.linear, [table, *ones((3, HIDDEN), (1, 3, 64)), 1.0, *ones(VOCAB, VOCAB)]),
        "attention": (module.attention, attention),
        "convolution": (module.convolution, convolution),
        "delta_rule": (module.delta_rule, delta_rule),
        "dense": (module.dense, dense),
        "experts": (module.experts, experts),
        "parallel": (module.parallel, parallel),
        "per_layer_gate": (module.per_layer_gate, per_layer_gate),
        "branch": (module.branch, branch),
        "decoder": (module.decoder, decoder),
        "states": (module.states, [states]),
        "project": (kernels.project, [2, linear(VOCAB, HIDDEN), *ones((4, HIDDEN), (4, VOCAB))]),
        "multiply": (kernels.multiply, [2, table, *ones((4, HIDDEN), (4, VOCAB)), False]),
        "multiply transposed": (kernels.multiply, [2, table, *ones((4, VOCAB), (4, HIDDEN)), True]),
        "attend": (kernels.attend, attend),
        "attend_backward": (kernels.attend_backward, [*attend, *ones(rows, rows, (2, 3, *entries))]),
        "step": (kernels.step, [2, segments, None, *ones((4, HIDDEN), (2, VOCAB)), False]),
        "step on ids": (kernels.step, [2, segments, [0, 1, 2, VOCAB - 1], None, *ones((2, VOCAB)), False]),
        "embed": (kernels.embed, [segments[0][0], [0, VOCAB - 1], torch.ones(2, HIDDEN)]),
        "head": (kernels.head, [2, segments[0][0], *ones((4, HIDDEN), (4, VOCAB))]),
        "quantize": (kernels.quantize, [2, table, *packed(), 8]),
        "repack": (kernels.repack, repack),
        "deferred_matrix": (module.deferred_matrix, deferred),
        "settle_matrix": (module.settle_matrix, [module.deferred_matrix(*deferred), repacked]),
        "sample": (kernels.sample, [torch.ones(VOCAB), 0.8, 3, 0.9, 0.1, 0.5]),
        "likeliest": (kernels.likeliest, [torch.ones(VOCAB), 1.0]),
        "probe_reading": (kernels.probe_reading, [2, torch.ones(64, 256), 4]),
        "probe_arithmetic": (kernels.probe_arithmetic, [1, True]),
        "prefer_huge_pages": (module.prefer_huge_pages, ones((3, 5))),
    }


def call(name, path=(), change=None):
    """Call an entry point, after changing the argument at a path of indices."""
    function, arguments = sound_calls()[name]
    if path:
        parent = arguments
        for index in path[:-1]:
            parent = parent[index]
        parent[path[-1]] = change(parent[path[-1]]) if callable(change) else change
    return function(*arguments)


def leaves(value, path=()):
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from leaves(item, (*path, index))
    elif value is not None:
        yield path, value


NAMES = list(sound_calls()) if native.module else []


def test_every_entry_point_is_listed_and_takes_its_sound_arguments():
    members = vars(native.module) | vars(native.module.Kernels)
    functions = {name for name, value in members.items() if type(value).__name__ in ("nb_func", "nb_method")}
    on_cards = {name for name in functions if name.startswith("cuda")}
    assert functions - on_cards - {"supported_kernels"} == {name.split()[0] for name in NAMES}
    for name in NAMES:
        call(name)


def misaligned(tensor):
    memory = bytearray(tensor.nbytes + 1)
    return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)


def shortened(tensor, axis):
    return tensor.narrow(axis, 0, tensor.shape[axis] - 1).contiguous()


def spoiled_tensors(name, path, tensor):
    """Ways to change a tensor argument that must each be refused."""
    yield "a string", "tensor"
    yield "on another device", tensor.to("meta")
    yield "sparse", tensor.to_sparse()
    # The others are read once, from a contiguous copy if need be.
    if name not in ("linear", "attention", "convolution", "delta_rule", "experts", "branch", "decoder"):
        yield "strided", torch.stack([tensor, tensor], dim=-1)[..., 0]
        yield "expanded", tensor.flatten()[:1].clone().expand(tensor.shape)
    if name in ("probe_reading", "prefer_huge_pages"):  # They take any bytes.
        return
    hollow = tensor.clone()
    hollow.untyped_storage().resize_(0)
    yield "without memory", hollow
    if name == "repack" and path[0] == 4:  # An output is elements of up to four bytes, in any shape.
        yield "too wide", tensor.double()
        yield "short", shortened(tensor, -1)
        return
    for dtype in {torch.float64, torch.int32, torch.int8, torch.bool, torch.complex64} - {tensor.dtype}:
        yield str(dtype), tensor.to(dtype)
    if tensor.itemsize > 1:
        yield "misaligned", misaligned(tensor)
    yield "with another axis", tensor[None]
    yield "without an axis", tensor[0].clone()
    # A new matrix may have any size, and a rope fewer pairs.
    free = {("float_matrix", (0,)): (0, 1), ("attention", (8,)): (0,)}
    # A step compares a state's sizes with its layer's.
    free |= {("states", (0, 0, 0)): (2,), ("states", (0, 1, 0)): (0, 1), ("states", (0, 2, 0)): (0, 1)}
    free |= {("convolution", (1,)): (0,), ("delta_rule", (1,)): (0,)}  # Fewer taps.
    free |= {("attend_backward", (10,)): (1,)}  # Fewer parts.
    free |= {("sample", (0,)): (0,), ("likeliest", (0,)): (0,), ("deferred_matrix", (0,)): (1,)}
    for axis in set(range(tensor.ndim)) - set(free.get((name, path), ())):
        yield f"short on axis {axis}", shortened(tensor, axis)


def is_refused(name, path, change):
    try:
        call(name, path, change)
    except (TypeError, ValueError):
        return True
    return False


@pytest.mark.parametrize("name", NAMES)
def test_wrong_shapes_dtypes_strides_and_types_are_refused(name):
    accepted = []
    for path, value in leaves(sound_calls()[name][1]):
        if torch.is_tensor(value):
            changes = list(spoiled_tensors(name, path, value))
        else:
            changes = [("None", None), ("a string", "1"), ("a list", [value])]
        if type(value) is int:
            changes += [("huge", 2**70), ("a fraction", 1.5)]
        if (name == "attention" and path in [(0, 2), (0, 3)]) or (name, path) == ("dense", (1,)):
            del changes[0]  # These linear layers may be absent.
        accepted += [(path, what) for what, change in changes if not is_refused(name, path, change)]
    assert not accepted


def sibling_decoder(_):
    """A well-formed decoder whose experts block picks another number."""
    arguments = sound_calls()["decoder"][1]
    arguments[2][1][0][1] = native.module.branch(call("experts", (2,), 1), None, None, 1.0)
    return native.module.decoder(*arguments)


def other_state(layer, *shape):
    return lambda _: call("states", (0, layer), lambda own: [torch.zeros(shape), *own[1:3], None, 0])


def wide_linear(rows, columns=HIDDEN):
    return lambda _: native.module.linear(
        call("float_matrix", (0,), torch.ones(rows, columns)), None, None, 1.0, None, None
    )


BIG = 2**31 - 1
OUT_OF_RANGE = [
    *[(name, (0,), torch.ones(0), "one row") for name in ("sample", "likeliest")],
    *[("sample", (index,), value, "out of range") for index in (1, 3, 4, 5) for value in (-1.0, torch.nan)],
    ("sample", (2,), -1, "out of range"),
    ("likeliest", (1,), 0.0, "out of range"),
    ("float_matrix", (0,), torch.ones(0, 4), "a matrix"),
    ("float_matrix", (0,), torch.ones(4, 0), "a matrix"),
    *[("quantized_matrix", (index,), size, "out of range") for index in (4, 5) for size in (0, -1, 2**62)],
    *[("quantized_matrix", (index,), 33, "wrong shape") for index in (4, 5)],
    *[("quantized_matrix", (3, 0), bits, "bits are out of range") for bits in (-8, 0, 1, 7, 264)],
    *[("quantized_matrix", (3, 1), columns, "out of range") for columns in (0, 16, 48, 512)],
    ("quantized_matrix", (3, 1), 64, "divide the width"),
    *[("quantized_matrix", (3, index), number, "wrong shape") for index, number in [(0, 4), (2, 1)]],
    ("quantized_matrix", (3,), [8, 32], "3 numbers"),
    ("quantized_matrix", (3,), [8, 32, 0, *range(16)], "a table goes with"),
    ("quantize", (3,), torch.Tensor.bfloat16, "float16"),
    *[
        ("repack", (2,), torch.tensor([move], dtype=torch.int32), "a move is out of range")
        for move in ([2, 0, 0, 0, 1], [-1, 0, 0, 0, 1], [0, 3, 0, 0, 1], [0, 0, 32, 0, 1], [0, 0, 0, -1, 1])
    ],
    ("repack", (1,), torch.zeros(17, 3, 321, dtype=torch.uint8), "out of range"),
    ("repack", (4,), lambda outputs: outputs * 2, "out of range"),
    ("repack", (4,), lambda outputs: outputs[:1], "do not fit"),
    *[("deferred_matrix", (3,), torch.full((17,), row), "a row is out of range") for row in (-1, 17)],
    ("deferred_matrix", (0,), torch.zeros(17, 1025, 5, dtype=torch.uint8), "width is out of range"),
    ("deferred_matrix", (5,), True, "does not fit the plan"),
    ("settle_matrix", (0,), lambda _: call("quantized_matrix"), "expected a deferred matrix"),
    ("settle_matrix", (1,), lambda _: call("quantized_matrix"), "of its size"),
    ("settle_matrix", (1,), lambda _: call("deferred_matrix"), "a quantised one"),
    ("linear", (1,), None, "go together"),
    ("linear", (2,), None, "go together"),
    ("linear", (1,), torch.ones(4, HIDDEN), "do not fit"),
    ("linear", (4,), torch.Tensor.half, "float32"),
    ("attention", (0, 2), wide_linear(HEAD_DIM + 1), "does not fit"),
    ("attention", (0, 1), None, "missing"),
    ("attention", (1,), 3, "query heads"),
    ("attention", (0, 4), wide_linear(HIDDEN, 1025 * HEAD_DIM), "query heads"),
    *[("attention", (index,), size, "out of range") for index in (1, 2, 11) for size in (0, -1, BIG)],
    ("attention", (8,), torch.ones(HEAD_DIM // 2 + 1), "out of range"),
    *[("convolution", (1,), torch.ones(taps, HIDDEN), "taps") for taps in (1, 65)],
    ("convolution", (0,), lambda linears: linears[::-1], "does not fit"),
    *[("delta_rule", (2,), size, "heads do not fit") for size in (0, -1, 1, 3, BIG)],
    ("delta_rule", (0, 0), wide_linear(INNER), "heads do not fit"),
    ("delta_rule", (0, 3), wide_linear(3), "does not fit"),
    ("parallel", (0,), [], "a branch"),
    ("parallel", (0, 0), lambda _: call("branch"), "MLPs or experts"),
    ("per_layer_gate", (0, 1), wide_linear(HIDDEN, 4), "does not fit"),
    ("dense", (0,), lambda linears: linears[::-1], "does not fit"),
    ("experts", (0,), wide_linear(4), "does not fit"),
    ("experts", (1,), [], "out of range"),
    ("experts", (1, 1), lambda _: call("attention"), "MLPs of one size"),
    *[("experts", (2,), chosen, "out of range") for chosen in (0, -1, 4)],
    ("decoder", (2, 0, 0), lambda layer: layer[::-1], "a mixer and then"),
    ("decoder", (2, 0, 0), [], "needs a mixer"),
    ("decoder", (5,), wide_linear(VOCAB, HIDDEN + 1), "does not fit"),
    *[("states", (0, 0, 1), start, "out of range") for start in (-1, 2**63 - 1)],
    *[("states", (0, 0, 2), window, "out of range") for window in (0, -(2**63))],
    ("step", (1,), [], "needs a segment"),
    ("step", (1, 1, 0), sibling_decoder, "different models"),
    ("step", (1, 1, 1), lambda _: call("states", (0,), lambda states: states[:1]), "each with a state"),
    ("step", (1, 1, 1), other_state(0, 2, 2, 5, HEAD_DIM), "does not fit its layer"),
    ("step", (1, 1, 1), other_state(0, 2, 1, 5, HEAD_DIM - 1), "does not fit its layer"),
    ("step", (1, 1, 1), other_state(0, 2, 1, 4, HEAD_DIM), "do not fit the cache"),
    *[("step", (1, 1, 2), position, "do not fit the cache") for position in (0, 5)],
    *[("step", (1, 1, 2), position, "out of range") for position in (-1, 2**63 - 1)],
    *[("step", (1, 1, 3), tokens, "out of range") for tokens in (0, -1)],
    *[("step", (1, 1, 3), tokens, "wrong shape") for tokens in (3, BIG)],
    ("step", (1, 1, 1), other_state(0, 2, HEAD_DIM), "does not fit its layer"),
    (
        "step",
        (1, 1, 1),
        lambda _: call("states", (0, 1), [torch.zeros(2, 1, 2, 2 * HIDDEN), 0, 1, None, 0]),
        "do not fit their layer",
    ),
    ("step", (1, 1, 1), other_state(2, 2, 75), "do not fit their layer"),
    *[("step", (1, 1, 4), slot, "two of the snapshots") for slot in (-1, 1, 2)],
    ("step", (1, 1, 6), None, "per-layer inputs"),
    ("project", (2,), torch.ones(0, HIDDEN), "out of range"),
    ("step", (1, 1, 3), 1, "wrong shape"),
    ("step", (2,), [0] * 4, "one input"),
    ("step", (3,), torch.Tensor.half, "float32"),
    ("step", (5,), True, "last row alone"),
    ("step on ids", (2,), [0] * 3, "one input"),
    *[("step on ids", (2, 3), token, "out of range") for token in (-1, VOCAB, 2**63 - 1)],
    *[("embed", (1, 1), token, "out of range") for token in (-1, VOCAB, 2**63 - 1)],
    ("head", (2,), torch.ones(0, HIDDEN), "out of range"),
    ("quantize", (1,), lambda _: call("quantized_matrix"), "already"),
    *[("probe_reading", (2,), streams, "a stream") for streams in (0, -1)],
    *[
        (name, (0,), count, "thread count")
        for name in ("probe_reading", "probe_arithmetic")
        for count in (0, BIG)
    ],
]


@pytest.mark.parametrize(
    ("name", "path", "change", "message"), OUT_OF_RANGE, ids=[case[0] for case in OUT_OF_RANGE]
)
def test_values_out_of_range_are_refused(name, path, change, message):
    with pytest.raises(ValueError, match=message):
        call(name, path, change)


def test_a_refused_step_writes_nothing():
    calls = sound_calls()
    function, arguments = calls["step"]
    arguments[1][1][2] = 5
    tensors = [value for _, value in leaves([arguments, calls["states"][1]]) if torch.is_tensor(value)]
    before = deepcopy(tensors)
    with pytest.raises(ValueError, match="do not fit"):
        function(*arguments)
    assert all(map(torch.equal, tensors, before))


def test_a_handle_keeps_its_tensor_alive():
    # Large enough for the allocator to unmap it when it is freed.
    decoder = call("decoder", (0,), lambda _: native.module.float_matrix(torch.full((2**22, HIDDEN), 3.0)))
    gc.collect()
    out = torch.zeros(1, HIDDEN)
    native.module.supported_kernels()[0].embed(decoder, [2**22 - 1], out)
    assert (out == 3).all()
