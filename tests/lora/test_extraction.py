"""`extract_adapter`. The oracles are transformers on the tuned model, PEFT, and the full SVD."""

from copy import deepcopy

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import torch_lm_utils as tlu
from support.adapters import EXPERTS_AND_ROUTERS, peft_adapter
from support.parity import edit_json
from support.tiny import reference_logits, save_tiny, tiny_model
from support.tokenizers import add_tokenizer

IDS = list(range(0, 131, 7))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def tuned_copy(model, rank=3):
    """Each matrix moves by a product of this rank, and all that is small at will."""
    tuned = deepcopy(model)
    for name, parameter in tuned.named_parameters():
        if parameter.ndim == 2 or "experts" in name:
            *experts, rows, columns = parameter.shape
            parameter.data += 0.01 * torch.randn(*experts, rows, rank) @ torch.randn(*experts, rank, columns)
        elif name.endswith((".weight", ".bias")):
            parameter.data += 0.05 * torch.randn_like(parameter)
    return tuned


def extracted(tuned, base, folder, rank=3):
    return tlu.extract_adapter(
        save_tiny(tuned, folder / "tuned"), save_tiny(base, folder / "base"), rank=rank
    )


def assert_gives(tuned, adapter, base, folder, *, is_known=True):
    """In `attach`, in PEFT and in `load_model`, before and after a save."""
    expected = reference_logits(tuned, IDS)
    adapter.save(folder / "adapter")
    for version in (adapter, tlu.load_adapter(folder / "adapter")):
        with tlu.attach(base, version):
            assert_close(reference_logits(base, IDS), expected, atol=1e-3, rtol=0)
        if is_known:
            session = tlu.load_model(folder / "base").session(adapter=version, cache_dtype=torch.float32)
            assert_close(session.feed(IDS, all_logits=True), expected, atol=1e-3, rtol=0)
    resized = deepcopy(base)
    resized.resize_token_embeddings(expected.shape[1], mean_resizing=False)
    wrapped = peft.PeftModel.from_pretrained(resized, folder / "adapter")
    assert_close(reference_logits(wrapped, IDS), expected, atol=1e-3, rtol=0)
    assert (reference_logits(base, IDS)[:, :100] - expected[:, :100]).abs().max() > 0.01


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
class TestLogits:
    def test_a_merged_adapter_comes_back(self, llama, trained, tmp_path):
        tuned, original = deepcopy(trained[1]).merge_and_unload(), tlu.load_adapter(trained[0])
        adapter = extracted(tuned, llama, tmp_path, rank=4)
        assert list(adapter) == list(original)
        for path, update in adapter.items():
            assert_close(update.delta(), 1.5 * original[path].b @ original[path].a)
            assert update.kept == pytest.approx(1)
        assert_gives(tuned, adapter, llama, tmp_path)

    @pytest.mark.parametrize(
        "family", ["llama", "gemma3", "phi3", "qwen3_moe", "granitemoe", "qwen3_5", "gemma4_text", "lfm2_moe"]
    )
    def test_a_model_in_which_everything_changed(self, family, tmp_path):
        base = tiny_model(family, num_hidden_layers=4 if family == "gemma4_text" else 3)
        tuned = tuned_copy(base)
        if hasattr(base.model, "language_model"):  # `load_model` runs only the decoder.
            encoders = {k: v for k, v in base.model.state_dict().items() if "language_model" not in k}
            tuned.model.load_state_dict(encoders, strict=False)
        assert_gives(tuned, extracted(tuned, base, tmp_path), base, tmp_path)

    @pytest.mark.parametrize("is_tied", [False, True])
    def test_a_resized_vocabulary_is_kept_whole(self, is_tied, tmp_path):
        base = tiny_model(num_hidden_layers=1, tie_word_embeddings=is_tied)
        tuned = tuned_copy(base)
        tuned.resize_token_embeddings(140, mean_resizing=False)
        adapter = extracted(tuned, base, tmp_path)
        assert adapter["lm_head"].weight.shape == adapter["model.embed_tokens"].weight.shape == (140, 54)
        assert_gives(tuned, adapter, base, tmp_path)

    def test_a_head_that_tuning_untied_and_biases_that_it_added(self, tmp_path):
        base = tiny_model(num_hidden_layers=1, tie_word_embeddings=True, attention_bias=False)
        targets = ["lm_head", "q_proj"]
        oracle = peft_adapter(base, tmp_path / "peft", target_modules=targets)
        save_tiny(base, tmp_path / "base")
        state = peft.get_peft_model_state_dict(oracle, save_embedding_layers=False)
        state["model.layers.0.self_attn.q_proj.lora_B.bias"] = bias = torch.randn(120)
        oracle.model.model.layers[0].self_attn.q_proj.lora_B.default.bias = nn.Parameter(bias)
        tlu.load_model(tmp_path / "base").merged(tlu.load_adapter(state, lora_scaling=1.5)).save(
            tmp_path / "t"
        )
        adapter = tlu.extract_adapter(tmp_path / "t", tmp_path / "base", rank=4)
        assert list(adapter) == ["lm_head", "model.layers.0.self_attn.q_proj"]
        assert_gives(oracle, adapter, base, tmp_path)

    def test_gpt2_under_its_older_names(self, tmp_path):
        config = transformers.GPT2Config(vocab_size=131, n_embd=24, n_layer=1, n_head=2, n_positions=32)
        base = transformers.GPT2LMHeadModel(config).eval()
        tuned = tuned_copy(base)
        for model, name in ((tuned, "tuned"), (base, "base")):
            file = save_tiny(model, tmp_path / name) / "model.safetensors"
            tensors = {key.removeprefix("transformer."): value for key, value in load_file(file).items()}
            save_file(tensors | {"h.0.attn.bias": torch.ones(1, 1, 32, 32).bool()}, file)
        adapter = tlu.extract_adapter(tmp_path / "tuned", tmp_path / "base", rank=3)
        assert adapter["transformer.h.0.attn.c_attn"].shape == (72, 24)
        assert_gives(tuned, adapter, base, tmp_path, is_known=False)

    @pytest.mark.parametrize("from_memory", [False, True])
    def test_an_unknown_family_s_tied_embedding(self, from_memory, tmp_path):
        sizes = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 30}
        base = transformers.BioGptForCausalLM(transformers.BioGptConfig(vocab_size=131, **sizes)).eval()
        tuned = tuned_copy(base)
        if from_memory:
            adapter = tlu.extract_adapter(tuned.state_dict(), base.state_dict(), rank=3)
        else:
            adapter = extracted(tuned, base, tmp_path, rank=3)
        with tlu.attach(base, adapter):
            assert_close(reference_logits(base, IDS), reference_logits(tuned, IDS), atol=1e-4, rtol=0)
        adapter = adapter.filter(exclude="embed_positions")  # PEFT cannot wrap its class.
        tuned.biogpt.embed_positions.load_state_dict(base.biogpt.embed_positions.state_dict())
        assert_gives(tuned, adapter, base, tmp_path, is_known=False)

    def test_stacked_experts_against_separate_ones(self, tmp_path):
        base = tiny_model("qwen3_moe", num_hidden_layers=1)
        oracle = peft_adapter(
            base, tmp_path / "peft", target_modules=[], target_parameters=EXPERTS_AND_ROUTERS
        )
        tuned = oracle.merge_and_unload()
        adapter = tlu.extract_adapter(tuned.state_dict(), save_tiny(base, tmp_path / "base"), rank=4)
        assert_gives(tuned, adapter, base, tmp_path)


