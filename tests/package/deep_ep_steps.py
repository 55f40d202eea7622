"""Buffers and layers as the frameworks make them."""

import contextlib

import deep_ep
import torch.distributed as dist
from deep_ep_case import EXPERTS, HIDDEN, MAX_TOKENS, TOPK


@contextlib.contextmanager
def destroying(made):
    yield made
    made.destroy()


def buffer(**options):
    return destroying(deep_ep.Buffer(dist.group.WORLD, 1 << 30, 0, explicitly_destroy=True, **options))


def elastic_buffer(**options):
    shape = {"num_max_tokens_per_rank": MAX_TOKENS, "hidden": HIDDEN, "num_topk": TOPK}
    return destroying(deep_ep.ElasticBuffer(dist.group.WORLD, explicitly_destroy=True, **shape, **options))


def dispatch(made, x, ids, weights, **options):
    order = {
        key: options[key] for key in options.keys() & {"previous_event", "async_finish", "allocate_on_comm_stream"}
    }
    per_rank, per_host, per_expert, in_rank, event = made.get_dispatch_layout(ids, EXPERTS, **order)
    if options.get("previous_event") and options.get("async_finish"):
        options["previous_event"] = event
    return made.dispatch(x, None, per_rank, per_host, in_rank, per_expert, ids, weights, **options)


def layer(made, case):
    *received, _, handle, _ = dispatch(made, *case.inputs)
    case.check_flat(*received)
    case.check_sums(made.combine(case.run_flat(*received), handle)[0])


def low_latency_layer(made, case, without=()):
    rows, _, handle, _, _ = made.low_latency_dispatch(case.x, case.ids, MAX_TOKENS, EXPERTS, use_fp8=False)
    case.check_sums(made.low_latency_combine(case.run_blocks(rows), case.ids, case.weights, handle)[0], without)
