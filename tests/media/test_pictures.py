"""Pictures in chat messages, against transformers' processor and whole model."""

import shutil
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from PIL import ExifTags, Image, ImageDraw

import torch_lm_utils as tlu
from support.hub import serving_hub
from support.parity import EXACT, assert_close, reference_greedy
from support.pictures import TEMPLATE, asking, noise, save_tiny_vlm
from support.tokenizers import add_tokenizer

WIDE, TALL = noise(30, 11), noise(20, 24, seed=1)
ROWS = tlu.VisionData(torch.randn(1, 4, 54, generator=torch.Generator().manual_seed(0)))
GREEDY = {"temperature": 0, "max_new_tokens": 4}


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vlm")
    oracle = save_tiny_vlm(folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    return SimpleNamespace(folder=folder, oracle=oracle, processor=processor, model=tlu.load_model(folder))


def processed(processor, messages, pictures, **options):
    text = processor.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return processor(text=text, images=[pictures], return_tensors="pt", **options)


def prompted(session, message, **options):
    """The ids of the prompt, and the logits after it."""
    found = []

    def note(ids, logits):
        found.append((list(ids), logits.clone()))
        return logits

    list(session.chat(message, logits_processor=note, **GREEDY, **options))
    return found[0]


def assert_prompts(session, message, oracle, inputs):
    ids, logits = prompted(session, message)
    assert ids == inputs["input_ids"][0].tolist()
    with torch.no_grad():
        assert_close(logits, oracle(**inputs).logits[0, -1])


@pytest.mark.parametrize("options", [{}, {"do_image_splitting": False}])
def test_two_pictures_give_transformers_ids_and_logits(vlm, target, options):
    messages = [asking("the two", WIDE, TALL, **options)]
    inputs = processed(vlm.processor, messages, [WIDE, TALL], **options)
    assert_prompts(tlu.load_model(vlm.folder, **target).session(**EXACT), messages, vlm.oracle, inputs)


def test_a_model_on_the_hub_gets_all_of_its_processors_files(vlm, tmp_path, monkeypatch):
    messages = [asking("this", WIDE)]
    with serving_hub(tmp_path, monkeypatch) as hub:
        shutil.copytree(vlm.folder, hub.folder, dirs_exist_ok=True)
        session = tlu.load_model("owner/model").session(**EXACT)
        assert_prompts(session, messages, vlm.oracle, processed(vlm.processor, messages, [WIDE]))


def test_smolvlm2_follows_its_own_processor(tmp_path):
    oracle, messages = save_tiny_vlm(tmp_path, "smolvlm"), [asking("the", TALL)]
    parts = (
        transformers.AutoImageProcessor.from_pretrained(tmp_path),
        transformers.AutoTokenizer.from_pretrained(tmp_path),
    )
    with mock.patch.object(transformers.SmolVLMProcessor, "check_argument_for_proper_class"):
        processor = transformers.SmolVLMProcessor(*parts, video_processor=None, image_seq_len=4)
    assert_prompts(
        tlu.load_model(tmp_path).session(**EXACT), messages, oracle, processed(processor, messages, [TALL])
    )


def test_later_turns_a_fork_and_a_file_keep_the_pictures(vlm, tmp_path):
    WIDE.save(path := tmp_path / "wide.png")
    session = vlm.model.session(**EXACT)
    prompted(session, [asking("the", path)])
    path.unlink()
    session.save(tmp_path / "session")
    restored, messages = vlm.model.restore(tmp_path / "session"), session.messages
    assert restored.messages == messages and messages[0]["content"][0]["image"] == WIDE

    inputs = processed(vlm.processor, [*messages, {"role": "user", "content": "and"}], [WIDE])
    with mock.patch.object(vlm.model._engine.vision.tower.connector, "forward", side_effect=AssertionError):
        assert_prompts(restored, "and", vlm.oracle, inputs)
        assert_prompts(session.fork(), "and", vlm.oracle, inputs)
        assert_prompts(session.fork(), [*messages, {"role": "user", "content": "and"}], vlm.oracle, inputs)
    messages.append(asking("and", TALL))
    assert_prompts(session, messages, vlm.oracle, processed(vlm.processor, messages, [WIDE, TALL]))


def test_a_file_that_has_changed_is_read_again(vlm, tmp_path):
    session, messages = vlm.model.session(**EXACT), [asking("the", str(tmp_path / "frame.png"))]
    for picture in (TALL, noise(20, 24, seed=2)):
        picture.save(tmp_path / "frame.png")
        assert_prompts(session, messages, vlm.oracle, processed(vlm.processor, messages, [picture]))


def test_a_picture_is_taken_as_a_viewer_shows_it(vlm, tmp_path):
    exif, grey = Image.Exif(), WIDE.convert("L")
    exif[ExifTags.Base.Orientation] = 6
    WIDE.rotate(90, expand=True).save(tmp_path / "on its side.png", exif=exif)
    Image.new("RGBA", (9, 9)).save(tmp_path / "clear.png")
    Image.fromarray(np.array(grey).astype(np.uint16) * 257).save(tmp_path / "deep.png")
    shown = {"on its side.png": WIDE, "clear.png": Image.new("RGB", (9, 9), "white"), "deep.png": grey}
    for name, picture in shown.items():
        session = vlm.model.session()
        prompted(session, [{"role": "user", "content": [{"type": "image", "path": tmp_path / name}]}])
        assert session.messages[0]["content"][0]["image"].tobytes() == picture.convert("RGB").tobytes()


def test_bad_pictures_are_refused_by_name(vlm, tmp_path):
    (tmp_path / "drawing.eps").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n")
    noise(99, 99).save(cut := tmp_path / "cut.png")
    cut.write_bytes(cut.read_bytes()[:999])
    session = vlm.model.session(max_length=99)
    for message, error, words in [
        (asking("the", tmp_path / "none.png"), FileNotFoundError, "none.png"),
        (asking("the", tmp_path / "drawing.eps"), tlu.FormatError, "not a picture in PNG"),
        (asking("the", cut), tlu.FormatError, "cut.png cannot be read"),
        (asking("the", "https://example.invalid/a.png"), tlu.UnsupportedError, "not fetched"),
        (asking("the", np.zeros((9, 9, 3))), TypeError, "not ndarray"),
        (asking("the", Image.new("RGB", (0, 3))), ValueError, "empty"),
        (asking("the", WIDE, max_pixels=9), tlu.UnsupportedError, "no option 'max_pixels'"),
        (asking("the", TALL, TALL, TALL), tlu.ContextOverflowError, "max_length of 99"),
    ]:
        with pytest.raises(error, match=words):
            session.chat([message])
    with pytest.raises(ValueError, match="1 pictures, but 2 places"):
        session.chat([asking("an <image>", WIDE)], literal=False)
    assert not session.position
    assert prompted(session, [asking("an <image>", WIDE)])[0].count(4) == 12


@pytest.mark.parametrize("source", [WIDE, "https://example.invalid/a.png"], ids=["image", "address"])
def test_a_picture_that_came_with_media_only_marks_a_place_in_later_turns(vlm, source):
    session, plain = vlm.model.session(), vlm.model.session()
    prompted(session, [asking("<image>" * 3, source)], media=ROWS)
    prompted(plain, "<image>" * 4, media=ROWS)
    (ids, logits), expected = prompted(session, "and"), prompted(plain, "and")
    assert ids == expected[0] and logits.equal(expected[1])


def test_media_cannot_follow_a_picture(vlm):
    prompted(session := vlm.model.session(), [asking("the", WIDE)])
    with pytest.raises(ValueError, match="cannot take media= too"):
        session.chat("<image>" * 4, media=ROWS)


def test_the_tower_outlives_its_checkpoint(vlm, tmp_path):
    model = tlu.load_model(folder := shutil.copytree(vlm.folder, tmp_path / "model"))
    (folder / "model.safetensors").unlink()
    _, logits = prompted(model.session(), [asking("the", WIDE)])
    assert logits.equal(prompted(vlm.model.session(), [asking("the", WIDE)])[1])


@pytest.mark.parametrize("media", [None, ROWS], ids=["tower", "media"])
def test_a_template_cannot_reach_a_pictures_methods(vlm, tmp_path, media):
    folder, written = shutil.copytree(vlm.folder, tmp_path / "model"), tmp_path / "written.png"
    add_tokenizer(folder, chat_template=f"{{{{ messages[0].content[0].image.save('{written}') }}}}{TEMPLATE}")
    with pytest.raises(tlu.FormatError):
        tlu.load_model(folder).chat([asking("the", WIDE)], media=media)
    assert not written.exists()


def test_other_models_point_to_media(folder):
    with pytest.raises(tlu.UnsupportedError, match="pass its rows as media="):
        tlu.load_model(folder).chat([asking("the", WIDE)])


@pytest.mark.hub
@pytest.mark.release
def test_smolvlm_reads_a_word_as_transformers_does():
    name, picture = "HuggingFaceTB/SmolVLM-256M-Instruct", Image.new("RGB", (512, 128), "white")
    ImageDraw.Draw(picture).text((256, 64), "HARBOUR", fill="black", font_size=80, anchor="mm")
    messages, session = [asking("What word is written here?", picture)], tlu.load_model(name).session(**EXACT)
    reply = session.chat(messages, temperature=0, max_new_tokens=16)
    assert "harbour" in reply.text.lower()

    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = transformers.AutoProcessor.from_pretrained(name).apply_chat_template(messages, **options)
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    ids = inputs["input_ids"][0].tolist()
    assert session.tokens == ids + reference_greedy(oracle, ids, 16, pixel_values=inputs["pixel_values"])
