"""Chunks that run exported programs."""

import copy
import random
from itertools import cycle
from pathlib import Path

import peft
import pytest
import torch
import transformers

import torch_lm_utils as tlu
from support.adapters import ATTENTION, peft_adapter
from support.chunks import one_shot, random_rows, random_walk, refused, run_all, run_padded
from support.parity import assert_close, random_ids
from support.stored import linux_only, mapped_file
from support.tiny import DENSE_FAMILIES, save_tiny, tiny_model
from torch_lm_utils import external

LAYERS = range(1, 3)
SHAPE = {"token_batch": 4, "cache_length": 10}
MASK_DTYPES = [torch.float32, torch.bool, torch.int16, torch.float16, torch.bfloat16]


@pytest.fixture(scope="module")
def model(saved):
    return tlu.load_model(saved()[1])


@pytest.fixture(scope="module")
def programs(model):
    """With LoRA inputs of rank 6 and a float32 cache."""
    chunks = [model.chunk(LAYERS, token_batch=n, cache_length=10, cache_dtype=torch.float32) for n in (1, 4)]
    return {chunk.token_batch: chunk.export(lora_rank=6) for chunk in chunks}


# The families take turns at each mask dtype, with split rotary and without.
@pytest.mark.parametrize(
    ("family", "mask_dtype", "split"),
    list(zip(DENSE_FAMILIES, cycle(MASK_DTYPES), cycle([False, True]))),
    ids=str,
)
def test_every_family_and_form_matches_transformers(saved, family, mask_dtype, split):
    oracle, folder = saved(family)
    model, rows = tlu.load_model(folder), random_rows(25)
    plain = model.chunk(LAYERS, **SHAPE, cache_dtype=torch.float32)
    chunk = model.chunk(
        LAYERS, **SHAPE, programs={4: plain.export(mask_dtype=mask_dtype, split_rotary=split)}
    )
    output = torch.cat([run_all(chunk, rows[:14], "left"), run_all(chunk, rows[14:])])
    assert_close(output, one_shot(oracle, LAYERS, rows, 10))


def test_the_programs_of_the_first_release_still_run():
    folder, rows = Path(__file__).parents[1] / "fixtures" / "programs_v1", random_rows(7)
    base = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    expected = one_shot(peft.PeftModel.from_pretrained(base, folder / "adapter"), range(1), rows, 10)
    model, adapter = tlu.load_model(folder), tlu.load_adapter(folder / "adapter")
    for name in ("lora_inputs.pt2", "built_in.pt2"):
        chunk = model.chunk(range(1), **SHAPE, adapter=adapter, programs={4: folder / name})
        assert_close(run_all(chunk, rows), expected)


def test_a_callable_stands_for_a_program(saved, adapted, model, programs):
    rows, plain = random_rows(10), model.chunk(LAYERS, **SHAPE, cache_dtype=torch.float32).export().module()

    def in_numpy(*inputs):
        return [own.numpy() for own in plain(*inputs)]

    chunk = model.chunk(LAYERS, **SHAPE, cache_dtype=torch.float32, programs={4: in_numpy})
    assert_close(run_all(chunk, rows), one_shot(saved()[0], LAYERS, rows, 10))

    oracle, adapter = adapted(target_modules=ATTENTION)
    chunk = model.chunk(LAYERS, **SHAPE, adapter=adapter, programs={4: (programs[4], programs[4].module())})
    assert_close(run_all(chunk, rows), one_shot(oracle, LAYERS, rows, 10))

    chunk = model.chunk(LAYERS, **SHAPE, programs={4: lambda hidden, *_: [hidden]})
    with pytest.raises(tlu.FormatError, match="has 1 outputs, but the chunk needs 5"):
        chunk.run(rows[:4])
    assert chunk.token_index == 0


def test_a_float16_cache_is_rounded_as_the_backends_round_it(saved, target):
    oracle, folder = saved()
    model, rows = tlu.load_model(folder, **target), random_rows(14)
    plain = model.chunk(LAYERS, **SHAPE)
    chunk = model.chunk(LAYERS, **SHAPE, programs={4: plain.export()})
    output = run_all(chunk, rows)
    assert_close(output, run_all(plain, rows), 2e-3)
    assert_close(output, one_shot(oracle, LAYERS, rows, 10), 2e-2)
    torch.testing.assert_close(chunk.cache(), plain.cache(), atol=1e-2, rtol=0)


def test_any_sequence_of_calls_matches_a_one_shot_pass(saved, model, programs):
    chunk = model.chunk(LAYERS, **SHAPE, programs=programs)
    random_walk(chunk, saved()[0], random.Random(0), [1, 4, 4], steps=200)


