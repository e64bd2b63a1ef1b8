import json
import random
import shutil
import traceback
from operator import attrgetter
from pathlib import Path

import pytest
import torch
import transformers

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.chats import saying, turn
from support.parity import EXACT, assert_close, edit_json, random_ids, reference_greedy, scripted
from support.tiny import reference_logits, save_tiny, tiny_model
from support.tokenizers import BOS, CHATML, add_sentencepiece_tokenizer, add_tokenizer

IDS = random_ids(12)
EOS = 2


@pytest.fixture(scope="module")
def oracle_tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.7}])
def test_greedy_text_is_transformers(model, tunes, oracle_tokenizer, options):
    prompt = oracle_tokenizer.encode("the sea is")
    for adapter, oracle in tunes[:2]:
        session, expected = (
            model.session(adapter=adapter, **EXACT),
            reference_greedy(oracle, prompt, 30, **options),
        )
        generation = session.generate("the sea is", max_new_tokens=30, **options)
        assert generation.token_ids == expected
        assert generation.text == str(generation) == oracle_tokenizer.decode(expected)
        assert session.tokens == prompt + expected


def test_model_generates_and_chats_in_a_fresh_session(model, tunes, oracle_tokenizer):
    adapter, oracle = tunes[1]
    prompt = oracle_tokenizer.apply_chat_template([turn("user", "hi")], add_generation_prompt=True)[
        "input_ids"
    ]
    expected = reference_greedy(oracle, prompt, 4)
    assert model.generate(prompt, adapter=adapter, max_new_tokens=4).token_ids == expected
    assert model.chat("hi", adapter=adapter, max_new_tokens=4).token_ids == expected


def test_generation_is_lazy_and_goes_on_with_an_empty_prompt(model, llama):
    session = model.session(**EXACT)
    generation = session.generate(IDS, max_new_tokens=5)
    assert session.position == 0 and "unfinished" in repr(generation)
    ids = generation.token_ids + session.generate(max_new_tokens=5).token_ids
    assert ids == reference_greedy(llama, IDS, 10)
    stats = generation.stats
    assert (stats.prompt_tokens, stats.new_tokens, stats.decode_steps) == (12, 5, 4)
    assert generation.stop_reason == "length" and "12 prompt tokens" in str(stats)


def test_there_is_one_bos(model):
    session = model.session()
    for prompt in (f"{BOS}the", " sea"):
        assert session.generate(prompt, max_new_tokens=0).text == ""
    assert model.tokenizer.decode(session.tokens) == f"{BOS}the sea"


@pytest.mark.parametrize("end", [EOS, 40, 41, 42])
def test_every_end_of_text_id_ends_it(own_folder, end):
    edit_json(own_folder / "config.json", eos_token_id=40)
    edit_json(own_folder / "generation_config.json", eos_token_id=[41, 42])
    session = tlu.load_model(own_folder).session()
    generation = session.generate(IDS, logits_processor=scripted([50, end, 51]))
    assert (generation.token_ids, generation.stop_reason, session.tokens) == ([50], "eos", [*IDS, 50])


def test_full_context_ends_it_unless_it_slides(model):
    options = {"max_new_tokens": 9, "logits_processor": scripted([50] * 9)}
    generation = model.session(max_length=15).generate(IDS, **options)
    assert (generation.token_ids, generation.stop_reason) == ([50] * 3, "context")
    assert model.session(max_length=12).generate(IDS).stop_reason == "context"
    assert model.session(max_length=15, slide=True).generate(IDS, **options).token_ids == [50] * 9


def test_pieces_are_whole_characters_and_the_session_holds_just_them(model):
    text, session, so_far = "café 😀 the 日本", model.session(), ""
    for piece in session.generate("a", **saying(model, text)):
        so_far += piece
        assert piece and model.tokenizer.decode(session.tokens) == f"{BOS}a{so_far}"
    assert so_far == text


def test_any_ids_stream_to_the_one_shot_decoding(model, oracle_tokenizer):
    for seed in range(5):
        generation = model.generate("a", temperature=9.0, top_k=0, seed=seed, max_new_tokens=40)
        assert "".join(generation) == generation.text == oracle_tokenizer.decode(generation.token_ids)


