"""A GGUF file's text keys, against the tokenizer that they were written from."""

import json
import math
import random
import warnings
from functools import cache
from pathlib import Path

import pytest
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers.tokenization_utils_base import generate_merges

import torch_lm_utils as tlu
from support.tokenizers import CHATML, open_tokenizer
from torch_lm_utils.generation.generation_config import GenerationConfig
from torch_lm_utils.storage.formats.gguf_file import GgufFile
from torch_lm_utils.storage.sources.tokenizer_files import write_files
from torch_lm_utils.text.chat.prompts import encode_prompt
from torch_lm_utils.text.gguf.tokenizer import GgufTokenizer
from torch_lm_utils.text.gguf.vocabulary import gguf_text_assets

PROSE = (Path(__file__).parents[2] / "benchmarks/prose.txt").read_text(encoding="utf-8")[:3000]
TEXTS = [
    *(
        "",
        " ",
        "the",
        " the  end ",
        "a\n\n\n  1. b\r\n\tc     d",
        "I'LL say it's camelCaseHTTP, isn't it?!\n",
    ),
    *(
        "1234567 + 89 = ½ ٣٤",
        "path/to/\n/x",
        "café cafe\u0301 नमस्ते 日本語 🦙",
        "a<|im_end|> b<think>c <s>\nd",
    ),
    PROSE[:600],
]
SPECIAL, CHAT = (
    ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"],
    [{"role": "user", "content": "the hat"}],
)
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?"
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


@cache
def trained(byte_level):
    """Tokens and merges. They were learnt from whole texts, so a wrong split gives other ids."""
    tokenizer = Tokenizer(models.BPE())
    if byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        first, alphabet, texts = SPECIAL, pre_tokenizers.ByteLevel.alphabet(), [PROSE, *TEXTS[:9] * 20]
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        first, alphabet, texts = SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)], [], [PROSE]
    options = {"special_tokens": first, "initial_alphabet": alphabet, "show_progress": False}
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=500, **options))
    model = json.loads(tokenizer.to_str())["model"]
    tokens = [*sorted(model["vocab"], key=model["vocab"].get), "Ġunreachable" if byte_level else "▁▁"]
    return tokens, [tuple(pair) for pair in model["merges"]]


def keys_of(model, /, **changes):
    """What llama.cpp's converter writes, with a token that is not special and two rows of padding."""
    tokens, merges = trained(model == "gpt2")
    types = [3 if token in SPECIAL else 6 if token.startswith("<0x") else 1 for token in tokens] + [4, 5, 5]
    tokens = [*tokens, "<think>", f"[PAD{len(tokens) + 1}]", f"[PAD{len(tokens) + 2}]"]
    keys = {"model": model, "tokens": tokens, "token_type": types, "bos_token_id": 1, "eos_token_id": 2}
    if model == "llama":
        keys["scores"] = [-float(i) for i in range(len(tokens))]
    else:
        keys |= {"merges": [" ".join(pair) for pair in merges], "pre": "llama-bpe"}
    return {f"tokenizer.ggml.{key}": value for key, value in (keys | changes).items() if value is not None}


def assets_of(fields, model_type="llama"):
    return gguf_text_assets(GgufFile("x.gguf", fields, {}), {"model_type": model_type})


def original(tokens, merges, *, rstrip=False, **options):
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges, **options))
    strips = {token: rstrip and token not in ("<unk>", "<s>") for token in [*SPECIAL, "<think>"]}
    tokenizer.add_special_tokens([AddedToken(token, rstrip=strips[token]) for token in SPECIAL])
    tokenizer.add_tokens([AddedToken("<think>", rstrip=rstrip, normalized=False)])
    return tokenizer


def assert_same(tokenizer, oracle, bos):
    for text in [*TEXTS, "an unreachable word"]:
        ids = oracle.encode(text).ids
        assert tokenizer.encode(text) == bos + ids, text
        for skip in (False, True):
            assert tokenizer.decode(ids, skip_special_tokens=skip) == oracle.decode(ids, skip), text
        assert "".join(map(tokenizer.stream().step, ids)) == oracle.decode(ids, False), text