def test_the_runner_keeps_the_entries_that_padding_displaces(saved, model, programs):
    rows, chunk = random_rows(140), model.chunk(LAYERS, **SHAPE, programs=programs)
    output = torch.cat([run_padded(chunk, pair) for pair in rows.split(2)])
    expected = one_shot(saved()[0], LAYERS, rows, 10)
    assert_close(output, expected)
    chunk.rollback(5)
    assert_close(run_all(chunk, rows[-5:]), expected[-5:])


@pytest.mark.parametrize(
    "settings",
    [{"r": 6, "target_modules": ATTENTION}, {"target_modules": ["v_proj"], "layers_to_transform": 2}],
)
def test_adapters_swap_with_no_new_export(model, adapted, programs, settings):
    (oracle, adapter), rows = adapted(**settings), random_rows(14)
    chunk = model.chunk(LAYERS, **SHAPE, adapter=adapter, programs=programs)
    for value in chunk.export_inputs(rows[:4]):
        value.zero_()  # They are the caller's.
    assert_close(run_all(chunk, rows), one_shot(oracle, LAYERS, rows, 10))


@pytest.mark.parametrize(("family", "exported"), [("llama", False), ("llama", True), ("qwen3_5_text", False)])
def test_set_adapter_keeps_the_cache_as_peft_does(saved, adapted, family, exported):
    """Also through a rollback to before a swap, which a recurrent layer has to replay."""
    (base, folder), ids = saved(family), random_ids(14)
    model, shape = (
        tlu.load_model(folder),
        {"token_batch": 4, "cache_length": 16, "cache_dtype": torch.float32},
    )
    programs = (
        {4: model.chunk(range(4), **shape).export(lora_rank=4, lora_targets="all")} if exported else None
    )
    chunk, cache = model.chunk(range(4), **shape, programs=programs), None
    turns = [(*adapted(family), ids[:3]), (base, None, ids[3:6]), (*adapted(family, seed=1, r=2), ids[6:])]
    for oracle, adapter, part in turns:
        chunk.set_adapter(adapter)
        assert ("none" in repr(chunk)) == (adapter is None)
        if chunk.token_index:
            chunk.rollback(1)
        logits = model.head(run_all(chunk, model.embed([*part, 7])))[:-1]
        for token, row in zip(part, logits, strict=True):
            with torch.no_grad():
                expected = oracle(input_ids=torch.tensor([[token]]), cache=cache)
            cache = expected.cache
            assert_close(row, expected.logits[0, 0])


def test_an_adapter_that_the_programs_cannot_take_is_not_set(saved, adapted, model, programs):
    rows, chunk = random_rows(8), model.chunk(LAYERS, **SHAPE, programs=programs)
    chunk.run(rows[:4])
    with refused(chunk, tlu.AdapterError, "lora_targets='all'"):
        chunk.set_adapter(adapted()[1])
    assert_close(chunk.run(rows[4:]), one_shot(saved()[0], LAYERS, rows, 10)[4:])


def test_lora_inputs_take_an_adapter_of_a_fused_projection(saved, adapted):
    (oracle, adapter), rows = adapted("phi3", target_modules=["qkv_proj"]), random_rows(8)
    model, layers = tlu.load_model(saved("phi3")[1]), range(1)
    program = model.chunk(layers, **SHAPE, cache_dtype=torch.float32).export(lora_rank=4)
    chunk = model.chunk(layers, **SHAPE, adapter=adapter, programs={4: program})
    assert_close(run_all(chunk, rows), one_shot(oracle, layers, rows, 10))


def test_any_adapter_can_be_built_in_and_no_other_is_then_taken(model, adapted):
    (oracle, adapter), rows, layers = adapted(use_dora=True), random_rows(8), range(1)
    programs = {4: model.chunk(layers, **SHAPE, adapter=adapter, cache_dtype=torch.float32).export()}
    for options in ({"adapter": adapter, "programs": programs}, {"programs": {4: programs[4].module()}}):
        chunk = model.chunk(layers, **SHAPE, cache_dtype=torch.float32, **options)
        assert_close(run_all(chunk, rows), one_shot(oracle, layers, rows, 10))
    for other in (adapted(use_dora=True, seed=1)[1], adapter.filter("q_proj"), None):
        with pytest.raises(tlu.AdapterError, match="no LoRA inputs, and differs from the chunk's adapter"):
            model.chunk(layers, **SHAPE, adapter=other, programs=programs)
    with pytest.raises(tlu.AdapterError, match="no LoRA inputs"):
        model.chunk(layers, **SHAPE, adapter=adapter, programs=programs).set_adapter(None)


