"""examples/moe_server against the same layers in one process."""

import contextlib
import functools
import gzip
import os
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from programs import ROOT, run
from prometheus_client.parser import text_string_to_metric_families
from servers import Server, state_of, wait_until

LAYERS, HIDDEN, INNER, EXPERTS, TOPK = 3, 64, 128, 8, 3
SHAPE = f"--layers {LAYERS} --hidden {HIDDEN} --inner {INNER} --experts {EXPERTS} --topk {TOPK} --small-batch 4".split()
FORWARD = "/v1/forward"


def program(target):
    return ROOT / "build/examples/moe_server" / ("moe_server" if target == "gpu" else "moe_server_emulated")


def start(target, *options, ranks=2, command=None):
    return Server(
        *command or [program(target)], *SHAPE, "--ranks", ranks, *options, NCCL_EP_COMM_SMS="2", NCCL_EP_DEBUG="1"
    )


@functools.cache
def matrix(layer, kind, expert, inputs, outputs):
    bits = np.arange(1, inputs * outputs + 1, dtype=np.uint64) + np.uint64((1024 * (3 * layer + kind) + expert) << 32)
    for _ in range(2):
        bits = (bits ^ bits >> np.uint64(31)) * np.uint64(0x9E3779B97F4A7C15)
    return ((bits >> np.uint64(40)) / 2**23 - 1).reshape(inputs, outputs) * np.sqrt(3 / inputs)


def reference(tokens, lost=()):
    """Return the outputs without the lost experts, and the tokens of each expert."""
    counts = np.zeros(EXPERTS)
    for layer in range(LAYERS):
        normalized = tokens / np.sqrt((tokens**2).mean(1, keepdims=True) + 1e-6)
        logits = normalized @ matrix(layer, 0, 0, HIDDEN, EXPERTS)
        weights = np.where(logits >= np.sort(logits)[:, -TOPK, None], np.exp(logits), 0)
        weights /= weights.sum(1, keepdims=True)
        counts += (weights > 0).sum(0)
        for expert in set(range(EXPERTS)) - set(lost):
            gate, value = np.split(normalized @ matrix(layer, 1, expert, HIDDEN, 2 * INNER), 2, axis=1)
            result = gate / (1 + np.exp(-gate)) * value @ matrix(layer, 2, expert, INNER, HIDDEN)
            tokens = tokens + weights[:, expert, None] * result
    return tokens, counts


def tokens_for(seed, count):
    return np.random.default_rng(seed).normal(size=(count, HIDDEN)).round(3)


