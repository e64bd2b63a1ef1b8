"""The tokenizer files that travel with a model or an adapter."""

import json
import struct

import pytest
from transformers import AutoTokenizer

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.tiny import tiny_model
from support.tokenizers import CHATML, END, add_sentencepiece_tokenizer, add_tokenizer, open_tokenizer
from torch_lm_utils.external.saving import save_checkpoint
from torch_lm_utils.storage.sources.source import Source
from torch_lm_utils.storage.sources.tokenizer_files import read_tokenizer_files, write_files
from torch_lm_utils.text.tokenizer.assets import TextAssets

pytestmark = pytest.mark.filterwarnings("error::UserWarning:torch_lm_utils")

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"name": "forecast"}]
TUNED = "Q: {{ messages[0].content }}{{ tools or '' }}{{ eos_token }}"


@pytest.fixture
def tuned(tmp_path):
    """An adapter with no tokenizer files yet."""
    peft_adapter(tiny_model(vocab_size=320), tmp_path / "adapter")
    return tmp_path / "adapter"


def add_named_templates(folder):
    theirs = AutoTokenizer.from_pretrained(add_tokenizer(folder))
    theirs.chat_template = {"default": CHATML, "tool_use": "{{ tools | tojson }}" + CHATML}
    theirs.save_pretrained(folder)
    assert (folder / "additional_chat_templates/tool_use.jinja").exists()
    return theirs


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def tokenizers_with(folder, tuned):
    """A session's tokenizer, and that of the merged model once it is saved and loaded again."""
    model, adapter = tlu.load_model(folder), tlu.load_adapter(tuned)
    model.merged(adapter).save(folder.parent / "merged")
    return model.session(adapter=adapter).tokenizer, tlu.load_model(folder.parent / "merged").tokenizer


def test_named_templates_are_used_and_saved(folder, tmp_path):
    theirs = add_named_templates(folder)
    tlu.load_model(folder).save(tmp_path / "saved")
    save_checkpoint(Source(folder), tmp_path / "store/model.json")
    for source in (folder, tmp_path / "saved", tmp_path / "store/model.json"):
        for tools in (None, TOOLS):
            expected = theirs.apply_chat_template(HELLO, tools=tools, add_generation_prompt=True).input_ids
            assert tlu.load_model(source).tokenizer.apply_chat_template(HELLO, tools=tools) == expected


def test_another_models_named_template_is_not_left_in_a_save(folder, tmp_path):
    add_named_templates(tmp_path / "old")
    with pytest.raises(FileExistsError, match=r"tool_use\.jinja"):
        tlu.load_model(add_tokenizer(folder)).save(tmp_path / "old")


def test_an_adapters_named_templates_are_used_and_saved(folder, tuned, tmp_path):
    expected = add_named_templates(tuned).apply_chat_template(HELLO, tools=TOOLS, tokenize=False)
    tlu.load_adapter(tuned).save(tmp_path / "copy")
    for tokenizer in tokenizers_with(add_tokenizer(folder), tmp_path / "copy"):
        assert tokenizer.render_chat(HELLO, tools=TOOLS, add_generation_prompt=False) == expected


@pytest.mark.parametrize("add_base", [add_tokenizer, add_named_templates])
@pytest.mark.parametrize("name", ["chat_template.jinja", "chat_template.json", "tokenizer_config.json"])
def test_an_adapters_lone_template_replaces_all_the_models(folder, tuned, add_base, name):
    add_base(folder)
    write(tuned, {name: TUNED if name.endswith(".jinja") else {"chat_template": TUNED}})
    for tokenizer in tokenizers_with(folder, tuned):
        assert tokenizer.render_chat(HELLO) == f"Q: Hello{END}"
        assert tokenizer.render_chat(HELLO, tools=TOOLS) == f"Q: Hello{TOOLS}{END}"


