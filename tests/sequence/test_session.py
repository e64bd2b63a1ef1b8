import copy
import pickle
import random

import pytest
import torch

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.parity import EXACT, assert_close, random_ids, windowed_logits
from support.tiny import reference_logits, save_tiny, tiny_model

IDS = random_ids(40)


def test_feed_takes_lists_tensors_arrays_and_embeddings(model, llama):
    session, expected = model.session(**EXACT), reference_logits(llama, IDS)
    results = [
        session.feed(IDS[:10]),
        session.feed(torch.tensor(IDS[10:20], dtype=torch.int32)),
        session.feed(torch.tensor(IDS[20:30]).numpy()),
        session.feed(llama.model.embed_tokens(torch.tensor(IDS[30:])).double()),
    ]
    assert_close(torch.stack(results), expected[9::10])
    assert (session.position, session.tokens) == (40, IDS[:30] + [-1] * 10)


def test_inputs_and_results_belong_to_the_caller(model, llama):
    session, rows = model.session(**EXACT), model.embed(IDS[:10])
    first = session.feed(rows)
    assert_close(rows, model.embed(IDS[:10]), atol=0)
    rows.zero_()
    session.tokens.clear()
    session.rollback(1)
    session.score(IDS[9:])
    session.rollback(35)
    assert_close(session.feed(IDS[5:]), reference_logits(llama, IDS)[-1])
    assert_close(first, reference_logits(llama, IDS)[9])


@pytest.mark.parametrize("token_batch", [7, None])
def test_score_gives_each_tokens_log_probability(model, llama, token_batch):
    ids, session = random_ids(200), model.session(token_batch=token_batch, **EXACT)
    expected = reference_logits(llama, ids).log_softmax(-1)[range(199), ids[1:]]
    scores = torch.cat([session.score(ids[:1]), session.score(ids[1:20]), session.score(ids[20:])])
    assert scores[0].isnan() and session.tokens == ids
    assert_close(scores[1:], expected)
    assert_close(model.session(**EXACT).score(ids)[1:], expected)


def test_hidden_states_are_the_layers_outputs(model, llama):
    reference, outputs = copy.deepcopy(llama), []
    for layer in reference.model.layers:
        layer.register_forward_hook(lambda module, inputs, output: outputs.append(output[0]))
    reference_logits(reference, IDS)
    expected, session = torch.stack(outputs), model.session(token_batch=7, chunks=2, **EXACT)
    assert_close(session.hidden_states(IDS[:20]), expected[:, :20])
    assert_close(session.hidden_states(IDS[20:], layers=[2, 0]), expected[[2, 0], 20:])
    assert session.tokens == IDS


def test_autocast_changes_no_result_inside_or_after_it(model, tunes):
    for adapter, oracle in tunes:
        expected = reference_logits(oracle, IDS)
        with torch.autocast(model.device.type, torch.bfloat16):
            session = model.session(adapter=adapter, **EXACT)
            inside = session.feed(IDS[:20], all_logits=True)
            merged = model.merged(adapter) if adapter else model
            assert torch.is_autocast_enabled(model.device.type)
        assert_close(inside, expected[:20])
        assert_close(session.feed(IDS[20:], all_logits=True), expected[20:])
        assert_close(merged.session(**EXACT).feed(IDS), expected[-1])


def test_rollback_and_reset(model, llama):
    session = model.session(**EXACT)
    session.feed(IDS[:20] + random_ids(9, seed=1))
    session.rollback(9)
    assert_close(session.feed(IDS[20:], all_logits=True), reference_logits(llama, IDS)[20:])
    session.reset()
    assert_close(session.feed(IDS[::-1]), reference_logits(llama, IDS[::-1])[-1])


@pytest.mark.parametrize("fork", [tlu.Session.fork, copy.copy, copy.deepcopy])
def test_forks_are_independent(model, llama, fork):
    session = model.session(**EXACT)
    session.feed(IDS[:20])
    twin = fork(session)
    twin.rollback(5)
    assert_close(twin.feed(IDS[:9]), reference_logits(llama, IDS[:15] + IDS[:9])[-1])
    assert_close(session.feed(IDS[20:]), reference_logits(llama, IDS)[-1])


def test_a_model_is_its_own_copy_and_pickling_says_what_to_do(model):
    assert copy.deepcopy({"model": model})["model"] is copy.copy(model) is model
    for holder in (model, model.session(), model.chunk(range(1), token_batch=1, cache_length=4)):
        with pytest.raises(TypeError, match=r"cannot be pickled.*load_model"):
            pickle.dumps(holder)


@pytest.mark.parametrize("window", [1, 16])
def test_slide_goes_past_the_models_length_and_rolls_back_to_any_depth(model, llama, window):
    ids, session = (
        random_ids(500),
        model.session(max_length=window, slide=True, keep_first=0, token_batch=33, **EXACT),
    )
    expected = windowed_logits(llama, ids, window)
    assert_close(session.feed(ids, all_logits=True), expected)
    assert session._sequence.cursor.state.caches[0].start > 0
    for position in (499, 300, 20, 0):
        session.rollback(session.position - position)
        assert_close(session.feed([ids[position]]), expected[position])


