"""The front's side of the rank processes."""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection, wait

from steps import Setup, Step

START_SECONDS = 1800
STEP_SECONDS = 300


class ClusterError(Exception):
    """A rank has failed, and the model cannot run without it."""


def run_rank(setup: Setup, index: int, front: Connection) -> None:
    """The front decides when Ctrl-C ends the ranks, and they do not outlive it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent is not None

    def end_with_parent() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    import rank  # Only the ranks need the model's code, which takes seconds to import.

    rank.serve(setup, index, front)


class Cluster:
    def __init__(self, setup: Setup) -> None:
        # The ranks are on one machine, and may share a GPU.
        usual = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_MULTI_RANK_GPU_ENABLE": "1"}
        os.environ.update(usual | {"NCCL_NVLS_ENABLE": "0"} | dict(os.environ))
        context = multiprocessing.get_context("spawn")
        self.pipes: list[Connection] = []
        self.processes = []
        for index in range(setup.ranks):
            near, far = context.Pipe()
            process = context.Process(target=run_rank, args=(setup, index, far), daemon=True)
            process.start()
            far.close()
            print(f"llm_server: rank {index} is process {process.pid}", file=sys.stderr)
            self.pipes.append(near)
            self.processes.append(process)

    async def await_start(self) -> None:
        await asyncio.to_thread(self.collect, START_SECONDS)

    async def run(self, steps: list[Step]) -> list[list[int]]:
        """Run a step on every rank, and return their tokens."""

        def exchange() -> list[list[int]]:
            for pipe, step in zip(self.pipes, steps, strict=True):
                with contextlib.suppress(ConnectionError):  # `collect` names the rank
                    pipe.send(step)
            return self.collect(STEP_SECONDS)

        return await asyncio.to_thread(exchange)

    def collect(self, seconds: float) -> list[list[int]]:
        answers: dict[int, list[int]] = {}
        while late := [index for index in range(len(self.pipes)) if index not in answers]:
            if not (ready := wait(self.pipes, seconds)):
                raise ClusterError(f"rank {late[0]} did not answer in {seconds} s.")
            index = next(index for index, pipe in enumerate(self.pipes) if pipe in ready)
            try:
                answer = self.pipes[index].recv()
            except (EOFError, ConnectionError):
                answer = f"rank {index} has ended."
            if isinstance(answer, str):
                raise ClusterError(answer)
            answers[index] = answer
        return [answers[index] for index in sorted(answers)]

    def watch(self) -> None:
        for index, process in enumerate(self.processes):
            if not process.is_alive():
                raise ClusterError(f"rank {index} has ended.")

    def end(self) -> None:
        """The ranks hold nothing that must be saved, and one that is killed cannot hang."""
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