def test_continuation_keeps_its_leading_space_and_a_reply_does_not(own_folder):
    add_sentencepiece_tokenizer(own_folder, chat_template="{{ messages[-1].content }}")
    model = tlu.load_model(own_folder)
    assert model.generate("a", **saying(model, "the")).text == " the"
    assert model.chat("a", **saying(model, "the")).text == "the"


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("sea", "in the "),
        ("he s", "in t"),
        (["end", "é"], "in the sea, caf"),
        ("😀", "in the sea, café "),
        ("in", ""),
        ("the sky", None),
        ("end.", None),
    ],
)
def test_stop_strings_are_cut_from_text_and_session(model, stop, expected):
    text, session = "in the sea, café 😀 the end", model.session()
    generation = session.generate("a", stop=stop, **saying(model, text))
    assert "".join(generation) == (text if expected is None else expected)
    assert generation.stop_reason == ("eos" if expected is None else "stop")
    assert model.tokenizer.decode(generation.token_ids) == generation.text
    assert model.tokenizer.decode(session.tokens) == f"{BOS}a{generation.text}"


def test_session_is_exact_after_a_stop_inside_a_token(model, llama):
    session = model.session(**EXACT)
    assert session.generate("a", stop="he s", **saying(model, "in the sea")).text == "in t"
    assert_close(session.feed([9]), reference_logits(llama, session.tokens)[-1])


def test_seed_fixes_the_sample_and_no_global_state_is_touched(model):
    states = torch.get_rng_state(), random.getstate()
    runs = [model.generate(IDS, temperature=1.5, seed=seed, max_new_tokens=9).token_ids for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()


def test_defaults_come_from_the_model(own_folder, folder):
    options = {"temperature": 1.9, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2, "max_new_tokens": 9}
    text = json.dumps({"do_sample": True, **options}, indent=1)
    (own_folder / "generation_config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    model, plain = tlu.load_model(own_folder), tlu.load_model(folder)
    sampled = model.generate(IDS, seed=3).token_ids
    assert sampled == plain.generate(IDS, seed=3, **options).token_ids
    assert sampled != model.generate(IDS, temperature=0).token_ids


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"max_new_tokens": "9"}', "max_new_tokens"),
        ('{"eos_token_id": ["2"]}', "eos_token_id"),
        ('{"top_p": 7, "do_sample": true}', "top_p"),
        ('{"top_p": 0.', "not valid JSON"),
    ],
)
def test_bad_generation_config_is_named(own_folder, text, message):
    (own_folder / "generation_config.json").write_text(text)
    with pytest.raises(tlu.FormatError, match=f"model.generation_config.json.*{message}"):
        tlu.load_model(own_folder).generate("a")


def test_logits_processor_sees_the_ids_and_the_logits(model, llama):
    def process(ids, logits):
        assert_close(logits, reference_logits(llama, ids)[-1])
        return -logits

    ids = model.session(**EXACT).generate(IDS, logits_processor=process, max_new_tokens=3).token_ids
    assert ids == reference_logits(llama, IDS + ids)[-4:-1].argmin(-1).tolist()


def test_it_raises_if_the_session_has_changed(model):
    for change in (lambda s: s.feed([9]), lambda s: s.rollback(1), lambda s: s.generate("b").text):
        session = model.session(max_length=20)
        generation = session.generate("a", **saying(model, "the sea"))
        next(generation)
        change(session)
        tokens = session.tokens
        with pytest.raises(RuntimeError, match="session has changed"):
            next(generation)
        assert session.tokens == tokens


def test_fork_save_and_a_failed_feed_do_not_disturb_it(model, tmp_path):
    session = model.session()
    generation = session.generate("a", **saying(model, "the sea"))
    next(generation)
    session.fork().feed([9])
    session.save(tmp_path / "session")
    with pytest.raises(tlu.ContextOverflowError):
        session.feed([9] * 300)
    assert generation.text == "the sea"


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda s: s.generate("a", max_tokens=3), TypeError, "Unknown option 'max_tokens'.*max_new_tokens"),
        (lambda s: s.generate("a", max_new_tokens=-1), ValueError, "max_new_tokens"),
        (lambda s: s.generate("a", temperature=-1), ValueError, "temperature"),
        (lambda s: s.generate("a", stop=""), ValueError, "stop string"),
        (lambda s: s.generate("a", logits_processor=3), TypeError, "logits_processor"),
        (lambda s: s.chat("a", logits_processor=lambda ids, x: None).text, TypeError, "return a tensor"),
        (lambda s: s.chat("a", logits_processor=lambda ids, x: x * torch.nan).text, tlu.Error, "NaN"),
        (lambda s: s.chat(""), ValueError, "empty"),
        (lambda s: s.chat([]), ValueError, "empty"),
        (lambda s: s.chat(turn("user", "a")), TypeError, "list of dicts"),
        (lambda s: s.chat([{"content": "a"}]), ValueError, "needs a role"),
        (lambda s: s.chat([turn("system", "a")], system="b"), ValueError, "not both"),
    ],
)
def test_misuse_is_named_and_changes_nothing(model, misuse, error, message):
    session = model.session()
    str(session.chat("hi", **saying(model, "yes")))
    before = session.tokens, session.messages
    with pytest.raises(error, match=message):
        misuse(session)
    assert (session.tokens, session.messages) == before


