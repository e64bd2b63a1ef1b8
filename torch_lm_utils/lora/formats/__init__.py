"""One file a format. A reader gives a `Draft`, and a writer takes an `Adapter`, a path and a `BaseConfig`."""

from torch_lm_utils.lora.formats import gguf, litert, peft

WRITERS = {"peft": peft.write, "gguf": gguf.write, "litert": litert.write, "tflite": litert.write}
