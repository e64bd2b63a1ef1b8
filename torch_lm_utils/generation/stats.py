"""How fast a generation ran."""

from dataclasses import dataclass


@dataclass
class Stats:
    """A generation's token counts and times so far.

    Attributes:
        prompt_tokens: The tokens that the prompt adds. In a chat, that leaves out the earlier turns that
            are unchanged.
        prompt_seconds: The time for those and for the first new token.
        new_tokens: The tokens generated.
        decode_steps: The tokens chosen after the first, including an end-of-text token.
        decode_seconds: The time for those.
        guesses: The draft's tokens that were checked.
        kept_guesses: The guesses that were right. Each saved a pass over the weights.
    """

    prompt_tokens: int = 0
    prompt_seconds: float = 0.0
    new_tokens: int = 0
    decode_steps: int = 0
    decode_seconds: float = 0.0
    guesses: int = 0
    kept_guesses: int = 0

    def add_time(self, seconds: float, *, is_decoding: bool) -> None:
        if is_decoding:
            self.decode_seconds += seconds
        else:
            self.prompt_seconds += seconds

    @property
    def tokens_per_second(self) -> float:
        """The speed of decoding, without the prompt. It is 0 before the second token."""
        return self.decode_steps / self.decode_seconds if self.decode_seconds else 0.0

    def __str__(self) -> str:
        guesses = f", {self.kept_guesses:,} of {self.guesses:,} guesses kept" if self.guesses else ""
        return (
            f"{self.prompt_tokens:,} prompt tokens in {self.prompt_seconds:.2f} s, "
            f"{self.new_tokens:,} new at {self.tokens_per_second:.1f} tokens/s{guesses}"
        )
