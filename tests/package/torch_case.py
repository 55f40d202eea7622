"""Groups and layers of `laneway.torch`, beside the plain layer."""

from collections import Counter
from datetime import timedelta

import plain_layer as plain
import torch
import torch.distributed as dist
from laneway.torch import Group

SHAPE = {"experts": plain.EXPERTS, "topk": plain.TOPK, "hidden": plain.HIDDEN, "max_tokens": plain.MAX_TOKENS}
PACKED = {"low_latency": True, "layout": "packed", "alignment": 8}


def make_group(process_group=None, **options):
    usual = {"dtype": torch.float32, "sms": 3, "timeout": timedelta(seconds=120)}
    return Group(process_group, **SHAPE | usual | options)


def run_experts(received, matrices):
    """It has static shapes and never waits for the GPU, so that it can be traced and captured."""
    rows = torch.arange(received.tokens.shape[0], device=matrices.device)[:, None]
    belongs = (rows >= received.offsets) & (rows < received.offsets + received.counts)
    tokens = torch.where(belongs.any(1, keepdim=True), received.tokens, 0)
    results = (torch.tanh(tokens @ matrices) * belongs.T[:, :, None]).sum(0)
    return torch.where(belongs.any(1, keepdim=True), results, torch.nan)


def split_layer(group, placement=None):
    def layer(tokens, ids, weights, matrices):
        received = group.dispatch(tokens, ids, weights, placement=placement)
        return group.combine(run_experts(received, matrices), received)

    return layer


def shuffled_table(group, seed):
    """Expert `seed` is on every rank and twice on the last, and some slots are empty."""
    ranks = dist.get_world_size()
    others = [expert for expert in range(plain.EXPERTS) if expert != seed]
    others += [-1] * (ranks * (group.slots - 1) - 1 - len(others))
    mixed = torch.tensor(others)[torch.randperm(len(others), generator=torch.Generator().manual_seed(seed))]
    rest = torch.cat([mixed, torch.tensor([seed])]).view(ranks, -1)
    return torch.cat([torch.full((ranks, 1), seed), rest], 1).roll(seed, 1)


def in_slots(whole, group, placement=None):
    """Return this rank's part of a tensor with an entry for each expert. Empty slots get zeros."""
    experts = list(group.local_experts) if placement is None else placement.local_experts
    return torch.cat([whole, torch.zeros_like(whole[:1])])[experts].to(group.device)


class Case:
    """One batch on each rank, and what the plain layer makes of them all."""

    def __init__(
        self,
        group,
        counts=(24, 17),
        dtype=torch.float32,
        seed=0,
        repeats=1,
        rank=None,
        experts=plain.EXPERTS,
        placement=None,
    ):
        rank = dist.get_rank() if rank is None else rank
        batches = [plain.batch(seed + 10 * index, count, experts) for index, count in enumerate(counts)]
        self.dtype, self.placement = dtype, placement
        self.picks = Counter(expert for batch in batches for expert in batch.ids.flatten().tolist())
        self.batch = batches[rank].to(group.device, dtype)
        self.matrices = in_slots(plain.matrices(experts), group, placement).to(dtype).requires_grad_()
        self.inputs = (*self.batch[:3], self.matrices)
        self.leaves = (self.batch.tokens, self.batch.weights, self.matrices)

        matrices = plain.matrices(experts).requires_grad_()
        for index, batch in enumerate(batches):
            tokens, ids, weights, output_grads = batch.to("cpu", torch.float64)
            output = tokens
            for _ in range(repeats):
                output = plain.layer(output, ids, weights, matrices)
            output.backward(output_grads)
            if index == rank:
                self.wanted = [output, tokens.grad, weights.grad]
        self.wanted.append(in_slots(matrices.grad, group, placement).cpu())

    def step(self, layer, backward=True):
        output = layer(*self.inputs)
        return [output, *(torch.autograd.grad(output, self.leaves, self.batch.output_grads) if backward else [])]

    def compare(self, found):
        if self.placement is not None:
            self.placement.sum_gradients(found[3:])
        for tensor, wanted in zip(found, self.wanted, strict=False):
            plain.assert_close(tensor, wanted, self.dtype)

    def check(self, layer, backward=True):
        self.compare(self.step(layer, backward))


def check_in_graph(group, layer, backward, placement=None, next_table=None):
    """With a placement, the experts move to `next_table()` before each replay."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        captured = Case(group, placement=placement)
        captured.check(layer, backward)
        with torch.cuda.graph(graph, stream=stream):
            found = captured.step(layer, backward)
        for seed in (100, 200, 300):
            if placement is not None:
                placement.move(next_table(), [captured.matrices])
            case = Case(group, seed=seed, placement=placement)
            for static, new in zip(captured.batch, case.batch, strict=True):
                static.detach().copy_(new.detach())
            graph.replay()
            case.compare(found)