def test_rollback_is_exact_across_a_familys_own_window(target, tmp_path):
    reference = tiny_model("mistral", max_position_embeddings=600)
    session = tlu.load_model(save_tiny(reference, tmp_path), **target).session(token_batch=64, **EXACT)
    session.feed(IDS[:12] + random_ids(500, seed=1))
    session.rollback(500)
    assert_close(session.feed(IDS[12:]), reference_logits(reference, IDS)[-1])


def test_slide_stops_where_rope_would_change(target, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 500.0}
    reference = tiny_model(rope_parameters=rope, max_position_embeddings=32)
    session = tlu.load_model(save_tiny(reference, tmp_path), **target).session(max_length=8, slide=True)
    with pytest.raises(tlu.ContextOverflowError, match="dynamic rope changes"):
        session.feed(IDS[:33])


def test_swap_equals_a_fresh_session_with_that_adapter(model, tunes):
    session = model.session(**EXACT)
    session.feed(IDS[:8])
    for index, (adapter, oracle) in enumerate(tunes[::-1], start=1):
        session.set_adapter(adapter)
        assert session.adapter is adapter
        logits = session.feed(IDS[8 * index : 8 * index + 8])
        assert_close(logits, reference_logits(oracle, session.tokens)[-1])


def logits_across(oracles, parts):
    """transformers' last logits when each part is fed to its own model, all sharing one cache."""
    cache = None
    with torch.no_grad():
        for oracle, part in zip(oracles, parts, strict=True):
            output = oracle(input_ids=torch.tensor([part]), cache=cache, use_cache=True)
            cache = output.past_key_values
    return output.logits[0, -1]


def test_keep_cache_keeps_the_old_adapters_keys_and_values(model, tunes):
    adapters, oracles = zip(*tunes[:3], strict=True)
    parts, session = [IDS[:10], IDS[10:25], IDS[25:]], model.session(**EXACT)
    for adapter, part in zip(adapters, parts, strict=True):
        session.set_adapter(adapter, keep_cache=True)
        logits = session.feed(part)
    assert_close(logits, logits_across(oracles, parts))
    session.rollback(35)
    assert_close(session.feed(IDS[5:]), logits_across(oracles[::2], [IDS[:5], IDS[5:]]))
    session.set_adapter(adapters[2])
    assert_close(session.feed([7]), reference_logits(oracles[2], [*IDS, 7])[-1])


def test_keep_cache_survives_a_replay(model, tunes):
    ids, (adapter, _) = random_ids(500), tunes[1]
    session = model.session(max_length=16, slide=True, token_batch=9, **EXACT)
    session.feed(ids[:20])
    session.set_adapter(adapter, keep_cache=True)
    first = session.feed(ids[20:], all_logits=True)[0]
    session.rollback(480)
    assert_close(session.feed([ids[20]]), first)


def test_kept_cache_is_saved_but_never_recomputed_with_the_wrong_adapter(model, llama, tunes, tmp_path):
    adapter, oracle = tunes[1]
    session = model.session(**EXACT)
    session.feed(IDS[:20])
    session.set_adapter(adapter, keep_cache=True)
    session.save(tmp_path / "kept")
    restored = model.restore(tmp_path / "kept", adapter=adapter)
    with pytest.raises(tlu.AdapterError, match="fed under an earlier adapter"):
        restored.score(IDS[20:])
    assert_close(restored.feed(IDS[20:]), logits_across([llama, oracle], [IDS[:20], IDS[20:]]))


def test_adapter_with_a_larger_vocabulary(model, llama, tmp_path):
    oracle = peft_adapter(llama, tmp_path, vocab_size=290)
    session = model.session(adapter=tlu.load_adapter(tmp_path), **EXACT)
    assert_close(session.feed([5, 285, 9]), reference_logits(oracle, [5, 285, 9])[-1])
    with pytest.raises(tlu.AdapterError, match="only its present adapter has"):
        session.set_adapter(None)
    with pytest.raises(ValueError, match="vocabularies of different sizes"):
        model.feed_batch([session, model.session()], [[5], [5]])


