"""Pictures in chat messages: finding them, and reading each as plain RGB pixels."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from torch_lm_utils.errors import FormatError, UnsupportedError
from torch_lm_utils.extras import import_extra
from torch_lm_utils.storage.system.paths import local_path
from torch_lm_utils.text.templates.messages import Message, has_parts

Part: TypeAlias = Mapping[str, Any]

# Where transformers looks for a part's picture.
_SOURCES = ("image", "path", "url")
# Pillow knows more, but runs a program for some, such as EPS.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM")


def pictures_in(messages: Sequence[Message]) -> list[Part]:
    """The parts that bring a picture. A bare `{"type": "image"}` only marks a place for `media=`."""
    parts = [part for message in messages if has_parts(message) for part in message["content"]]
    return list(filter(_is_picture, parts))


def with_pictures(messages: Sequence[Message], change: Callable[[Part], Part]) -> list[dict[str, Any]]:
    """The messages with `change` applied to each of `pictures_in`."""
    return [
        {**message, "content": [change(part) if _is_picture(part) else part for part in message["content"]]}
        if pictures_in([message])
        else dict(message)
        for message in messages
    ]


def loaded(part: Part) -> Part:
    """The part with its picture as an RGB image of its own, which a later change to a file cannot reach."""
    source = next(part[name] for name in _SOURCES if part.get(name) is not None)
    if isinstance(source, str) and source.startswith(("http://", "https://", "data:")):
        raise UnsupportedError(
            f"Pictures are not fetched from addresses such as {source:.60}. Give a file's path."
        )
    if not is_image(source) and not isinstance(source, str | os.PathLike):
        raise TypeError(f"A picture must be a PIL image or a file's path, not {type(source).__name__}.")
    image = _as_rgb(source) if is_image(source) else _read(source)
    return {name: value for name, value in part.items() if name not in _SOURCES} | {"image": image}


def is_image(value: object) -> bool:
    """Whether it is one of Pillow's, which need not be installed to tell."""
    return any(kind.__module__ == "PIL.Image" for kind in type(value).__mro__)


def to_pixels(image: Any) -> Tensor:
    """uint8 `[height, width, 3]`."""
    return torch.from_numpy(np.array(_as_rgb(image)))


def from_pixels(pixels: Tensor) -> Any:
    """The inverse of `to_pixels`. Raises ValueError for another tensor."""
    if pixels.dtype != torch.uint8 or pixels.shape[2:] != (3,) or not pixels.numel():
        raise ValueError("wrong picture")
    return import_extra("PIL.Image").fromarray(pixels.numpy())


def _is_picture(part: Part) -> bool:
    return part.get("type") == "image" and any(part.get(name) is not None for name in _SOURCES)


def _read(source: str | os.PathLike[str]) -> Any:
    library, path = import_extra("PIL.Image"), local_path(source)
    with path.open("rb") as file:
        try:
            return _as_rgb(library.open(file, formats=_FORMATS))
        except library.UnidentifiedImageError:
            formats = ", ".join(_FORMATS)
            raise FormatError(f"{path} is not a picture in {formats}. Convert it to one.") from None
        except (OSError, SyntaxError, ValueError, library.DecompressionBombError) as error:
            raise FormatError(f"{path} cannot be read as a picture: {error}") from None


def _as_rgb(image: Any) -> Any:
    """As a viewer shows it: upright, and on white where it is transparent."""
    if not image.width or not image.height:
        raise ValueError(f"A picture of {image.width} x {image.height} pixels is empty.")
    library, image = import_extra("PIL.Image"), import_extra("PIL.ImageOps").exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip these.
        image = library.fromarray((np.array(image) >> 8).astype(np.uint8))
    white = library.new("RGBA", image.size, "white")
    return library.alpha_composite(white, image.convert("RGBA")).convert("RGB")