def test_a_token_batch_with_no_program_is_refused(model, programs):
    chunk, message = model.chunk(LAYERS, **SHAPE, programs=programs), r"token batch of 2, only for \[1, 4\]"
    chunk.run(random_rows(4))
    with refused(chunk, ValueError, message):
        chunk.set_token_batch(2)
    with pytest.raises(ValueError, match=message):
        model.chunk(LAYERS, token_batch=2, cache_length=10, programs=programs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": range(1, 4)}, "has 7 inputs, but the chunk needs 9"),
        ({"layers": range(2)}, r"holds other layers than range\(0, 2\)"),
        ({"token_batch": 3}, r"input 0 \(hidden\) has shape \[1, 4, 54\] .* needs \[1, 3, 54\]"),
        ({"cache_length": 12}, r"input 1 \(mask\) has shape \[1, 1, 4, 14\] .* needs \[1, 1, 4, 16\]"),
        ({"cache_dtype": torch.float16}, r"\(k_cache_1\) .* torch.float32, but .* torch.float16"),
    ],
)
def test_a_program_for_another_chunk_is_refused(model, programs, options, message):
    options = {"layers": LAYERS, **SHAPE} | options
    with pytest.raises(tlu.FormatError, match=message):
        model.chunk(**options, programs={options["token_batch"]: programs[4]})


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (lambda hidden, caches: (hidden + 1,), "has 1 outputs, but the chunk needs 5"),
        (
            lambda hidden, caches: (hidden + 1, *(cache[:, :, 1:] for cache in caches)),
            r"output 1 \(k_cache_1\)",
        ),
    ],
)
def test_a_program_with_other_outputs_is_refused(model, outputs, message):
    class Foreign(torch.nn.Module):
        def forward(self, hidden, mask, rotary, *caches):
            return outputs(hidden, caches)

    program = torch.export.export(Foreign(), model.chunk(LAYERS, **SHAPE).export_inputs(random_rows(4)))
    with pytest.raises(tlu.FormatError, match=message):
        model.chunk(LAYERS, **SHAPE, programs={4: program})


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_a_program_is_refused_once_one_weight_has_changed(saved, adapted, model, lora_rank, tmp_path):
    trained, adapter = copy.deepcopy(saved()[0]), adapted(target_modules=["q_proj"], r=2)[1]
    trained.model.layers[2].mlp.up_proj.weight.data[7, 7] += 0.01
    newer, file = tlu.load_model(save_tiny(trained, tmp_path / "model")), tmp_path / "4.pt2"
    shape = {**SHAPE, "adapter": adapter, "cache_dtype": torch.float32}
    program = model.chunk(range(2, 3), **shape).export(lora_rank=lora_rank)
    external.externalize(program, file)
    for source in (program, file, (program, program.module())):
        with pytest.raises(tlu.FormatError, match=r"another model's: .* model_layers_2_mlp_up_proj_weight\."):
            newer.chunk(range(2, 3), **shape, programs={4: source})


def test_a_program_needs_only_its_own_layers_to_be_the_same(saved, programs, tmp_path):
    trained, rows = copy.deepcopy(saved()[0]), random_rows(4)
    trained.model.layers[0].mlp.up_proj.weight.data += 1
    chunk = tlu.load_model(save_tiny(trained, tmp_path)).chunk(LAYERS, **SHAPE, programs=programs)
    assert_close(chunk.run(rows), one_shot(trained, LAYERS, rows, 10))


def test_what_cannot_be_checked_against_a_program_is_refused(saved, adapted, model, programs):
    with pytest.raises(tlu.UnsupportedError, match="needs float weights"):
        tlu.load_model(saved()[1], quantize="int8").chunk(LAYERS, **SHAPE, programs=programs)
    with pytest.raises(tlu.AdapterError, match="callable, which cannot be given an adapter"):
        model.chunk(LAYERS, **SHAPE, adapter=adapted()[1], programs={4: programs[4].module()})


def test_a_callable_runs_for_a_folder_that_has_its_own_adapter(saved, tmp_path):
    oracle, rows = peft_adapter(saved()[0], tmp_path), random_rows(4)
    model, shape = tlu.load_model(save_tiny(saved()[0], tmp_path)), {**SHAPE, "cache_dtype": torch.float32}
    chunk = model.chunk(range(1), **shape, programs={4: model.chunk(range(1), **shape).export().module()})
    assert_close(chunk.run(rows), one_shot(oracle, range(1), rows, 10))


@linux_only
def test_a_program_that_shares_an_overwritten_checkpoint_is_not_run(saved, tmp_path):
    model = tlu.load_model(save_tiny(saved()[0], tmp_path))
    chunk = model.chunk(range(1), **SHAPE, programs={4: model.chunk(range(1), **SHAPE).export()})
    with (tmp_path / "model.safetensors").open("ab") as file:
        file.write(bytes(8))
    with pytest.raises(tlu.Error, match=r"model\.safetensors"):
        chunk.run(random_rows(4))