def test_adapter_that_does_not_fit_leaves_the_session_as_it_was(model, tunes, tmp_path):
    adapter, oracle = tunes[1]
    peft_adapter(tiny_model(num_hidden_layers=4), tmp_path)
    session = model.session(adapter=adapter, **EXACT)
    session.feed(IDS[:20])
    with pytest.raises(tlu.AdapterError, match=r"layers\.3"):
        session.set_adapter(tlu.load_adapter(tmp_path))
    assert session.adapter is adapter
    assert_close(session.feed(IDS[20:]), reference_logits(oracle, IDS)[-1])


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda s: s.feed(IDS[:21]), tlu.ContextOverflowError, "21 more tokens at position 20 .* of 40"),
        (lambda s: s.score(IDS), tlu.ContextOverflowError, "max_length of 40"),
        (lambda s: s.hidden_states(IDS), tlu.ContextOverflowError, "max_length of 40"),
        (lambda s: s.generate(IDS), tlu.ContextOverflowError, "max_length of 40"),
        (lambda s: s.chat("x" * 40), tlu.ContextOverflowError, "max_length of 40"),
        (lambda s: s.feed([5, 280]), ValueError, "Token id 280 at index 1 is out of range"),
        (lambda s: s.feed([-1]), ValueError, "Token id -1 .* out of range"),
        (lambda s: s.score([2**70]), ValueError, "out of range"),
        (lambda s: s.generate([280]), ValueError, "out of range"),
        (lambda s: s.feed([]), ValueError, "empty"),
        (lambda s: s.feed(torch.tensor([])), ValueError, "empty"),
        (lambda s: s.feed(torch.zeros(0, 54)), ValueError, "1-D"),
        (lambda s: s.feed("text"), TypeError, "not text"),
        (lambda s: s.feed(5), TypeError, "list or a 1-D tensor"),
        (lambda s: s.feed(torch.tensor([True, False])), TypeError, "not a bool tensor"),
        (lambda s: s.generate([{"role": "user", "content": "Hi"}]), TypeError, "Use chat"),
        (lambda s: s.chat("Hi", template_kwargs={"continue_final_message": True}), TypeError, "transformers"),
        (lambda s: s.feed([1.5]), TypeError, "integers"),
        (lambda s: s.feed(torch.tensor([[1], [2]])), ValueError, "1-D"),
        (lambda s: s.feed(torch.tensor(5)), TypeError, "even for one token"),
        (lambda s: s.feed(torch.zeros(3, 53)), ValueError, r"\[tokens, 54\]"),
        (lambda s: s.score(torch.zeros(3, 54)), ValueError, "1-D"),
        (lambda s: s.hidden_states([5], layers=[3]), ValueError, "layer must be at most 2"),
        (lambda s: s.rollback(21), ValueError, "holds only 20"),
        (lambda s: s.rollback(-1), ValueError, "at least 0"),
        (lambda s: s.rollback(1.0), TypeError, "integer"),
        (lambda s: s.set_adapter("my-adapter"), TypeError, "load_adapter"),
    ],
)
def test_misuse_is_named_and_changes_nothing(model, llama, misuse, error, message):
    session = model.session(max_length=40, **EXACT)
    session.feed(IDS[:20])
    with pytest.raises(error, match=message):
        misuse(session)
    assert (session.tokens, session.messages) == (IDS[:20], [])
    assert_close(session.feed(IDS[20:]), reference_logits(llama, IDS)[-1])


def test_overflow_names_the_models_length(model):
    with pytest.raises(tlu.ContextOverflowError, match="model's maximum length of 256"):
        model.session().feed([5] * 257)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chunks": 0}, "chunks must be at least 1"),
        ({"chunks": 4}, "chunks must be at most 3"),
        ({"token_batch": 0}, "token_batch must be at least 1"),
        ({"max_length": 0}, "max_length must be at least 1"),
        ({"max_length": 257}, "past the model's maximum length of 256"),
        ({"cache_dtype": torch.uint8}, "cache_dtype must be one of"),
    ],
)
def test_bad_settings(folder, options, message):
    with pytest.raises(ValueError, match=message):
        tlu.load_model(folder).session(**options)


@pytest.mark.parametrize("seed", range(12))
def test_random_histories_match_one_pass(model, tunes, seed, tmp_path):
    rng = random.Random(seed)
    window = rng.choice([5, 130]) if seed % 2 else 256
    options = {"token_batch": rng.choice([5, 16, 128]), "chunks": rng.randint(1, 3), "max_length": window}
    # Each branch is a session, its adapter's index, and what it should hold: ids and embeddings.
    branches = [(model.session(slide=window < 256, keep_first=0, **options, **EXACT), 0, [])]
    for _ in range(40):
        session, tune, log = branches.pop(rng.randrange(len(branches)))
        action = rng.choice(["feed", "feed", "feed", "rows", "swap", "rollback", "fork", "save"])
        count = min(rng.choice([1, 1, 3, 20, 90]), 256 - len(log))
        if action == "swap":
            tune = rng.randrange(len(tunes))
            session.set_adapter(tunes[tune][0])
        elif action == "fork":
            branches = [*branches[-1:], (session.fork(), tune, log)]
        elif action == "save":
            session.save(tmp_path / "session")
            session = model.restore(tmp_path / "session", adapter=tunes[tune][0])
        elif action == "rollback" or not count:
            count = rng.randint(0, rng.choice([min(3, len(log)), len(log)]))
            session.rollback(count)
            log = log[: len(log) - count]
        else:
            rows = torch.randn(count, 54, generator=torch.Generator().manual_seed(len(log)))
            new = rows if action == "rows" else random_ids(count, rng.random())
            logits, log = session.feed(new, all_logits=True), [*log, *new]
            with torch.no_grad():
                table = tunes[tune][1].get_input_embeddings()(torch.arange(280))
            inputs = torch.stack([item if torch.is_tensor(item) else table[item] for item in log])
            assert_close(logits, windowed_logits(tunes[tune][1], inputs, window)[-count:])
        assert session.tokens == [-1 if torch.is_tensor(item) else item for item in log]
        branches.append((session, tune, log))
