"""The names that LiteRT models give their LoRA inputs."""

import re
from typing import Literal

Side = Literal["a", "b"]

_TORCH = re.compile(r"lora_atten_(?P<part>[qkvo])_(?P<side>[ab])_prime_weight_(?P<layer>[0-9]+)")
_MEDIAPIPE = re.compile(r"(?P<part>query|key|value|post)_w_prime_(?P<side>left|right)_(?P<layer>[0-9]+)")
_DOTTED = re.compile(
    r"transformer\.layer_(?P<layer>[0-9]+)\.attn\.(?P<part>q|k|v|attn_vec_einsum)\.w_prime_(?P<side>left|right)"
)
_CONVERTER = re.compile(
    r"params\.lm\.transformer\.x_layers_(?P<layer>[0-9]+)\.self_attention\.(?P<part>q|k|v|post)"
    r"\.w_prime_(?P<side>left|right)"
)


def is_lora_input_name(name: str) -> bool:
    """Tell whether LiteRT-LM treats a model's input as a LoRA factor.

    Args:
        name: The input's whole name.

    Returns:
        True for `lora_atten_{q,k,v,o}_{a,b}_prime_weight_N` and
        `{query,key,value,post}_w_prime_{left,right}_N`, where N is a layer's number. False for any other,
        including MediaPipe's dotted names, although `load_adapter` reads those.
    """
    return bool(_TORCH.fullmatch(name) or _MEDIAPIPE.fullmatch(name))


def parse_input_name(name: str) -> tuple[str, Side] | None:
    """The module path and the factor that a LiteRT name of any family stands for, or None."""
    for rule in (_TORCH, _MEDIAPIPE, _DOTTED, _CONVERTER):
        if match := rule.fullmatch(name):
            output = match["part"] in ("o", "post", "attn_vec_einsum")
            # MediaPipe stores the output projection transposed, which swaps its left and right.
            side: Side = "a" if match["side"] in ("a", "right" if output else "left") else "b"
            layer = match["layer"].lstrip("0") or "0"
            return f"model.layers.{layer}.self_attn.{'o' if output else match['part'][0]}_proj", side
    return None


def input_name(layer: int, projection: str, side: Side) -> str:
    """litert-torch's name for a factor of `q_proj`, `k_proj`, `v_proj` or `o_proj`, `self_attn.` or not.

    That input holds `scale * a.T` `[in, rank]`, or `b.T` `[rank, out]`.
    """
    return f"lora_atten_{projection.removeprefix('self_attn.')[0]}_{side}_prime_weight_{layer}"