def split(pattern):
    return [
        pre_tokenizers.Split(Regex(pattern), "isolated"),
        pre_tokenizers.ByteLevel(False, use_regex=False),
    ]


@pytest.mark.parametrize(
    ("pre", "steps", "like_llama3"),
    [
        ("gpt-2", [pre_tokenizers.ByteLevel(False)], False),
        ("smollm", [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)], False),
        ("dbrx", split(LLAMA3), False),
        ("llama-bpe", split(LLAMA3), True),
        ("tekken", split(TEKKEN), True),
    ],
)
def test_byte_level_tokenizers(pre, steps, like_llama3):
    oracle = original(*trained(True), ignore_merges=like_llama3)
    oracle.pre_tokenizer, oracle.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    assert_same(assets_of(keys_of("gpt2", pre=pre)).tokenizer, oracle, [1] * like_llama3)


@pytest.mark.parametrize(
    ("pre", "model_type", "name"),
    [("qwen2", "qwen3", "Qwen2Tokenizer"), ("qwen35", "qwen3_5_text", "Qwen3_5Tokenizer")],
)
def test_qwens_tokenizers(pre, model_type, name):
    oracle, steps = original(*trained(True)), getattr(transformers, name)().backend_tokenizer
    oracle.normalizer, oracle.pre_tokenizer, oracle.decoder = (
        steps.normalizer,
        steps.pre_tokenizer,
        steps.decoder,
    )
    assert_same(assets_of(keys_of("gpt2", pre=pre), model_type).tokenizer, oracle, [])
    oracle.normalizer = None
    plain = keys_of("gpt2", pre=pre, **{"normalizer.nfc": False})
    assert_same(assets_of(plain, model_type).tokenizer, oracle, [])


@pytest.mark.parametrize(
    ("model", "model_type", "changes", "leading_space"),
    [
        ("llama", "llama", {}, "prepend"),
        ("llama", "phi3", {}, "prepend"),
        ("llama", "mistral", {"metaspace.prepend_scheme": "first"}, "first"),
        ("llama", "gemma3_text", {"add_space_prefix": False}, None),
        ("llama", "gemma2", {}, None),
        ("gemma4", "gemma4_text", {"add_bos_token": False, "pre": None}, None),
    ],
)
def test_sentencepiece_tokenizers(model, model_type, changes, leading_space):
    tokens, merges = trained(False)
    if model == "llama":
        merges = generate_merges({t: i for i, t in enumerate(tokens)}, {t: -i for i, t in enumerate(tokens)})
        merges = [pair for pair in merges if "".join(pair) not in SPECIAL]
    oracle = original(tokens, merges, byte_fallback=True, rstrip=model_type == "phi3")
    prepend = [normalizers.Prepend("▁")] * (leading_space == "prepend")
    oracle.normalizer = normalizers.Sequence([*prepend, normalizers.Replace(" ", "▁")])
    if leading_space == "first":
        oracle.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    strip = [decoders.Strip(" ", left=1)] * bool(leading_space)
    oracle.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    assert_same(assets_of(keys_of(model, **changes), model_type).tokenizer, oracle, [1])


def test_runs_of_spaces_with_one_score_grow_from_the_left():
    tokens = ["<unk>", "<s>", "</s>", "a", *("▁" * n for n in (2, 4, 3, 1))]
    keys = keys_of("llama", tokens=tokens, token_type=None, scores=[0.0] * 4 + [-1e9] * 4)
    assert assets_of(keys).tokenizer.encode("a      a") == [1, 7, 3, 5, 4, 3]


def test_scores_that_say_nothing_are_taken_from_the_order_of_the_ids():
    expected, keys = assets_of(keys_of("llama")).tokenizer.encode(PROSE), keys_of("llama")
    keys["tokenizer.ggml.scores"] = [-1000.0] * len(keys["tokenizer.ggml.scores"])
    assert assets_of(keys).tokenizer.encode(PROSE) == expected