@pytest.mark.parametrize(
    ("shape", "decay"), [((40, 30), 0), ((30, 40), 4), ((400, 300), 0), ((400, 300), 4), ((300, 7100), 1)]
)
def test_the_update_is_as_near_as_the_truncated_svd(shape, decay):
    change = torch.randn(shape) * torch.arange(1, shape[1] + 1) ** -float(decay)
    values = torch.linalg.svdvals(change.double())
    update = tlu.extract_adapter({"w.weight": change}, {"w.weight": torch.zeros(shape)}, rank=8)["w"]
    assert (update.a.shape, update.b.shape) == ((8, shape[1]), (shape[0], 8))
    assert float((change - update.delta()).norm()) == pytest.approx(float(values[8:].norm()), rel=2e-3)
    assert update.kept == pytest.approx(float(values[:8].square().sum() / values.square().sum()), rel=0.01)


def test_the_report_names_what_is_whole_and_gives_the_shares():
    base = {"proj.weight": torch.zeros(4, 5), "norm.weight": torch.ones(4), "same.weight": torch.randn(4, 4)}
    tuned = base | {"proj.weight": torch.eye(4, 5), "norm.weight": torch.zeros(4)}
    adapter = tlu.extract_adapter({name: value.bfloat16() for name, value in tuned.items()}, base, rank=1)
    assert list(adapter) == ["norm", "proj"]
    summary = adapter._summary()
    assert summary.facts["replaced"] == "1 (norm)" and "25.0% in proj" in summary.facts["kept"]
    assert summary.rows == [("norm", *[""] * 6, "replaced weight"), ("proj", 5, 4, 1, "1", "1", "25.0%", "")]


def test_a_tied_head_that_only_the_tuned_source_lists_has_not_changed():
    base = {"embed.weight": torch.randn(9, 4), "proj.weight": torch.zeros(4, 4)}
    tuned = base | {"head.weight": base["embed.weight"], "proj.weight": torch.ones(4, 4)}
    assert list(tlu.extract_adapter(tuned, base, rank=1)) == ["proj"]


