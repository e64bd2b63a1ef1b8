"""Small modules to quantise, and their oracles."""

from copy import deepcopy

import torch
import transformers
from torch import nn

from torch_lm_utils.nn.packed_tensor import PackedTensor


def mlp(seed=0):
    """No size is a multiple of 16."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(50, 70), nn.GELU(), nn.Linear(70, 21))


def gpt2(seed=0):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 131, "n_positions": 32, "n_embd": 54, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, initializer_range=0.1, bos_token_id=1, eos_token_id=2)
    return transformers.GPT2LMHeadModel(config).eval()


def logits(model):
    return model(input_ids=torch.arange(5, 14)[None], use_cache=False).logits


def formats(module):
    """How each of its packed parameters is stored."""
    parameters = module.named_parameters()
    stacks = {name: p.packed_storage.packed for name, p in parameters if isinstance(p, PackedTensor)}
    return {name: stack.formats for name, stack in stacks.items() if stack}


def float_twin(module):
    """A copy in which each packed weight is an ordinary parameter with the same values."""
    packed = (parameter for parameter in module.parameters() if isinstance(parameter, PackedTensor))
    floats = {
        id(weight): nn.Parameter(weight.detach().dequantize(), weight.requires_grad) for weight in packed
    }
    return deepcopy(module, floats)


def assert_near(actual, expected, error=0.02):
    """Relative to the whole, as the kernels round activations to 8 bits."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (actual.float() - expected.float()).norm() <= error * expected.float().norm()
