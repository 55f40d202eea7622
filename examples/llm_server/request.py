"""The body of a request for a completion or a chat, and the error that refuses it."""

import json
from typing import Annotated, Literal, TypeVar

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, ValidationError


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = json.dumps({"error": {"message": message, "type": kind, "param": None, "code": None}})

    def response(self) -> web.Response:
        headers = {"Retry-After": "1"} if self.status == 429 else None
        return web.Response(status=self.status, text=self.body, content_type="application/json", headers=headers)


Stop = Annotated[str, Field(min_length=1, max_length=256)]
# Without fail_fast each wrong item of a list would make an error of its own.
Tokens = Annotated[list[int], Field(fail_fast=True)]


class StreamOptions(BaseModel):
    include_usage: bool = False


class Generation(BaseModel):
    """The fields of both routes. Those that cannot be honoured must have their defaults, and others are refused."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    max_tokens: int | None = Field(None, ge=1)
    ignore_eos: bool = False
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16, fail_fast=True)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    model: str = ""
    user: str = ""
    n: Literal[1] = 1
    logprobs: Literal[False] = False
    repetition_penalty: float = Field(1, ge=1, le=1)
    frequency_penalty: float = Field(0, ge=0, le=0)
    presence_penalty: float = Field(0, ge=0, le=0)
    logit_bias: dict[str, float] = Field({}, max_length=0)


class Completion(Generation):
    prompt: str | Annotated[list[str], Field(min_length=1, max_length=1, fail_fast=True)] | Tokens
    max_tokens: int | None = Field(16, ge=1)
    best_of: Literal[1] = 1
    echo: Literal[False] = False


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)]

    def for_template(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class Chat(Generation):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)


Kind = TypeVar("Kind", bound=Generation)


def parse_request(body: bytes, kind: type[Kind]) -> Kind:
    try:
        fields = json.loads(body)
        # This finds lone surrogates, which JSON allows and tokenizers do not.
        json.dumps(fields, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"the body is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise Refusal(400, "the body must be a JSON object.")
    try:
        return kind.model_validate({name: value for name, value in fields.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        raise Refusal(400, f"{str(first['loc'][0])[:100]}: {first['msg']}.") from None
