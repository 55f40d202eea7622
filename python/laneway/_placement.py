"""Where one layer's experts lie, and the calls that keep their tensors in step with that."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from laneway import _binding
from laneway._communicator import on_all_ranks
from laneway._connection import connection_of
from laneway._exchange import Exchange
from laneway._library import Error
from laneway._tables import EMPTY, Copy, Table, changed_slots, checked_table, copies_to, replicas_in, table_in_order

if TYPE_CHECKING:
    from laneway.torch import Group

Split = Literal["first", "even", "by_batch"] | None
_SPLITS: dict[Split, int] = {
    None: 0,
    "first": _binding.SPLIT_FIRST,
    "even": _binding.SPLIT_EVEN,
    "by_batch": _binding.SPLIT_BY_BATCH,
}


def split_number(split: Split) -> int:
    if not (split is None or isinstance(split, str)) or split not in _SPLITS:
        raise Error(f"split is {split!r}, but it must be one of {list(_SPLITS)}.")
    return _SPLITS[split]


class Placement(nn.Module):
    """One layer's table, which gives each slot of each rank an expert. An expert in several slots has replicas.

    Its calls take tensors that have this rank's slots as their first dimension. They are collective, wait for the GPU
    and go over the group's process group. A mistake on any rank raises `Error` on all, before anything has changed.
    """

    table: Tensor
    """[ranks, slots], int32, with -1 for an empty slot. A dispatch reads it when it runs, also in a CUDA graph."""

    def __init__(self, group: "Group", table: Tensor | Table | None = None, *, split: Split = None) -> None:
        """It is local.

        Args:
            group: One with `spare_slots` or `tables`. Others with its ranks and slots can use the placement too.
            table: Equal on all ranks. By default the experts are in order, and the spare slots empty.
            split: Which replica gets a row. "by_batch" gives each a quota that evens out the ranks for this batch,
                "even" lets them take turns, and "first" uses one. By default it is "by_batch" in the expert-major
                layout of high throughput, and else "first".
        """
        super().__init__()
        if not hasattr(group, "_name"):
            raise Error(f"group is {type(group).__name__}, but must be a laneway.torch.Group.")
        self._group, self._shape = group._name, connection_of(group._name).shape
        if not self._shape.tables:
            raise Error("a placement needs a group with spare_slots or tables=True.")
        split_number(split)
        self.split = split
        self._initial = table_in_order(self._shape) if table is None else checked_table("table", table, self._shape)
        self.register_buffer("table", torch.tensor(self._initial, dtype=torch.int32, device=group.device))

    def reset_parameters(self) -> None:
        """Go back to the table that it was made with. It is local, and moves nothing."""
        self._write(self._initial)

    @property
    def local_experts(self) -> list[int]:
        """The expert in each of this rank's slots, or -1. It is local."""
        return self._read()[self._shape.rank]

    def choose(self, counts: Tensor, *, per: Literal["slot", "expert"] = "slot", min_replicas: int = 1) -> Tensor:
        """Return a table that evens out the ranks' loads. It is on the CPU, equal on all ranks, and not yet in use.

        Args:
            counts: The rows that this rank's slots have got under the present table: a sum of `received.counts`, or
                the growth of `statistics().expert_tokens` if no other layer uses the group.
            per: With "expert", `counts` has an entry for each expert instead, such as how often this rank's router has
                picked it. The ranks' counts are added.
            min_replicas: With 2, every expert is on two ranks, so the table outlives any one rank. That takes twice as
                many slots as experts, and balances less well.
        """
        shape = self._shape

        def own() -> tuple[list[int], list[int], int]:
            if not isinstance(min_replicas, int) or min_replicas not in (1, 2):
                raise Error(f"min_replicas is {min_replicas!r}, but it must be 1 or 2.")
            if per not in ("slot", "expert"):
                raise Error(f"per is {per!r}, but it must be 'slot' or 'expert'.")
            experts = self.local_experts if per == "slot" else list(range(shape.experts))
            if not isinstance(counts, Tensor) or counts.shape != (len(experts),):
                found = list(counts.shape) if isinstance(counts, Tensor) else type(counts).__name__
                raise Error(f"counts is {found}, but with per={per!r} it must be a tensor of {len(experts)} entries.")
            values = counts.tolist()
            if bad := [value for value in values if not 0 <= value < 2**53]:
                raise Error(f"counts has {bad[0]}, but a count must be from 0 to 2**53.")
            return [round(value) for value in values], experts, min_replicas

        tokens, experts, replicas = zip(*on_all_ranks(self._members(), own), strict=True)
        if len(set(replicas)) != 1:
            raise Error(f"ranks {replicas.index(1)} and {replicas.index(2)} differ in min_replicas: 1 and 2.")
        table = torch.empty((shape.ranks, shape.slots), dtype=torch.int32, device="cpu")
        _binding.choose_placement(
            tokens=torch.tensor([count for part in tokens for count in part], dtype=torch.int64, device="cpu"),
            counted=torch.tensor([expert for part in experts for expert in part], dtype=torch.int32, device="cpu"),
            experts=shape.experts, spare_slots=shape.spare_slots, min_replicas=min_replicas, table=table,
        )  # fmt: skip
        return table

    @torch.no_grad()
    def move(
        self, table: Tensor | Table, tensors: Iterable[Tensor], optimizer: torch.optim.Optimizer | None = None
    ) -> None:
        """Change to `table`, and move the experts' `tensors` and the `optimizer`'s state for them to their new slots.

        All is done in place, so CUDA graphs stay valid. Only slots that change are written, and empty ones get zeros.
        Call it between two steps, after `zero_grad()`.
        """

        def own() -> tuple[Table, list[Tensor]]:
            listed = self._slotted("tensors", tensors, optimizer)
            for at, tensor in enumerate(listed):
                gradient = tensor.grad if tensor.is_leaf else None
                if gradient is not None and gradient.any() and not any(other is gradient for other in listed):
                    raise Error(f"tensors[{at}] has a gradient, which would stay behind. Call zero_grad() first.")
            return checked_table("table", table, self._shape), listed

        before, after, listed = self._agree(own)
        exchange = self._exchange(copies_to(before, changed_slots(before, after)))
        for tensor in listed:
            exchange.copy(tensor, tensor)
            self._zero_empty_slots(tensor, after)
        self._write(after)

    @torch.no_grad()
    def sum_gradients(self, gradients: Iterable[Tensor | None]) -> None:
        """Give all replicas of an expert the sum of their gradients, in place and with the same bits.

        Call it once before each step of the optimizer, after the last backward pass. Empty slots get zeros.
        """
        table, listed = self._agree_on_gradients(gradients)
        inward = [Copy(slot, slots[0]) for slots in replicas_in(table).values() for slot in slots[1:]]
        adding, sharing = self._exchange(inward), self._exchange([Copy(first, slot) for slot, first in inward])
        for gradient in listed:
            adding.add(gradient)
            sharing.copy(gradient, gradient)
            self._zero_empty_slots(gradient, table)

    @torch.no_grad()
    def gradient_norm(self, gradients: Iterable[Tensor | None]) -> Tensor:
        """After `sum_gradients`: return the 2-norm of all experts, each counted once. All ranks get the same bits."""
        table, listed = self._agree_on_gradients(gradients)
        own = [first.number for first, *_ in replicas_in(table).values() if first.rank == self._shape.rank]
        squares = []
        for gradient in listed:
            wide = torch.promote_types(gradient.dtype, torch.float32)
            norms = torch.stack([torch.linalg.vector_norm(slot, dtype=wide) for slot in gradient]).tolist()
            squares += [norms[number] * norms[number] for number in own]
        total = math.fsum(square for part in on_all_ranks(self._members(), lambda: squares) for square in part)
        return torch.tensor(math.sqrt(total), dtype=torch.float32, device=self.table.device)

    @torch.no_grad()
    def in_order(self, tensor: Tensor) -> Tensor:
        """Return a new tensor with this rank's `group.local_experts`, as a group without tables has them."""
        before, after, _ = self._agree(lambda: (table_in_order(self._shape), self._slotted("tensor", [tensor])))
        ordered = tensor.new_empty((len(self._shape.experts_of(self._shape.rank)), *tensor.shape[1:]))
        targets = {slots[0]: expert for expert, slots in replicas_in(after).items()}
        self._exchange(copies_to(before, targets)).copy(tensor, ordered)
        return ordered

    def _members(self) -> dist.ProcessGroup:
        if (members := connection_of(self._group).members()) is None:
            raise Error("the group's process group has been destroyed.")
        return members

    def _exchange(self, copies: list[Copy]) -> Exchange:
        return Exchange(self._members(), connection_of(self._group).device, copies)

    def _read(self) -> Table:
        """The host keeps no copy, since the caller or a checkpoint may have written the table."""
        return checked_table("placement.table", self.table, self._shape)

    def _write(self, table: Table) -> None:
        self.table.copy_(torch.tensor(table, dtype=torch.int32, device="cpu"))

    def _zero_empty_slots(self, tensor: Tensor, table: Table) -> None:
        for number, expert in enumerate(table[self._shape.rank]):
            if expert == EMPTY:
                tensor[number].zero_()

    def _slotted(
        self, name: str, tensors: Iterable[Tensor | None], optimizer: torch.optim.Optimizer | None = None
    ) -> list[Tensor]:
        """Return them and then their state, but for numbers that all slots share, such as the optimizer's step."""
        if isinstance(tensors, Tensor) or not isinstance(tensors, Iterable):
            raise Error(f"{name} is {type(tensors).__name__}, but must be a list of tensors.")
        if optimizer is not None and not isinstance(getattr(optimizer, "state", None), dict):
            raise Error(f"optimizer is {type(optimizer).__name__}, but must be a torch.optim.Optimizer.")
        named = {f"{name}[{at}]": tensor for at, tensor in enumerate(tensors)}
        for own, tensor in list(named.items()):
            if optimizer is not None and isinstance(tensor, Tensor):
                for key, state in sorted(optimizer.state.get(tensor, {}).items()):
                    if isinstance(state, Tensor) and (state.numel() > 1 or state.shape == tensor.shape):
                        named[f"the optimizer's {key} for {own}"] = state
        listed, starts = [], dict[int, str]()
        for own, tensor in named.items():
            if not isinstance(tensor, Tensor) or tensor.shape[:1] != (self._shape.slots,):
                found = list(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
                raise Error(f"{own} is {found}, but must be a tensor that starts with the {self._shape.slots} slots.")
            if tensor.numel() != 0 and starts.setdefault(tensor.data_ptr(), own) != own:
                raise Error(f"{own} has the memory of {starts[tensor.data_ptr()]}. Pass each tensor once.")
            listed.append(tensor)
        return listed

    def _agree(self, own: Callable[[], tuple[Table, list[Tensor]]]) -> tuple[Table, Table, list[Tensor]]:
        """Return the present table and what `own` gives. Ranks that differ in them would hang in an exchange."""
        tensors: list[Tensor] = []

        def described() -> tuple[Table, Table, list[object]]:
            target, tensors[:] = own()
            return self._read(), target, [(*tensor.shape, tensor.dtype) for tensor in tensors]

        found = on_all_ranks(self._members(), described)
        for rank, parts in enumerate(found):
            for at, name in enumerate(("placement.table", "table", "the tensors")):
                if parts[at] != found[0][at]:
                    raise Error(f"ranks 0 and {rank} differ in {name}: {_difference(found[0][at], parts[at])}.")
        return found[0][0], found[0][1], tensors

    def _agree_on_gradients(self, gradients: Iterable[Tensor | None]) -> tuple[Table, list[Tensor]]:
        def own() -> tuple[Table, list[Tensor]]:
            listed = self._slotted("gradients", gradients)
            for at, gradient in enumerate(listed):
                if isinstance(gradient, nn.Parameter) or not gradient.is_floating_point():
                    raise Error(f"gradients[{at}] is no gradient. Pass each parameter's grad.")
            return [], listed

        table, _, listed = self._agree(own)
        return table, listed


def _difference(first: Sequence[object], second: Sequence[object]) -> str:
    for at, (left, right) in enumerate(zip(first, second, strict=False)):
        if left != right:
            return f"entry {at} is {left} and {right}"
    return f"they have {len(first)} and {len(second)}"