def check(server, seed, count, lost_ranks=(), ranks=4):
    """Return the reference's tokens for each expert. The experts lie in order."""
    lost = [expert for expert in range(EXPERTS) if expert * ranks // EXPERTS in lost_ranks]
    tokens = tokens_for(seed, count)
    status, answer = server.ask(FORWARD, {"tokens": tokens.tolist()})
    assert status == 200, answer
    assert (answer["degraded"], answer["lost_ranks"]) == (bool(lost_ranks), list(lost_ranks))
    assert answer["lost_experts"] == lost
    outputs, counts = reference(tokens, lost)
    np.testing.assert_allclose(answer["outputs"], outputs, atol=1e-4, rtol=0)
    return counts


def metric(server, name):
    families = text_string_to_metric_families(server.ask("/metrics")[1])
    return [sample.value for family in families for sample in family.samples if sample.name == name]


@pytest.mark.parametrize(("ranks", "kind"), [(1, []), (2, []), (4, []), (3, ["--threads"])], ids=str)
def test_32_clients_get_the_outputs_of_one_process(target, ranks, kind):
    sizes = [1, 2, 5, 1, 40, 3, 17, 1] * 12
    with start(target, *kind, "--large-batch", 64, ranks=ranks) as server, ThreadPoolExecutor(32) as clients:
        # One token leaves ranks without work, and 300 take several batches.
        counts = check(server, 1000, 1)
        assert metric(server, "moe_batches_total") == [1, 0]
        counts += check(server, 1001, 300)
        assert metric(server, "moe_batches_total")[1] >= 2
        counts += sum(clients.map(functools.partial(check, server), range(len(sizes)), sizes))
        assert sum(metric(server, "moe_batches_total")) < len(sizes)
        assert metric(server, "moe_expert_tokens_total") == counts.tolist()
        waits = metric(server, "moe_wait_seconds_total")
        assert len(waits) == ranks**2
        assert sum(waits) > 0 or ranks == 1
        assert server.printed().count("2 SMs for dispatch and 2 for combine") == 2
        server.press_ctrl_c()
        assert server.exit_status() == 0


@pytest.mark.parametrize("count", [3, 100], ids=["low latency", "high throughput"])
def test_ranks_that_die_or_stall_are_masked(target, count):
    with start(target, "--timeout-ms", 1500, ranks=4) as server, ThreadPoolExecutor() as clients:
        check(server, 1, count)
        ranks = server.ranks()
        # Stopping it first makes sure that it dies during the batch.
        os.kill(ranks[0], signal.SIGSTOP)
        interrupted = clients.submit(check, server, 2, count, [0])
        wait_until(lambda: sum(metric(server, "moe_batches_total")) >= 2)
        os.kill(ranks[0], signal.SIGKILL)
        interrupted.result()
        assert server.ask("/health") == (200, {"status": "degraded", "lost_ranks": [0], "hidden": HIDDEN})

        os.kill(ranks[2], signal.SIGSTOP)
        check(server, 3, count, [0, 2])
        os.kill(ranks[3], signal.SIGKILL)
        wait_until(lambda: metric(server, "moe_lost_ranks") == [3])
        check(server, 4, count, [0, 2, 3])
        os.kill(ranks[1], signal.SIGKILL)
        assert server.exit_status() == 1
        assert "every rank is lost" in server.printed()


def test_replicas_stand_in_for_a_lost_rank(target):
    # Three ranks with 3 + 3 slots hold every expert twice.
    with start(target, "--spare-slots", 3, "--timeout-ms", 1500, ranks=3) as server, ThreadPoolExecutor() as clients:

        def ask(count):
            status, answer = server.ask(FORWARD, {"tokens": tokens_for(count, count).tolist()})
            assert status == 200, answer
            return answer

        counts = check(server, 1, 3) + check(server, 2, 100)
        assert metric(server, "moe_batches_total") == [1, 1]
        assert metric(server, "moe_expert_tokens_total") == counts.tolist()
        before = {count: ask(count)["outputs"] for count in (9, 100)}
        ranks = server.ranks()
        os.kill(ranks[0], signal.SIGSTOP)
        interrupted = clients.submit(ask, 9)
        wait_until(lambda: sum(metric(server, "moe_batches_total")) >= 5)
        os.kill(ranks[0], signal.SIGKILL)
        for count, answer in ((9, interrupted.result()), (100, ask(100))):
            assert (answer["degraded"], answer["lost_ranks"], answer["lost_experts"]) == (False, [0], [])
            # cuBLAS's bits may depend on the shape of a product.
            np.testing.assert_allclose(answer["outputs"], before[count], atol=1e-4 if target == "gpu" else 0, rtol=0)
        assert server.ask("/health") == (200, {"status": "ok", "lost_ranks": [0], "hidden": HIDDEN})

        os.kill(ranks[2], signal.SIGKILL)
        wait_until(lambda: metric(server, "moe_lost_experts") == [EXPERTS - 6])
        answer = ask(9)
        assert (answer["degraded"], answer["lost_ranks"], len(answer["lost_experts"])) == (True, [0, 2], EXPERTS - 6)
        outputs, _ = reference(tokens_for(9, 9), answer["lost_experts"])
        np.testing.assert_allclose(answer["outputs"], outputs, atol=1e-4, rtol=0)
        assert server.ask("/health")[1]["status"] == "degraded"


def test_bad_requests_are_named_and_stall_nobody():
    token = [0.5] * HIDDEN
    with start("emulator", command=[ROOT / "dev", "moe-server", "--emulate"]) as server:
        unfinished = server.begin(FORWARD, {"tokens": [token]}, missing=9)
        server.begin(FORWARD, {"tokens": [token]}, missing=9).close()
        server.begin(FORWARD, {"tokens": [token] * 50}).close()
        for body, headers, status, words in (
            (b"", {}, 400, "not JSON"),
            (b'{"tokens": "\xff', {}, 400, "not JSON"),
            (b"[" * 200_000 + b"]" * 200_000, {}, 400, "must be"),
            (b'{"tokens": [[1e999]]}', {}, 400, "not JSON"),
            (b'{"other": ' + b"[0," * 200_000, {}, 400, "must be"),
            ({"tokens": [[*token, 1]]}, {}, 400, "token 0 is not"),
            ({"tokens": [[token]]}, {}, 400, "token 0 is not"),
            ({"tokens": token}, {}, 400, "token 0 is not"),
            (b"--x--\r\n", {"Content_Type": "multipart/form-data; boundary=x"}, 400, "not JSON"),
            ({"tokens": []}, {}, 400, "at least one token of 64 numbers"),
            ({"tokens": [token, token[1:]]}, {}, 400, "token 1 is not"),
            ({"tokens": [["0.5"] * HIDDEN]}, {}, 400, "token 0 is not"),
            ({"tokens": [[1e30] * HIDDEN]}, {}, 400, "1e15"),
            ({"tokens": [token] * 4097}, {}, 413, "4096 tokens"),
            (b" " * (33 << 20), {}, 413, "32 MiB"),
            (iter([b" " * (1 << 20)] * 33), {}, 413, "32 MiB"),
            (gzip.compress(b" " * (33 << 20)), {"Content_Encoding": "gzip"}, 415, "compressed"),
        ):
            found, answer = server.ask(FORWARD, body, **headers)
            assert (found, words in answer["error"]) == (status, True), answer
        assert server.ask("/elsewhere")[0] == 404
        check(server, 1, 30)
        assert server.ask(FORWARD, {"id": [{"tokens": 1}], "tokens": [token], "more": 2})[0] == 200
        # What `curl -d` says.
        form = {"Content_Type": "application/x-www-form-urlencoded"}
        assert server.ask(FORWARD, {"tokens": [[0] * HIDDEN, [1e15] * HIDDEN] * 50}, **form)[0] == 200
        with unfinished:
            assert unfinished.recv(100) == b""
        assert "cannot listen" in run(program("emulator"), "--port", str(server.port), succeeds=False)
        load = [sys.executable, ROOT / "examples/moe_server/load.py", "--clients", "2", "--seconds", "1"]
        assert "requests a second, p50" in run(*load, "--port", str(server.port))
        server.process.kill()
        assert server.exit_status() != 0


def test_no_route_holds_more_than_its_limits():
    with start("emulator") as server, ThreadPoolExecutor(24) as clients:
        for path, body, headers, status in (
            (FORWARD, b"[" * (31 << 20), {}, 400),
            (FORWARD, b"\n" * (31 << 20) + b"x", {}, 400),
            (FORWARD, b'{"other": [' + b"[0]," * (7 << 20), {}, 400),
            ("/v1/froward", gzip.compress(b" " * (300 << 20), 1), {"Content_Encoding": "gzip"}, 415),
            ("/health", iter([b" " * (1 << 20)] * 300), {}, 413),
        ):
            assert server.ask(path, body, **headers)[0] == status
        assert server.peak_mib() < 150
        assert server.ask("/health", Long="x" * 40_000)[0] == 431
        with socket.create_connection(("127.0.0.1", server.port)) as client, pytest.raises(ConnectionError):
            client.sendall(b"GET /health HTTP/1.1\r\nLong: " + b"x" * (200 << 20))
        body = b'{"other": "' + b"0" * (31 << 20)
        assert set(clients.map(lambda _: server.ask(FORWARD, body)[0], range(24))) <= {400, 429}
        assert server.peak_mib() < 1024
        check(server, 1, 300)


def test_slow_clients_starve_nobody():
    with start("emulator") as server, contextlib.ExitStack() as stack:
        slow = [stack.enter_context(socket.create_connection(("127.0.0.1", server.port))) for _ in range(600)]
        for piece in (b"GET /health ", b"HTTP/1.1\r\n", b"Host: x\r\n\r\n"):
            assert server.ask("/health")[0] == 200
            for client in slow:
                client.sendall(piece)
        # None of them was timed out to make room.
        assert all(client.recv(12) == b"HTTP/1.1 200" for client in slow)


@pytest.mark.parametrize("options", [[], ["--threads"]])
def test_ctrl_z_in_a_batch_loses_no_rank(options):
    with start("emulator", "--timeout-ms", 1400, *options) as server, ThreadPoolExecutor() as clients:
        interrupted = clients.submit(check, server, 1, 1000)
        wait_until(lambda: sum(metric(server, "moe_batches_total")) >= 1)
        os.killpg(server.process.pid, signal.SIGTSTP)
        wait_until(lambda: state_of(server.process.pid) == "T")
        time.sleep(6)
        os.killpg(server.process.pid, signal.SIGCONT)
        interrupted.result()
        check(server, 2, 100)


def test_a_full_queue_answers_429_and_ctrl_c_answers_the_rest():
    body = {"tokens": tokens_for(1, 1).tolist()}
    with start("emulator", "--queue", 3, "--timeout-ms", 600_000) as server, ThreadPoolExecutor(3) as clients:
        for ending, status in ((lambda: os.kill(server.ranks()[1], signal.SIGCONT), 200), (server.press_ctrl_c, 503)):
            os.kill(server.ranks()[1], signal.SIGSTOP)
            waiting = [clients.submit(server.ask, FORWARD, body) for _ in range(3)]
            wait_until(lambda: metric(server, "moe_queued_requests") == [3])
            assert server.ask(FORWARD, body) == (429, {"error": "the queue is full; try again soon"})
            ending()
            assert [answer.result()[0] for answer in waiting] == [status] * 3
        assert server.exit_status() == 0


@pytest.mark.parametrize(
    ("options", "variables", "words"),
    [
        (["--ranks", "64", "--spare-slots", "1000"], {}, "spare_slots is 1000, but the limit"),
        (["--hidden", "100"], {}, "multiples of 64"),
        (["--queue", "-1"], {}, "--queue"),
        ([], {"LANEWAY_EMULATOR_NCCL": "22809"}, "uses NCCL 2.28.9"),
    ],
)
def test_what_cannot_start_says_why(options, variables, words):
    assert words in run(program("emulator"), "--port", "0", *options, succeeds=False, **variables)
