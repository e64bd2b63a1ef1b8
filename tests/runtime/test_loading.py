import shutil
import warnings
from unittest.mock import Mock

import huggingface_hub.errors
import pytest
import torch

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.parity import EXACT, assert_close, edit_json, edit_safetensors, random_ids
from support.stored import HOME
from support.tiny import reference_logits, save_tiny, tiny_model
from torch_lm_utils import native
from torch_lm_utils.runtime import loading

IDS = random_ids(20)
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


def assert_is(model, reference):
    assert_close(model.session(**EXACT).feed(IDS, all_logits=True), reference_logits(reference, IDS))


@pytest.fixture
def sharded(llama, tmp_path):
    llama.save_pretrained(tmp_path / "sharded", max_shard_size="150kB")
    return tmp_path / "sharded"


def test_shards_and_a_subfolder(sharded, llama, target):
    for source in (sharded, sharded / "model.safetensors.index.json", next(sharded.glob("*-00002-of-*"))):
        assert_is(tlu.load_model(source, **target), llama)
    assert_is(tlu.load_model(sharded.parent, subfolder="sharded", **target), llama)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json", "README.md"])
def test_a_file_in_place_of_its_folder(own_folder, llama, name):
    (own_folder / "README.md").write_text("A model.")
    model = tlu.load_model(own_folder / name)
    assert_is(model, llama)
    assert model.tokenizer.decode(model.tokenizer.encode("a")).endswith("a")


def test_a_named_file_of_weights_is_never_passed_over_for_the_folders(own_folder, tmp_path):
    other = tiny_model(vocab_size=280, num_hidden_layers=3, seed=1)
    shutil.copy(save_tiny(other, tmp_path / "other") / "model.safetensors", own_folder / "tuned.safetensors")
    tlu.external.save(other, own_folder / "new_vocab.weights.json")
    torch.save(other.state_dict(), own_folder / "tuned.pt")
    assert_is(tlu.load_model(own_folder / "tuned.safetensors"), other)
    assert_is(tlu.load_model(own_folder / "new_vocab.weights.json"), other)
    assert_is(tlu.load_model(own_folder / "tuned.pt"), other)


@pytest.mark.parametrize(("tied", "shard_size"), [(True, "1GB"), (False, "150kB")])
def test_pytorch_model_bin(tmp_path, target, tied, shard_size):
    reference = tiny_model(tie_word_embeddings=tied)
    reference.config.save_pretrained(tmp_path)
    huggingface_hub.save_torch_state_dict(
        reference.state_dict(), tmp_path, max_shard_size=shard_size, safe_serialization=False
    )
    for source in (tmp_path, max(tmp_path.glob("*.bin"))):
        assert_is(model := tlu.load_model(source, **target), reference)
    model.save(tmp_path / "saved")
    assert ("lm_head.weight" not in tlu.open_tensors(tmp_path / "saved")) == tied


def test_pytorch_model_bin_with_a_head_of_its_own_despite_its_config(tmp_path):
    reference = tiny_model(tie_word_embeddings=False)
    reference.config.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    torch.save(reference.state_dict(), tmp_path / "pytorch_model.bin")
    assert_is(tlu.load_model(tmp_path), reference)


