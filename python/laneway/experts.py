"""A whole layer of experts, whose transfers run beside its matrix products. It needs Triton."""

import math

import torch
from torch import Tensor, nn

from laneway import _experts, _swiglu
from laneway._checks import require_tensor
from laneway._communicator import count
from laneway._connection import connection_of
from laneway._gemm import TILE_COLUMNS, TILE_ROWS, Queue, Zones
from laneway._library import Error
from laneway._tensors import dense
from laneway.torch import Group, Placement, Received

__all__ = ["SwiGluExperts"]


class SwiGluExperts(nn.Module):
    """This rank's experts of one layer, in BF16. Each computes down(silu(gate(x)) * up(x)).

    Its calls and their backward passes are collective, as those of its group are. They never wait for the GPU.
    """

    def __init__(self, group: Group, inner: int, *, overlap: bool = True, sms: int | None = None) -> None:
        """
        Args:
            group: Expert-major and in BF16, of high throughput. Give it a `capacity`, which sizes the layer's tensors.
            inner: An expert's inner size, a multiple of 8.
            overlap: If false, each kernel waits for the one before it. The results have the same bits.
            sms: Those that the layer may fill, with the group's. By default all of the GPU's.
        """
        super().__init__()
        if not isinstance(group, Group):
            raise Error(f"group is {type(group).__name__}, but must be a laneway.torch.Group.")
        connection = connection_of(group._name)
        shape = connection.shape
        if shape.low_latency or shape.flat or group.dtype != torch.bfloat16:
            raise Error("the experts need a group in bfloat16, with the expert-major layout and low_latency=False.")
        hidden = shape.row_bytes // 2
        if count("inner", inner) % 8 != 0 or hidden % 8 != 0:
            raise Error(f"inner is {inner} and the group's hidden is {hidden}, but both must be multiples of 8.")
        on_gpu = group.device.type == "cuda"
        if on_gpu and torch.cuda.get_device_properties(group.device).major not in (9, 10, 11):
            raise Error("these experts need the bulk copies and the shared memory of sm_90 or sm_100. Use your own.")
        if sms is None:
            sms = torch.cuda.get_device_properties(group.device).multi_processor_count if on_gpu else group.sms + 1
        self.group, self.overlap, self.sms = group, overlap, count("sms", sms)
        # Across teams signals give no overlap, and the products would give up SMs for nothing.
        self._block_columns = _experts.usual_block(hidden) if connection.is_one_team else 0

        def matrices(rows: int, columns: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape.slots, rows, columns, dtype=group.dtype, device=group.device))

        self.gate_up = matrices(2 * inner, hidden)
        """[slots, 2 x inner, hidden]: the rows of gate, and then those of up."""
        self.down = matrices(hidden, inner)
        """[slots, hidden, inner]"""
        self.placement = Placement(group) if shape.tables else None
        """In a group with tables, the layer's own."""
        self._shapes = self.gate_up.shape, self.down.shape
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw each matrix as `nn.Linear` does. The experts are then in order, since replicas would differ."""
        if self.placement is not None:
            self.placement.reset_parameters()
        for matrices in (self.gate_up, self.down):
            bound = 1 / math.sqrt(matrices.shape[2])
            nn.init.uniform_(matrices, -bound, bound)

    def forward(self, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Take what `Group.dispatch` does, and return [B, hidden]: the weighted sum of each token's experts."""
        return self._run(tokens, ids, weights, None)

    @torch.no_grad()
    def time_tiles(self, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Run the layer, and return [2, tiles, 4] in int64: for each tile of the two products its program, and the
        GPU's nanoseconds when it was taken, had its rows, and was stored. Unused entries are zeros."""
        height = connection_of(self.group._name).fixed_rows // TILE_ROWS.value + len(self.down)
        width = max(self.gate_up.shape[1:]) // TILE_COLUMNS.value + 1
        times = tokens.new_zeros((2, height * width, 4), dtype=torch.int64)
        self._run(tokens, ids, weights, times)
        return times

    @torch.no_grad()
    def compute(self, received: Received) -> Tensor:
        """Return just the experts' results for the rows of a dispatch, ready for `Group.combine`. It is local."""
        self._check("received.tokens", received.tokens)
        rows = dense(received.tokens)
        inner, results = rows.new_empty(len(rows), self.down.shape[2]), torch.empty_like(rows)
        if len(rows) != 0:
            zones = Zones(received.offsets, received.offsets + received.counts, len(rows))
            first, second = (Queue(self.sms, word) for word in zones.starts.new_full((2, 4), -1))
            _swiglu.activate(rows, dense(self.gate_up), None, inner, None, zones, first)
            _swiglu.project(inner, dense(self.down).mT, results, zones, second, None)
        return results

    def _run(self, tokens: Tensor, ids: Tensor, weights: Tensor, times: Tensor | None) -> Tensor:
        self._check("tokens", tokens)
        placed = self.group._checks.dispatch(tokens, ids, weights, None, None, self.placement)
        inputs = tokens, ids, weights.float(), self.gate_up, self.down
        trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        block_columns = self._block_columns if self.overlap else 0
        options = trains, self.sms, block_columns, self.group._name
        sums: Tensor = _experts.swiglu_experts(*inputs, times, *placed, *options)[0]
        return sums

    def _check(self, name: str, rows: Tensor) -> None:
        device, hidden = self.group.device, self._shapes[1][1]
        if require_tensor(name, rows, device, (torch.bfloat16,)).shape[1] != hidden:
            raise Error(f"{name} has {rows.shape[1]} columns, but the group's hidden is {hidden}.")
        for own, matrices, shape in zip(("gate_up", "down"), (self.gate_up, self.down), self._shapes, strict=True):
            if require_tensor(own, matrices, device, (torch.bfloat16,), 3).shape != shape:
                raise Error(f"{own} is {list(matrices.shape)}, but must be {list(shape)}.")
