import json
import random
from pathlib import Path

import pytest
import tokenizers
import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

import torch_lm_utils as tlu
from support.tokenizers import BOS, END, add_sentencepiece_tokenizer, add_tokenizer, open_tokenizer
from torch_lm_utils.storage.sources.source import Source
from torch_lm_utils.storage.sources.tokenizer_files import TOKENIZER_FILES, read_tokenizer_files, write_files
from torch_lm_utils.text.tokenizer.assets import TextAssets

TEXTS = [
    "",
    " ",
    "the cat",
    " at  the\n\n1.  23",
    "café 日本語 🙂👍🏽",
    "a</s>the<|im_end|> a\r\n",
    "a<new>the",
    "cafe\u0301 x\u0301 it's",
]
STYLES = [add_tokenizer, add_sentencepiece_tokenizer]


def assert_same_as_transformers(folder, **options):
    ours, theirs = open_tokenizer(folder, **options), AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        assert ours.encode(text, add_special_tokens=False) == theirs.encode(text, add_special_tokens=False)
        ids = theirs.encode(text)
        assert ours.encode(text) == ids
        assert ours.decode(ids) == theirs.decode(ids)
        assert ours.decode(ids, skip_special_tokens=True) == theirs.decode(ids, skip_special_tokens=True)
    return ours, theirs


def add_qwen_tokenizer(folder, model_type, stated):
    """A tokenizer that joins a letter and its combining mark, if they are taken for one word."""
    path = add_tokenizer(folder, tokenizer_class=stated, unk_token=END, pad_token=END) / "tokenizer.json"
    stored = json.loads(path.read_bytes())
    stored["model"]["vocab"]["xÌ"] = len(stored["model"]["vocab"])
    stored["model"]["merges"].append(["x", "Ì"])
    path.write_text(json.dumps(stored))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder


def pieces(tokenizer, ids, context=()):
    stream = tokenizer.stream(context)
    return [*map(stream.step, ids), stream.flush()]


