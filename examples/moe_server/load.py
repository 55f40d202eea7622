"""Measure a running moe_server: each client is a process that sends its next request when the last is answered."""

import argparse
import http.client
import json
import random
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

WARM_UP_SECONDS = 1


def run_client(port: int, tokens: int, seconds: float, seed: int) -> list[float]:
    """Return the seconds that each request took, but for those of the warm-up."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    connection.request("GET", "/health")
    hidden = json.load(connection.getresponse())["hidden"]
    dice = random.Random(seed)
    body = json.dumps({"tokens": [[round(dice.gauss(0, 1), 4) for _ in range(hidden)] for _ in range(tokens)]}).encode()
    first, times = time.monotonic() + WARM_UP_SECONDS, []
    while (start := time.monotonic()) < first + seconds:
        connection.request("POST", "/v1/forward", body)
        response = connection.getresponse()
        answer = response.read()
        if response.status != 200:
            raise ValueError(f"the server answered {response.status}: {answer.decode()}")
        if start >= first:
            times.append(time.monotonic() - start)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--port", type=int, default=8000, help="on this machine")
    parser.add_argument("--clients", type=int, default=32, help="at once")
    parser.add_argument("--tokens", type=int, default=1, help="in each request")
    parser.add_argument("--seconds", type=float, default=5, help="to measure")
    args = parser.parse_args()
    try:
        with ProcessPoolExecutor(args.clients) as pool:
            runs = [pool.submit(run_client, args.port, args.tokens, args.seconds, seed) for seed in range(args.clients)]
            times = [seconds for run in runs for seconds in run.result()]
        cuts = statistics.quantiles(times, n=100, method="inclusive")
    except (OSError, ValueError) as error:
        sys.exit(f"load: {error}")
    print(
        f"{len(times) / args.seconds:.0f} requests a second, p50 {cuts[49] * 1e3:.2f} ms, p99 {cuts[98] * 1e3:.2f} ms"
    )


if __name__ == "__main__":
    main()
