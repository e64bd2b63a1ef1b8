"""SmolLM2, SmolVLM and Granite against transformers in float32."""

from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from PIL import Image

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.parity import EXACT, assert_close, mean_kl, reference_greedy
from support.tiny import EAGER, reference_logits

pytestmark = pytest.mark.hub

SMOLLM, SMOLVLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROSE = (Path(__file__).parents[2] / "benchmarks/prose.txt").read_text(encoding="utf-8")
STORY = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]


@pytest.fixture(scope="module")
def smollm(tmp_path_factory):
    """`case(adapted)` has an adapter or None, and transformers' results with it, each computed once."""
    base = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    ids = tokenizer.encode(PROSE)[:512]
    prompt = tokenizer.apply_chat_template(STORY, add_generation_prompt=True)["input_ids"]

    @cache
    def case(adapted):
        folder = tmp_path_factory.mktemp("adapter")
        oracle = peft_adapter(base, folder, strength=0.05, r=8, lora_alpha=12) if adapted else base
        return SimpleNamespace(
            adapter=tlu.load_adapter(folder) if adapted else None,
            logits=reference_logits(oracle, ids),
            oracle=oracle,
        )

    assert len(ids) == 512
    yield SimpleNamespace(base=base, tokenizer=tokenizer, ids=ids, prompt=prompt, case=case)
    case.cache_clear()


def assert_64_greedy(smollm, case, new):
    """Greedy search gives `new` if each token is the best after those before it, which one pass shows."""
    assert reference_logits(case.oracle, smollm.prompt + new)[-65:-1].argmax(-1).tolist() == new


@pytest.mark.parametrize("adapted", [False, True])
def test_logits_and_greedy_tokens(smollm, target, adapted):
    model, case = tlu.load_model(SMOLLM, **target), smollm.case(adapted)
    logits = model.session(adapter=case.adapter, **EXACT).feed(smollm.ids, all_logits=True)
    assert_close(logits, case.logits, atol=2e-3)
    assert mean_kl(model.session(adapter=case.adapter).feed(smollm.ids, all_logits=True), case.logits) < 1e-4
    assert not adapted or mean_kl(logits, smollm.case(False).logits) > 0.01

    session = model.session(adapter=case.adapter, **EXACT)
    generation = session.chat(STORY, max_new_tokens=64, temperature=0)
    assert "".join(generation) == smollm.tokenizer.decode(generation.token_ids)
    assert session.tokens == smollm.prompt + generation.token_ids
    assert_64_greedy(smollm, case, generation.token_ids)


def assert_split_matches(smollm, options, adapted, token_batch, chunks):
    case, model = smollm.case(adapted), tlu.load_model(SMOLLM, **options)
    split = {"adapter": case.adapter, "token_batch": token_batch, "chunks": chunks}
    assert_close(model.session(**split, **EXACT).feed(smollm.ids, all_logits=True), case.logits, atol=2e-3)
    return model, split, case


@pytest.mark.parametrize(("token_batch", "chunks"), [(1, 2), (7, 30), (128, 7)])
def test_native_token_batches_and_chunks(smollm, token_batch, chunks):
    assert_split_matches(smollm, {"backend": "native"}, True, token_batch, chunks)


@pytest.mark.release
@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize(("token_batch", "chunks"), [(1, 2), (7, 30), (128, 7), (1000, 3)])
def test_every_token_batch_and_split(smollm, target, adapted, token_batch, chunks):
    model, split, case = assert_split_matches(smollm, target, adapted, token_batch, chunks)
    assert mean_kl(model.session(**split).feed(smollm.ids, all_logits=True), case.logits) < 1e-4
    generation = model.session(**split, **EXACT).generate(smollm.prompt, max_new_tokens=64)
    assert_64_greedy(smollm, case, generation.token_ids)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_quantised_backends_differ_by_less_than_the_format_does(smollm, kind, tmp_path):
    tlu.load_model(SMOLLM, quantize=kind).save(tmp_path)
    native, fallback = (
        tlu.load_model(tmp_path, backend=backend).session().feed(smollm.ids[:128], all_logits=True)
        for backend in ("native", "torch")
    )
    assert mean_kl(native, fallback) < mean_kl(native, smollm.case(False).logits[:128])


