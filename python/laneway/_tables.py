"""Tables on the host: checking one, and finding the copies between slots that a change or a sum needs."""

from typing import NamedTuple

import torch
from torch import Tensor

from laneway._connection import Shape
from laneway._library import Error

EMPTY = -1

Table = list[list[int]]
"""[ranks][slots]: the expert of each slot, or EMPTY."""


class Slot(NamedTuple):
    rank: int
    number: int


class Copy(NamedTuple):
    source: Slot
    target: Slot


def table_in_order(shape: Shape) -> Table:
    dealt = (shape.experts_of(rank) for rank in range(shape.ranks))
    return [[*experts, *[EMPTY] * (shape.slots - len(experts))] for experts in dealt]


def replicas_in(table: Table) -> dict[int, list[Slot]]:
    """Return each expert's slots, by rank and then by number."""
    replicas: dict[int, list[Slot]] = {}
    for rank, experts in enumerate(table):
        for number, expert in enumerate(experts):
            if expert != EMPTY:
                replicas.setdefault(expert, []).append(Slot(rank, number))
    return replicas


def checked_table(name: str, given: object, shape: Shape) -> Table:
    wanted = f"must have a whole number for each of the {shape.slots} slots of {shape.ranks} ranks"
    try:
        tensor = given if isinstance(given, Tensor) else torch.tensor(given, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise Error(f"{name} is a {type(given).__name__} that makes no tensor, but {wanted}.") from None
    if tensor.shape != (shape.ranks, shape.slots) or tensor.dtype not in (torch.int32, torch.int64):
        raise Error(f"{name} is {list(tensor.shape)} in {tensor.dtype}, but {wanted}.")
    table: Table = tensor.tolist()
    placed, experts = replicas_in(table).keys(), set(range(shape.experts))
    if unknown := placed - experts:
        raise Error(f"{name} names expert {min(unknown)}, but there are {shape.experts}, and -1 means an empty slot.")
    if missing := experts - placed:
        raise Error(f"{name} leaves out expert {min(missing)}. Every expert needs a slot.")
    return table


def copies_to(before: Table, targets: dict[Slot, int]) -> list[Copy]:
    """Fill each target with its expert: from its own rank if that has a replica, and else from each replica in turn."""
    replicas, copies = replicas_in(before), []
    for target, expert in targets.items():
        sources = replicas[expert]
        sources.append(sources.pop(0))
        copies.append(Copy(next((slot for slot in sources if slot.rank == target.rank), sources[-1]), target))
    return copies


def changed_slots(before: Table, after: Table) -> dict[Slot, int]:
    """Return those that get another expert, with that expert."""
    placed = ((slot, expert) for expert, slots in replicas_in(after).items() for slot in slots)
    return {slot: expert for slot, expert in placed if before[slot.rank][slot.number] != expert}
