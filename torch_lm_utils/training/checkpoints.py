"""A run's folder: the adapter so far and, until the run ends, what it takes to go on.

`training_state.safetensors`, version 1, has for the i-th trained tensor `{i}.value` and, once it has had a
gradient, AdamW's `{i}.exp_avg`, `{i}.exp_avg_sq` and `{i}.step`. Its metadata:

    torch_lm_utils.training    the version
    step                       how many steps the values have had
    job                        a digest of the examples, their order and the adapter's shape
    model                      the fingerprint of the model's weights, if it is known
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_lm_utils.errors import Error, FormatError
from torch_lm_utils.lora.adapter import Adapter
from torch_lm_utils.lora.saving import PEFT_WEIGHTS, check_peft_folder
from torch_lm_utils.storage import open_tensors, save_tensors
from torch_lm_utils.storage.formats.json_file import check_stored_version
from torch_lm_utils.storage.overwriting import Target
from torch_lm_utils.storage.system import host
from torch_lm_utils.storage.system.paths import StrPath, local_path

STATE_FILE = "training_state.safetensors"
_VERSION_KEY, _VERSION = "torch_lm_utils.training", 1


class Job(NamedTuple):
    """What has to be the same for a run to go on."""

    model: str
    digest: str


class Checkpoints:
    """Writes to the folder `out`. With `can_resume`, the run goes on from what is there."""

    def __init__(self, out: StrPath, *, resume: bool, overwrite: bool) -> None:
        self._folder, self._state, self._overwrite = local_path(out), local_path(out) / STATE_FILE, overwrite
        check_resume(out, resume=resume, overwrite=overwrite)
        self.can_resume = resume and self._state.is_file()

    def check(self, adapter: Adapter) -> None:
        """Raise unless this adapter may be saved."""
        check_peft_folder(Target(self._folder, self._overwrite, adapter._sources))

    def save(self, adapter: Adapter, optimizer: torch.optim.Optimizer, step: int, job: Job) -> None:
        """Each file is replaced in one step, and the state is whole without the adapter's."""
        adapter.save(self._folder, overwrite=self._overwrite)
        tensors: dict[str, Tensor] = {}
        for index, parameter in enumerate(_parameters(optimizer)):
            parts = {"value": parameter.detach(), **optimizer.state.get(parameter, {})}
            tensors |= {f"{index}.{name}": tensor.cpu() for name, tensor in parts.items()}
        metadata = {_VERSION_KEY: str(_VERSION), "step": str(step), "job": job.digest, "model": job.model}
        save_tensors(tensors, self._state, metadata=metadata, overwrite=self._overwrite)

    def finish(self, adapter: Adapter) -> None:
        adapter.save(self._folder, overwrite=self._overwrite)
        host.remove(self._state)

    def restore(self, optimizer: torch.optim.Optimizer, job: Job, epochs: int, epoch_steps: int) -> int:
        """Give the optimiser and its parameters their saved values, and return the steps that are done."""
        stored, parameters = open_tensors(self._state), _parameters(optimizer)
        check_stored_version(stored.metadata.get(_VERSION_KEY, ""), _VERSION, str(self._state))
        if stored.metadata.get("model", job.model) != job.model:
            raise Error(
                f"The run in {self._folder} was on another model, or another quantisation of this one. "
                "Resume it on that, or start a new run and give its adapter as adapter=."
            )
        if stored.metadata.get("job") != job.digest:
            raise Error(
                f"The run in {self._folder} had other examples or settings, of which only the epochs and the "
                "learning rate may change. To start a new run from its adapter, give that as adapter=."
            )
        states: dict[int, dict[str, Tensor]] = {}
        for index, parameter in enumerate(parameters):
            shapes = dict.fromkeys(("value", "exp_avg", "exp_avg_sq"), parameter.shape) | {"step": ()}
            parts = {name: stored[f"{index}.{name}"] for name in shapes if f"{index}.{name}" in stored}
            has_all = parts.keys() in ({"value"}, shapes.keys())
            if not has_all or any(tensor.shape != shapes[name] for name, tensor in parts.items()):
                raise FormatError(f"{self._state} is damaged. Give the folder's adapter as adapter= instead.")
            states[index] = {name: tensor.clone() for name, tensor in parts.items()}
        step = int(stored.metadata.get("step", ""))
        if (reached := math.ceil(step / epoch_steps)) > epochs:
            raise Error(
                f"The run in {self._folder} has reached epoch {reached}, so it cannot end after epoch "
                f"{epochs}. Resume it with at least {reached} epochs."
            )
        with torch.no_grad():
            for index, parameter in enumerate(parameters):
                parameter.copy_(states[index].pop("value"))
        optimizer.load_state_dict(optimizer.state_dict() | {"state": states})
        return step


def check_resume(out: StrPath, *, resume: bool, overwrite: bool) -> None:
    """Raise if a run would replace an unfinished one unasked, or resume one that has ended."""
    is_unfinished = (local_path(out) / STATE_FILE).is_file()
    if is_unfinished and not (resume or overwrite):
        raise FileExistsError(
            f"{out} holds an unfinished run. Go on with resume=, or pass overwrite=True to start again."
        )
    if resume and not is_unfinished and (local_path(out) / PEFT_WEIGHTS).exists():
        raise Error(
            f"{out} holds no unfinished run to resume. To train its adapter further, give it as adapter=."
        )


def checkpoints_in(out: StrPath | None, *, resume: bool, overwrite: bool) -> Checkpoints | None:
    if out is None and resume:
        raise ValueError("resume needs out=, the folder of the unfinished run.")
    return None if out is None else Checkpoints(out, resume=resume, overwrite=overwrite)


def _parameters(optimizer: torch.optim.Optimizer) -> Sequence[Tensor]:
    parameters: Sequence[Tensor] = optimizer.param_groups[0]["params"]
    return parameters
