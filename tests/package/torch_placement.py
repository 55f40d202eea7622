"""The scenarios of `laneway.torch` for uneven experts, tables, replicas and the invariant sum, on any ranks."""

import functools
import runpy

import plain_layer as plain
import pytest
import torch
import torch.distributed as dist
from laneway import Error
from laneway.torch import Placement
from programs import ROOT
from torch.utils.checkpoint import checkpoint
from torch_case import PACKED, Case, check_in_graph, in_slots, make_group, run_experts, shuffled_table, split_layer
from torch_features import flat_layer, traced

make_placed_group = functools.partial(make_group, spare_slots=2)


def batch_sizes():
    return (24, 17, 0)[: dist.get_world_size()]


def uneven_experts():
    experts, dealt = {2: (7, [(0, 4), (4, 7)]), 3: (256, [(0, 86), (86, 171), (171, 256)])}[dist.get_world_size()]
    for options, layer in (({}, split_layer), ({"layout": "flat"}, flat_layer), ({"low_latency": True}, split_layer)):
        with make_group(experts=experts, **options) as group:
            assert group.local_experts == range(*dealt[dist.get_rank()])
            case = Case(group, batch_sizes(), experts=experts)
            case.check(layer(group), backward="low_latency" not in options)
            counts = group.statistics().expert_tokens
            assert counts.tolist() == [case.picks[expert] for expert in group.local_experts]


def tables_and_splits():
    for options, layer, splits in (
        ({}, split_layer, (None, "first", "even")),
        ({"sum": "by_rank", "alignment": 4, "capacity": 200}, split_layer, ("by_batch",)),
        ({"layout": "flat"}, flat_layer, (None, "even")),
        ({"low_latency": True}, split_layer, (None, "even")),
        (PACKED, split_layer, ("even",)),
    ):
        with make_placed_group(**options) as group:
            for seed, split in enumerate(splits):
                placement = Placement(group, shuffled_table(group, seed), split=split)
                case = Case(group, batch_sizes(), placement=placement)
                case.check(layer(group, placement), backward="low_latency" not in options)


def the_split_decides_among_replicas():
    with make_placed_group() as group:
        tokens = torch.ones(20, plain.HIDDEN, device=group.device)
        ids = torch.tensor([[0, -1, -1]] * 20, device=group.device)
        for split, rows in ((None, [20, 20]), ("even", [20, 20]), ("first", [40, 0])):
            placement = Placement(group, shuffled_table(group, 0), split=split)
            received = group.dispatch(tokens, ids, ids.float(), placement=placement)
            assert received.counts.sum() == rows[dist.get_rank()]


def calls_follow_the_routing_and_not_the_table():
    def layer(tokens, ids, weights, matrices):
        placement.table.copy_(shuffled_table(group, 1))
        received = group.start_dispatch(tokens.detach() + 1, ids, weights, placement=placement).wait()
        received = group.redispatch(tokens, received)
        placement.table.copy_(shuffled_table(group, 2))
        return group.combine(run_experts(received, matrices), received)

    for low in (False, True):
        with make_placed_group(low_latency=low) as group:
            placement = Placement(group, shuffled_table(group, 1))
            case = Case(group, placement=placement)
            found = case.step(layer, backward=not low)
            placement.table.copy_(shuffled_table(group, 1))
            case.compare(found)


def layers_have_their_own_tables_and_are_recomputed():
    with make_placed_group() as group:
        placements = [Placement(group, shuffled_table(group, seed)) for seed in (3, 4)]
        cases = [Case(group, seed=seed, placement=placement) for seed, placement in enumerate(placements)]
        outputs = [checkpoint(split_layer(group, case.placement), *case.inputs, use_reentrant=False) for case in cases]
        for case, output in zip(cases, outputs, strict=True):
            case.compare([output, *torch.autograd.grad(output, case.leaves, case.batch.output_grads)])


def compiled_code_reads_a_changed_table():
    for low in (False, True):
        with make_placed_group(low_latency=low) as group:
            placement = Placement(group)
            layer = traced(split_layer(group, placement))
            for seed, stance in enumerate(("default", "fail_on_recompile")):
                placement.move(shuffled_table(group, seed), [])
                case = Case(group, placement=placement)
                with torch.compiler.set_stance(stance), torch.set_grad_enabled(not low):
                    case.check(layer, backward=not low)
        torch.compiler.reset()


def graphs_read_a_changed_table():
    for low in (False, True):
        with make_placed_group(low_latency=low) as group:
            placement = Placement(group)
            tables = [shuffled_table(group, seed) for seed in range(3)]
            check_in_graph(group, split_layer(group, placement), not low, placement, tables.pop)


