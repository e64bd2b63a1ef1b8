import pytest
import torch

import torch_lm_utils as tlu


def numbered(start, *shape):
    return torch.arange(start, start + torch.Size(shape).numel(), dtype=torch.float32).view(shape)


KINDS = [(tlu.VisionData, tlu.combine_vision), (tlu.AudioData, tlu.combine_audio)]


@pytest.mark.parametrize(("kind", "combine"), KINDS)
def test_no_items_one_item_and_wrong_items(kind, combine):
    item = kind(numbered(0, 1, 2, 3))
    assert combine([item]) is item
    with pytest.raises(ValueError, match="empty"):
        combine([])
    with pytest.raises(TypeError, match=f"item 1 must be {kind.__name__}, not Tensor"):
        combine([item, item.embeddings])
    with pytest.raises(ValueError, match="item 2"):
        combine([item, item, kind(numbered(0, 1, 2, 4))])


@pytest.mark.parametrize(("kind", "combine"), KINDS)
def test_per_layer_embeddings_are_kept_if_any_item_has_them(kind, combine):
    a, b = numbered(0, 2, 2, 3), numbered(100, 2, 1, 3)
    both = combine([kind(a, -a), kind(b, -b)])
    assert torch.equal(both.per_layer_embeddings, -both.embeddings)
    given, missing = combine([kind(a, -a), kind(b)]).per_layer_embeddings.view(2, 3, 3).split([2, 1], dim=1)
    assert torch.equal(given, -a) and missing.isnan().all()
    assert combine([kind(a), kind(b)]).per_layer_embeddings is None


@pytest.mark.parametrize(("kind", "combine"), KINDS)
def test_packed_appends_whole_items(kind, combine):
    a, b = numbered(0, 2, 2, 3), numbered(12, 2, 1, 3)
    packed = combine([kind(a), kind(b)], packed=True).embeddings
    assert packed.shape == combine([kind(a), kind(b)]).embeddings.shape
    assert torch.equal(packed.flatten(), numbered(0, 18))


def test_vision_items_of_either_rank_give_four_dimensions():
    a, b = numbered(0, 2, 2, 3), numbered(100, 2, 1, 4, 3)
    combined = tlu.combine_vision([tlu.VisionData(a), tlu.VisionData(b), tlu.VisionData(a)])
    expected = torch.cat([a[:, None], b, a[:, None]], dim=2)
    assert torch.equal(combined.embeddings, expected)
    assert torch.equal(combined.rows(), expected.view(16, 3))


@pytest.mark.parametrize("packed", [False, True])
def test_the_rows_of_joined_images_with_several_crops_come_image_by_image(packed):
    a, b, c = (tlu.VisionData(numbered(start, 1, 2, tokens, 1)) for start, tokens in [(0, 3), (6, 1), (8, 2)])
    for items in ([a, b, c], [tlu.combine_vision([a, b], packed=packed), c]):
        assert tlu.combine_vision(items, packed=packed).rows().flatten().tolist() == list(range(12))


def test_audio_puts_valid_rows_first_unless_packed():
    a, b, c = numbered(0, 1, 3, 1), numbered(10, 1, 2, 1), numbered(20, 1, 2, 1)
    items = [tlu.AudioData(a, -a, valid_tokens=2), tlu.AudioData(b, -b, valid_tokens=0), tlu.AudioData(c, -c)]
    combined, packed = tlu.combine_audio(items), tlu.combine_audio(items, packed=True)
    assert combined.embeddings.flatten().tolist() == [0, 1, 20, 21, 2, 10, 11]
    assert torch.equal(combined.per_layer_embeddings, -combined.embeddings)
    assert combined.rows().tolist() == [[0], [1], [20], [21]]
    assert torch.equal(packed.embeddings, torch.cat([a, b, c], dim=1))
    assert combined.valid_tokens == packed.valid_tokens == 4


def test_packed_audio_with_padding_inside_does_not_pass_it_off_as_valid():
    a, b = numbered(0, 1, 3, 1), numbered(10, 1, 2, 1)
    tidy = tlu.combine_audio([tlu.AudioData(a), tlu.AudioData(b, valid_tokens=1)], packed=True)
    assert tidy.rows().flatten().tolist() == [0, 1, 2, 10]
    untidy = tlu.combine_audio([tlu.AudioData(a, valid_tokens=2), tlu.AudioData(b)], packed=True)
    for use in (untidy.rows, lambda: tlu.combine_audio([untidy, tidy])):
        with pytest.raises(ValueError, match="without packed=True"):
            use()
    with pytest.raises(ValueError, match="without packed=True"):
        tlu.combine_audio([untidy, tlu.AudioData(b, valid_tokens=0)], packed=True).rows()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: tlu.VisionData(None), TypeError, "embeddings must be a tensor"),
        (lambda: tlu.VisionData(torch.ones(2, 3)), ValueError, r"has shape \[2, 3\]"),
        (lambda: tlu.VisionData(torch.ones(1, 2, 3), [1.0]), TypeError, "per_layer_embeddings must be"),
        (lambda: tlu.AudioData(torch.ones(1, 1, 2, 3)), ValueError, r"must be \[batch, tokens, hidden\]"),
        (lambda: tlu.AudioData(torch.ones(1, 2, 3), torch.ones(1, 3, 3)), ValueError, "has 3 tokens"),
        (lambda: tlu.AudioData(torch.ones(1, 2, 3), valid_tokens=3), ValueError, "from 0 to 2"),
        (lambda: tlu.AudioData(torch.ones(1, 2, 3), valid_tokens=-1), ValueError, "from 0 to 2"),
    ],
)
def test_bad_data_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_repr_shows_shapes_not_values():
    text = repr(tlu.AudioData(torch.full((1, 2, 3), 0.125), valid_tokens=1))
    assert "[1, 2, 3] torch.float32" in text
    assert "0.125" not in text