def test_variants_share_their_weights_and_decode_as_ordinary_checkpoints(smollm, tmp_path):
    base = tlu.load_model(SMOLLM)
    models = {"base": base}
    for seed in (1, 2):
        peft_adapter(
            smollm.base, tmp_path / "adapter", seed=seed, strength=0.05, target_modules=["q_proj", "v_proj"]
        )
        models[f"variant{seed}"] = base.merged(tlu.load_adapter(tmp_path / "adapter"))
    shared, results = tmp_path / "shared", []
    for name, model in models.items():
        model.save(tmp_path / "ordinary")
        (shared / name).mkdir(parents=True)
        (shared / name / "config.json").write_bytes((tmp_path / "ordinary/config.json").read_bytes())
        tensors = tlu.open_tensors(tmp_path / "ordinary")
        tlu.external.save(tensors, shared / name / "model.weights.json", weight_dir=shared / "weight")
        pair = (
            tlu.load_model(tmp_path / "ordinary"),
            tlu.load_model(shared / name, weight_dir=shared / "weight"),
        )
        logits = [each.session().feed(smollm.prompt) for each in pair]
        ids = [each.generate(smollm.prompt, max_new_tokens=8).token_ids for each in pair]
        assert torch.equal(*logits) and ids[0] == ids[1]
        assert not any(torch.allclose(logits[0], earlier, atol=0.01) for earlier in results)
        results.append(logits[0])
    one = (tmp_path / "ordinary/model.safetensors").stat().st_size
    assert sum(path.stat().st_size for path in shared.rglob("*")) <= 1.25 * one


@pytest.fixture(scope="module")
def smolvlm():
    """A prompt with two images, the rows that transformers' encoder gives them, and its answer."""
    reference = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    images = [Image.new("RGB", (64, 64), colour) for colour in ("red", "blue")]
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    parts = [{"type": "image"}, {"type": "image"}, {"type": "text", "text": "What colour is each image?"}]
    text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    inputs = processor(text=text, images=images, return_tensors="pt")
    ids, encoded = inputs["input_ids"][0].tolist(), []
    reference.model.connector.register_forward_hook(lambda module, given, rows: encoded.append(rows))
    answer = reference_greedy(reference, ids, 20, pixel_values=inputs["pixel_values"])
    return ids, encoded[0], answer


def test_two_images_give_transformers_greedy_answer(smolvlm, target):
    ids, features, expected = smolvlm
    media = tlu.combine_vision([tlu.VisionData(each[None]) for each in features])
    session = tlu.load_model(SMOLVLM, **target).session(token_batch=50, chunks=3, **EXACT)
    assert session.generate(ids, media=media, max_new_tokens=20).token_ids == expected
    assert len(expected) > 2


@pytest.mark.release
def test_a_real_mixture_of_experts_chats_and_matches(target):
    oracle = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32, **EAGER)
    model, tokenizer = tlu.load_model(GRANITE, **target), transformers.AutoTokenizer.from_pretrained(GRANITE)
    ids = tokenizer.encode(PROSE)[:512]
    expected = reference_logits(oracle, ids)
    for options in (EXACT, {}):
        assert mean_kl(model.session(**options).feed(ids, all_logits=True), expected) < 1e-4

    # Without a system message, the template would write in today's date.
    messages = [
        {"role": "system", "content": "Answer in one sentence."},
        {"role": "user", "content": "What is the capital of France?"},
    ]
    session = model.session(**EXACT)
    reply = session.chat(messages, max_new_tokens=32, temperature=0)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert reply.token_ids == reference_greedy(oracle, prompt, 32)
    assert session.tokens == prompt + reply.token_ids
    assert "Paris" in reply.text and reply.stop_reason == "eos"
