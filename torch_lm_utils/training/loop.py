"""`Model.finetune` and `Model.loss`: AdamW over `score`, on the mean loss of the examples' targets."""

import hashlib
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Real

import torch
from torch import Tensor

from torch_lm_utils.arguments import count_of
from torch_lm_utils.errors import Error
from torch_lm_utils.lora.adapter import Adapter
from torch_lm_utils.sequence.engine import Engine
from torch_lm_utils.training.chat_tokens import with_end_tokens, with_untrained_rows
from torch_lm_utils.training.checkpoints import Checkpoints, Job
from torch_lm_utils.training.encoding import Encoded, Encoder
from torch_lm_utils.training.examples import Examples, read_examples
from torch_lm_utils.training.reporting import Step
from torch_lm_utils.training.scoring import Scored, score
from torch_lm_utils.training.signals import uninterrupted

# A pass has a fixed cost, so short sequences share one until it has this many tokens.
_PASS_TOKENS = 512
_WARM_UP = 0.1
_MAX_GRADIENT_NORM = 1.0
_SECONDS_BETWEEN_CHECKPOINTS = 60


@dataclass(frozen=True)
class Recipe:
    """The arguments of `Model.finetune` that decide its result."""

    epochs: int
    batch_size: int
    learning_rate: float
    held_out: float | Examples
    max_length: int | None
    seed: int

    def __post_init__(self) -> None:
        count_of("epochs", self.epochs, 1)
        count_of("batch_size", self.batch_size, 1)
        count_of("seed", self.seed)
        if not isinstance(self.learning_rate, Real) or not 0 < self.learning_rate < math.inf:
            raise ValueError(f"learning_rate must be a positive number, not {self.learning_rate!r}.")
        if self.held_out is None or (isinstance(self.held_out, int | float) and not 0 <= self.held_out < 1):
            raise ValueError(f"held_out must be a share from 0 to under 1, or examples, not {self.held_out}.")

    def rate(self, step: int, total: int) -> float:
        """The learning rate after `step` steps. It rises in a line, and then falls in one towards 0."""
        rising = math.ceil(_WARM_UP * total)
        return self.learning_rate * min((step + 1) / rising, (total - step) / (total - rising + 1))


def examples_loss(
    engine: Engine, adapter: Adapter | None, examples: Examples, max_length: int | None
) -> float:
    encoded = Encoder(engine.bind(adapter), max_length).encode(read_examples(examples))
    with torch.no_grad():
        return _mean_loss(engine, adapter, _joined(encoded))


@torch.inference_mode(False)
@torch.enable_grad()
def finetune(
    engine: Engine,
    adapter: Adapter,
    examples: Examples,
    recipe: Recipe,
    checkpoints: Checkpoints | None,
    on_step: Callable[[Step], object],
) -> Adapter:
    binding, shuffler = engine.bind(adapter), random.Random(int(recipe.seed))
    if checkpoints:
        checkpoints.check(adapter)
    encoder = Encoder(binding, recipe.max_length)
    training = encoder.encode(read_examples(examples))
    shuffler.shuffle(training)
    if isinstance(recipe.held_out, int | float):
        count = int(recipe.held_out * len(training))
        held_out, training = training[:count], training[count:]
    else:
        held_out = encoder.encode(read_examples(recipe.held_out))
    adapter = with_untrained_rows(adapter, binding, _joined(training))
    adapter = with_end_tokens(adapter, binding.assets, encoder.end_tokens)
    epochs = [_batches(training, recipe.batch_size, shuffler) for _ in range(recipe.epochs)]
    _Run(engine, adapter, recipe, epochs, _joined(held_out), checkpoints).train(on_step)
    return adapter


