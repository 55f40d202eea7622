"""A rank: all of the model but the other ranks' experts, and the sequences that the front has given it."""

import collections
import math
import os
import sys
from datetime import timedelta
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist
import transformers
from attention import PACKED, History
from experts import load_split_model
from laneway.torch import Group
from steps import PREFILL_TOKENS, Piece, Setup, Step
from torch import Tensor


def choose(logits: Tensor, piece: Piece) -> int:
    # A GPU multiplies by the reciprocal, which is infinite for the smallest temperatures.
    if piece.temperature < 1e-30:
        return int(logits.argmax())
    chances, tokens = ((logits.double() - logits.max()) / piece.temperature).softmax(0).sort(descending=True)
    sums = chances.cumsum(0)
    likely = sums[: int((sums < piece.top_p).sum()) + 1]
    return int(tokens[(likely < piece.draw * likely[-1]).sum()])


class Rank:
    def __init__(self, setup: Setup, index: int) -> None:
        if torch.cuda.is_available():
            torch.cuda.set_device(index % torch.cuda.device_count())
        torch.set_num_threads(max(len(os.sched_getaffinity(0)) // setup.ranks, 1))
        dist.init_process_group("gloo", setup.meeting, rank=index, world_size=setup.ranks)
        self.setup, self.index, self.steps = setup, index, 0
        self.dtype: torch.dtype = getattr(
            torch, setup.dtype or ("bfloat16" if torch.cuda.is_available() else "float32")
        )
        self.prefill, self.decode = self.make_group(low_latency=False), self.make_group(low_latency=True)
        self.device = self.prefill.device
        self.model, self.layers = load_split_model(setup.folder, self.prefill, self.dtype, PACKED)
        self.histories: dict[int, History] = collections.defaultdict(History)

    def make_group(self, *, low_latency: bool) -> Group:
        """Both have rows for any routing, packed by slot, so no layer waits for the host or drops a token."""
        setup = self.setup
        slots = math.ceil(setup.experts / setup.ranks) + setup.spare_slots
        return Group(
            experts=setup.experts,
            topk=setup.topk,
            hidden=setup.hidden,
            dtype=self.dtype,
            low_latency=low_latency,
            layout="packed" if low_latency else "expert_major",
            capacity=None if low_latency else setup.ranks * PREFILL_TOKENS * min(setup.topk, slots),
            tables=True,
            spare_slots=setup.spare_slots,
            max_tokens=setup.batch if low_latency else PREFILL_TOKENS,
            sms=16 if torch.cuda.is_available() else 1,
            timeout=timedelta(seconds=120),
            zero_unused_rows=False,
        )

    @torch.inference_mode()
    def run(self, step: Step) -> list[int]:
        for sequence in step.ended:
            self.histories.pop(sequence, None)
        group = self.prefill if step.prefill else self.decode
        for layer in self.layers:
            layer.group = group
        tokens = self.advance(step.pieces) if step.pieces else self.lend_experts()
        group.check()
        self.steps += 1
        if self.setup.rebalance != 0 and self.steps % self.setup.rebalance == 0:
            self.rebalance((self.steps // self.setup.rebalance - 1) % len(self.layers))
        return tokens

    def rebalance(self, layer: int) -> None:
        """The layers take turns, since moving the weights of all would hold up a step."""
        hot = self.layers[layer].rebalance()
        if self.index == 0 and hot:
            print(f"llm_server: layer {layer} of experts has replicas of {sorted(hot)}", file=sys.stderr)

    def advance(self, pieces: list[Piece]) -> list[int]:
        packing = [(self.histories[piece.sequence], len(piece.tokens)) for piece in pieces]
        positions = [history.length + at for history, size in packing for at in range(size)]
        logits = self.model(
            torch.tensor([[token for piece in pieces for token in piece.tokens]], device=self.device),
            position_ids=torch.tensor([positions], device=self.device),
            logits_to_keep=torch.tensor([size for _, size in packing], device=self.device).cumsum(0) - 1,
            packing=packing,
            use_cache=False,
            output_router_logits=False,
        ).logits[0]
        for history, size in packing:
            history.length += size
        return [choose(row, piece) for row, piece in zip(logits, pieces, strict=True)]

    def lend_experts(self) -> list[int]:
        """A rank without tokens still makes every layer's calls, since the others need its experts."""
        tokens = torch.empty(0, self.setup.hidden, dtype=self.dtype, device=self.device)
        ids = torch.empty(0, self.setup.topk, dtype=torch.int64, device=self.device)
        for layer in self.layers:
            layer(tokens, ids, ids.float())
        return []


def serve(setup: Setup, index: int, front: Connection) -> None:
    """Answer the front's steps until it goes. The first answer says that the rank is ready, and a text is a failure."""
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        rank = Rank(setup, index)
        front.send([])
        while True:
            front.send(rank.run(front.recv()))
    except (EOFError, ConnectionError):
        return
    except Exception as error:
        front.send(f"rank {index}: {error}")
