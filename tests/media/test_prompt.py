"""Vision and audio rows in the place of a prompt's placeholder tokens."""

import pytest
import torch

import torch_lm_utils as tlu
from support.parity import EXACT, assert_close, edit_json
from support.tiny import save_tiny, tiny_model
from support.tokenizers import IMAGE

PLACEHOLDER = 4
ROWS = torch.randn(9, 54, generator=torch.Generator().manual_seed(0))
PROMPT = [1, 20, *[PLACEHOLDER] * 5, 21, *[PLACEHOLDER] * 4, 22]


def vision(rows):
    return tlu.VisionData(rows[None])


def expected_logits(oracle, ids, rows):
    ids = torch.tensor(ids)
    with torch.no_grad():
        embeddings = oracle.get_input_embeddings()(ids)
        embeddings[ids == PLACEHOLDER] = rows
        return oracle(inputs_embeds=embeddings[None]).logits[0]


def assert_holds(session, oracle, rows):
    assert_close(session.fork().feed([9]), expected_logits(oracle, [*session.tokens, 9], rows)[-1])


@pytest.mark.parametrize("token_batch", [1, 4, None])
@pytest.mark.parametrize("kind", ["vision", "audio", "list"])
def test_rows_replace_the_placeholders(model, llama, kind, token_batch):
    padded = tlu.AudioData(torch.cat([ROWS[:5], torch.full((3, 54), torch.nan)])[None], valid_tokens=5)
    media = {
        "vision": tlu.combine_vision([vision(ROWS[:5]), vision(ROWS[5:])]),
        "audio": tlu.combine_audio([padded, tlu.AudioData(ROWS[None, 5:])]),
        "list": [padded, vision(ROWS[5:])],
    }[kind]
    session = model.session(token_batch=token_batch, chunks=2, **EXACT)
    ids = session.generate(PROMPT, media=media, placeholder_id=PLACEHOLDER, max_new_tokens=4).token_ids
    assert ids == expected_logits(llama, PROMPT + ids, ROWS)[-5:-1].argmax(-1).tolist()
    assert_holds(session, llama, ROWS)


def test_rollback_fork_swap_and_save_keep_the_rows(model, llama, tunes, tmp_path):
    session, rows = model.session(**EXACT), ROWS.clone()
    generation = session.generate(PROMPT, media=vision(rows), placeholder_id=PLACEHOLDER, max_new_tokens=3)
    rows.zero_()
    str(generation)
    twin, (adapter, oracle) = session.fork(), tunes[1]
    session.rollback(session.position - 10)
    assert_holds(session, llama, ROWS[:7])
    twin.save(tmp_path / "session")
    for other in (twin, model.restore(tmp_path / "session")):
        other.set_adapter(adapter)
        assert_holds(other, oracle, ROWS)


def test_chat_keeps_earlier_turns_media(own_folder, llama, target):
    edit_json(own_folder / "config.json", image_token_id=PLACEHOLDER)
    session = tlu.load_model(own_folder, **target).session(**EXACT)
    str(session.chat(f"{IMAGE * 5} what", media=vision(ROWS[:5]), max_new_tokens=2))
    str(session.chat("and", system="Now with a system message.", max_new_tokens=2))
    assert_holds(session, llama, ROWS[:5])
    str(session.chat(IMAGE * 4, media=vision(ROWS[5:]), max_new_tokens=2))
    assert_holds(session, llama, ROWS)
    question = session.messages[:-1]
    str(session.chat(question, max_new_tokens=2))
    assert_holds(session, llama, ROWS)
    str(session.chat(question, media=vision(-ROWS), max_new_tokens=2))
    assert_holds(session, llama, -ROWS)


def test_idefics3_names_its_own_placeholder(target, tmp_path):
    reference = tiny_model("idefics3")
    session = tlu.load_model(save_tiny(reference, tmp_path), **target).session(**EXACT)
    table = reference.get_input_embeddings().weight
    embeddings = torch.cat([table[5:6], ROWS, table[6:7]])
    generation = session.generate([5, *[131] * 9, 6], media=vision(ROWS), max_new_tokens=1)
    with torch.no_grad():
        assert generation.token_ids == [reference(inputs_embeds=embeddings[None]).logits[0, -1].argmax()]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"media": vision(ROWS[:8])}, ValueError, "9 placeholder tokens .* 8 rows"),
        ({"media": [vision(ROWS)] * 2}, ValueError, "9 placeholder tokens .* 18 rows"),
        ({}, ValueError, "9 placeholder tokens .* 0 rows"),
        ({"media": vision(ROWS), "placeholder_id": None}, ValueError, "Pass placeholder_id="),
        ({"media": vision(ROWS[:, :50])}, ValueError, r"54.*\[9, 50\]"),
        ({"media": ROWS}, TypeError, "VisionData, AudioData or a list"),
    ],
)
def test_wrong_media_changes_nothing(model, options, error, message):
    session = model.session()
    for start in (session.generate, session.chat):
        with pytest.raises(error, match=message):
            start(IMAGE * 9, **{"placeholder_id": PLACEHOLDER, **options})
    assert session.position == 0


def test_per_layer_embeddings_are_not_dropped_in_silence(model):
    with pytest.raises(tlu.UnsupportedError, match="no use for per_layer_embeddings"):
        model.generate(PROMPT, media=tlu.VisionData(ROWS[None], ROWS[None]), placeholder_id=PLACEHOLDER)


def test_gemma3_images_are_refused(tmp_path):
    model = tlu.load_model(save_tiny(tiny_model("gemma3"), tmp_path))
    with pytest.raises(tlu.UnsupportedError, match="both directions"):
        model.generate([5, *[131] * 9], media=vision(ROWS))