def test_an_added_token_with_accents_is_one_token_and_decodes_to_itself():
    keys, plain = keys_of("gpt2"), assets_of(keys_of("gpt2")).tokenizer
    keys["tokenizer.ggml.tokens"][-3] = "crème"
    tokenizer = assets_of(keys).tokenizer
    assert tokenizer.encode("a crème") == [*plain.encode("a "), plain.token_id("<think>")]
    assert tokenizer.decode(tokenizer.encode("a crème")[1:]) == "a crème"


def test_added_tokens_that_the_converter_has_garbled_cost_no_other_text_its_tokens():
    """It writes each as the byte-level decoder gives it. Some were in the vocabulary already."""
    keys, plain = keys_of("gpt2"), assets_of(keys_of("gpt2")).tokenizer
    tokens, types = keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.token_type"]
    tokens[-2:] = "café", "cafè"
    for i in map(tokens.index, ["è", "é", "č", "Ã©Ġ", "café", "cafè"]):
        tokens[i], types[i] = decoders.ByteLevel().decode([tokens[i]]), 4
    tokenizer = assets_of(keys).tokenizer
    for text in [*TEXTS, "門 言 é è č"]:
        assert tokenizer.encode(text) == plain.encode(text)


@pytest.mark.parametrize("model", ["gpt2", "llama", "gemma4"])
def test_appended_text_gets_no_second_bos_or_space(model):
    tokenizer, ids = assets_of(keys_of(model, add_eos_token=True)).tokenizer, []
    pieces = ["the", "re is", " a hat", "\n1 é"]
    for piece in pieces:
        ids += encode_prompt(tokenizer, piece, after=ids, room=100)
    assert ids[0] == 1 and tokenizer.decode(ids[1:]) == "".join(pieces)
    assert tokenizer.encode("the")[-1] == 2


def test_end_tokens_by_key_and_by_text():
    assert assets_of(keys_of("gpt2", eos_token_id=0, eot_token_id=7, eom_token_id=8)).eos_token_ids == {
        0,
        2,
        4,
        7,
        8,
    }
    keys = keys_of("gpt2", eos_token_id=0, padding_token_id=2**32 - 1)
    keys["tokenizer.ggml.token_type"][2:5] = [1, 1, 1]
    assets = assets_of(keys)
    assert assets.eos_token_ids == {0, 4}, "a plain </s> is an HTML tag"
    assert assets.tokenizer.encode("<|im_end|>") == [1, 4]


def test_a_plain_token_that_is_named_for_padding_stays_plain():
    keys = keys_of("gpt2", padding_token_id=trained(True)[0].index("e"))
    assert assets_of(keys).tokenizer.encode(PROSE) == assets_of(keys_of("gpt2")).tokenizer.encode(PROSE)


def test_granites_digits_are_not_split_off_first():
    def ids(pre, model_type):
        return assets_of(keys_of("gpt2", pre=pre), model_type).tokenizer.encode(" ".join(TEXTS) + "   1")

    assert ids("refact", "granitemoe") == ids("gpt-2", "llama") != ids("refact", "llama")


def test_ollamas_names_for_tokenizers():
    def ids(keys, model_type):
        return assets_of(keys, model_type).tokenizer.encode(" ".join(TEXTS))

    gemma4 = keys_of("gemma4", pre="gemma4")
    scores = list(map(float, range(len(gemma4["tokenizer.ggml.tokens"]))))
    ollamas = keys_of("gemma4", pre="gemma4", model="llama", scores=scores)
    assert ids(ollamas, "gemma4_text") == ids(gemma4, "gemma4_text")
    tekken, unnamed = (keys_of("gpt2", pre=pre) for pre in ("tekken", "default"))
    assert ids(unnamed, "ministral3") == ids(tekken, "ministral3")


def test_ollamas_list_of_end_tokens_and_its_padding():
    keys = keys_of("gpt2", eos_token_ids=[2, 9])
    keys["tokenizer.ggml.tokens"][-2:], keys["tokenizer.ggml.token_type"][-2:] = ["[PAD0]", "[PAD1]"], [4, 4]
    assets = assets_of(keys)
    assert assets.eos_token_ids == {2, 4, 9}
    assert assets.tokenizer.token_id("[PAD0]") is None