@pytest.mark.parametrize("prompt", ["", []])
def test_empty_prompt(model, prompt):
    with pytest.raises(ValueError, match="prompt is empty"):
        model.generate(prompt)


REWRITING = CHATML.replace("message.content", "message.content.split('</think>')[-1]")


@pytest.mark.parametrize("template", [CHATML, REWRITING], ids=["plain", "rewriting"])
def test_chat_follows_the_template_and_keeps_the_common_prefix(own_folder, llama, target, template):
    add_tokenizer(own_folder, chat_template=template)
    model, tokenizer = (
        tlu.load_model(own_folder, **target),
        transformers.AutoTokenizer.from_pretrained(own_folder),
    )
    session = model.session(**EXACT)
    first = session.chat("hi", system="Be brief.", **saying(model, "hm</think>yes"))
    assert first.text == "hm</think>yes"
    messages = [
        turn("system", "Be brief."),
        turn("user", "hi"),
        turn("assistant", first.text),
        turn("user", "why"),
    ]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    shared = first.stats.prompt_tokens if template is REWRITING else session.position
    second = session.chat("why", max_new_tokens=8)
    assert second.token_ids == reference_greedy(llama, prompt, 8)
    assert second.stats.prompt_tokens == len(prompt) - shared
    assert session.tokens == prompt + second.token_ids and prompt.count(1) == 1
    assert session.messages == [*messages, turn("assistant", second.text)]
    again = session.chat(messages, max_new_tokens=8)
    assert (again.token_ids, again.stats.prompt_tokens) == (second.token_ids, 0)


def test_system_replaces_the_system_message_and_template_kwargs_arrive(own_folder):
    model = tlu.load_model(add_tokenizer(own_folder, chat_template="{{ mood }}" + CHATML))
    session = model.session()
    for system in ("one", "two"):
        str(session.chat("hi", system=system, template_kwargs={"mood": "calm"}, max_new_tokens=1))
    assert [message["role"] for message in session.messages] == ["system", *["user", "assistant"] * 2]
    assert model.tokenizer.decode(session.tokens).startswith(f"calm{BOS}<|im_start|>system\ntwo")


def test_messages_follow_rollback_fork_and_an_early_stop(model):
    session = model.session()
    str(session.chat("hi", **saying(model, "yes")))
    position, first = session.position, session.messages
    generation = session.chat("why", **saying(model, "xyz"))
    assert next(generation) + next(generation) == "xy"
    twin = session.fork()
    session.rollback(1)
    assert session.messages == [*first, turn("user", "why"), turn("assistant", "x")]
    session.rollback(session.position - position)
    assert session.messages == first == [turn("user", "hi"), turn("assistant", "yes")]
    session.reset()
    assert session.messages == [] and twin.messages[-1] == turn("assistant", "xy")


def test_folder_with_no_tokenizer_takes_ids(own_folder, llama):
    (own_folder / "tokenizer.json").unlink()
    session = tlu.load_model(own_folder).session(**EXACT)
    generation = session.generate(IDS, max_new_tokens=5)
    assert generation.token_ids == reference_greedy(llama, IDS, 5)
    for needs_text in (lambda: generation.text, lambda: session.generate("a"), lambda: session.chat("a")):
        with pytest.raises(tlu.UnsupportedError, match=r"no tokenizer\.json"):
            needs_text()


@pytest.mark.parametrize("used_before", [False, True])
def test_text_outlives_the_folder(own_folder, model, used_before):
    orphan = tlu.load_model(own_folder)
    if used_before:
        orphan.tokenizer.encode("a")
    add_sentencepiece_tokenizer(own_folder)
    (own_folder / "generation_config.json").unlink()
    assert orphan.chat("hi", max_new_tokens=4).text == model.chat("hi", max_new_tokens=4).text
    shutil.rmtree(own_folder)


