"""`Session.hook` against transformers' forward hooks."""

from contextlib import contextmanager

import pytest
import torch

import torch_lm_utils as tlu
from support.parity import EXACT, assert_close, random_ids, reference_greedy
from support.tiny import reference_logits, save_tiny, tiny_model

IDS = random_ids(40)
VECTOR = torch.randn(54, generator=torch.Generator().manual_seed(0))


def steer(hidden, positions):
    return hidden + VECTOR.to(hidden) * (positions[:, None] >= 5)


@contextmanager
def steered(oracle, layer):
    """transformers' model with `steer` on a layer."""

    def hook(module, arguments, options, output):
        return steer(output[0], options["position_ids"][0])[None]

    layers = next(module for name, module in oracle.named_modules() if name.endswith("layers"))
    with layers[layer].register_forward_hook(hook, with_kwargs=True):
        yield oracle


def steered_logits(oracle, layer, ids):
    with steered(oracle, layer):
        return reference_logits(oracle, ids)


@pytest.mark.parametrize("layer", [0, 1, -1])
def test_steering_equals_transformers_as_if_it_had_always_been_there(model, tunes, layer):
    adapter, oracle = tunes[3]
    expected, session = (
        steered_logits(oracle, layer, IDS),
        model.session(adapter=adapter, token_batch=7, **EXACT),
    )
    session.feed(IDS[:20])
    with session.hook(layer, steer):
        assert_close(session.feed(IDS[20:30]), expected[29])
        assert_close(session.feed(IDS[30:31]), expected[30])
        assert_close(session.feed(IDS[31:38], all_logits=True), expected[31:38])
    assert_close(session.feed(IDS[38:]), reference_logits(oracle, IDS)[-1])


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text", "gemma4_text", "lfm2_moe"])
def test_steering_with_other_kinds_of_layer(family, target, tmp_path):
    oracle = tiny_model(family)
    session = tlu.load_model(save_tiny(oracle, tmp_path), **target).session(chunks=2, **EXACT)
    session.feed(IDS[:30])
    session.hook(2, steer)
    logits = torch.stack([session.feed([token]) for token in IDS[30:]])
    assert_close(logits, steered_logits(oracle, 2, IDS)[30:])


def test_a_generation_is_steered_and_its_hook_sees_no_guesses(model, llama):
    prompt, session, seen = IDS[:6] * 3, model.session(**EXACT), []
    session.hook(1, steer)
    session.hook(1, lambda hidden, positions: seen.extend(positions.tolist()))
    with steered(llama, 1):
        expected = reference_greedy(llama, prompt, 12)
    assert session.generate(prompt, temperature=0, max_new_tokens=12).token_ids == expected
    assert expected != reference_greedy(llama, prompt, 12)
    assert seen == list(range(len(prompt) + 11))


def test_a_reply_that_is_read_after_its_hook_has_gone_is_still_steered(model, llama):
    session = model.session(**EXACT)
    with session.hook(1, steer):
        reply = session.generate(IDS, max_new_tokens=6)
    with steered(llama, 1):
        assert reply.token_ids == reference_greedy(llama, IDS, 6)


def test_a_hook_may_edit_in_place_keep_its_input_or_need_gradients(model, llama):
    session, kept, scale = model.session(**EXACT), [], torch.ones(1, requires_grad=True)

    def edit(hidden, positions):
        hidden[5:] += VECTOR.to(hidden)

    session.hook(1, edit)
    session.hook(1, lambda hidden, positions: hidden * scale.to(hidden))
    session.hook(1, lambda hidden, positions: kept.append(hidden))
    states = session.hidden_states(IDS)
    with steered(llama, 1), torch.no_grad():
        expected = llama(torch.tensor([IDS]), output_hidden_states=True).logits[0]
    assert_close(model.head(states[-1]), expected)
    assert kept[0].equal(states[1]) and not states.requires_grad


def test_only_its_own_rows_of_a_batch_are_changed(model, llama):
    sessions = [model.session(**EXACT) for _ in range(3)]
    sessions[1].hook(-1, steer)
    sessions[2].hook(0, steer)
    expected = [
        reference_logits(llama, IDS)[8],
        steered_logits(llama, -1, IDS)[6],
        steered_logits(llama, 0, IDS)[9],
    ]
    assert_close(model.feed_batch(sessions, [IDS[:9], IDS[:7], IDS[:10]]), torch.stack(expected))


def test_a_fork_keeps_the_hooks_that_its_parent_had(model, llama):
    session = model.session(**EXACT)
    with session.hook(1, steer) as handle:
        session.feed(IDS[:20])
        twin = session.fork()
    handle.remove()
    assert_close(twin.feed(IDS[20:]), steered_logits(llama, 1, IDS)[-1])
    assert_close(session.feed(IDS[20:]), reference_logits(llama, IDS)[-1])


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (lambda session, hidden: 1 / 0, ZeroDivisionError, None),
        (lambda session, hidden: hidden[0], ValueError, r"given \[3, 54\], but returned \[54\]"),
        (lambda session, hidden: hidden.long(), TypeError, "float tensor or None, not torch.int64"),
        (lambda session, hidden: (hidden,), TypeError, "not tuple"),
        (lambda session, hidden: session.feed([5]), RuntimeError, "cannot use a session whose step"),
    ],
)
def test_an_error_in_a_hook_leaves_the_session_as_it_was(model, llama, fault, error, message):
    session, faults = model.session(**EXACT), []
    session.hook(1, steer)
    session.hook(2, lambda hidden, positions: faults[0](session, hidden) if faults else None)
    session.feed(IDS[:20])
    faults.append(fault)
    for call in (session.feed, lambda ids: session.generate(ids).text):
        with pytest.raises(error, match=message):
            call([7, 8, 9])
        assert session.tokens == IDS[:20]
    faults.clear()
    assert_close(session.feed(IDS[20:]), steered_logits(llama, 1, IDS)[-1])


def test_a_hook_that_runs_out_of_values_does_not_end_the_text_in_silence(model):
    session, scales = model.session(), iter([1, 2])
    session.hook(1, lambda hidden, positions: hidden * next(scales))
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(session.generate(IDS, max_new_tokens=5, ignore_eos=True))


def test_save_refuses_only_a_cache_that_a_hook_has_changed(model, llama, tmp_path):
    session, path = model.session(**EXACT), tmp_path / "session"
    session.feed(IDS[:20])
    session.hook(0, lambda hidden, positions: None)
    with session.hook(1, steer), pytest.raises(tlu.UnsupportedError, match="hook has changed"):
        session.save(path)
    assert not path.exists()
    session.save(path)
    assert_close(model.restore(path).feed(IDS[20:]), reference_logits(llama, IDS)[-1])


def test_removing_a_hook_that_only_looked_computes_nothing_again(model):
    session, seen = model.session(), []
    session.hook(0, lambda hidden, positions: seen.extend(positions.tolist()))
    with session.hook(1, lambda hidden, positions: hidden):
        session.feed(IDS[:20])
    session.feed(IDS[20:])
    assert seen == list(range(40))


def test_a_wrong_hook_is_refused(model):
    session = model.session()
    with pytest.raises(ValueError, match="at most 2"):
        session.hook(3, steer)
    with pytest.raises(TypeError, match="not Tensor"):
        session.hook(0, VECTOR)
