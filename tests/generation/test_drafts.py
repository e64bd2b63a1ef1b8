"""A draft changes the speed and nothing else. The oracle is the same generation with `draft=False`."""

import itertools
import random
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.interrupts import interrupted
from support.parity import EXACT, random_ids, reference_greedy, scripted
from support.steps import step_sizes
from support.tiny import save_tiny, tiny_model
from support.tokenizers import add_sentencepiece_tokenizer, add_tokenizer
from torch_lm_utils.decoder.backends.base import Backend
from torch_lm_utils.decoder.kv_cache import CacheOverflowError
from torch_lm_utils.generation.drafts import draft as draft_module
from torch_lm_utils.generation.drafts import model as model_module

IDS = random_ids(40)
# Windows, experts, a delta rule, convolutions, and borrowed caches with per-layer inputs.
FAMILIES = ["llama", "gemma3_text", "granitemoe", "qwen3_5_text", "lfm3", "gemma4_text"]


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Counts steps and their time: 1 and `slope` for each further token, or `draft` for an int4 one."""
    clock, step = SimpleNamespace(now=0.0, slope=0.15, draft=0.25, steps=[], draft_steps=[]), Backend.step

    def timed(self, segments, *arguments):
        tokens = sum(segment.tokens for segment in segments)
        is_draft = "int4" in segments[0].weights.formats()
        (clock.draft_steps if is_draft else clock.steps).append(tokens)
        clock.now += clock.draft if is_draft else 1 + clock.slope * (tokens - 1)
        return step(self, segments, *arguments)

    monkeypatch.setattr(Backend, "step", timed)
    return clock


@pytest.fixture(autouse=True)
def cheap_guesses(request, monkeypatch):
    """So that there are many. A test of what pays has the real costs."""
    if "pays" not in request.node.name:
        for name in ("_TOKEN_COST", "_EXPERTS_TOKEN_COST"):
            monkeypatch.setattr(draft_module, name, 0.05)
        monkeypatch.setattr(model_module, "_bytes_per_token", lambda w: 1 if "int4" in w.formats() else 20)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(family, seed=0, vocab_size=280, length=1024):
        oracle = tiny_model(family, seed=seed, vocab_size=vocab_size, max_position_embeddings=length)
        return add_tokenizer(save_tiny(oracle, tmp_path_factory.mktemp(family)))

    return save


@pytest.fixture
def model(folder):
    return tlu.load_model(folder, backend="native")


@pytest.fixture
def small(folder):
    return tlu.load_model(folder, quantize="int4")


def edited(ids, seed=0):
    """A copy with about one token in eight changed, so that lookup is right for a while and then wrong."""
    rng = random.Random(seed)
    return [rng.randrange(5, 131) if rng.random() < 1 / 8 else token for token in ids]


def watched(process=lambda ids, logits: logits):
    """A processor, and the list of all that it is called with."""
    calls = []

    def watch(ids, logits):
        calls.append((ids.tolist(), logits.numpy().tobytes()))
        return process(ids, logits)

    return watch, calls


def without_eos(ids, logits):
    return logits.index_fill(0, torch.tensor([2]), -torch.inf)


def outcome(session, draft, process=without_eos, prompt=IDS, **options):
    """All that can be seen of a generation, to the bit, and then its stats."""
    watch, calls = watched(process)
    generation = session.generate(prompt, draft=draft, logits_processor=watch, **options)
    pieces = [(piece, session.tokens) for piece in generation]
    after = session.feed(random_ids(30, 1)).numpy().tobytes()
    return (pieces, generation.token_ids, generation.stop_reason, calls, after), generation.stats


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_lookup_leaves_every_logit_the_same_to_the_bit(saved, family, quantize, clock):
    model, script = tlu.load_model(saved(family), quantize=quantize), edited(IDS * 8)
    plain, plain_stats = outcome(model.session(), False, scripted(script), max_new_tokens=len(script))
    clock.steps.clear()
    drafted, stats = outcome(model.session(), "lookup", scripted(script), max_new_tokens=len(script))
    assert drafted == plain and drafted[1] == script
    assert plain_stats.guesses == 0 and 100 < stats.kept_guesses < stats.guesses
    assert stats.decode_steps == plain_stats.decode_steps and "guesses kept" in str(stats)
    # Between the prompt and the last feed, a wrong guess costs no step, and no long one.
    assert len(clock.steps) <= len(script) - stats.kept_guesses + 2
    assert max(clock.steps[1:-1]) <= model._engine.backend.exact_tokens


@pytest.mark.parametrize("family", FAMILIES)
def test_a_draft_model_leaves_every_logit_the_same_to_the_bit(saved, family, clock):
    model, small = tlu.load_model(saved(family)), tlu.load_model(saved(family), quantize="int4")
    options = {"max_new_tokens": 150, "repetition_penalty": 1.5}
    drafted, stats = outcome(model.session(), small, **options)
    assert drafted == outcome(model.session(), False, **options)[0]
    assert 10 < stats.kept_guesses < stats.guesses
    assert sum(clock.draft_steps) < 4 * 150  # A recurrent draft does not replay after each wrong guess.


@pytest.mark.parametrize(
    "settings", [{"max_length": 24, "slide": True}, {"token_batch": 1, "chunks": 3}, EXACT], ids=str
)
@pytest.mark.parametrize("sampling", [{"top_p": 0.8}, {"top_k": 0, "min_p": 0.1}], ids=str)
def test_a_seed_gives_the_same_text_in_any_session(model, small, settings, sampling):
    options = {"temperature": 0.5, "seed": 3, "max_new_tokens": 100, **sampling}
    drafted, stats = outcome(model.session(**settings), small, **options)
    assert drafted == outcome(model.session(**settings), False, **options)[0]
    assert stats.kept_guesses > 10


def test_drafted_greedy_text_is_transformers_and_peft(model, small, tunes):
    for adapter, oracle in tunes:
        generation = model.session(adapter=adapter, **EXACT).generate(IDS, draft=small, max_new_tokens=30)
        assert generation.token_ids == reference_greedy(oracle, IDS, 30) and generation.stats.guesses


def test_adapters_keep_their_bits_where_torch_computes_a_part(model, llama, tunes, tmp_path):
    tokens = {"embed_tokens": list({*IDS[:9]}), "lm_head": list({*IDS[5:30]})}
    peft_adapter(llama, tmp_path, target_modules=["v_proj"], trainable_token_indices=tokens)
    for adapter in [tlu.load_adapter(tmp_path), *(adapter for adapter, _ in tunes[1:])]:
        run = partial(outcome, process=scripted(edited(IDS)), max_new_tokens=40)
        drafted, stats = run(model.session(adapter=adapter), "lookup")
        assert drafted == run(model.session(adapter=adapter), False)[0] and stats.kept_guesses > 10


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_every_end_inside_a_run_of_guesses_leaves_the_same_session(saved, family):
    model = tlu.load_model(saved(family))
    text = "in the sea, café 😀 the end of it, and so on to z. " * 3
    ids = model.tokenizer.encode(text, add_special_tokens=False)

    def run(draft, script, session_options=(), **options):
        return outcome(model.session(**dict(session_options)), draft, scripted(script), text, **options)

    cases = [partial(run, script=ids, max_new_tokens=count) for count in range(20, 29)]
    cases += [partial(run, script=[*ids[:count], 2]) for count in range(20, 29)]
    cases += [partial(run, script=ids, stop=stop) for stop in ("he end o", "😀", "so o", "z. in the s")]
    for case in cases:
        drafted, stats = case("lookup")
        assert drafted == case(False)[0] and stats.kept_guesses


def test_guesses_stop_at_the_end_of_the_context(model):
    for room in range(9, 18):
        session = model.session(max_length=len(IDS) + room)
        generation = session.generate(IDS, logits_processor=scripted(IDS))
        assert (generation.token_ids, generation.stop_reason) == (IDS[:room], "context")
        assert generation.stats.kept_guesses


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_an_abandoned_generation_leaves_the_same_session_fork_and_file(saved, family, tmp_path):
    model = tlu.load_model(saved(family))

    def left(draft, pieces):
        session = model.session()
        generation = session.generate(IDS, draft=draft, logits_processor=scripted(IDS), max_new_tokens=40)
        read = list(itertools.islice(generation, pieces))
        twin = session.fork()
        session.save(tmp_path / "session")
        others = (twin, model.restore(tmp_path / "session"))
        seen = [(each.tokens, each.feed(IDS).tolist()) for each in others]
        return read, seen, generation.text, session.feed(IDS).tolist()

    for pieces in range(6, 15):
        assert left("lookup", pieces) == left(False, pieces)


def test_a_rollback_into_an_earlier_turn_replays_from_the_same_snapshot(saved):
    model, script = tlu.load_model(saved("qwen3_5_text")), edited(IDS * 3)

    def run(draft):
        session = model.session()
        _, stats = outcome(session, draft, scripted(script), IDS[:37], max_new_tokens=len(script))
        logits = []
        for position in (140, 129, 100, 65):
            session.rollback(session.position - position)
            logits.append(session.feed(IDS[:12]).tolist())
        return logits, stats

    drafted, stats = run("lookup")
    assert drafted == run(False)[0] and stats.kept_guesses > 30


@pytest.mark.parametrize("family", ["llama", "lfm3"])
def test_an_interrupt_anywhere_changes_nothing_of_the_text(saved, family):
    model, small = tlu.load_model(saved(family)), tlu.load_model(saved(family), quantize="int4")

    def start(draft):
        session = model.session()
        return session, session.generate(IDS[:5], draft=draft, temperature=0.3, seed=1, max_new_tokens=9)

    whole, expected = start(False)
    assert len(expected.token_ids) == 9
    for point in itertools.count(0, 13):
        session, generation = start(small)
        if not interrupted(partial(str, generation), point):
            break
        assert session.tokens == whole.tokens[: session.position]
        assert (generation.token_ids, session.tokens) == (expected.token_ids, whole.tokens)
    assert point > 500 and generation.stats.kept_guesses


def test_a_processor_may_spoil_its_logits_and_use_its_session(model):
    def run(draft):
        session, say = model.session(), scripted(IDS)

        def process(ids, logits):
            logits.zero_()
            if len(ids) % 5 == 0:
                session.score([9, 8])
                session.rollback(2)
            return say(ids, logits)

        return outcome(session, draft, process, max_new_tokens=40)

    drafted, stats = run("lookup")
    assert drafted == run(False)[0] and stats.kept_guesses > 10


def test_fed_embeddings_are_never_guessed(model, small):
    def run(draft):
        session = model.session()
        session.feed(IDS[:9])
        session.feed(model.embed(IDS[9:12]))
        return outcome(session, draft, scripted(IDS), [7], max_new_tokens=20)[0]

    assert run("lookup") == run(small) == run(False)


def test_a_guess_that_overflows_the_cache_is_only_a_wrong_guess(model, monkeypatch):
    run = type(model._engine.backend)._run

    def overflowing(self, segments, inputs, layers, wanted):
        if segments[0].state.position and IDS[20] in inputs:
            raise CacheOverflowError
        return run(self, segments, inputs, layers, wanted)

    monkeypatch.setattr(type(model._engine.backend), "_run", overflowing)
    script = [4 if token == IDS[20] else token for token in IDS]
    assert model.generate(IDS, logits_processor=scripted(script), max_new_tokens=40).token_ids == script


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_small_batch_guesses_and_keeps_level(saved, family, clock):
    model, prompts = tlu.load_model(saved(family)), [IDS, random_ids(40, 1)]

    def run(draft):
        scripts, sessions = (
            {ids[0]: scripted(edited(ids * 2, ids[0])) for ids in prompts},
            [model.session(), model.session()],
        )
        watch, calls = watched(lambda ids, logits: scripts[int(ids[0])](ids, logits))
        first, second = model.generate_batch(
            sessions, prompts, draft=draft, logits_processor=watch, max_new_tokens=80
        )
        return ([(piece, sessions[1].tokens) for piece in first], second.text, sorted(calls)), second.stats

    drafted, stats = run("lookup")
    assert stats.kept_guesses > 10 and max(clock.steps[2:]) <= model._engine.backend.exact_tokens
    assert drafted == run(False)[0]


def test_a_full_batch_makes_no_guesses(model, small):
    for draft in ("lookup", small):
        sessions, options = (
            [model.session() for _ in range(5)],
            {"logits_processor": scripted(IDS), "draft": draft},
        )
        batch = model.generate_batch(sessions, [IDS] * 5, max_new_tokens=20, **options)
        assert [(each.token_ids, each.stats.guesses) for each in batch] == [(IDS[:20], 0)] * 5


def test_the_torch_backend_makes_no_guesses_and_refuses_a_draft_model(folder, small):
    model = tlu.load_model(folder, backend="torch")
    with step_sizes() as sizes:
        assert model.generate(IDS, logits_processor=scripted(IDS), max_new_tokens=20).token_ids == IDS[:20]
    assert sizes == [40, *[1] * 19]
    with pytest.raises(tlu.UnsupportedError, match="needs the native backend"):
        model.generate(IDS, draft=small)


def test_lookup_backs_off_from_a_text_that_misleads_it_until_it_pays(model, clock):
    noise = random.Random(0).choices(range(5, 15), k=150)
    generation = model.generate(IDS, logits_processor=scripted(noise + IDS), max_new_tokens=190)
    for _ in itertools.takewhile(lambda _: generation.stats.new_tokens < 150, generation):
        pass
    halfway = clock.now
    assert halfway - (1 + 0.15 * 39) < 149 * 1.05
    assert generation.token_ids == noise + IDS and clock.now - halfway < 40 / 1.8


def test_a_draft_model_that_never_pays_is_soon_left_alone(saved, clock):
    model, small = tlu.load_model(saved("llama")), tlu.load_model(saved("llama", 1), quantize="int4")
    options = {"repetition_penalty": 1.5, "logits_processor": without_eos}
    assert len(model.generate(IDS, draft=small, max_new_tokens=300, **options).token_ids) == 300
    assert clock.now < 300 * 1.1


def test_a_draft_model_pays_only_if_it_is_smaller(model, folder, clock):
    generation = model.generate(IDS, draft=tlu.load_model(folder), max_new_tokens=30, ignore_eos=True)
    assert len(generation.token_ids) == 30 and len(clock.steps) == 30 - generation.stats.kept_guesses


def test_a_session_feeds_its_draft_model_only_what_is_new_and_a_fork_has_its_own(model, small, clock):
    session = model.session()
    str(session.generate(random_ids(150), draft=small, max_new_tokens=9))
    twin = session.fork()
    for each, least, most in [(session, 20, 100), (twin, 170, 256)]:
        clock.draft_steps.clear()
        str(each.generate(IDS[:20], draft=small, max_new_tokens=9))
        assert least <= sum(clock.draft_steps) <= most


@pytest.mark.parametrize(
    ("sizes", "backend"), [((300, 280), "native"), ((280, 300), "native"), ((280, 280), "torch")], ids=str
)
def test_a_draft_model_may_have_other_padding_another_family_and_a_shorter_context(saved, sizes, backend):
    model = tlu.load_model(saved("llama", 0, sizes[0]))
    small = tlu.load_model(saved("lfm2", 0, sizes[1], 32), quantize="int4", backend=backend)
    options = {"prompt": [sizes[0] - 1, *IDS], "max_new_tokens": 40, "repetition_penalty": 1.2}
    drafted, stats = outcome(model.session(), small, **options)
    assert drafted == outcome(model.session(), False, **options)[0] and stats.guesses


def test_a_draft_model_that_fails_warns_and_the_text_goes_on(model, tmp_path):
    broken = tiny_model(vocab_size=280)
    broken.model.norm.weight.data[7] = torch.nan
    small = tlu.load_model(save_tiny(broken, tmp_path), quantize="int4")
    with pytest.warns(UserWarning, match="draft model failed.*not finite"):
        drafted, _ = outcome(model.session(), small, max_new_tokens=20)
    assert drafted == outcome(model.session(), False, max_new_tokens=20)[0]


def test_a_wrong_draft_is_refused_by_name(model, own_folder, tmp_path):
    add_sentencepiece_tokenizer(own_folder)
    for folder in (own_folder, save_tiny(tiny_model(), tmp_path / "other")):
        with pytest.raises(tlu.UnsupportedError, match="draft's vocabulary"):
            model.generate(IDS, draft=tlu.load_model(folder))
    for wrong, error in [
        ("owner/name", ValueError),
        (True, TypeError),
        (0, TypeError),
        (model.session(), TypeError),
    ]:
        with pytest.raises(error, match='draft must be "lookup", False or a Model'):
            model.chat("hi", draft=wrong)
