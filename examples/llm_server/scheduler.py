"""Continuous batching: sequences join and leave between steps, and each stays on one rank."""

import asyncio
import collections
import contextlib
import itertools
import random
from dataclasses import dataclass, field

from cluster import Cluster
from steps import PREFILL_TOKENS, Piece, Step


@dataclass
class Sequence:
    unseen: list[int]
    """The tokens that the model has yet to see: the rest of the prompt, and later the last one that it made."""
    max_tokens: int
    end_tokens: set[int]
    temperature: float
    top_p: float
    dice: random.Random
    made: asyncio.Queue[int | None] = field(default_factory=asyncio.Queue)
    """Each new token, and None if the server stops."""
    count: int = 0
    ended: bool = False
    """Its reader sets this to leave early."""
    number: int = field(default_factory=itertools.count().__next__)

    def take(self, most: int) -> Piece:
        tokens, self.unseen = self.unseen[:most], self.unseen[most:]
        return Piece(self.number, tokens, self.temperature, self.top_p, 0 if self.unseen else self.dice.random())

    def accept(self, token: int) -> None:
        if not self.unseen:
            self.unseen = [token]
            self.count += 1
            self.ended |= self.count == self.max_tokens or token in self.end_tokens
            self.made.put_nowait(token)


class Scheduler:
    def __init__(self, cluster: Cluster, batch: int, queue: int) -> None:
        self.cluster, self.batch, self.queue = cluster, batch, queue
        self.waiting: collections.deque[Sequence] = collections.deque()
        self.running: list[list[Sequence]] = [[] for _ in cluster.pipes]
        self.arrived = asyncio.Event()
        self.stopped = False

    def unfinished(self) -> list[Sequence]:
        return [sequence for sequence in itertools.chain(self.waiting, *self.running) if not sequence.ended]

    def submit(self, sequence: Sequence) -> bool:
        """Return False if the queue is full."""
        if len(self.unfinished()) >= self.queue:
            return False
        if self.stopped:
            sequence.made.put_nowait(None)
        self.waiting.append(sequence)
        self.arrived.set()
        return True

    async def drive(self) -> None:
        """Run until a rank fails or the task is cancelled."""
        try:
            while True:
                if self.waiting or any(self.running):
                    await self.step()
                    continue
                self.arrived.clear()
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self.arrived.wait(), timeout=1)
                self.cluster.watch()
        finally:
            self.stopped = True
            for sequence in self.unfinished():
                sequence.made.put_nowait(None)

    async def step(self) -> None:
        """All ranks use one algorithm at a time. While a prompt is left, those that decode ride along with it."""
        ended = [[sequence.number for sequence in own if sequence.ended] for own in self.running]
        self.running = [[sequence for sequence in own if not sequence.ended] for own in self.running]
        while self.waiting and len(emptiest := min(self.running, key=len)) < self.batch:
            if not (sequence := self.waiting.popleft()).ended:
                emptiest.append(sequence)
        prefill = any(sequence.count == 0 for sequence in itertools.chain(*self.running))
        steps = [Step(prefill, ended=numbers) for numbers in ended]
        for own, step in zip(self.running, steps, strict=True):
            room = PREFILL_TOKENS
            # The oldest come first, so only prompts are left without room.
            for sequence in own:
                if room > 0:
                    step.pieces.append(sequence.take(room))
                    room -= len(step.pieces[-1].tokens)
        for own, tokens in zip(self.running, await self.cluster.run(steps), strict=True):
            for sequence, token in zip(own, tokens, strict=False):
                sequence.accept(token)