def test_gemmas_turn_markers_match_whole_though_typed_as_normal():
    keys = keys_of("llama")
    keys["tokenizer.ggml.tokens"][3:5] = ["<start_of_turn>", "<end_of_turn>"]
    keys["tokenizer.ggml.token_type"][3:5] = [1, 1]
    assert assets_of(keys, "gemma3_text").tokenizer.encode("<start_of_turn><end_of_turn>") == [1, 3, 4]


def test_named_templates():
    templates = {
        "tokenizer.chat_template": CHATML,
        "tokenizer.chat_template.tool_use": "{{ tools }}" + CHATML,
    }
    tokenizer = assets_of(keys_of("gpt2") | templates).tokenizer
    text = "<s><|im_start|>user\nthe hat<|im_end|>\n<|im_start|>assistant\n"
    assert tokenizer.render_chat(CHAT) == text
    assert tokenizer.render_chat(CHAT, tools=[{"name": "f"}]) == "[{'name': 'f'}]" + text
    with pytest.raises(tlu.UnsupportedError, match=r"x\.gguf comes with no chat template"):
        assets_of(keys_of("gpt2")).tokenizer.render_chat(CHAT)


def test_sampling_defaults():
    def file(**keys):
        return assets_of({f"general.sampling.{key}": value for key, value in keys.items()}).generation_config

    expected = {"do_sample": True, "temperature": 0.6, "top_k": 0, "top_p": 0.95}
    assert file(temp=0.6000000238418579, top_k=-1, top_p=0.949999988079071).json() == expected
    assert not GenerationConfig(file()).samples() and not GenerationConfig(file(temp=0.0, top_k=5)).samples()
    with pytest.raises(tlu.UnsupportedError, match=r"x\.gguf sets mirostat"):
        GenerationConfig(file(temp=1.0, mirostat=2)).refuse_unsupported(samples=True, searches=False)


@pytest.mark.parametrize(
    ("model_type", "model", "pre"),
    [
        *[(name, "llama", None) for name in ("llama", "mistral", "phi3", "gemma2", "gemma3_text")],
        *[(name, "gpt2", "smollm") for name in ("llama", "granitemoe", "smollm3", "olmo3", "lfm2", "qwen3")],
        *[(name, "gpt2", "qwen35") for name in ("qwen3_5_text", "qwen3_5_moe_text")],
        ("qwen2", "gpt2", "qwen2"),
        ("ministral3", "gpt2", "tekken"),
        ("gemma4_text", "gemma4", None),
    ],
)
def test_the_files_give_the_same_ids_in_transformers(tmp_path, model_type, model, pre):
    assets = assets_of(keys_of(model, pre=pre) | {"tokenizer.chat_template": CHATML}, model_type)
    write_files({name: file.content for name, file in assets.files.items()}, tmp_path)
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    theirs, again = (
        transformers.AutoTokenizer.from_pretrained(tmp_path),
        open_tokenizer(tmp_path, model_type=model_type),
    )
    for text in TEXTS:
        ids = assets.tokenizer.encode(text)
        assert ids == theirs.encode(text) == again.encode(text), text
        assert assets.tokenizer.decode(ids) == theirs.decode(ids), text
    expected = theirs.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    assert assets.tokenizer.apply_chat_template(CHAT) == expected
    assert set(transformers.GenerationConfig.from_pretrained(tmp_path).eos_token_id) == assets.eos_token_ids


def test_an_adapters_new_token_takes_the_first_row_of_padding():
    tokens = trained(True)[0]
    files = {
        "added_tokens.json": {"<think>": len(tokens), "<new>": len(tokens) + 1},
        "vocab.json": {token: i for i, token in enumerate(tokens)},
    }
    base = assets_of(keys_of("gpt2"))
    with warnings.catch_warnings(action="error"):
        tokenizer = base.overlaid({name: json.dumps(data).encode() for name, data in files.items()}).tokenizer
    assert tokenizer.encode("<new><think>") == [1, len(tokens) + 1, len(tokens)]
    assert base.tokenizer.decode([len(tokens) + 1]) == ""


