"""What the calls of `laneway.torch` return."""

from typing import NamedTuple

from torch import Tensor

from laneway._formats import DISPATCHED
from laneway._library import Error
from laneway._placement import Placement


class Received(NamedTuple):
    """What a dispatch brought to this rank. Rows of `tokens` that belong to no expert are zeros."""

    tokens: Tensor
    """[N, hidden]: slot s has the `counts[s]` rows from `offsets[s]`. Flat: one row for each token."""
    counts: Tensor
    """[slots], int32. In high throughput they include the rows of zeros that `alignment` adds."""
    offsets: Tensor
    """[slots], int32. None in the flat layout."""
    total: Tensor | None
    """[1], int32: the rows that were sent here, of which those beyond N were dropped. None in low latency."""
    weights: Tensor
    """Float32. What `combine` multiplies by: [N], or in low latency this rank's own [tokens, topk]. Flat: [N, topk]."""
    ids: Tensor
    routing: Tensor
    experts: Tensor | None = None
    """Flat: [N, topk], int64. A row's slots, in the columns of its token's ids, and else -1."""
    scales: Tensor | None = None
    """[N, scales in a row], for quantized rows."""
    quantization: str | None = None
    anchor: Tensor | None = None
    """For quantized rows whose tokens need a gradient: [N, hidden] zeros in BF16, which take no memory.

    The rows themselves carry none. The gradient that this tensor gets goes back to the tokens as theirs.
    """
    placement: Placement | None = None
    """In low latency, whose `redispatch` reads the table again."""

    def dequantize(self) -> Tensor:
        """Return the quantized rows in BF16. Their gradient goes to the tokens as if nothing had been rounded."""
        if self.quantization is None or self.scales is None:
            raise Error("dequantize needs the rows of a dispatch with a quantization.")
        rows = DISPATCHED[self.quantization].dequantize(self.tokens, self.scales)
        return rows if self.anchor is None else rows + self.anchor


class Statistics(NamedTuple):
    """One rank's totals since its group was made, in int64 on its device. Subtract two readings for a span."""

    expert_tokens: Tensor
    """[slots]: the tokens that were routed to each, dropped ones too."""
    dropped_rows: Tensor
    """[1]: the rows beyond the capacity."""
    wait_ns: Tensor
    """[ranks]: how long this rank's kernels have waited for each."""