class _Run:
    """Trains `adapter` in place. Its tensors have always had exactly `_step` steps."""

    def __init__(
        self,
        engine: Engine,
        adapter: Adapter,
        recipe: Recipe,
        epochs: list[list[list[Scored]]],
        held_out: list[Scored],
        checkpoints: Checkpoints | None,
    ) -> None:
        self._engine, self._adapter, self._recipe = engine, adapter, recipe
        self._held_out, self._checkpoints = held_out, checkpoints
        self._batches, self._epoch_steps = [batch for epoch in epochs for batch in epoch], len(epochs[0])
        rows = [update.token_rows for update in adapter.values() if update.token_rows is not None]
        self._parameters = [tensor.requires_grad_() for tensor in (*adapter.parameters(), *rows)]
        self._optimizer = torch.optim.AdamW(self._parameters, weight_decay=0.0, fused=True)
        self._job = Job(engine.fingerprint if checkpoints else "", _digest(adapter, epochs[0]))
        self._step = 0
        if checkpoints and checkpoints.can_resume:
            self._step = checkpoints.restore(self._optimizer, self._job, len(epochs), self._epoch_steps)
        self._saved_step, self._saved_at = self._step, time.monotonic()
        # The latest values that have given a finite loss.
        self._good_step, self._good_values = (
            self._step,
            [tensor.detach().clone() for tensor in self._parameters],
        )

    def train(self, on_step: Callable[[Step], object]) -> None:
        total = len(self._batches)
        try:
            on_step(Step(self._step, total, 0, None, self._held_out_loss()))
            for batch in self._batches[self._step :]:
                loss = self._take_step(batch)
                held_out_loss = self._held_out_loss() if self._step % self._epoch_steps == 0 else None
                on_step(Step(self._step, total, sum(len(ids) for ids, _ in batch), loss, held_out_loss))
            if not self._held_out:
                self._checked_loss(self._batches[-1])  # Nothing else has tried the last step's values.
        except BaseException:
            self._save()
            raise
        finally:
            self._optimizer.zero_grad()
        if self._checkpoints:
            self._checkpoints.finish(self._adapter)

    def _take_step(self, batch: list[Scored]) -> float:
        self._optimizer.zero_grad()
        loss = _mean_loss(self._engine, self._adapter, batch)
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM)
        self._check_finite(loss + float(norm))
        _copy(self._good_values, self._parameters)
        self._good_step = self._step
        is_overdue = time.monotonic() - self._saved_at > _SECONDS_BETWEEN_CHECKPOINTS
        if is_overdue or self._step % self._epoch_steps == 0:
            self._save()
        self._optimizer.param_groups[0]["lr"] = self._recipe.rate(self._step, len(self._batches))
        with uninterrupted():
            self._optimizer.step()
            self._step += 1
        return loss

    def _held_out_loss(self) -> float | None:
        return self._checked_loss(self._held_out) if self._held_out else None

    def _checked_loss(self, sequences: list[Scored]) -> float:
        with torch.no_grad():
            loss = _mean_loss(self._engine, self._adapter, sequences)
        self._check_finite(loss)
        return loss

    def _check_finite(self, value: float) -> None:
        if math.isfinite(value):
            return
        failed_step, self._step = self._step, self._good_step
        _copy(self._parameters, self._good_values)
        raise Error(
            f"The loss or its gradient is not finite after step {failed_step}, so training has stopped, with "
            f"the adapter as it was after step {self._step}. Try a lower learning_rate=."
        )

    @uninterrupted()
    def _save(self) -> None:
        """A run that has learnt nothing replaces nothing."""
        if self._checkpoints and self._step != self._saved_step:
            self._checkpoints.save(self._adapter, self._optimizer, self._step, self._job)
            self._saved_step, self._saved_at = self._step, time.monotonic()


def _mean_loss(engine: Engine, adapter: Adapter | None, sequences: Sequence[Scored]) -> float:
    """Over all targets, however they fall into passes. Its gradient is accumulated if gradients are on."""
    count, mean = sum(len(targets) for _, targets in sequences), 0.0
    for group in _passes(sequences):
        loss = -score(engine, adapter, group).sum() / count
        if loss.requires_grad:
            loss.backward()
        mean += loss.item()
    return mean


def _passes(sequences: Sequence[Scored]) -> Iterator[list[Scored]]:
    group: list[Scored] = []
    for sequence in sequences:
        if sum(len(ids) for ids, _ in group) >= _PASS_TOKENS:
            yield group
            group = []
        group.append(sequence)
    yield group


def _batches(examples: Sequence[Encoded], size: int, shuffler: random.Random) -> list[list[Scored]]:
    """One epoch. Batches differ by one example at most, as a short last one would weigh as much as any."""
    order, count = shuffler.sample(examples, len(examples)), math.ceil(len(examples) / size)
    bounds = [len(order) * index // count for index in range(count + 1)]
    return [_joined(order[start:stop]) for start, stop in pairwise(bounds)]


def _joined(examples: Sequence[Encoded]) -> list[Scored]:
    return [sequence for example in examples for sequence in example]


def _digest(adapter: Adapter, batches: list[list[Scored]]) -> str:
    shapes = [(path, update.rank, update.scale, update.token_ids) for path, update in adapter.items()]
    digest = hashlib.sha256(repr(shapes).encode())
    for batch in batches:
        digest.update(repr(list(map(tuple, batch))).encode())
    return digest.hexdigest()


@torch.no_grad()
def _copy(destinations: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(destinations, sources)
