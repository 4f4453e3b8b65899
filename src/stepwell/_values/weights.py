"""Tells whether two processes have the same torch model, which is never sent."""

import sys
import zlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_SAMPLES = 1024  # Of each tensor, so that a large model on a GPU is quick to look at.


@dataclass(frozen=True)
class Weights:
    checksum: int


def is_model(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("torch.nn"), "Module", ()))


def weights_of(model: Any) -> Weights:
    """`eval()` counts as a change. A tensor that holds no plain numbers yet is left out."""
    checksum = zlib.crc32(bytes(layer.training for layer in model.modules()))
    for tensor in (*model.parameters(), *model.buffers()):
        with suppress(RuntimeError, ValueError):
            samples = tensor.detach().reshape(-1)[:: tensor.numel() // _SAMPLES + 1]
            checksum = zlib.crc32(samples.cpu().float().numpy().tobytes(), checksum)
    return Weights(checksum)
