import pytest
import tokenizers
import torch
from tokenizers import normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

import torch_lm_utils as tlu
from support.tokenizers import BOS, END, add_sentencepiece_tokenizer, add_tokenizer, open_tokenizer
from torch_lm_utils.text.chat import prompts

PREFIXES = {
    "none": (add_tokenizer, {}),
    "metaspace first": (add_sentencepiece_tokenizer, {}),
    "metaspace always": (add_sentencepiece_tokenizer, {"legacy": True}),
    "prepend": (add_sentencepiece_tokenizer, {"tokenizer_class": "PreTrainedTokenizerFast"}),
    "byte level": (
        add_tokenizer,
        {"tokenizer_class": "GPT2Tokenizer", "unk_token": END, "add_prefix_space": True},
    ),
}


@pytest.fixture(params=PREFIXES)
def prefixed(request, folder):
    add, config = PREFIXES[request.param]
    return add(folder, **config)


def saying(*ids):
    """A logits processor that forces these ids, and then the end of the text."""
    script = iter(ids)
    return lambda _, logits: torch.full_like(logits, -1e9).index_fill(0, torch.tensor(next(script, 2)), 0)


def append(session, text):
    assert session.generate(text, logits_processor=saying()).stop_reason == "eos"
    return session.tokens


def edit_tokenizer(folder, **steps):
    stored = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for name, step in steps.items():
        setattr(stored, name, step)
    stored.save(str(folder / "tokenizer.json"))


def test_appended_text_has_the_ids_that_it_has_in_the_whole(prefixed):
    model, theirs = tlu.load_model(prefixed), AutoTokenizer.from_pretrained(prefixed)
    for rest in ("s at", " the sea", "  a", "\n\nthe", "\n", "0.5", "é🙂", "'s", " ", "</s>the"):
        session = model.session()
        assert append(session, "the cat") == theirs.encode("the cat")
        assert append(session, rest) == theirs.encode("the cat" + rest)


def test_text_after_a_lone_bos_is_the_start_of_the_text(prefixed):
    session = tlu.load_model(prefixed).session()
    session.feed([1])
    assert append(session, "the cat") == AutoTokenizer.from_pretrained(prefixed).encode("the cat")


def test_appended_text_keeps_the_spaces_that_a_start_would_lose(folder):
    steps = {"normalizer": normalizers.Strip(right=False), "pre_tokenizer": pre_tokenizers.Metaspace()}
    edit_tokenizer(add_sentencepiece_tokenizer(folder, tokenizer_class="PreTrainedTokenizerFast"), **steps)
    session = tlu.load_model(folder).session()
    append(session, "the cat")
    assert append(session, "  a") == AutoTokenizer.from_pretrained(folder).encode("the cat  a")


@pytest.mark.parametrize(("token", "stop", "rest"), [("at", "t", "a"), (" the", "he", " t")])
def test_the_text_before_a_stop_string_is_spelt_in_the_session(prefixed, token, stop, rest):
    session, theirs = tlu.load_model(prefixed).session(), AutoTokenizer.from_pretrained(prefixed)
    said = theirs.encode("s" + token)[-1]
    assert session.generate("s", stop=stop, logits_processor=saying(said)).text == rest
    assert session.tokens == theirs.encode("s" + rest)


@pytest.mark.parametrize("start", ["", f"{BOS} "])
def test_a_prompt_gets_no_eos_from_a_tokenizer_set_up_for_training(folder, start):
    appends_eos = processors.TemplateProcessing(f"{start}$A {END}", special_tokens=[(BOS, 1), (END, 2)])
    edit_tokenizer(add_tokenizer(folder, add_eos_token=True), post_processor=appends_eos)
    model, theirs = tlu.load_model(folder), AutoTokenizer.from_pretrained(folder)
    for text in ("the cat", f"the cat{END}"):
        assert model.tokenizer.encode(text) == theirs.encode(text)
        assert append(model.session(), text) == theirs.encode(text)[:-1]


def test_a_prompt_that_starts_with_bos_gets_no_second(folder):
    model = tlu.load_model(add_tokenizer(folder))
    assert append(model.session(), BOS + "the") == AutoTokenizer.from_pretrained(folder).encode("the")


@pytest.mark.parametrize("call", ["generate", "chat"])
@pytest.mark.parametrize("size", [2**22, 2**25])
def test_a_huge_text_is_refused_after_encoding_little(folder, monkeypatch, call, size):
    session, encoded = tlu.load_model(add_tokenizer(folder)).session(), []
    encode = session.tokenizer.encode
    monkeypatch.setattr(
        session.tokenizer, "encode", lambda text, **rest: encoded.append(len(text)) or encode(text, **rest)
    )
    with pytest.raises(tlu.ContextOverflowError, match="characters"):
        getattr(session, call)("the cat " * (size // 8))
    assert sum(encoded) < 100_000


@pytest.mark.parametrize("word", [" the", " ", "é🙂 12\n\n"])
def test_a_long_text_that_just_fits_is_not_refused(tmp_path, word):
    tokenizer = open_tokenizer(add_sentencepiece_tokenizer(tmp_path))
    text = "a" + word * (140_000 // len(word))
    ids = AutoTokenizer.from_pretrained(tmp_path).encode(text)
    assert prompts.encode_prompt(tokenizer, text, after=[], room=len(ids)) == ids


def test_a_sliding_session_takes_a_text_longer_than_its_window(folder):
    session, text = tlu.load_model(add_tokenizer(folder)).session(max_length=16, slide=True), "cat " * 20_000
    assert session.generate(text).stats.prompt_tokens == len(session.tokenizer.encode(text))
