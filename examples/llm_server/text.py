"""Turning a completion's tokens into text as they come."""

from tokenizers import Tokenizer


class TextStream:
    """Holds back a character that lacks bytes, and text that may begin one of the stops."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stops: list[str]) -> None:
        self.tokenizer, self.stops = tokenizer, stops
        # A token's text depends on the one before it. `tokenizers.decoders.DecodeStream` cannot give up its last bytes.
        self.decoded = prompt
        self.undecoded: list[int] = []
        self.held = ""
        self.stopped = False

    def add(self, token: int, *, last: bool) -> str:
        """Return the text that is now certain. It ends before the first stop."""
        self.undecoded.append(token)
        before, after = self.tokenizer.decode(self.decoded), self.tokenizer.decode(self.decoded + self.undecoded)
        if last or (after != before and not after.endswith("\N{REPLACEMENT CHARACTER}")):
            self.held += after[len(before) :]
            self.decoded, self.undecoded = self.undecoded, []
        cuts = [self.held.index(stop) for stop in self.stops if stop in self.held]
        self.stopped = bool(cuts)
        if not (last or cuts):
            cuts = [at for at in range(len(self.held)) if any(stop.startswith(self.held[at:]) for stop in self.stops)]
        cut = min(cuts, default=len(self.held))
        text, self.held = self.held[:cut], self.held[cut:]
        return text
