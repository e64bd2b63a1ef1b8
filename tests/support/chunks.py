"""transformers as the oracle for a range of layers, and ways to drive a chunk."""

import re
from contextlib import ExitStack, contextmanager

import pytest
import torch

from support.parity import assert_close

HIDDEN = 54


def random_rows(count, seed=0):
    return torch.randn(count, HIDDEN, generator=torch.Generator().manual_seed(seed))


def one_shot(oracle, layers, rows, cache_length):
    """What these layers of a transformers or PEFT model make of `rows` in one pass.

    Each token sees at most the `cache_length` tokens before it.
    """
    decoder, outputs = oracle.get_decoder(), []
    too_old = torch.ones(len(rows), len(rows), dtype=torch.bool).tril(-cache_length - 1)

    def before(layer, args, kwargs):
        mask = kwargs["attention_mask"].masked_fill(too_old, -torch.inf)
        hidden = rows[None] if layer is decoder.layers[layers.start] else args[0]
        return (hidden, *args[1:]), kwargs | {"attention_mask": mask}

    with ExitStack() as hooks, torch.no_grad():
        for layer in decoder.layers[layers.start : layers.stop]:
            hooks.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(lambda _, __, output: outputs.append(output)))
        decoder(inputs_embeds=rows[None], use_cache=False)
    return outputs[-1][0]


def run_padded(chunk, rows, side="right", per_layer=None):
    """Run at most a token batch of real rows, padded with NaN, and give their outputs on the CPU."""
    missing = chunk.token_batch - len(rows)
    left = missing if side == "left" else 0

    def padded(real):
        padding = torch.full((missing, *real.shape[1:]), torch.nan)
        return torch.cat([padding[:left], real, padding[left:]])

    (chunk.set_left_padding if side == "left" else chunk.set_right_padding)(missing)
    output = chunk.run(padded(rows), None if per_layer is None else padded(per_layer)).cpu()
    before, real, after = output.tensor_split([left, left + len(rows)])
    assert not before.any() and not after.any()
    return real


def run_all(chunk, rows, side="right"):
    """Any number of rows. The short batch is the first if it is padded on the left, and else the last."""
    first = len(rows) % chunk.token_batch if side == "left" else 0
    outputs = [run_padded(chunk, rows[:first], "left")] if first else []
    if len(rows) > first:
        outputs += [run_padded(chunk, batch) for batch in rows[first:].split(chunk.token_batch)]
    return torch.cat(outputs)


@contextmanager
def refused(chunk, error, message):
    """The block raises, and leaves the chunk's token batch, token index, padding and cache as they were."""
    summary, cache = repr(chunk), chunk.cache()
    with pytest.raises(error, match=message):
        yield
    assert repr(chunk) == summary
    assert all(map(torch.equal, chunk.cache(), cache))


def random_walk(chunk, oracle, rng, token_batches, steps):
    """Run, pad, swap, roll back and reset at random. Every run must match a one-shot pass."""
    inputs = outputs = random_rows(0)

    def check():
        if len(inputs):
            assert_close(outputs, one_shot(oracle, chunk.layers, inputs, chunk.cache_length))

    for action in rng.choices(["run", "swap", "rollback", "reset"], [24, 5, 6, 1], k=steps):
        if action == "run":
            count = rng.choice([chunk.token_batch, rng.randint(0, chunk.token_batch)])
            rows = random_rows(count, rng.randrange(2**31))
            output = run_padded(chunk, rows, "right" if len(inputs) else rng.choice(["left", "right"]))
            inputs, outputs = torch.cat([inputs, rows]), torch.cat([outputs, output])
        elif action == "swap":
            chunk.set_token_batch(rng.choice(token_batches))
        else:
            check()
            count = rng.randint(0, min(len(inputs), rng.choice([3, 20])))
            kept = len(inputs) - _roll_back_up_to(chunk, count) if action == "rollback" else 0
            if action == "reset":
                chunk.reset()
            inputs, outputs = inputs[:kept], outputs[:kept]
        assert chunk.token_index == len(inputs)
    check()


def _roll_back_up_to(chunk, count):
    try:
        chunk.rollback(count)
    except ValueError as error:
        count = int(re.search(r"can go back at most (\d+)", str(error))[1])
        chunk.rollback(count)
    return count
