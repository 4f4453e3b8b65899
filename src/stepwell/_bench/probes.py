"""What `stepwell check` reads in a worker. Here, so that the worker need not import Typer."""

import gc
import pickle
import random
import sys
from typing import Any

import numpy as np

from stepwell._system import machine


def global_states(env: Any) -> dict[str, bytes]:
    states = {"random": random.getstate(), "numpy.random": np.random.get_state(legacy=False)}
    if (torch := sys.modules.get("torch")) is not None:
        states["torch"] = torch.get_rng_state().tolist()
    return {name: pickle.dumps(state) for name, state in states.items()}


def memory_in_use(env: Any) -> int:
    gc.collect()
    return machine.resident_memory()
