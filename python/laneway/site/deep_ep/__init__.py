"""DeepEP's Python interface on Laneway. `laneway run` and `laneway.activate()` put it first on Python's path."""

import torch

from deep_ep import _parent  # noqa: F401 - the other modules import what it loads

# isort: split
from deep_ep._buffer import Buffer, Config
from deep_ep._elastic import ElasticBuffer
from deep_ep._handle import EPHandle
from deep_ep.utils import EventHandle, EventOverlap

__all__ = ["Buffer", "Config", "EPHandle", "ElasticBuffer", "EventHandle", "EventOverlap", "topk_idx_t"]

IS_LANEWAY = True
topk_idx_t = torch.int64
