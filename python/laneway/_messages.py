"""The C library's messages in the terms of a Python module."""

import re
from collections.abc import Callable

from laneway._library import Error

_CALLS = {
    "ncclEpUpdateHandle": "dispatch",
    "lanewayUpdateHandle": "dispatch",
    "ncclEpDispatch": "dispatch",
    "lanewayDispatch": "dispatch",
    "ncclEpCombine": "combine",
    "lanewayCombine": "combine",
    "lanewayCombineQuantized": "combine",
    "lanewayCombineWeightedBackward": "combine's backward pass",
    "ncclEpComplete: ": "",
    "lanewayCreateGroup: ": "",
    "lanewayHandleMemSize: ": "",
    "lanewayInitHandle: ": "",
    " Abort the communicator with ncclCommAbort.": "",
}


def explainer(own_terms: dict[str, str]) -> Callable[[str], Error]:
    """Return what makes an exception of a message, with each of the C interface's terms replaced."""
    terms = _CALLS | own_terms
    any_term = re.compile("|".join(map(re.escape, sorted(terms, key=len, reverse=True))))
    return lambda message: Error(any_term.sub(lambda found: terms[found[0]], message))
