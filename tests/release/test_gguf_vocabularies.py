"""Tokenizers from GGUF files, against llama.cpp's expected ids, llama.cpp itself and the originals."""

import json
import random
import re
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import tokenizers
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from torch_lm_utils.storage.formats.gguf_file import open_gguf
from torch_lm_utils.text.gguf.pre_tokenizers import PRE_TOKENIZERS
from torch_lm_utils.text.gguf.vocabulary import gguf_text_assets

pytestmark = pytest.mark.release

PROSE = (Path(__file__).parents[2] / "benchmarks/prose.txt").read_text(encoding="utf-8")
# No mark follows a letter that it would compose with, since llama.cpp only does that in newer files.
PIECES = [
    *(" ", "  ", " " * 19, "\t", "\n", "\n\n", "\r\n"),
    *("the", " The", "HTTP", "camelCase", "'s", "'LL", "ing"),
    *("1", "23", "45678", "½", ".", "...", "/", "?!", "-", "_", "("),
    *("é", " Ünï", "нещо", "日本語", "नमस्ते", "🦙"),
]
SEPARATOR = "\n__ggml_vocab_test__\n"


def varied_texts(extra=()):
    rng = random.Random(0)
    return [PROSE[:3000], *("".join(rng.choices([*PIECES, *extra], k=rng.randrange(12))) for _ in range(500))]


def assets_of(path):
    file = open_gguf(path)
    return gguf_text_assets(file, {"model_type": file.fields["general.architecture"]})


def assert_same_as_llama_cpp(path, texts):
    import llama_cpp

    ours, theirs = assets_of(path).tokenizer, llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    for text in texts:
        assert ours.encode(text) == theirs.tokenize(text.encode(), special=True), text


@pytest.fixture(scope="module")
def source():
    pytest.importorskip("llama_cpp")
    from benchmarks.gguf_files import llama_cpp_source

    return llama_cpp_source()


@pytest.mark.parametrize(
    "name",
    ["llama-spm", "llama-bpe", "phi-3", "qwen2", "qwen35", "gemma-4", "refact", "gpt-2", "deepseek-coder"],
)
def test_llama_cpps_test_vocabularies(source, name):
    path = source / f"models/ggml-vocab-{name}.gguf"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    tokenizer = assets_of(path).tokenizer
    for text, line in zip(texts, Path(f"{path}.out").read_text(encoding="utf-8").splitlines(), strict=True):
        ids = list(map(int, line.split()))
        assert tokenizer.encode(text, add_special_tokens=False) == ids, text
        assert tokenizer.decode(ids) == "".join(map(tokenizer.stream().step, ids)) == text


@pytest.mark.parametrize(
    ("name", "added"),
    [
        ("llama-spm", ["</s>"]),
        ("phi-3", ["<|user|>", "<|endoftext|>", "</s>"]),
        ("gemma-4", ["<|turn>", "</s>"]),
    ],
)
def test_whole_text_tokenizers_equal_llama_cpp(source, name, added):
    assert_same_as_llama_cpp(source / f"models/ggml-vocab-{name}.gguf", varied_texts(added))


@pytest.fixture(scope="module")
def merging_everything():
    """A vocabulary that was learnt with no splitting, so that a wrong split gives other ids."""
    tokenizer, bytes_ = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers.ByteLevel
    tokenizer.pre_tokenizer = bytes_(add_prefix_space=False, use_regex=False)
    options = {"special_tokens": ["<s>"], "initial_alphabet": bytes_.alphabet(), "show_progress": False}
    tokenizer.train_from_iterator(varied_texts(), tokenizers.trainers.BpeTrainer(vocab_size=2000, **options))
    model = json.loads(tokenizer.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [" ".join(pair) for pair in model["merges"]]


@pytest.mark.usefixtures("source")
@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_each_pre_tokenizer_equals_llama_cpps(tmp_path, merging_everything, pre):
    tokens, merges = merging_everything
    writer = gguf.GGUFWriter(tmp_path / "x.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_merges(merges)
    writer.add_bos_token_id(0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    texts = varied_texts()
    if r"\p{Lu}" in PRE_TOKENIZERS[pre].patterns[0]:  # llama.cpp knows the case of ASCII letters only.
        texts = [re.sub("[éÜïнещо]", "x", text) for text in texts]
    assert_same_as_llama_cpp(tmp_path / "x.gguf", texts)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
)
def test_converted_tokenizers_equal_the_originals(source, tmp_path, name):
    folder, path = snapshot_download(name, allow_patterns=["*.json", "*.txt"]), tmp_path / "x.gguf"
    command = [sys.executable, source / "convert_hf_to_gguf.py", folder, "--vocab-only", "--outfile", path]
    subprocess.run(command, check=True, capture_output=True)
    ours, theirs = assets_of(path).tokenizer, AutoTokenizer.from_pretrained(folder)
    texts = varied_texts(theirs.get_added_vocab())
    # Not transformers' ids, as it leaves out SmolLM2's step for digits.
    original = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    for text in texts:
        ids = original.encode(text).ids
        assert ours.encode(text) == ids, text
        for skip in (False, True):
            expected = theirs.decode(ids, skip_special_tokens=skip, clean_up_tokenization_spaces=False)
            assert ours.decode(ids, skip_special_tokens=skip) == expected
    chat = [
        {"role": role, "content": text}
        for role, text in zip(("user", "assistant", "user"), texts, strict=False)
    ]
    for messages in (chat, [{"role": "system", "content": "Be brief."}, *chat]):
        expected = theirs.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        assert ours.render_chat(messages) == expected
        assert ours.apply_chat_template(messages) == original.encode(expected, add_special_tokens=False).ids