def test_windows_text_files_under_a_path_with_spaces_accents_and_a_tilde(own_folder, llama, monkeypatch):
    for path in own_folder.glob("*.json"):
        path.write_text(path.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    own_folder.rename(own_folder.with_name("mon modèle"))
    monkeypatch.setenv(HOME, str(own_folder.parent))
    model = tlu.load_model("~/mon modèle")
    assert_is(model, llama)
    session = model.session()
    assert len(session.chat("hi", max_new_tokens=2).token_ids) == 2
    session.save("~/ma séance")
    model.save("~/ma copie")
    assert tlu.load_model("~/ma copie").restore("~/ma séance").messages == session.messages


@pytest.mark.parametrize("mode", ["embedded", "separate", "combined"])
def test_manifest_or_its_folder(own_folder, llama, target, mode):
    (own_folder / "model.safetensors").unlink()
    tlu.external.save(llama, own_folder / "model.weights.json", mode=mode)
    for source in (own_folder, own_folder / "model.weights.json"):
        assert_is(tlu.load_model(source, **target), llama)


def test_manifest_of_a_tied_model_with_its_weights_elsewhere(target, tmp_path):
    reference = tiny_model(tie_word_embeddings=True)
    reference.config.save_pretrained(tmp_path / "model")
    tlu.external.save(reference, tmp_path / "model/model.weights.json", weight_dir=tmp_path / "shared")
    assert_is(tlu.load_model(tmp_path / "model", weight_dir=tmp_path / "shared", **target), reference)
    with pytest.raises(tlu.FormatError, match="weight_dir"):
        tlu.load_model(tmp_path / "model")


def test_stored_rope_frequencies_are_ignored(own_folder, llama):
    extra = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(10)}
    edit_safetensors(own_folder / "model.safetensors", extra)
    assert_is(tlu.load_model(own_folder), llama)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_git_lfs_pointer(own_folder, name):
    (own_folder / name).write_text(LFS_POINTER)
    with pytest.raises(tlu.FormatError, match=f"{name} is a Git LFS pointer"):
        tlu.load_model(own_folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_half_downloaded_file(own_folder, name):
    data = (own_folder / name).read_bytes()
    (own_folder / name).write_bytes(data[: len(data) // 2])
    with pytest.raises(tlu.FormatError, match=f"{name} .*incomplete"):
        tlu.load_model(own_folder)


def test_bad_tokenizer_is_named_when_text_is_first_used(own_folder, llama):
    (own_folder / "tokenizer.json").write_text(LFS_POINTER)
    model = tlu.load_model(own_folder)
    assert_is(model, llama)
    with pytest.raises(tlu.FormatError, match=r"model.tokenizer\.json is a Git LFS pointer"):
        model.chat("hi")


def test_errors_name_the_original_file_though_it_is_gone(own_folder):
    (own_folder / "chat_template.jinja").write_text("{% if %}")
    model = tlu.load_model(own_folder)
    shutil.rmtree(own_folder)
    with pytest.raises(tlu.FormatError, match="not valid Jinja") as caught:
        model.chat("Hello")
    assert str(own_folder / "chat_template.jinja") in str(caught.value)


def test_oversized_text_file_is_refused_unread(own_folder):
    with (own_folder / "tokenizer.json").open("wb") as file:
        file.truncate(10**11)
    with pytest.raises(tlu.FormatError, match=r"tokenizer\.json .* limit is 64,000,000"):
        tlu.load_model(own_folder)


def test_missing_shard(sharded):
    next(sharded.glob("*-00002-of-*")).unlink()
    with pytest.raises(FileNotFoundError, match=r"00002-of-.*missing"):
        tlu.load_model(sharded)


def test_adapter_as_a_model_and_the_reverse(llama, folder, tmp_path):
    peft_adapter(llama, tmp_path)
    for source in (tmp_path, tmp_path / "adapter_model.safetensors", tmp_path / "adapter_config.json"):
        with pytest.raises(tlu.FormatError, match="is an adapter, not a model"):
            tlu.load_model(source)
    shutil.copy(folder / "config.json", tmp_path)
    with pytest.raises(tlu.FormatError, match="is an adapter, not a model"):
        tlu.load_model(tmp_path)
    with pytest.raises(tlu.Error, match="load_model"):
        tlu.load_adapter(folder)


@pytest.mark.parametrize("method", ["gptq", "awq", "bitsandbytes"])
def test_foreign_quantisation(own_folder, method):
    edit_json(own_folder / "config.json", quantization_config={"quant_method": method})
    with pytest.raises(tlu.UnsupportedError, match=f"{method}.*quantize="):
        tlu.load_model(own_folder)


def test_integer_weights(own_folder):
    name = "model.layers.0.mlp.up_proj.weight"
    edit_safetensors(own_folder / "model.safetensors", {name: torch.zeros(86, 54, dtype=torch.int8)})
    with pytest.raises(tlu.UnsupportedError, match=f"{name} is torch.int8"):
        tlu.load_model(own_folder)


@pytest.mark.parametrize(
    ("fields", "detail"),
    [
        ({"num_hidden_layers": 2}, r"no place for model\.layers\.2"),
        ({"num_hidden_layers": 4}, r"no tensor model\.layers\.3"),
        ({"vocab_size": 281}, r"embed_tokens.weight is \[280, 54\], not \[281, 54\]"),
        ({"num_key_value_heads": 3}, "k_proj.weight is"),
        ({"mlp_bias": False}, "no place for .*bias"),
        ({"model_type": "qwen3"}, "no tensor .*q_norm"),
    ],
)
def test_config_that_disagrees_with_the_weights(own_folder, fields, detail):
    edit_json(own_folder / "config.json", **fields)
    with pytest.raises(tlu.FormatError, match=f"config.json disagrees with the weights.*{detail}"):
        tlu.load_model(own_folder)


def test_untied_config_with_no_head(own_folder):
    edit_safetensors(own_folder / "model.safetensors", {"lm_head.weight": None})
    with pytest.raises(tlu.FormatError, match=r"no tensor lm_head\.weight"):
        tlu.load_model(own_folder)


def test_unsupported_config_is_refused_by_field(own_folder):
    edit_json(own_folder / "config.json", hidden_act="relu")
    with pytest.raises(tlu.UnsupportedError, match="hidden_act"):
        tlu.load_model(own_folder)


def test_sources_that_are_no_model(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    with pytest.raises(tlu.FormatError, match="incomplete or damaged GGUF"):
        tlu.load_model(tmp_path / "model.gguf")
    (tmp_path / "model.gguf").unlink()
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        tlu.load_model(tmp_path)
    with pytest.raises(FileNotFoundError, match="not a file or a folder"):
        tlu.load_model(tmp_path / "missing")


@pytest.mark.parametrize(
    ("status", "code", "message"), [(403, "GatedRepo", "gated"), (404, "RepoNotFound", "spelling")]
)
def test_gated_or_misspelt_hub_id(monkeypatch, status, code, message):
    def refuse(*arguments, **options):
        errors = huggingface_hub.errors
        kind = errors.GatedRepoError if code == "GatedRepo" else errors.RepositoryNotFoundError
        raise kind("refused", response=Mock(status_code=status, headers={}))

    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", refuse)
    with pytest.raises(FileNotFoundError, match=f"someone/some-model .*{message}"):
        tlu.load_model("someone/some-model")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int2"}, "quantize must be"),
        ({"backend": "fast"}, "backend must be"),
        ({"device": "gpu"}, "device must be"),
        ({"device": "cuda:x"}, "not a device"),
        ({"device": "cuda:99"}, r"finds \d+ cuda devices"),
    ],
)
def test_bad_options(folder, options, message):
    with pytest.raises(ValueError, match=message):
        tlu.load_model(folder, **options)


def test_install_with_no_kernels_says_so_once(folder, llama, monkeypatch):
    assert tlu.info()["backend"] == tlu.load_model(folder).backend == "native"
    monkeypatch.setattr(native, "module", None)
    monkeypatch.setattr(native, "why_missing", "there was no compiler")
    loading._warn_of_fallback.cache_clear()
    with warnings.catch_warnings(record=True, action="always") as caught:
        tlu.load_model(folder, backend="torch")
        assert not caught
        models = [tlu.load_model(folder), tlu.load_model(folder, quantize="int8")]
    assert [(each.filename, "there was no compiler" in str(each.message)) for each in caught] == [
        (__file__, True)
    ]
    assert_is(models[0], llama)
    assert (tlu.info()["backend"], tlu.info()["fallback_reason"]) == ("torch", "there was no compiler")
    with pytest.raises(tlu.UnsupportedError, match="there was no compiler"):
        tlu.load_model(folder, backend="native")


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module.{name}",
        lambda name: name.replace(".self_attn", "._checkpoint_wrapped_module.self_attn").replace(
            "model.layers", "model._orig_mod.layers"
        ),
    ],
)
def test_names_that_a_trainer_left_in_the_keys_are_ignored(own_folder, llama, rename):
    path, ids = own_folder / "model.safetensors", random_ids(9)
    tlu.save_tensors(
        {rename(name): tensor for name, tensor in tlu.open_tensors(path).items()}, path, overwrite=True
    )
    assert_close(tlu.load_model(own_folder).session(**EXACT).feed(ids), reference_logits(llama, ids)[-1])
