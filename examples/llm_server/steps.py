"""What the front and the ranks tell each other."""

from dataclasses import dataclass, field
from pathlib import Path

# The families whose experts are plain SwiGLU, and whose classes for them have the interface of `SplitExperts`.
FAMILIES = {
    "granitemoe": "GraniteMoeExperts",
    "mixtral": "MixtralExperts",
    "olmoe": "OlmoeExperts",
    "qwen3_moe": "Qwen3MoeExperts",
}

PREFILL_TOKENS = 512
"""The most that one rank prefills in a step."""


@dataclass(frozen=True)
class Setup:
    folder: Path
    ranks: int
    experts: int
    topk: int
    hidden: int
    batch: int
    spare_slots: int
    rebalance: int
    """The steps between two changes of a layer's placement, or 0 for none."""
    dtype: str | None
    meeting: str
    """Where torch.distributed's ranks find each other."""


@dataclass(frozen=True)
class Piece:
    """The next tokens of a sequence, and how to choose the one after them."""

    sequence: int
    tokens: list[int]
    temperature: float
    top_p: float
    draw: float
    """Uniform in [0, 1). The front draws it, so a seed gives the same text on any rank."""


@dataclass(frozen=True)
class Step:
    """One rank's part of a pass through the model. It answers with a token for each piece."""

    prefill: bool
    pieces: list[Piece] = field(default_factory=list)
    ended: list[int] = field(default_factory=list)
    """Sequences whose keys and values may go."""