def test_the_tokenizer_is_not_built_until_it_is_needed(monkeypatch):
    monkeypatch.setattr(GgufTokenizer, "bpe", lambda self: pytest.fail("It was built."))
    assets = assets_of(keys_of("gpt2")).overlaid({"chat_template.jinja": b"{{ messages }}"})
    assert assets.has_tokenizer and assets.generation_config.json()["eos_token_id"] == [2, 4]


@pytest.mark.parametrize(
    "fields", [{}, {"tokenizer.ggml.model": "none"}, {"tokenizer.ggml.model": "no_vocab"}]
)
def test_a_file_with_no_vocabulary_has_no_tokenizer(fields):
    assets = assets_of(fields)
    assert not assets.has_tokenizer and not assets.eos_token_ids


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "t5"}, "of the kind 't5'"),
        ({"pre": "chameleon"}, "pre-tokenizer 'chameleon'"),
        ({"pre": None}, "pre is missing"),
        ({"remove_extra_whitespaces": True}, "remove_extra_whitespaces"),
        ({"normalizer.lowercase": True}, "normalizer.lowercase"),
        ({"metaspace.prepend_scheme": "first"}, "prepend_scheme"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_on_loading(changes, message):
    with pytest.raises(tlu.UnsupportedError, match=message):
        assets_of(keys_of("gpt2", **changes))


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        ("gpt2", {"tokens": None}, "tokens' is missing"),
        ("gpt2", {"tokens": [1, 2]}, "must have text"),
        ("gpt2", {"tokens": ["a", "b", "a"], "token_type": None}, "has 'a' twice"),
        ("gpt2", {"token_type": [1]}, "has 1 values"),
        ("gpt2", {"eos_token_id": 9999}, "outside the vocabulary"),
        ("gpt2", {"eos_token_ids": [2, 9999]}, "outside the vocabulary"),
        ("gpt2", {"add_bos_token": 1}, "must be true or false"),
        ("gpt2", {"add_bos_token": True, "bos_token_id": None}, "there is no bos_token_id"),
        ("gpt2", {"merges": ["nospace"]}, "not a usable tokenizer"),
        (
            "gpt2",
            {"tokens": ["a", "bb", "é"], "token_type": None, "merges": ["é é"]},
            "longer than any token",
        ),
        ("llama", {"scores": [math.nan]}, "a finite number"),
        (
            "llama",
            {"tokens": ["a" * n for n in range(1, 999)], "token_type": None, "scores": [0] * 998},
            "long tokens",
        ),
    ],
)
def test_damaged_keys_are_named(model, changes, message):
    with pytest.raises(tlu.FormatError, match=message):
        _ = assets_of(keys_of(model, **changes)).tokenizer


def test_a_templates_name_cannot_leave_the_folder():
    with pytest.raises(tlu.FormatError, match="must end in a name"):
        assets_of(keys_of("gpt2") | {"tokenizer.chat_template./../../x": CHATML})


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("model", ["gpt2", "llama", "gemma4"])
def test_mutated_keys_give_only_our_errors(model, capfd):
    rng = random.Random(0)
    texts = ["", " ", "a", "a b", "▁", "<s>", "\0", "é é", "a" * 99 + " b", "{{", "<0x41>"]
    others = [0, 1, 3, 4, 7, -1, -5, 2**40, 0.5, math.nan, math.inf, True, False, [], [0], ["a"], *texts]
    more = ["add_bos_token", "add_eos_token", "add_space_prefix", "unknown_token_id", "suppress_tokens"]
    names = [*(f"tokenizer.ggml.{name}" for name in more), "general.name", "general.sampling.temp"]
    for _ in range(150):
        fields = keys_of(model) | {"tokenizer.chat_template": CHATML}
        key = rng.choice([*fields, *fields, *names])
        if isinstance(values := fields.get(key), list) and rng.random() < 0.8:
            like = [value for value in others if type(value) is type(values[0])]
            values[rng.randrange(rng.choice([6, len(values)]))] = rng.choice(like)
        else:
            fields[key] = rng.choice(others)
        try:
            tokenizer = assets_of(fields).tokenizer
            tokenizer.decode(tokenizer.encode("".join(TEXTS[:-1])) + tokenizer.apply_chat_template(CHAT))
        except tlu.Error:
            pass
    assert "panicked" not in capfd.readouterr().err