def test_adapters_own_tokenizer_and_template_win(own_folder, llama, tmp_path):
    (own_folder / "chat_template.jinja").write_text("base")
    (own_folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<|pad|>"}))
    peft_adapter(llama, tmp_path / "adapter")
    template = "tuned {{ messages[0].content }}{{ eos_token }}"
    add_tokenizer(tmp_path / "adapter", chat_template=template, eos_token="<image>")
    session = tlu.load_model(own_folder).session(adapter=tlu.load_adapter(tmp_path / "adapter"))
    assert session.chat("hi", logits_processor=scripted([4])).stop_reason == "eos"
    assert session.tokenizer.decode(session.tokens) == "tuned hi<image>"


def test_a_processor_gets_all_the_ids_so_far_without_a_copy_for_each_token(model):
    session, seen = model.session(), []
    generation = session.generate(
        [5] * 100, max_new_tokens=20, logits_processor=lambda ids, logits: seen.append(ids) or logits
    )
    new = generation.token_ids
    assert [ids.tolist() for ids in seen] == [[5] * 100 + new[:count] for count in range(20)]
    assert len({ids.data_ptr() for ids in seen}) == 1


def test_a_seeds_text_does_not_depend_on_where_a_generation_is_cut(model):
    options, session = {"temperature": 1.5, "seed": 11, "ignore_eos": True}, model.session(**EXACT)
    parts = [session.generate(prompt, max_new_tokens=6, **options).token_ids for prompt in (IDS, "")]
    whole = model.session(**EXACT).generate(IDS, max_new_tokens=12, **options)
    assert parts[0] + parts[1] == whole.token_ids


def test_a_chat_and_a_constrained_text_run_to_their_end_and_a_plain_one_to_512_tokens(tmp_path):
    folder = add_tokenizer(save_tiny(tiny_model(vocab_size=280, max_position_embeddings=1024), tmp_path))
    model = tlu.load_model(folder)
    assert model.chat("hi", **saying(model, "z" * 600)).text == "z" * 600
    assert model.generate("hi", regex="z{600}").text == "z" * 600
    assert model.generate("hi", **saying(model, "z" * 600)).text == "z" * 512


GOING_ON = {
    "chat": lambda model, session: str(session.chat("ho", max_new_tokens=0)),
    "messages": lambda model, session: session.messages,
    "feed": lambda model, session: session.feed([9]),
    "feed_batch": lambda model, session: model.feed_batch([session], [[9]]),
    "fork": lambda model, session: session.fork().messages,
    "set_adapter": lambda model, session: session.set_adapter(None),
}


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("call", GOING_ON)
def test_an_unread_chat_runs_before_its_session_goes_on(model, call, batched):
    session = model.session()
    reply = session.chat("hi", system="Be brief.", **saying(model, "yes"))
    if batched:
        model.batch().add(reply)
    GOING_ON[call](model, session)
    assert "hi<|im_end|>\n<|im_start|>assistant\nyes" in model.tokenizer.decode(session.tokens)
    assert session.messages[:3] == [turn("system", "Be brief."), turn("user", "hi"), turn("assistant", "yes")]
    assert "".join(reply) == "yes"


def test_an_unread_generation_is_dropped_only_by_cancel_or_by_going_back(model):
    session = model.session()
    session.generate("a", **saying(model, "b"))
    session.generate("c").cancel()
    session.feed([9])
    tokens = session.tokens
    assert model.tokenizer.decode(tokens[:-1]) == f"{BOS}ab"
    dropped = session.generate("d")
    session.rollback(1)
    with pytest.raises(RuntimeError, match="session has changed"):
        str(dropped)
    assert session.fork().tokens == tokens[:-1]


@pytest.mark.parametrize("read", [list, attrgetter("text")])
def test_a_token_is_seven_of_our_frames_from_the_kernels(folder, read, monkeypatch):
    model, depths = tlu.load_model(folder, backend="native"), []
    run, package = type(model._engine.backend)._run, str(Path(tlu.__file__).parent)

    def counted(*arguments):
        depths.append(1 + sum(frame.filename.startswith(package) for frame in traceback.extract_stack()))
        return run(*arguments)

    monkeypatch.setattr(type(model._engine.backend), "_run", counted)
    generation = model.generate(IDS * 2, max_new_tokens=12, logits_processor=scripted(IDS))
    read(generation)
    assert generation.stats.guesses and max(depths) <= 7