def exact_results(group, batch, dtype, placement=None, backward=True):
    """Each expert scales its rows by numbers of its own, which gives the same bits in any batch."""
    tokens, ids, weights, output_grads = batch.to(group.device, dtype)
    weights = (weights / 3).detach().requires_grad_()
    received = group.dispatch(tokens, ids, weights, placement=placement)
    gains = in_slots(plain.numbers(9, plain.EXPERTS, plain.HIDDEN), group, placement).to(dtype)
    rows = torch.arange(len(received.tokens), device=group.device)[:, None]
    slots = ((rows >= received.offsets) & (rows < received.offsets + received.counts)).int().argmax(1)
    output = group.combine(received.tokens * gains[slots], received)
    return [output, *(torch.autograd.grad(output, (tokens, weights), output_grads) if backward else [])]


def bits_depend_on_no_placement_batch_or_algorithm():
    def matches(group, placement=None, tokens=slice(None), backward=True):
        part = plain.Batch(*(tensor[tokens] for tensor in batch))
        found = {dtype: exact_results(group, part, dtype, placement, backward) for dtype in wanted}
        pairs = (pair for dtype in wanted for pair in zip(found[dtype], wanted[dtype], strict=False))
        return all(torch.equal(tensor, whole[tokens]) for tensor, whole in pairs)

    rank = dist.get_rank()
    batch = plain.batch(rank, plain.MAX_TOKENS)
    alone = [dist.new_group([member]) for member in range(dist.get_world_size())][rank]
    with make_group(alone, sum="invariant") as group:
        wanted = {dtype: exact_results(group, batch, dtype) for dtype in (torch.bfloat16, torch.float32)}
    with make_group(sum="invariant") as group:
        assert matches(group)
    with make_group() as group:
        assert not matches(group)
    for low in (False, True):
        with make_placed_group(low_latency=low) as group:
            for seed, split in enumerate((None, "even")):
                placement = Placement(group, shuffled_table(group, seed), split=split)
                assert matches(group, placement, backward=not low)
                assert matches(group, placement, slice(3 + rank, None, 2), backward=not low)


def a_chosen_table_evens_out_the_ranks():
    with make_placed_group() as group:
        placement = Placement(group)
        tokens = torch.ones(20, plain.HIDDEN, device=group.device)
        ids = torch.tensor([[0, 1, 2]] * 20, device=group.device)
        counts = group.dispatch(tokens, ids, ids.float(), placement=placement).counts
        assert counts.sum() == [120, 0][dist.get_rank()]
        table = placement.choose(counts)
        assert torch.equal(table, placement.choose(group.statistics().expert_tokens))
        assert torch.equal(table, placement.choose(ids.flatten().bincount(minlength=plain.EXPERTS), per="expert"))
        placement.move(table, [])
        counts = group.dispatch(tokens, ids, ids.float(), placement=placement).counts
        assert counts.sum() == 60
        assert torch.equal(table, placement.choose(counts))


def a_chosen_table_can_outlive_a_rank():
    with make_placed_group(spare_slots=4, low_latency=True) as group:
        placement, counts = Placement(group), torch.tensor([900] + [1] * (plain.EXPERTS - 1))
        table = placement.choose(counts, per="expert", min_replicas=2)
        assert table.sort().values.tolist() == [list(range(plain.EXPERTS))] * 2


def check_moves(group):
    placement = Placement(group)
    wholes = [
        plain.numbers(1, plain.EXPERTS).float(),
        plain.numbers(2, plain.EXPERTS, 5, 3).bfloat16(),
        plain.numbers(3, plain.EXPERTS, 7).to(torch.float8_e4m3fn).view(torch.uint8),
        # Too large for one step of an exchange.
        torch.arange(plain.EXPERTS * 3 * 1_000_003, dtype=torch.int32).view(plain.EXPERTS, 3, -1),
    ]
    tensors = [in_slots(whole, group, placement) for whole in wholes]
    tensors[1] = tensors[1].mT.contiguous().mT
    for table in (shuffled_table(group, 0), shuffled_table(group, 5).tolist(), shuffled_table(group, 5).flip(0)):
        placement.move(table, [tensors[0], tensors[1], tensors[2].view(torch.float8_e4m3fn), tensors[3]])
        assert placement.table.tolist() == torch.as_tensor(table).tolist()
        for tensor, whole in zip(tensors, wholes, strict=True):
            assert torch.equal(tensor, in_slots(whole, group, placement))
    for tensor, whole in zip(tensors, wholes, strict=True):
        assert torch.equal(placement.in_order(tensor).cpu(), whole[group.local_experts])


def experts_move_in_place():
    with make_placed_group() as group:
        check_moves(group)
        # Replicas that differ show that a slot which keeps its expert is not written.
        placement, table = Placement(group, shuffled_table(group, 0)), shuffled_table(group, 0)
        marks = torch.full((group.slots,), dist.get_rank() + 1, device=group.device)
        table[:, 1:] = table[:, 1:].flip(0)
        placement.move(table, [marks])
        assert marks[0] == dist.get_rank() + 1
        loaded = Placement(group)
        loaded.load_state_dict(placement.state_dict())
        assert loaded.local_experts == table[dist.get_rank()].tolist()