@pytest.mark.parametrize("tied", [False, True])
def test_modules_in_memory_give_what_their_folders_do(tied, tmp_path):
    base = tiny_model(num_hidden_layers=1, tie_word_embeddings=tied)
    tuned = tuned_copy(base)
    adapter = tlu.extract_adapter(torch.compile(tuned), base, rank=3)
    folders = save_tiny(tuned, tmp_path / "tuned"), save_tiny(base, tmp_path / "base")
    assert adapter.fingerprint == tlu.extract_adapter(*folders, rank=3).fingerprint
    assert adapter.fingerprint == tlu.extract_adapter(tuned, folders[1], rank=3).fingerprint


def test_other_objects_are_refused_by_name():
    with pytest.raises(TypeError, match="base must be a path"):
        tlu.extract_adapter(BASE, None, rank=1)
    with pytest.raises(TypeError, match="tuned is no state dict, as its 'model'"):
        tlu.extract_adapter({"model": BASE, "epoch": 3}, BASE, rank=1)


def test_a_later_write_to_a_source_changes_nothing():
    base, tuned = (nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)) for _ in range(2))
    tuned[1].weight.data += 1
    adapter = tlu.extract_adapter(tuned.state_dict(), base.state_dict(), rank=9)
    x = torch.randn(4)
    expected = tuned(x)
    for parameter in tuned.parameters():
        parameter.data.zero_()
    assert adapter["0"].rank == 4
    assert_close(tlu.merge(base, adapter)(x), expected)


def test_only_a_tokenizer_that_differs_comes_along(llama, tmp_path):
    base = add_tokenizer(save_tiny(llama, tmp_path / "base"))
    tuned = add_tokenizer(save_tiny(tuned_copy(llama), tmp_path / "tuned"))
    assert not tlu.extract_adapter(tuned, base, rank=1, layers=0).tokenizer_files
    (tuned / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    files = tlu.extract_adapter(tuned, base, rank=1, layers=0).tokenizer_files
    assert files["chat_template.jinja"] == b"{{ messages[0].content }}!"


BASE = {"l.0.proj.weight": torch.zeros(3, 4), "l.0.A_log": torch.zeros(3)}


@pytest.mark.parametrize(
    ("tuned", "message"),
    [
        (BASE, "does not differ"),
        ({"other.weight": torch.ones(2)}, "no tensor's name in common"),
        (BASE | {"l.1.proj.weight": torch.ones(3, 4)}, r"only one of them has l\.1"),
        (BASE | {"l.0.proj.weight": torch.ones(5, 4)}, r"proj: is \[5, 4\], and \[3, 4\] in the base"),
        (BASE | {"l.0.A_log": torch.ones(3)}, r"(?s)l\.0\.A_log: is no module's weight.*exclude="),
        (BASE | {"l.0.proj.weight": torch.full((3, 4), torch.nan)}, "proj has NaN"),
        (BASE | {"l.0.proj.weight": torch.ones(3, 4, dtype=torch.int8)}, "checkpoint in floats"),
        (BASE | {"l.0.proj.lora_A.weight": torch.ones(1, 4)}, "an adapter's tensors"),
    ],
)
def test_what_no_adapter_can_hold_is_refused(tuned, message):
    with pytest.raises(tlu.Error, match=message):
        tlu.extract_adapter(tuned, BASE, rank=2)


def test_exclude_leaves_out_what_would_be_refused():
    adapter = tlu.extract_adapter(
        {name: value + 1 for name, value in BASE.items()}, BASE, rank=1, exclude="A_log"
    )
    assert_close(adapter["l.0.proj"].delta(), torch.ones(3, 4))
    assert adapter.filtered_out == ("l.0.A_log",)


def test_folders_that_are_not_two_float_versions_of_a_model_are_refused(llama, trained, tmp_path):
    base, tuned = save_tiny(llama, tmp_path / "base"), save_tiny(tuned_copy(llama), tmp_path / "tuned")
    edit_json(tuned / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 9.0})
    tlu.load_model(base, quantize="int8").save(tmp_path / "small")
    for source, message in (
        (tuned, "configs .* differ"),
        (tmp_path / "small", "quantised"),
        (trained[0], "holds an"),
    ):
        with pytest.raises(tlu.Error, match=message):
            tlu.extract_adapter(source, base, rank=2)
    assert tlu.extract_adapter(tlu.open_tensors(tuned), base, rank=2)["lm_head"].rank == 2
    with pytest.raises(ValueError, match="rank must be at least 1"):
        tlu.extract_adapter(tuned, base, rank=0)
