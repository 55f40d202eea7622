"""What differs between a completion and a chat: how the prompt is made, and the form of the answer."""

from typing import TYPE_CHECKING, Any, Protocol

from jinja2 import TemplateError
from request import Chat, Completion, Kind, Refusal

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

Json = dict[str, Any]


def tokens_of(tokenizer: "PreTrainedTokenizerFast", text: str, *, add_special_tokens: bool = True) -> list[int]:
    """Unlike `encode`, the call for a batch lets the other threads run."""
    return list(tokenizer.backend_tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)


class Route(Protocol[Kind]):
    kind: type[Kind]
    id_prefix: str

    def prompt_of(self, wanted: Kind) -> tuple[list[int], int | None]:
        """Return the prompt's tokens, and the most tokens to make if the request says."""

    def whole(self, text: str) -> tuple[str, Json]:
        """Return the name of the answer's object, and the fields of its choice."""

    def part(self, text: str, *, first: bool) -> tuple[str, Json]:
        """The same for a part of a stream."""


class Completions:
    kind = Completion
    id_prefix = "cmpl"

    def __init__(self, tokenizer: "PreTrainedTokenizerFast") -> None:
        self.tokenizer = tokenizer

    def prompt_of(self, wanted: Completion) -> tuple[list[int], int | None]:
        given: Any = [wanted.prompt] if isinstance(wanted.prompt, str) else wanted.prompt
        return tokens_of(self.tokenizer, given[0]) if given and isinstance(given[0], str) else given, wanted.max_tokens

    def whole(self, text: str) -> tuple[str, Json]:
        return "text_completion", {"text": text}

    def part(self, text: str, *, first: bool) -> tuple[str, Json]:
        return self.whole(text)


class Chats:
    kind = Chat
    id_prefix = "chatcmpl"

    def __init__(self, tokenizer: "PreTrainedTokenizerFast") -> None:
        self.tokenizer = tokenizer

    def prompt_of(self, wanted: Chat) -> tuple[list[int], int | None]:
        if not self.tokenizer.chat_template:
            raise Refusal(400, "this model has no chat template. Use /v1/completions.")
        messages = [message.for_template() for message in wanted.messages]
        try:
            text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except TemplateError as error:
            raise Refusal(400, f"messages: the model's chat template refuses them: {error}") from None
        # The template has written the special tokens.
        tokens = tokens_of(self.tokenizer, str(text), add_special_tokens=False)
        return tokens, wanted.max_completion_tokens or wanted.max_tokens

    def whole(self, text: str) -> tuple[str, Json]:
        return "chat.completion", {"message": {"role": "assistant", "content": text}}

    def part(self, text: str, *, first: bool) -> tuple[str, Json]:
        return "chat.completion.chunk", {"delta": ({"role": "assistant"} if first else {}) | {"content": text}}
