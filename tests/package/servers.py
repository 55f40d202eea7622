"""Starting an example server, and talking to it as a good or a bad client."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from programs import ONE_MACHINE


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return result


def state_of(process):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0]
    return "Z"


class Server(contextlib.AbstractContextManager):
    """It has a process group of its own, as a command in a terminal does."""

    def __init__(self, *command, **variables):
        self.log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*map(str, command), "--port", "0"],
            env=os.environ | ONE_MACHINE | variables,
            stdout=self.log,
            stderr=self.log,
            process_group=0,
        )

    def __enter__(self):
        try:
            wait_until(lambda: "listening on" in self.printed() or self.process.poll() is not None, 600)
            assert self.process.poll() is None
            self.port = int(re.findall(r"listening on http://127\.0\.0\.1:(\d+)\n", self.printed())[0])
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        print(self.printed())
        self.log.close()

    def printed(self):
        self.log.seek(0)
        return self.log.read()

    def ranks(self):
        return [int(process) for process in re.findall(r"rank \d+ is process (\d+)", self.printed())]

    def ask(self, path, body=None, **headers):
        """Return the status and the answer. A dict is sent as JSON."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)) as connection:
            sent = json.dumps(body) if isinstance(body, dict) else body
            named = {name.replace("_", "-"): value for name, value in headers.items()}
            connection.request("GET" if body is None else "POST", path, sent, named)
            response = connection.getresponse()
            is_json = "json" in response.headers.get("Content-Type", "")
            return response.status, json.load(response) if is_json else response.read().decode()

    def begin(self, path, body, missing=0):
        """Return the socket of a request that lacks its last bytes, or whose answer nobody has read."""
        text = json.dumps(body)
        client = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(text)}\r\n\r\n"
        client.sendall((head + text[: len(text) - missing]).encode())
        return client

    def peak_mib(self):
        return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[0]) / 1024

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def exit_status(self):
        """Wait until the front and every rank have ended."""
        status = self.process.wait(60)
        wait_until(lambda: all(state_of(rank) == "Z" for rank in self.ranks()), 30)
        return status
