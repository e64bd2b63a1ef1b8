"""Comparing our decoder with transformers, on the CPU whatever device ours ran on."""

import json
import random
from copy import deepcopy
from statistics import median
from unittest import mock

import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load, load_file, save_file

from support.tiny import reference_logits

EXACT = {"cache_dtype": torch.float32}


def random_ids(count, seed=0, vocab_size=131):
    """Ids past the tiny tokenizer's special ones."""
    return random.Random(seed).choices(range(5, vocab_size), k=count)


def assert_close(actual, expected, atol=1e-3):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), atol=atol, rtol=0)


def mean_kl(logits, expected):
    ours, theirs = (each.cpu().double().log_softmax(-1) for each in (logits, expected))
    return (theirs.exp() * (theirs - ours)).sum(-1).mean().item()


def rounding_activations():
    """In this context transformers' linear layers round their inputs to 8 bits, with a scale for every 32."""
    linear = F.linear

    def rounded(x, weight, bias=None):
        groups = F.pad(x, (0, -x.shape[-1] % 32)).unflatten(-1, (-1, 32))
        scales = groups.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
        return linear(((groups / scales).round() * scales).flatten(-2)[..., : x.shape[-1]], weight, bias)

    return mock.patch.object(F, "linear", rounded)


def assert_runs_packed_as(model, oracle, ids, **options):
    """In prefill and decode. Only the native kernels may differ, by rounding activations."""
    session, expected = model.session(**EXACT, **options), reference_logits(oracle, ids)
    logits = torch.cat([session.feed(part, all_logits=True) for part in (ids[:-8], *zip(ids[-8:]))])
    if model.backend != "native":
        return assert_close(logits, expected)
    with rounding_activations():
        rounded = reference_logits(oracle, ids)
    # The median, as rounding may send a token to another expert.
    ours, theirs = (median(map(mean_kl, each, expected)) for each in (logits, rounded))
    assert ours < 2 * theirs


def logits_of(model, ids, **options):
    """Through both the prefill and the decode kernels."""
    session = model.session(**EXACT, **options)
    return torch.cat([session.feed(part, all_logits=True) for part in (ids[:-8], *zip(ids[-8:]))])


def reference_greedy(model, ids, count, **options):
    """The new tokens of transformers' greedy search, without the end-of-text token."""
    prompt = torch.tensor([ids])
    arguments = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": count, "pad_token_id": 0}
    new = model.generate(input_ids=prompt, do_sample=False, **arguments, **options)[0, len(ids) :].tolist()
    return new[:-1] if new[-1] in torch.tensor(model.generation_config.eos_token_id).view(-1) else new


def windowed_logits(model, inputs, window):
    """One pass over ids or embeddings, in which each token sees the last `window`, itself included."""
    distance = torch.arange(len(inputs))[:, None] - torch.arange(len(inputs))
    mask = torch.where((distance >= 0) & (distance < window), 0.0, torch.finfo(torch.float32).min)
    with torch.no_grad():
        rows = inputs if torch.is_tensor(inputs) else model.get_input_embeddings()(torch.tensor(inputs))
        return model(inputs_embeds=rows[None], attention_mask=mask[None, None], use_cache=False).logits[0]


def scripted(ids):
    """A logits processor that makes a generation say `ids`. It goes by position, so a step may repeat."""
    lengths = []

    def process(so_far, logits):
        lengths.append(len(so_far))
        forced = torch.full_like(logits, -torch.inf)
        forced[ids[len(so_far) - lengths[0]]] = 0
        return forced

    return process


def stored_matrices(folder):
    """The float32 values of a quantised folder's matrices, by path, as quant/layout.py describes them."""
    with safe_open(folder / "model.safetensors", "pt") as file:
        metadata, stored = file.metadata(), load_file(folder / "model.safetensors")
    listed = json.loads(metadata.get("torch_lm_utils.layouts", "[]"))
    layouts = {path: entry["layout"] for entry in listed for path in entry["modules"]}
    paths = [name.removesuffix(".codes") for name in stored if name.endswith(".codes")]
    matrices = {path: _values(stored, path, layouts.get(path, {})) for path in paths}
    signs = torch.tensor([[(-1.0) ** (i & j).bit_count() for i in range(32)] for j in range(32)])
    for group in json.loads(metadata.get("torch_lm_utils.turned", "[]")):
        scales = stored[f"{group[0]}.input_scales"]
        for path in group:
            turned_back = matrices[path].unflatten(1, (-1, 32)) @ signs / 32**0.5
            matrices[path] = turned_back.flatten(1)[:, : len(scales)] * scales
    return matrices


