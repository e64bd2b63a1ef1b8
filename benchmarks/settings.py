"""What one run of the comparison measures."""

from dataclasses import dataclass

from benchmarks.checkpoints import MEDIUM


@dataclass(frozen=True)
class Format:
    """One of our weight formats, its counterpart in llama.cpp, and the speed ratios to reach.

    Where `name` and `gguf` are the same, both engines run that GGUF file.
    """

    name: str
    quantize: str | None
    gguf: str
    prefill_target: float
    decode_target: float

    @property
    def title(self) -> str:
        return self.name if self.name == self.gguf else f"{self.name}, against {self.gguf}"


FORMATS = {
    "16-bit": Format("16-bit", None, "F16", 1.45, 1.25),
    "int8": Format("int8", "int8", "Q8_0", 1.4, 1.5),
    "int4": Format("int4", "int4", "Q4_0", 1.7, 1.8),
}


@dataclass(frozen=True)
class Settings:
    """Lengths are in tokens. The targets are stated for the default model and lengths."""

    formats: tuple[Format, ...]
    repeats: int
    transformers: bool
    model: str = MEDIUM
    prefill: int = 512
    short_prompt: int = 16
    decode: int = 64
    long_prompt: int = 4096
    depth: int = 8000
    prose: int = 1024
