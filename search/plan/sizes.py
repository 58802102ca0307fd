"""The runtime's fixed sizes on each kind of device, which the estimator must know too."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Sizes:
    page_tokens: int
    # Decode steps between two looks at which sequences have ended.
    round_tokens: int
    # Tokens whose logits exist at once.
    logit_tokens: int
    # The most sequences in one decode step of one stage.
    most_sequences: int


SIZES = {
    "cpu": Sizes(
        page_tokens=16,
        round_tokens=8,
        logit_tokens=256,
        most_sequences=256,
    ),
    # flash-attn's pages are a multiple of 256 tokens.
    "cuda": Sizes(page_tokens=256, round_tokens=16, logit_tokens=2048, most_sequences=512),
}


def pages_needed(prompt_tokens: int, new_tokens: int, page_tokens: int) -> tuple[int, int]:
    """The pages that a prompt's answers share, and those that each answer reserves for itself.

    A prompt's last token is not prefilled: it is the first input of decoding.
    """
    shared, rest = divmod(prompt_tokens - 1, page_tokens)
    return shared, -(-(rest + new_tokens) // page_tokens)