def test_a_saved_program_holds_no_local_path(programs, tmp_path):
    torch.export.save(programs[1], tmp_path / "1.pt2")
    content = (tmp_path / "1.pt2").read_bytes()
    for package in (tlu, torch):
        assert Path(package.__file__).parent.as_posix().encode() not in content


def test_programs_must_agree_on_the_cache_dtype(model, programs):
    narrow = model.chunk(LAYERS, **SHAPE).export()
    with pytest.raises(ValueError, match="must share one cache"):
        model.chunk(LAYERS, **SHAPE, programs=programs | {4: narrow})


@linux_only
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_saved_programs_run_and_external_ones_share_one_mapped_copy(family, tmp_path):
    oracle, rows, layers = tiny_model(family), random_rows(130), range(2, 3)
    model = tlu.load_model(save_tiny(oracle, tmp_path / "model", dtype=torch.bfloat16))
    source = model.chunk(layers, token_batch=128, cache_length=128, cache_dtype=torch.float32)
    external.externalize(source.export(), tmp_path / "128.pt2")
    source.set_token_batch(1)
    decode = source.export()
    assert not external.externalize(decode, tmp_path / "1.pt2").written
    torch.export.save(decode, tmp_path / "plain.pt2")

    first, second = (external.internalize(tmp_path / f"{n}.pt2") for n in (128, 1))
    own = oracle.model.layers[2].parameters()
    assert sum(weight.nbytes for weight in first.state_dict.values()) == 4 * sum(map(torch.numel, own))
    plain = torch.export.load(tmp_path / "plain.pt2").state_dict
    for name, weight in first.state_dict.items():
        assert plain[name].untyped_storage().nbytes() == weight.nbytes
        assert weight.data_ptr() == second.state_dict[name].data_ptr()
        assert mapped_file(weight).parent == tmp_path / "weight"

    for decode in (tmp_path / "1.pt2", str(tmp_path / "plain.pt2")):
        chunk = model.chunk(layers, token_batch=128, cache_length=128, programs={128: first, 1: decode})
        prompt = chunk.run(rows[:128])
        chunk.set_token_batch(1)
        assert_close(torch.cat([prompt, run_all(chunk, rows[128:])]), one_shot(oracle, layers, rows, 128))
    hollow = external.internalize(tmp_path / "1.pt2", names=[])
    with pytest.raises(tlu.FormatError, match="Internalize all its weights"):
        model.chunk(layers, token_batch=1, cache_length=128, programs={1: hollow})


def greedy_reply(model, chunks, adapter, ids, side, count):
    hidden, reply = model.embed(ids, adapter=adapter), []
    for token_batch in [32] + [1] * count:
        for chunk in chunks:
            chunk.set_token_batch(token_batch)
            hidden = run_all(chunk, hidden, side)
        reply.append(int(model.head(hidden[-1], adapter=adapter).argmax()))
        hidden = model.embed(reply[-1:], adapter=adapter)
    return reply[:-1]


@pytest.mark.hub
@pytest.mark.release
def test_smollm2_as_three_saved_chunks_chats_as_a_session_does(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    peft_adapter(base, tmp_path / "adapter", strength=0.08, target_modules=ATTENTION)
    model, programs = tlu.load_model(name), {range(first, first + 10): {} for first in (0, 10, 20)}
    for layers, own in programs.items():
        for batch in (32, 1):
            path = tmp_path / f"{layers.start}-{batch}.pt2"
            chunk = model.chunk(layers, token_batch=batch, cache_length=128)
            external.externalize(chunk.export(lora_rank=8), path)
            own[batch] = external.internalize(path)

    first = model.tokenizer.apply_chat_template([{"role": "user", "content": "Why is the sky blue?"}])
    second = model.tokenizer.encode(
        "<|im_end|>\n<|im_start|>user\nAnd grass?<|im_end|>\n<|im_start|>assistant\n"
    )
    assert len(first) % 32 and len(second) % 32
    texts = []
    for adapter in (None, tlu.load_adapter(tmp_path / "adapter")):
        options = {"token_batch": 32, "cache_length": 128, "adapter": adapter}
        chunks = [model.chunk(layers, **options, programs=own) for layers, own in programs.items()]
        session = model.session(adapter=adapter)
        for ids, side in ((first, "left"), (second, "right")):
            expected = session.generate(ids, max_new_tokens=12, temperature=0)
            reply = greedy_reply(model, chunks, adapter, ids, side, 12)
            assert model.tokenizer.decode(reply) == expected.text
            texts.append(expected.text)
    assert texts[:2] != texts[2:]
