"""PyTorch ranks as threads of one process, whose kernels run at once on one GPU. Processes would take turns on it.

While a kernel waits for a peer, anything that waits for the whole GPU deadlocks: loading a kernel, or allocating or
freeing memory. So run each step once on a group of one rank, `reserve` memory, and `meet` before the next launch.
"""

import contextlib
import os
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, Store

VARIABLES = {
    "CUDA_DEVICE_MAX_CONNECTIONS": "32",  # two streams on one hardware queue would wait for each other
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_MULTI_RANK_GPU_ENABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MAX_CTAS": "4",
}
# Without this flag of the driver's, a GPU is split along its clusters of SMs, which differ in size.
IGNORE_SM_COSCHEDULING = 1


@dataclass
class Rank:
    members: dist.ProcessGroup
    streams: list[torch.cuda.Stream]
    """Two on a GPU, of which the first is current, and none on the emulator."""

    def meet(self) -> None:
        """Wait for all ranks and their streams. A little work on each at one time gives it a hardware queue."""
        for _ in range(4):
            for stream in self.streams:
                with torch.cuda.stream(stream):
                    torch.zeros(1, device="cuda")
                stream.synchronize()
            self.members.barrier().wait()

    def reserve(self, *sizes: int) -> None:
        """Collective. Leave that many bytes for each stream in PyTorch's cache, and some for small tensors."""
        self.meet()
        if self.streams and self.members.rank() == 0:
            torch.cuda.empty_cache()
        self.meet()
        for stream, size in zip(self.streams, sizes, strict=False):
            with torch.cuda.stream(stream):
                [torch.empty(part, dtype=torch.uint8, device="cuda") for part in (size, *[1 << 20] * 16)]
        self.meet()


def process_group(store: Store, rank: int, ranks: int) -> dist.ProcessGroup:
    """One that belongs to no process, unlike those of `init_process_group`."""
    group, gloo = dist.ProcessGroup(store, rank, ranks), dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(gloo)
    group._register_backend(torch.device("cpu"), gloo, dist.ProcessGroupGloo(store, rank, ranks, timedelta(minutes=10)))
    return group


def lone_rank(streams: list[torch.cuda.Stream]) -> Rank:
    return Rank(process_group(HashStore(), 0, 1), streams)


def partitioned_streams(ranks: int, sms: int) -> list[list[torch.cuda.Stream]]:
    """Return two streams for each rank, on a green context that holds the rank to its own SMs."""
    from cuda.bindings import driver

    def checked(outcome: tuple[Any, ...]) -> Any:  # noqa: ANN401
        if outcome[0] != driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"cannot give {ranks} ranks {sms} SMs each: {outcome[0].name}")
        return outcome[1]

    torch.zeros(1, device="cuda")
    device = checked(driver.cuDeviceGet(torch.cuda.current_device()))
    whole = checked(driver.cuDeviceGetDevResource(device, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    parts = checked(driver.cuDevSmResourceSplitByCount(ranks, whole, IGNORE_SM_COSCHEDULING, sms))
    if [part.sm.smCount for part in parts] != [sms] * ranks:
        raise RuntimeError(f"cannot give {ranks} ranks {sms} SMs each: got {[part.sm.smCount for part in parts]}")
    streams: list[list[torch.cuda.Stream]] = []
    for part in parts:
        description = checked(driver.cuDevResourceGenerateDesc([part], 1))
        flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        context = checked(driver.cuGreenCtxCreate(description, device, flags))
        made = [
            driver.cuGreenCtxStreamCreate(context, driver.CUstream_flags.CU_STREAM_NON_BLOCKING, 0) for _ in range(2)
        ]
        streams.append([torch.cuda.ExternalStream(int(checked(stream))) for stream in made])  # type: ignore[no-untyped-call]
    return streams


def run_threads(streams: list[list[torch.cuda.Stream]], body: Callable[[Rank], None]) -> None:
    """Run `body` on a thread for each rank. If one raises, the process exits, since the others may wait for it."""
    store = HashStore()

    def run(number: int) -> None:
        own = streams[number]
        try:
            # Autograd's own thread would queue one rank's backward pass after another.
            with (
                torch.cuda.stream(own[0]) if own else contextlib.nullcontext(),
                torch.autograd.set_multithreading_enabled(False),
            ):
                body(Rank(process_group(store, number, len(streams)), own))
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    threads = [threading.Thread(target=run, args=(number,)) for number in range(len(streams))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