@pytest.mark.parametrize(
    "files",
    [
        {"added_tokens.json": {"<done>": 280}, "special_tokens_map.json": {"eos_token": "<done>"}},
        {"special_tokens_map.json": {"eos_token": {"content": "<done>"}}},
        {
            "tokenizer_config.json": {
                "added_tokens_decoder": {"280": {"content": "<done>", "special": True}},
                "eos_token": "<done>",
                "add_eos_token": True,
                "chat_template": None,
            }
        },
    ],
)
def test_an_adapters_new_end_token_counts_without_tokenizer_json(folder, tuned, files):
    described = {"2": {"content": END, "special": True}}
    theirs = AutoTokenizer.from_pretrained(
        add_tokenizer(folder, chat_template=TUNED, added_tokens_decoder=described)
    )
    theirs.add_special_tokens({"eos_token": "<done>"})
    write(tuned, files)
    for tokenizer in tokenizers_with(folder, tuned):
        assert theirs.eos_token_id in tokenizer.eos_token_ids
        assert tokenizer.encode("the<done>") == theirs.encode("the<done>")
        assert tokenizer.apply_chat_template(HELLO) == theirs.apply_chat_template(HELLO).input_ids
    saved = AutoTokenizer.from_pretrained(folder.parent / "merged")
    assert saved.apply_chat_template(HELLO) == theirs.apply_chat_template(HELLO)


@pytest.mark.parametrize("add_bos", [False, True])
def test_a_slow_tokenizer_equals_transformers(folder, tuned, add_bos):
    config = {"tokenizer_class": "GPT2Tokenizer", "unk_token": END, "add_bos_token": add_bos}
    add_tokenizer(folder, add_bos=not add_bos)
    AutoTokenizer.from_pretrained(add_tokenizer(tuned, **config)).backend_tokenizer.model.save(str(tuned))
    (tuned / "tokenizer.json").unlink()
    write(tuned, {"added_tokens.json": {"<new>": 280}})
    expected = AutoTokenizer.from_pretrained(tuned).encode("the<new>\n\n1")
    assert [each.encode("the<new>\n\n1") for each in tokenizers_with(folder, tuned)] == [expected] * 2
    vocabulary, merges = json.loads((tuned / "vocab.json").read_bytes()), (tuned / "merges.txt").read_bytes()
    (tuned / "merges.txt").write_bytes(b"\n".join(merges.splitlines()[:-1]))
    with pytest.raises(tlu.AdapterError, match=r"merges\.txt differs"):
        tokenizers_with(folder, tuned)
    for other in ({"another": 0}, vocabulary | {"a": vocabulary["b"], "b": vocabulary["a"]}):
        write(tuned, {"vocab.json": other})
        with pytest.raises(tlu.AdapterError, match=r"vocab\.json differs"):
            tokenizers_with(folder, tuned)


def test_another_sentencepiece_vocabulary_is_refused(folder, tuned):
    def write_pieces(pieces):
        entries = [b"\n%c%b\x15%b" % (len(p.encode()), p.encode(), struct.pack("<f", -1)) for p in pieces]
        (tuned / "tokenizer.model").write_bytes(
            b"".join(b"\n%c%b" % (len(e), e) for e in entries) + b"\x12\0"
        )

    vocabulary = AutoTokenizer.from_pretrained(add_sentencepiece_tokenizer(folder)).get_vocab()
    pieces = sorted(vocabulary, key=vocabulary.get)
    write_pieces(pieces)
    tokenizers_with(folder, tuned)
    for other in ([*pieces, "日本"], [*pieces[:-1], "日本"], pieces[:-1]):
        write_pieces(other)
        with pytest.raises(tlu.AdapterError, match=r"tokenizer\.model differs"):
            tokenizers_with(folder, tuned)


def test_smolvlms_tokenizer_stays_the_same_when_saved_with_a_llama(tmp_path):
    source = add_tokenizer(tmp_path / "source", tokenizer_class="GPT2Tokenizer", unk_token=END)
    write(source, {"config.json": {"model_type": "smolvlm"}})
    assets = TextAssets({"model_type": "smolvlm"}, read_tokenizer_files(Source(source)))
    write_files({name: file.content for name, file in assets.files.items()}, tmp_path)
    assert open_tokenizer(tmp_path).encode("\n\n1") == AutoTokenizer.from_pretrained(source).encode("\n\n1")
