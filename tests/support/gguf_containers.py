"""GGUF files that hold no real model, from the gguf package's writer."""

from contextlib import closing

import gguf
import numpy as np


def write_container(path, fields=None, tensors=None, architecture="llama", **options):
    """`fields` are strings. A tensor is an array, or its bytes and type. `options` go to `GGUFWriter`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(gguf.GGUFWriter(path, architecture, **options)) as writer:
        for key, value in (fields or {}).items():
            writer.add_string(key, value)
        for name, tensor in ({"w": np.ones(8, np.float32)} if tensors is None else tensors).items():
            array, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, array, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    return path
