"""The HTTP side: OpenAI's /v1/completions, /v1/chat/completions and /v1/models, and /health."""

import asyncio
import functools
import json
import random
import time
import uuid
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from aiohttp import web
from limits import IDLE_SECONDS, Intake
from request import Generation, Kind, Refusal, parse_request
from routes import Chats, Completions, Json, Route
from scheduler import Scheduler, Sequence
from text import TextStream

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


class Api:
    def __init__(
        self,
        scheduler: Scheduler,
        tokenizer: "PreTrainedTokenizerFast",
        name: str,
        vocabulary: int,
        context: int,
        end_tokens: set[int],
    ) -> None:
        self.scheduler, self.tokenizer, self.name = scheduler, tokenizer.backend_tokenizer, name
        self.vocabulary, self.context, self.end_tokens = vocabulary, context, end_tokens
        self.intake = Intake()
        self.app = web.Application()
        self.app.router.add_post("/v1/completions", functools.partial(self.complete, Completions(tokenizer)))
        self.app.router.add_post("/v1/chat/completions", functools.partial(self.complete, Chats(tokenizer)))
        self.app.router.add_get("/v1/models", self.models)
        self.app.router.add_get("/health", self.health)

    async def models(self, _: web.Request) -> web.Response:
        model = {"id": self.name, "object": "model", "created": 0, "owned_by": "local"}
        return web.json_response({"object": "list", "data": [model]})

    async def health(self, _: web.Request) -> web.Response:
        return web.json_response({"status": "ok", "requests": len(self.scheduler.unfinished())})

    async def complete(self, route: Route[Kind], request: web.Request) -> web.StreamResponse:
        """aiohttp cancels this when the client goes, and the sequence then leaves its rank at the next step."""
        sequence = None
        try:
            wanted, prompt, most = await self.intake.decode(request, functools.partial(self.decode, route))
            ends = set() if wanted.ignore_eos else self.end_tokens
            sequence = Sequence(prompt, most, ends, wanted.temperature, wanted.top_p, random.Random(wanted.seed))
            if not self.scheduler.submit(sequence):
                raise Refusal(429, "the queue is full; try again soon.")
            return await self.answer(route, request, wanted, sequence, prompt)
        except Refusal as refusal:
            return refusal.response()
        finally:
            if sequence is not None:
                sequence.ended = True

    def decode(self, route: Route[Kind], body: bytes) -> tuple[Kind, list[int], int]:
        """Return the request, its prompt's tokens and the most tokens to make."""
        wanted = parse_request(body, route.kind)
        tokens, most = route.prompt_of(wanted)
        most = most or max(self.context - len(tokens), 1)
        if not tokens:
            raise Refusal(400, "prompt: it is empty.")
        if len(tokens) + most > self.context:
            raise Refusal(
                400, f"the prompt's {len(tokens)} tokens and max_tokens exceed the context of {self.context}."
            )
        if not all(0 <= token < self.vocabulary for token in tokens):
            raise Refusal(400, f"prompt: each token must be from 0 to {self.vocabulary - 1}.")
        return wanted, tokens, most

    async def texts(
        self, wanted: Generation, sequence: Sequence, prompt: list[int], usage: dict[str, int]
    ) -> AsyncIterator[tuple[str, str | None]]:
        """Yield the text in parts, the last with the reason for the end."""
        stream = TextStream(self.tokenizer, prompt, [wanted.stop] if isinstance(wanted.stop, str) else wanted.stop)
        reason = None
        while reason is None:
            if (token := await sequence.made.get()) is None:
                raise Refusal(503, "the server is stopping.")
            usage["completion_tokens"] += 1
            usage["total_tokens"] += 1
            ends, full = token in sequence.end_tokens, usage["completion_tokens"] == sequence.max_tokens
            text = stream.add(token, last=ends or full)
            reason = "stop" if ends or stream.stopped else "length" if full else None
            yield text, reason

    async def answer(
        self, route: Route[Kind], request: web.Request, wanted: Generation, sequence: Sequence, prompt: list[int]
    ) -> web.StreamResponse:
        head = {"id": f"{route.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": self.name}
        usage = {"prompt_tokens": len(prompt), "completion_tokens": 0, "total_tokens": len(prompt)}

        def body(form: tuple[str, Json], reason: str | None) -> Json:
            choice = {"index": 0, "logprobs": None, "finish_reason": reason} | form[1]
            return head | {"object": form[0], "choices": [choice]}

        texts = self.texts(wanted, sequence, prompt, usage)
        if not wanted.stream:
            parts = [part async for part in texts]
            whole = route.whole("".join(text for text, _ in parts))
            return web.json_response(body(whole, parts[-1][1]) | {"usage": usage})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})

        async def send(data: str) -> None:
            await asyncio.wait_for(response.write(f"data: {data}\n\n".encode()), IDLE_SECONDS)

        try:
            await response.prepare(request)
            async for text, reason in texts:
                await send(json.dumps(body(route.part(text, first=usage["completion_tokens"] == 1), reason)))
            if wanted.stream_options.include_usage:
                await send(json.dumps(body(route.part("", first=False), None) | {"choices": [], "usage": usage}))
            await send("[DONE]")
        except Refusal as refusal:
            await send(refusal.body)
        except (ConnectionError, asyncio.TimeoutError):
            if request.transport:
                request.transport.abort()
        return response
