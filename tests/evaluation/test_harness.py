"""`TorchLM` against lm-eval's own backend for transformers."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import datasets
import lm_eval
import pytest
import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.parity import edit_json, scripted
from support.tiny import save_tiny, tiny_model
from support.tokenizers import BOS, CHATML, END, add_sentencepiece_tokenizer, add_tokenizer
from torch_lm_utils.evaluation import TorchLM, generating

ROWS = [
    {"text": "Bees make", "answers": ["honey", "hot tea", "the wax", "the web"], "label": 0},
    {"text": "Snow is", "answers": ["a tree", "a", "ice", "ice cream"], "label": 2},
    {"text": "Rome is in", "answers": ["the sea", "Italy", "a café", "Spain"], "label": 1},
]
CHOICE = {"doc_to_text": "text", "doc_to_choice": "answers", "doc_to_target": "label"}
TEXT = {"doc_to_text": "text", "doc_to_target": "{{answers[label]}}"}
TASKS = {
    "multiple_choice": CHOICE,
    "loglikelihood": TEXT | {"gen_prefix": "Well,"},
    "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "text", "num_fewshot": 0},
    "generate_until": TEXT | {"generation_kwargs": {"until": ["e", "\n"], "max_gen_toks": 8}},
}
TOKENIZERS = {
    "with BOS": add_tokenizer,
    "with no BOS": lambda folder: add_tokenizer(folder, add_bos=False, bos_token=None),
    "sentencepiece": add_sentencepiece_tokenizer,
}


@pytest.fixture(autouse=True)
def no_listing_of_packages(monkeypatch):
    """lm-eval would run `pip list` for each evaluation."""
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)


def evaluate(lm, rows=ROWS, **options):
    data = {"custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)}, "test_split": "test"}
    tasks = [{"task": kind, "output_type": kind, **data, **own} for kind, own in TASKS.items()]
    manager = TaskManager(include_defaults=False)
    return lm_eval.simple_evaluate(lm, tasks=tasks, task_manager=manager, bootstrap_iters=0, **options)


def assert_same(found, expected):
    """Texts and flags exactly, and log-probabilities closely."""
    if isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert found == (pytest.approx(expected, abs=1e-3) if isinstance(expected, float) else expected)


def assert_same_evaluation(ours, theirs, **options):
    found, expected = evaluate(ours, **options), evaluate(theirs, **options)
    for task in TASKS:
        metrics = {name: own for name, own in expected["results"][task].items() if isinstance(own, float)}
        assert metrics
        assert {name: found["results"][task][name] for name in metrics} == pytest.approx(metrics, rel=1e-3)
        for field in ("arguments", "resps"):
            assert_same(*([sample[field] for sample in each["samples"][task]] for each in (found, expected)))


def ask(lm, method, *arguments):
    return getattr(lm, method)([Instance(method, {}, own, 0) for own in arguments])


@pytest.fixture
def lm(folder):
    return TorchLM(tlu.load_model(folder), max_length=24)


@pytest.fixture(scope="module", params=TOKENIZERS)
def both(request, llama, tmp_path_factory):
    """Ours and theirs, which see 24 tokens at once."""
    folder = TOKENIZERS[request.param](save_tiny(llama, tmp_path_factory.mktemp("model")))
    # Their cache mixes up the rows of two requests that are one text, split in different places.
    theirs = HFLM(llama, tokenizer=str(folder), max_length=24, logits_cache=False)
    return TorchLM(tlu.load_model(folder), max_length=24), theirs


@pytest.mark.parametrize(
    ("is_adapted", "options"),
    [
        (False, {}),
        (True, {"num_fewshot": 2}),
        (False, {"num_fewshot": 2, "apply_chat_template": True, "system_instruction": "Be brief."}),
    ],
    ids=["plain", "adapter", "chat"],
)
def test_every_kind_of_task_gets_transformers_results(llama, folder, target, tmp_path, is_adapted, options):
    oracle = peft_adapter(llama, tmp_path) if is_adapted else llama
    adapter = tlu.load_adapter(tmp_path) if is_adapted else None
    ours = TorchLM(tlu.load_model(folder, **target), adapter=adapter)
    assert_same_evaluation(ours, HFLM(oracle, tokenizer=str(folder)), **options)


def test_pairs_become_tokens_by_the_same_rules(both):
    pairs = [("", "the cat"), ("", f"{BOS}a cat"), ("", f"{END}a cat"), ("", "<s>a cat"), ("", "a")]
    pairs += [("the ", "cat"), ("a \n", " cat"), ("at t", "he sea"), (f"{BOS}a", " cat"), ("<s>a", " cat")]
    pairs += [("0123456789" * 3, " cat"), ("0123456789" * 3, " a"), ("so", "0123456789" * 2 + "0123")]
    assert_same(*(ask(each, "loglikelihood", *pairs) for each in both))


def test_a_long_text_is_scored_in_the_same_windows(both):
    texts = [("",), ("a",), *(("7" * length,) for length in (22, 23, 24, 25)), ("the tide is in. " * 6,)]
    assert_same(*(ask(each, "loglikelihood_rolling", *texts) for each in both))


# Random bytes are not UTF-8, and after a bad fallback byte transformers drops good characters too.
@pytest.mark.parametrize("both", ["with BOS", "with no BOS"], indirect=True)
def test_text_stops_and_is_cut_at_the_same_places(both):
    ours, theirs = both
    prompts = ["the sea", f"{BOS}a", "0123456789" * 3, "the seal", "the sea"]
    requests = [(prompt, {"max_gen_toks": 10}) for prompt in prompts]
    requests.append(("a", {"max_new_tokens": 12, "repetition_penalty": 3.0, "num_beams": 1, "until": ""}))
    for prompt, text in zip(prompts, ask(theirs, "generate_until", *requests), strict=False):
        plain = [letter for letter in text if letter != "\ufffd"]
        for until in (text[3:5], plain[:-3:-1], [" ", "never"]):
            requests.append((prompt, {"max_gen_toks": 10, "until": until}))
    found = ask(ours, "generate_until", *requests)
    assert found == ask(theirs, "generate_until", *requests)
    assert len(set(found)) > len(prompts) + 1


def test_stop_strings_follow_the_decoding_of_the_new_tokens_alone(tmp_path):
    """The model says "▁the" for ever, and the first loses its space."""
    oracle = tiny_model(vocab_size=280, num_hidden_layers=1, tie_word_embeddings=False)
    the = transformers.AutoTokenizer.from_pretrained(add_sentencepiece_tokenizer(tmp_path)).vocab["▁the"]
    with torch.no_grad():
        oracle.model.embed_tokens.weight[:, 0] = 100
        oracle.lm_head.weight[the, 0] = 100 * oracle.model.norm.weight[0].sign()
    pair = TorchLM(tlu.load_model(save_tiny(oracle, tmp_path))), HFLM(oracle, tokenizer=str(tmp_path))
    requests = [("a", {"until": until, "max_gen_toks": 4}) for until in ([" "], ["e", "the"], ["the", "e"])]
    assert [ask(each, "generate_until", *requests) for each in pair] == [["the", "th", ""]] * 2


def test_prompts_share_their_steps_and_their_prefix(folder, monkeypatch):
    model, steps = tlu.load_model(folder), []
    step = model._engine.backend.step
    monkeypatch.setattr(model._engine.backend, "step", lambda *own: steps.append(own[:2]) or step(*own))
    ask(TorchLM(model), "generate_until", *[("7" * 100 + f"{i:02}", {"max_gen_toks": 4}) for i in range(40)])
    assert max(len(segments) for segments, _ in steps) == 16
    assert sum(len(ids) for _, ids in steps) < 101 + 40 * 10


def test_sampling_follows_the_seed_and_repeats_differ(lm):
    def sample(seed, **options):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            return ask(lm, "generate_until", *[("a", {"max_gen_toks": 8, "temperature": 2, **options})] * 3)

    assert sample(0) == sample(0) != sample(1)
    assert len(set(sample(0))) == 3
    assert sample(0, top_k=1) == sample(0, do_sample=False) == sample(0, temperature=0)


@pytest.mark.parametrize(
    ("method", "arguments", "error", "message"),
    [
        ("generate_until", ("a", {"num_beams": 4}), tlu.UnsupportedError, "num_beams=4"),
        ("generate_until", ("a", {"typical_p": 0.5}), tlu.UnsupportedError, "typical_p"),
        ("generate_until", ("a", {"do_sample": True}), ValueError, "temperature above 0"),
        ("generate_until", ("a", {"max_gen_toks": 24}), tlu.ContextOverflowError, "24 more .* fit in 24"),
        ("loglikelihood", ("a", ""), ValueError, "no tokens"),
        ("loglikelihood", ("", ""), ValueError, "no tokens"),
        ("loglikelihood", ("a", "7" * 25), tlu.ContextOverflowError, "24 more .* fit in 24"),
    ],
)
def test_what_cannot_be_honoured_is_refused(lm, method, arguments, error, message):
    with pytest.raises(error, match=message):
        ask(lm, method, arguments)


def test_a_request_loses_its_start_only_under_a_given_max_length(folder):
    model = tlu.load_model(folder)
    whole, cutting = TorchLM(model), TorchLM(model, max_length=256)
    extra = len(whole.tok_encode("7")) - 1
    for method, second, room in (("loglikelihood", "777", 254), ("generate_until", {"max_gen_toks": 3}, 253)):
        fitting, longer = (("7" * (length - extra), second) for length in (room, room + 1))
        assert ask(whole, method, fitting) == ask(cutting, method, fitting)
        with pytest.raises(tlu.ContextOverflowError, match=f"prompt of {room + 1} tokens .* max_length="):
            ask(whole, method, longer)
        assert len(ask(cutting, method, longer)) == 1
    assert ask(whole, "loglikelihood_rolling", ("7" * 300,))[0] < 0


def test_no_requests_give_no_results(lm):
    assert lm.loglikelihood([]) == lm.loglikelihood_rolling([]) == lm.generate_until([]) == []


def test_a_wrong_model_or_length_is_refused(llama, folder):
    with pytest.raises(TypeError, match="load_model"):
        TorchLM(llama)
    with pytest.raises(ValueError, match="max_length is 257"):
        TorchLM(tlu.load_model(folder), max_length=257)


def test_a_template_gets_its_variables_and_its_system_message_and_names_the_cache(llama, folder, tmp_path):
    own = shutil.copytree(folder, tmp_path / "model")
    strict = "{{ raise_exception('no') if messages[0].role == 'system' else mood }}"
    edit_json(own / "tokenizer_config.json", chat_template=strict + CHATML)
    ours = TorchLM(tlu.load_model(own), template_kwargs={"mood": "calm"})
    theirs = HFLM(llama, tokenizer=str(own), chat_template_args={"mood": "calm"})
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    joined = [{"role": "user", "content": "Be brief.\n\nHello"}]
    assert ours.apply_chat_template(messages) == theirs.apply_chat_template(joined)
    plain = [TorchLM(tlu.load_model(each)).tokenizer_name for each in (own, folder, folder)]
    assert len({ours.tokenizer_name, *plain}) == 3


@pytest.mark.parametrize(
    ("context", "said", "answer"),
    [
        ("Q", "<think>a\n\nb</think>\n\n42\n\nmore", "42"),
        ("Q<think>\n", f"a\n\nb</think>4{BOS}2\n\nmore", "42"),
        ("Q", "[THINK]a\n\nb[/THINK]42\n\nmore", "42"),
        ("Q", "<think>it is 42\n\nor", ""),
        ("Q", "42</think>\n\nmore", "42</think>"),
    ],
)
def test_only_what_follows_the_reasoning_is_the_answer(tmp_path, monkeypatch, context, said, answer):
    folder = add_tokenizer(save_tiny(tiny_model(vocab_size=290, num_hidden_layers=1), tmp_path))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["[THINK]", "[/THINK]"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    ids, stopper, steps = tokenizer.encode(said, add_special_tokens=False), generating._stopper, []

    def saying(*args):
        say, stop = scripted(ids), stopper(*args)
        return lambda so_far, logits: steps.append(1) or stop(so_far, say(so_far, logits))

    monkeypatch.setattr(generating, "_stopper", saying)
    lm = TorchLM(tlu.load_model(folder), template_kwargs={"enable_thinking": True})
    assert ask(lm, "generate_until", (context, {"until": ["\n\n"], "max_gen_toks": len(ids)})) == [answer]
    assert (len(steps) < len(ids)) == said.endswith("more")


def test_no_answer_is_scored_as_reasoning(llama, folder):
    model, theirs = tlu.load_model(folder), HFLM(llama, tokenizer=str(folder))
    with pytest.raises(ValueError, match="enable_thinking=True"):
        ask(TorchLM(model, template_kwargs={"enable_thinking": True}), "loglikelihood", ("a", " cat"))
    expected = ask(theirs, "loglikelihood", ("a<think>\n\n</think>\n\n", "cat"))
    assert_same(ask(TorchLM(model), "loglikelihood", ("a<think>\n", "cat")), expected)


def test_results_reach_the_cache_that_resumes_a_run(lm, tmp_path):
    caching = CachingLM(lm, str(tmp_path / "cache.db"))
    requests = {"loglikelihood": ("a", " cat"), "generate_until": ("a", {"max_gen_toks": 3})}
    expected = [ask(lm, *request) for request in requests.items()]
    lm.loglikelihood = lm.generate_until = None
    assert [ask(caching, *request) for request in requests.items()] == expected
    caching.dbdict.close()


def test_without_lm_eval_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(ImportError, match=r"pip install .*\[eval\]"):
        importlib.reload(tlu.evaluation)


@pytest.mark.hub
@pytest.mark.release
@pytest.mark.parametrize("is_adapted", [False, True])
def test_a_real_model_gets_transformers_results(is_adapted, tmp_path):
    name, path = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(__file__).parents[2] / "benchmarks"
    rows = list(map(json.loads, (path / "questions.jsonl").read_text(encoding="utf-8").splitlines()))
    rows = [row | {"text": row["question"]} for row in rows[:3]]
    oracle = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    oracle = peft_adapter(oracle, tmp_path, strength=0.01) if is_adapted else oracle
    ours = TorchLM(tlu.load_model(name), adapter=tlu.load_adapter(tmp_path) if is_adapted else None)
    options = {"num_fewshot": 1, "apply_chat_template": is_adapted}
    assert_same_evaluation(ours, HFLM(oracle, tokenizer=name), rows=rows, **options)