def check_sums(group):
    placement = Placement(group, shuffled_table(group, 2))
    table = placement.table.cpu()
    parts = plain.numbers(4, *table.shape, 33).bfloat16()
    sums = torch.zeros(plain.EXPERTS, 33)
    for expert, part in zip(table.flatten(), parts.flatten(0, 1), strict=True):
        if expert >= 0:
            sums[expert] += part
    gradient = parts[dist.get_rank()].to(group.device)
    placement.sum_gradients([gradient])
    assert torch.equal(gradient, in_slots(sums.bfloat16(), group, placement))
    torch.testing.assert_close(placement.gradient_norm([gradient]).cpu(), sums.bfloat16().float().norm())


def replicas_get_one_gradient_that_counts_once():
    with make_placed_group() as group:
        check_sums(group)


def training_through_moves_matches_training_without():
    example = runpy.run_path(ROOT / "examples/rebalance.py")
    with make_group(experts=example["EXPERTS"], topk=example["TOPK"], spare_slots=1) as group:
        before, after = example["compare"](group)
    assert before > 1.5
    assert after < 1.05


def experts_move_over_nccl():
    members = dist.new_group(backend="nccl")
    with make_placed_group(members) as group:
        check_moves(group)
        check_sums(group)
    dist.destroy_process_group(members)


def mistakes_with_placements_are_named():
    for options, words in (
        ({"spare_slots": -1}, "spare_slots is -1"),
        ({"spare_slots": 1 + dist.get_rank()}, "Group: spare_slots is 1 on rank 0 but 2 on rank 1"),
        ({"sum": "exact"}, "sum is 'exact'"),
        ({"sum": "invariant", "layout": "flat"}, "needs the expert-major layout"),
        ({"experts": 1, "topk": 1}, "leaves some of 2 ranks none"),
    ):
        with pytest.raises(Error, match=words):
            make_group(**options)
    with make_placed_group() as group, make_group() as without_tables:
        placement, rank, table = Placement(group), dist.get_rank(), shuffled_table(group, 0)
        batch, numbers = Case(group).inputs[:3], torch.ones(group.slots, 2, device=group.device)
        parameter = torch.nn.Parameter(numbers.clone())
        parameter.sum().backward()
        for words, call in {
            "needs a group with spare_slots": lambda: Placement(without_tables),
            "or tables=True": lambda: without_tables.dispatch(*batch, placement=placement),
            "needs a Placement": lambda: group.dispatch(*batch),
            "split is 'odd'": lambda: Placement(group, split="odd"),
            "the 6 slots of 2 ranks": lambda: Placement(group, table[:, 1:]),
            "names expert 8": lambda: Placement(group, table + 1),
            "leaves out expert 7": lambda: placement.move(table.clamp(max=7 - rank), [numbers]),
            "differ in table": lambda: placement.move(shuffled_table(group, rank), [numbers]),
            "differ in the tensors": lambda: placement.move(table, [numbers[:, rank:]]),
            "starts with the 6 slots": lambda: placement.move(table, [numbers[rank:]]),
            "a list of tensors": lambda: placement.move(table, numbers),
            "Pass each tensor once": lambda: placement.move(table, [numbers, numbers]),
            "zero_grad": lambda: placement.move(table, [parameter]),
            "is no gradient": lambda: placement.sum_gradients([parameter]),
            r"gradients\[0\] is NoneType": lambda: placement.sum_gradients([numbers if rank else None]),
            "tensor of 6 entries": lambda: placement.choose(torch.ones(plain.EXPERTS)),
            "min_replicas is 3": lambda: placement.choose(numbers[:, 0], min_replicas=3),
            "differ in min_replicas": lambda: placement.choose(numbers[:, 0], min_replicas=1 + rank),
            "and 16 slots": lambda: placement.choose(numbers[:, 0], min_replicas=2),
            "counts has -1": lambda: placement.choose(-numbers[:, 0]),
        }.items():
            with pytest.raises(Error, match=words):
                call()
        assert (numbers == 1).all()
        Case(group, placement=placement).check(split_layer(group, placement))
        with pytest.raises(Error, match="another placement table or split than rank"):
            group.dispatch(*batch, placement=Placement(group, shuffled_table(group, rank)))
    with make_placed_group(low_latency=True) as group, pytest.raises(Error, match="needs low_latency=False"):
        group.dispatch(*batch, placement=Placement(group, split="by_batch"))


ON_ANY_RANKS = [
    uneven_experts,
    tables_and_splits,
    bits_depend_on_no_placement_batch_or_algorithm,
    experts_move_in_place,
    replicas_get_one_gradient_that_counts_once,
]
SCENARIOS = [
    *ON_ANY_RANKS,
    the_split_decides_among_replicas,
    calls_follow_the_routing_and_not_the_table,
    layers_have_their_own_tables_and_are_recomputed,
    compiled_code_reads_a_changed_table,
    a_chosen_table_evens_out_the_ranks,
    a_chosen_table_can_outlive_a_rank,
    training_through_moves_matches_training_without,
    mistakes_with_placements_are_named,
]
GPU_SCENARIOS = [graphs_read_a_changed_table, experts_move_over_nccl]