@pytest.mark.parametrize(
    ("model_type", "add", "config"),
    [
        ("llama", add_tokenizer, {}),
        ("llama", add_tokenizer, {"add_bos": False, "add_bos_token": True, "add_eos_token": True}),
        ("llama", add_tokenizer, {"tokenizer_class": "GPT2Tokenizer", "unk_token": END}),
        ("llama", add_tokenizer, {"tokenizer_class": "LlamaTokenizerFast"}),
        ("llama", add_tokenizer, {"additional_special_tokens": ["<new>"]}),
        ("llama", add_tokenizer, {"added_tokens_decoder": {"280": {"content": "<new>", "special": False}}}),
        ("llama", add_sentencepiece_tokenizer, {}),
        ("llama", add_sentencepiece_tokenizer, {"legacy": True}),
        ("llama", add_sentencepiece_tokenizer, {"add_prefix_space": False}),
        ("mistral", add_sentencepiece_tokenizer, {"legacy": False}),
        ("phi3", add_sentencepiece_tokenizer, {"legacy": False}),
        ("phi3", add_tokenizer, {"tokenizer_class": "GPT2Tokenizer"}),
        ("smollm3", add_tokenizer, {}),
        *(
            (model_type, add_tokenizer, {"tokenizer_class": "GPT2Tokenizer", "unk_token": END})
            for model_type in ("granite", "granitemoe", "olmo3", "smolvlm", "qwen3_moe", "qwen3_vl")
        ),
        *(
            (model_type, add_sentencepiece_tokenizer, {})
            for model_type in ("ministral", "ministral3", "mistral3", "qwen3_moe", "qwen3_vl")
        ),
        ("idefics3", add_tokenizer, {"tokenizer_class": "GPT2Tokenizer", "unk_token": END}),
        *(
            (model_type, add_sentencepiece_tokenizer, {})
            for model_type in ("gemma4", "gemma4_unified", "lfm2", "lfm2_moe", "lfm2_vl", "lfm3")
        ),
    ],
)
def test_equals_transformers(tmp_path, model_type, add, config):
    (add(tmp_path, **config) / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert_same_as_transformers(tmp_path, model_type=model_type)


@pytest.mark.parametrize("stated", ["Qwen2Tokenizer", "Qwen3_5Tokenizer", "TokenizersBackend"])
@pytest.mark.parametrize(
    "model_type", ["qwen3", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"]
)
def test_qwens_classes_split_words_as_in_transformers(tmp_path, model_type, stated):
    add_qwen_tokenizer(tmp_path, model_type, stated)
    assert_same_as_transformers(tmp_path, model_type=model_type)


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe"])
def test_qwen3_5s_tokenizer_stays_the_same_when_saved_with_its_decoder(tmp_path, model_type):
    source = add_qwen_tokenizer(tmp_path / "source", model_type, "Qwen2Tokenizer")
    assets = TextAssets({"model_type": model_type}, read_tokenizer_files(Source(source)))
    write_files({name: file.content for name, file in assets.files.items()}, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": f"{model_type}_text"}))
    saved, _ = assert_same_as_transformers(tmp_path, model_type=f"{model_type}_text")
    assert saved.encode("x\u0301") == AutoTokenizer.from_pretrained(source).encode("x\u0301")


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["SmolLM2-135M-Instruct", "SmolVLM-256M-Instruct", "SmolVLM2-256M-Video-Instruct"]
)
def test_real_tokenizers_equal_transformers(name):
    folder = Path(
        snapshot_download(f"HuggingFaceTB/{name}", allow_patterns=["config.json", *TOKENIZER_FILES])
    )
    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    ours, theirs = assert_same_as_transformers(folder, model_type=model_type)
    chat = [{"role": "user", "content": "Count:\n\n1. 🙂"}]
    assert (
        ours.apply_chat_template(chat)
        == theirs.apply_chat_template(chat, add_generation_prompt=True).input_ids
    )
    ids = random.Random(0).choices(range(len(theirs)), k=20_000)
    assert "".join(pieces(ours, ids)) == theirs.decode(ids)


def test_a_text_that_starts_with_bos_gets_no_second(tmp_path):
    tokenizer = open_tokenizer(add_tokenizer(tmp_path))
    assert tokenizer.encode(BOS + "the") == tokenizer.encode("the")
    assert tokenizer.encode(BOS * 2) == [tokenizer.token_id(BOS)] * 2


def test_stored_truncation_padding_and_dropout_are_ignored(tmp_path):
    path = str(add_tokenizer(tmp_path) / "tokenizer.json")
    stored = tokenizers.Tokenizer.from_file(path)
    ids = stored.encode("the longer text").ids
    stored.enable_truncation(3)
    stored.enable_padding(length=64)
    stored.model.dropout = 1.0
    stored.save(path)
    assert open_tokenizer(tmp_path).encode("the longer text") == ids


def test_an_older_folders_added_tokens(tmp_path):
    add_tokenizer(tmp_path).joinpath("added_tokens.json").write_text(json.dumps({"<new>": 280, END: 2}))
    assert assert_same_as_transformers(tmp_path)[0].token_id("<new>") == 280
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<new>": 300}))
    with pytest.raises(tlu.FormatError, match="ids given to '<new>' do not fit"):
        open_tokenizer(tmp_path)


def test_added_tokens_with_accents_decode_to_their_own_text(tmp_path):
    theirs = AutoTokenizer.from_pretrained(add_tokenizer(tmp_path))
    theirs.add_tokens(["café", "čaj", "naïve x", "Ġthe", "Ã©"])  # The last two are merges as well.
    theirs.save_pretrained(tmp_path)
    ours = open_tokenizer(tmp_path)
    for text in ("čaj", "café, čaj, naïve x: the é 門"):
        ids = ours.encode(text, add_special_tokens=False)
        assert ids == theirs.encode(text, add_special_tokens=False)
        assert ours.decode(ids) == "".join(pieces(ours, ids)) == text


def test_every_end_of_text_id_is_kept(tmp_path):
    tokenizer = open_tokenizer(add_tokenizer(tmp_path), eos_token_ids=[7, 9, 7])
    assert tokenizer.eos_token_ids == (7, 9, tokenizer.token_id(END))
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": BOS}}))
    assert open_tokenizer(tmp_path).eos_token_ids == (AutoTokenizer.from_pretrained(tmp_path).eos_token_id,)
    assert tokenizer.token_id("no such token") is None


@pytest.mark.parametrize("add", STYLES)
def test_pieces_are_whole_characters_and_continue_their_context(tmp_path, add):
    ours, theirs = open_tokenizer(add(tmp_path)), AutoTokenizer.from_pretrained(tmp_path)
    for text in TEXTS:
        ids = theirs.encode(text, add_special_tokens=False)
        for cut in range(len(ids) + 1):
            shown = pieces(ours, ids[:cut])[:-1] + pieces(ours, ids[cut:], context=ids[:cut])
            assert "".join(shown) == theirs.decode(ids)


@pytest.mark.parametrize("add", STYLES)
def test_any_ids_stream_to_their_one_shot_decoding(tmp_path, add):
    ours, theirs = open_tokenizer(add(tmp_path)), AutoTokenizer.from_pretrained(tmp_path)
    rng = random.Random(0)
    for _ in range(2000):
        ids = rng.choices(range(300), k=rng.randrange(7))
        text, reference = "".join(pieces(ours, ids)), theirs.decode(ids)
        assert text == ours.decode(ids)
        assert text == reference or (add is add_sentencepiece_tokenizer and "\ufffd" in reference)


def test_invalid_bytes_do_not_stall_a_stream(tmp_path):
    tokenizer = open_tokenizer(add_sentencepiece_tokenizer(tmp_path))
    ids = [tokenizer.token_id(f"<0x{byte:02X}>") for byte in b"\xff\x80A\xe2B\xe2"]
    assert pieces(tokenizer, ids) == ["\ufffd", "\ufffd", "A", "", "\ufffdB", "", "\ufffd"]


def test_ids_outside_the_vocabulary_have_no_text(tmp_path):
    tokenizer = open_tokenizer(add_sentencepiece_tokenizer(tmp_path))
    ids = [-1, 5000, *tokenizer.encode("the a", add_special_tokens=False), 2**40]
    assert tokenizer.decode(torch.tensor(ids)) == "".join(pieces(tokenizer, ids)) == "the a"


def test_files_with_a_byte_order_mark_and_crlf(tmp_path):
    ids = open_tokenizer(add_tokenizer(tmp_path)).encode(TEXTS[4])
    for path in tmp_path.iterdir():
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert open_tokenizer(tmp_path).encode(TEXTS[4]) == ids


def test_bad_input_is_named(tmp_path):
    with pytest.raises(tlu.UnsupportedError, match=r"no tokenizer\.json"):
        open_tokenizer(tmp_path)
    with pytest.raises(TypeError, match="must be a string"):
        open_tokenizer(add_tokenizer(tmp_path)).encode(b"bytes")
    with pytest.raises(TypeError, match="even for one token"):
        open_tokenizer(tmp_path).decode(5)
    with pytest.raises(TypeError, match="render_chat"):
        open_tokenizer(tmp_path).apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
    with pytest.raises(ValueError, match="surrogate"):
        open_tokenizer(tmp_path).encode("\ud800")
    with pytest.raises(tlu.FormatError, match=r"tokenizer_config\.json"):
        open_tokenizer(add_tokenizer(tmp_path, added_tokens_decoder=[1]))
    (tmp_path / "tokenizer.json").write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
    )
    with pytest.raises(tlu.FormatError, match="LFS"):
        open_tokenizer(tmp_path)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
@pytest.mark.filterwarnings("ignore:The chat template")
def test_mutated_files_give_only_our_errors(tmp_path, name):
    path, rng = add_tokenizer(tmp_path) / name, random.Random(0)
    clean, refused = json.dumps(json.loads(path.read_bytes())).encode(), 0
    for _ in range(200):
        data = bytearray(clean)
        data[rng.randrange(min(len(data), 1600))] = rng.choice(b'x9"{ \xff')
        path.write_bytes(data)
        try:
            tokenizer = open_tokenizer(tmp_path)
            tokenizer.decode(
                tokenizer.encode("é") + tokenizer.apply_chat_template([{"role": "user", "content": "é"}])
            )
        except tlu.Error:
            refused += 1
    assert refused
