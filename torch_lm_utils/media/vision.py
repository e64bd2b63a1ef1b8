"""SmolVLM's pictures as prompt tokens and rows, from transformers' own processor and vision tower."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any

import torch

from torch_lm_utils.errors import FormatError, UnsupportedError
from torch_lm_utils.extras import import_extra
from torch_lm_utils.media.data import VisionData
from torch_lm_utils.media.pictures import Part
from torch_lm_utils.precision import no_autocast
from torch_lm_utils.storage.sources.source import Source

MODEL_TYPES = ("idefics3", "smolvlm")

TOWER_MODULES = ("vision_model", "connector")
_NO_CODE = {"trust_remote_code": False, "local_files_only": True}


class VisionEncoder:
    """A checkpoint's image processor and vision tower. Both are loaded at the first picture."""

    def __init__(self, files: Source, fields: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> None:
        """`fields` are those of its `config.json`, and `tensors` include the tower's."""
        self._files, self._fields, self._tensors = files, fields, tensors

    @cached_property
    def processor(self) -> Any:
        """SmolVLM's, also for SmolVLM2. That one's own gives the same tiles, but needs torchvision."""
        transformers = import_extra("transformers", extra="vision")
        # The processor reads both files, and on the hub only `find` downloads them.
        paths = [self._files.find(name) for name in ("preprocessor_config.json", "processor_config.json")]
        settings = paths[0] or paths[1]
        if not settings:
            raise FileNotFoundError(f"{self._files} has no preprocessor_config.json, which pictures need.")
        return transformers.Idefics3Processor.from_pretrained(settings.parent, **_NO_CODE)

    @cached_property
    def tower(self) -> Any:
        """transformers' model, in float32 on the CPU, with no values for its text decoder."""
        transformers = import_extra("transformers", extra="vision")
        kinds = {"idefics3": transformers.Idefics3Model, "smolvlm": transformers.SmolVLMModel}
        kind = kinds[self._fields["model_type"]]
        with torch.device("meta"):
            model = kind(kind.config_class.from_dict(deepcopy(self._fields)))
        for name in TOWER_MODULES:
            prefix = f"model.{name}."
            names = [key.removeprefix(prefix) for key in self._tensors if key.startswith(prefix)]
            state = {key: self._tensors[prefix + key].to(torch.float32, copy=True) for key in names}
            try:
                getattr(model, name).load_state_dict(state, assign=True)
            except RuntimeError as error:
                raise FormatError(
                    f"{self._files} lacks the {name} that its config describes: {error!s:.300}"
                ) from None
        return model.eval()


class EncodedPicture:
    """The `ids` that stand for a loaded picture in a prompt, and the `media` for their placeholders."""

    def __init__(self, encoder: VisionEncoder, part: Part) -> None:
        if unknown := part.keys() - {"type", "image", "do_image_splitting", "text"}:
            raise UnsupportedError(f"A picture has no option {min(unknown)!r}, only do_image_splitting.")
        self.part, self._encoder, processor = part, encoder, encoder.processor
        splitting = {name: bool(part[name]) for name in part.keys() & {"do_image_splitting"}}
        inputs = processor(
            text=processor.image_token,
            images=[part["image"]],
            add_special_tokens=False,
            return_tensors="pt",
            **splitting,
        )
        self.ids: list[int] = inputs["input_ids"][0].tolist()
        self._tiles = list(inputs["pixel_values"][0].float().split(1))

    @cached_property
    @torch.no_grad()
    @no_autocast()
    def media(self) -> VisionData:
        """This is the slow part. Tiles go one at a time, which needs little memory."""
        tower = self._encoder.tower
        rows = [tower.connector(tower.vision_model(tile).last_hidden_state) for tile in self._tiles]
        self._tiles = []
        return VisionData(torch.cat(rows, dim=1))


def encoded(
    encoder: VisionEncoder, parts: Sequence[Part], known: Sequence[EncodedPicture]
) -> list[EncodedPicture]:
    """One for each part. A picture that is among the `known` ones is not encoded again."""
    pictures: list[EncodedPicture] = []
    for part in parts:
        same = (picture for picture in (*known, *pictures) if picture.part == part)
        pictures.append(next(same, None) or EncodedPicture(encoder, part))
    return pictures
