"""What clients may take of the front's memory and time. docs/servers.md states these limits."""

import asyncio
import logging
import resource
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from aiohttp import web
from aiohttp.http import HttpProcessingError
from request import Refusal

MOST_OPEN_FILES = 4096
MOST_BODY_BYTES = 1 << 20
SMALL_BODY_BYTES = 1 << 16
MOST_LARGE_BODIES = 32
BODY_SECONDS = 10
IDLE_SECONDS = 30

Result = TypeVar("Result")


def is_own_fault(record: logging.LogRecord) -> bool:
    """A malformed request has had its answer, and its traceback would only let clients fill the log."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


def limited_runner(app: web.Application) -> web.AppRunner:
    """Each connection is an open file, and the usual 1024 are soon taken by idle ones."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(MOST_OPEN_FILES, hard), hard))
    logging.getLogger("aiohttp.server").addFilter(is_own_fault)
    return web.AppRunner(
        app,
        handler_cancellation=True,
        shutdown_timeout=1,
        keepalive_timeout=IDLE_SECONDS,
        max_headers=64,
        max_field_size=4096,
        read_bufsize=SMALL_BODY_BYTES // 2,
        auto_decompress=False,
    )


class Intake:
    """Reads bodies and decodes them off the event loop. Large ones take turns on a thread of their own."""

    def __init__(self) -> None:
        self.small_thread, self.large_thread = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self.large_bodies = 0

    async def decode(self, request: web.Request, decoder: Callable[[bytes], Result]) -> Result:
        if request.headers.get("Content-Encoding", "identity") != "identity":
            raise Refusal(415, "send the body without compression.")
        large = request.content_length is None or request.content_length > SMALL_BODY_BYTES
        if large and self.large_bodies == MOST_LARGE_BODIES:
            raise Refusal(429, "too many large requests are open; try again soon.")
        self.large_bodies += large
        try:
            thread = self.large_thread if large else self.small_thread
            return await asyncio.get_running_loop().run_in_executor(thread, decoder, await body_of(request))
        finally:
            self.large_bodies -= large


async def body_of(request: web.Request) -> bytes:
    try:
        return await asyncio.wait_for(request.clone(client_max_size=MOST_BODY_BYTES).read(), BODY_SECONDS)
    except asyncio.TimeoutError:
        raise Refusal(408, f"the body did not arrive in {BODY_SECONDS} s.") from None
    except web.HTTPRequestEntityTooLarge:
        raise Refusal(413, f"the body is above the limit of {MOST_BODY_BYTES} bytes.") from None
    except (ConnectionError, web.RequestPayloadError):
        raise Refusal(400, "the body did not arrive whole.") from None
