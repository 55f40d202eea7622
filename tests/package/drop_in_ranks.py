"""What each rank of test_drop_in.py runs: a layer in each algorithm through NVIDIA's package `nccl.ep`."""

import ctypes
import sys

import laneway

if "activate" in sys.argv:
    laneway.activate()

import nccl.core
import nccl.ep as ep
import plain_layer as plain
import torch
import torch.distributed as dist

DEVICE = "cuda" if "gpu" in sys.argv else "cpu"
RANK, RANKS = plain.join_ranks()
LOCAL_EXPERTS = plain.EXPERTS // RANKS
MOST_ROWS = RANKS * plain.MAX_TOKENS
DTYPES = {torch.float32: nccl.core.FLOAT32, torch.int32: nccl.core.INT32, torch.int64: nccl.core.INT64}


def open_device():
    """Return a function that waits for the default stream."""
    if DEVICE == "cuda":
        torch.cuda.set_device(RANK % torch.cuda.device_count())
        torch.cuda.synchronize()
        return torch.cuda.synchronize

    driver, context = ctypes.CDLL(None), ctypes.c_void_p()
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    driver.cuCtxSetCurrent(context)
    return driver.cuCtxSynchronize


def view(tensor):
    return (
        ep.Tensor(tensor)
        if tensor.is_cuda
        else ep.Tensor(tensor.data_ptr(), dtype=DTYPES[tensor.dtype], shape=tuple(tensor.shape))
    )


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def high_throughput(group, tokens, ids, weights, matrices, output):
    rows, row_weights = zeros(MOST_ROWS, plain.HIDDEN), zeros(MOST_ROWS, plain.TOPK)
    row_ids = zeros(MOST_ROWS, plain.TOPK, dtype=torch.int64)
    handle = group.create_handle(ep.Layout.FLAT, view(ids), stream=0)
    handle.dispatch(
        ep.DispatchInputs(tokens=view(tokens), topk_weights=view(weights)),
        ep.DispatchOutputs(tokens=view(rows), topk_weights=view(row_weights), topk_idx=view(row_ids)),
        stream=0,
    )
    finish()
    results = plain.layer(rows, row_ids, row_weights, matrices)
    handle.combine(ep.CombineInputs(tokens=view(results)), ep.CombineOutputs(tokens=view(output)), stream=0)
    finish()
    handle.destroy()


def low_latency(group, tokens, ids, weights, matrices, output):
    rows, counts = zeros(LOCAL_EXPERTS, MOST_ROWS, plain.HIDDEN), zeros(LOCAL_EXPERTS, dtype=torch.int32)
    handle = group.create_handle(ep.Layout.EXPERT_MAJOR, view(ids), stream=0)
    handle.dispatch(
        ep.DispatchInputs(tokens=view(tokens)),
        ep.DispatchOutputs(tokens=view(rows)),
        layout_info=ep.LayoutInfo(expert_counters=view(counts)),
        stream=0,
    )
    handle.complete(stream=0)
    finish()
    results = torch.tanh(rows @ matrices)
    sums = ep.CombineOutputs(tokens=view(output), topk_weights=view(weights))
    handle.combine(ep.CombineInputs(tokens=view(results)), sums, stream=0)
    handle.complete(stream=0)
    finish()
    handle.destroy()


finish = open_device()
sent = [bytes(nccl.core.get_unique_id().as_bytes) if RANK == 0 else None]
dist.broadcast_object_list(sent)
comm = nccl.core.Communicator.init(RANKS, RANK, nccl.core.UniqueId.from_bytes(sent[0]))
batch = plain.batch(RANK, plain.MAX_TOKENS - RANK)
for algorithm, layer in ((ep.Algorithm.HIGH_THROUGHPUT, high_throughput), (ep.Algorithm.LOW_LATENCY, low_latency)):
    config = ep.GroupConfig(
        algorithm=algorithm,
        num_experts=plain.EXPERTS,
        max_dispatch_tokens_per_rank=plain.MAX_TOKENS,
        max_recv_tokens_per_rank=MOST_ROWS,
        max_token_bytes=4 * plain.HIDDEN,
        max_num_sms=3,
    )
    group = ep.Group.create(comm, config)
    output = zeros(len(batch.ids), plain.HIDDEN)
    matrices = plain.matrices().chunk(RANKS)[RANK].to(DEVICE, torch.float32)
    with torch.no_grad():
        layer(group, *batch.to(DEVICE, torch.float32)[:3], matrices, output)
    plain.assert_close(output, plain.layer(*batch[:3], plain.matrices()), torch.float32)
    group.destroy()
    print(f"{layer.__name__} is right with {ep.get_lib_path().resolve()}, {ep.get_lib_version()}\n", end="", flush=True)
dist.destroy_process_group()