def _values(stored, path, layout):
    runs, codes, done = stored[f"{path}.codes"].int(), 0, 0
    for width in (8, 4, 2, 1):
        if runs.shape[2] - done >= width:
            steps = [runs[:, :, done + j % width] >> j // width * width for j in range(8)]
            codes, done = codes + (torch.stack(steps, dim=2) % 2**width << done), done + width
    codes = torch.einsum("bgjrc->brgjc", codes).flatten(2).flatten(0, 1)

    def factor(term):
        found = 1
        for own in filter(torch.is_tensor, map(stored.get, (f"{path}.scales", f"{path}.multipliers"))):
            rows = own[..., 16 * term : 16 * term + 16].float().mT.flatten(0, 1)
            found = found * rows.repeat_interleave(codes.shape[1] // rows.shape[1], dim=1)
        return found

    if layout.get("offsets"):
        return factor(0) * codes + factor(1)
    return factor(0) * (
        torch.tensor(layout["table"])[codes] if layout.get("table") else codes - 2 ** (done - 1)
    )


def dequantized(model, folder):
    """A copy of a text-only transformers model with a quantised folder's weights."""
    model, stored, matrices = (
        deepcopy(model),
        load_file(folder / "model.safetensors"),
        stored_matrices(folder),
    )

    def matrix(path):
        if f"{path}.codes" not in stored:  # A fused module is stored as its parts.
            layer, fused = path.rsplit(".", 1)
            queries = model.config.num_attention_heads * model.config.head_dim
            keys, inner = (
                model.config.num_key_value_heads * model.config.head_dim,
                model.config.intermediate_size,
            )
            parts = (
                {"q": queries, "k": keys, "v": keys} if fused == "qkv_proj" else {"gate": inner, "up": inner}
            )
            return torch.cat([matrix(f"{layer}.{part}_proj")[:rows] for part, rows in parts.items()])
        return matrices[path]

    for name, parameter in model.named_parameters():
        path = name.removesuffix(".weight")
        if name in stored:
            parameter.data = stored[name].float()
        elif ".experts." in name:  # Each expert's projections are stored apart.
            block, stacked = name.rsplit(".", 1)
            parts = ["gate_proj", "up_proj"] if stacked == "gate_up_proj" else ["down_proj"]
            for expert, weight in enumerate(parameter.data):
                for part, rows in zip(parts, weight.chunk(len(parts)), strict=True):
                    rows.copy_(matrix(f"{block}.{expert}.{part}")[: rows.shape[0], : rows.shape[1]])
        else:
            parameter.data = matrix(path)[: parameter.shape[0], : parameter.shape[1]].clone()
    return model


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def edit_safetensors(path, tensors=None, metadata=None):
    """Replace tensors and metadata entries. A tensor of None is removed."""
    with safe_open(path, "pt") as file:
        metadata = file.metadata() | (metadata or {})
    tensors = load(path.read_bytes()) | (tensors or {})  # Not mapped, or Windows would keep the file.
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    path.unlink()
    save_file(kept, path, metadata=metadata)


def mutated(data, rng):
    """A safetensors file with a few bytes changed, mostly in its header's text, or cut short."""
    data = bytearray(data)
    text_end = len(data[: 8 + int.from_bytes(data[:8], "little")].rstrip())
    digits = [i for i in range(8, text_end) if chr(data[i]).isdigit()]
    kind = rng.randrange(8)
    if kind == 0:
        return data[: rng.randrange(len(data))]
    for _ in range(rng.randint(1, 3)):
        if kind <= 2:
            data[rng.randrange(len(data))] = rng.randrange(256)
        elif kind <= 4:
            data[rng.randrange(text_end)] = rng.randrange(32, 127)
        else:
            data[rng.choice(digits)] = rng.choice(b"0123456789-")
    return data
