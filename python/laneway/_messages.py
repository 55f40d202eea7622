"""The C library's messages in the terms of `laneway.torch`."""

import re

from laneway._library import Error, library

_TERMS = {
    "ncclEpCreateGroup": "Group",
    "ncclEpHandleMemSize": "Group",
    "ncclEpInitHandle": "Group",
    "ncclEpImportHandle": "Group",
    "ncclEpGroupDestroy": "close",
    "ncclEpUpdateHandle": "dispatch",
    "ncclEpDispatch": "dispatch",
    "ncclEpCombine": "combine",
    "lanewayCombineWeighted": "combine",
    "lanewayCombineWeightedBackward": "combine's backward pass",
    "num_experts": "experts",
    "num_topk": "topk",
    "max_dispatch_tokens_per_rank": "max_tokens",
    "max_recv_tokens_per_rank": "capacity",
    "max_token_bytes": "the size of hidden elements of dtype",
    "max_num_sms": "sms",
    "timeout_ns": "timeout",
    "dispatch_output_per_expert_alignment": "alignment",
    "topk_idx": "ids",
    "inputs.tokens": "the input",
    "handle_mem": "received.routing",
    "must be destroyed": "must be closed",
    "destroyed its group": "closed its group",
    " Abort the communicator with ncclCommAbort.": "",
}
_ANY_TERM = re.compile("|".join(map(re.escape, sorted(_TERMS, key=len, reverse=True))))


def in_python_terms(message: bytes) -> str:
    return _ANY_TERM.sub(lambda found: _TERMS[found[0]], message.decode(errors="replace"))


def check(result: int) -> None:
    if result != 0:
        raise Error(in_python_terms(library().lanewayGetLastError()))
