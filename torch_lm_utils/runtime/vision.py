"""SmolVLM's pictures as prompt tokens and rows, from transformers' own processor and vision tower."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from torch_lm_utils.errors import FormatError, UnsupportedError
from torch_lm_utils.extras import import_extra
from torch_lm_utils.precision import no_autocast
from torch_lm_utils.runtime.media import VisionData
from torch_lm_utils.runtime.pictures import Part
from torch_lm_utils.storage import open_tensors
from torch_lm_utils.storage.json_file import read_json
from torch_lm_utils.storage.source import Source, StrPath

MODEL_TYPES = ("idefics3", "smolvlm")

_TOWER_MODULES = ("vision_model", "connector")
_NO_CODE = {"trust_remote_code": False, "local_files_only": True}


class VisionEncoder:
    """A checkpoint's image processor and vision tower. Both are loaded at the first picture."""

    def __init__(self, files: Source, weight_dir: StrPath | None) -> None:
        self._files, self._weight_dir = files, weight_dir

    @cached_property
    def processor(self) -> Any:
        """SmolVLM's, also for SmolVLM2. That one's own gives the same tiles, but needs torchvision."""
        transformers = import_extra("transformers", extra="vision")
        settings = [self._files.find(name) for name in ("preprocessor_config.json", "processor_config.json")]
        if not any(settings):
            raise FileNotFoundError(f"{self._files} has no preprocessor_config.json, which pictures need.")
        return transformers.Idefics3Processor.from_pretrained(self._config_path().parent, **_NO_CODE)

    @cached_property
    def tower(self) -> Any:
        """transformers' model, in float32 on the CPU, with no values for its text decoder."""
        transformers = import_extra("transformers", extra="vision")
        fields = read_json(self._config_path())
        kinds = {"idefics3": transformers.Idefics3Model, "smolvlm": transformers.SmolVLMModel}
        if not (kind := kinds.get(fields["model_type"])):
            raise FormatError(f"{self._files} has been replaced by a model with no vision tower.")
        with torch.device("meta"):
            model = kind(kind.config_class.from_dict(fields))
        tensors = open_tensors(self._files, weight_dir=self._weight_dir)
        for name in _TOWER_MODULES:
            prefix = f"model.{name}."
            own = {
                key.removeprefix(prefix): tensors[key].float() for key in tensors if key.startswith(prefix)
            }
            try:
                getattr(model, name).load_state_dict(own, assign=True)
            except RuntimeError as error:
                raise FormatError(
                    f"{self._files} lacks the {name} that its config describes: {error!s:.300}"
                ) from None
        return model.eval()

    def _config_path(self) -> Path:
        if path := self._files.find("config.json"):
            return path
        raise FileNotFoundError(f"{self._files} is gone, and pictures need the vision tower that was in it.")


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
    found: list[EncodedPicture] = []
    for part in parts:
        same = (picture for picture in (*known, *found) if picture.part == part)
        found.append(next(same, None) or EncodedPicture(encoder, part))
    return found
