"""Read a store's episode file with NumPy alone. docs/store.md defines the format.

python examples/read_store.py cartpole/episodes/00000003.npz
"""

import base64
import json
import sys

import numpy as np


def read_episodes(path):
    """The episodes in one file, as dicts."""

    def array(dtype, shape, text):
        dtype = np.lib.format.descr_to_dtype(dtype)
        return np.frombuffer(base64.b64decode(text), dtype).reshape(shape)

    def frames(dtype, shape, bits, words):
        result, bits, words = np.empty(shape, dtype), file[bits], file[words]
        rows, used = result.reshape(shape[0], -1).view(words.dtype), 0
        for t in range(len(rows)):
            new = np.unpackbits(bits[t]).nonzero()[0]
            rows[t] = rows[t - 1]
            rows[t, new] = words[used : used + len(new)]
            used += len(new)
        return result

    tags = {
        "$member": lambda name: file[name],
        "$frames": lambda body: frames(*body),
        "$array": lambda body: array(*body),
        "$scalar": lambda body: array(body[0], (), body[1])[()],
        "$objects": lambda body: np.fromiter(body[1], object).reshape(body[0]),
        "$complex": lambda body: complex(*body),
        "$bytes": base64.b64decode,
        "$dict": dict,
        "$tuple": tuple,
        "$graph": tuple,
        "$set": set,
        "$frozenset": frozenset,
        "$float": float,
        "$int": lambda digits: int(digits, 16),
    }

    def decode(entries):
        key = next(iter(entries), None)
        return tags[key](entries[key]) if key in tags else entries

    with np.load(path) as file:
        header = json.loads(file["header.json"], object_hook=decode)
        defaults = {"group": header["index"]} | dict.fromkeys(["task", "error", "failed_decision"])
        return [
            defaults | entry | json.loads(file[entry["data"]], object_hook=decode)
            for entry in header["episodes"]
        ]


if __name__ == "__main__":
    for episode in read_episodes(sys.argv[1]):
        print(f"seed {episode['seed']}: {episode['length']} steps, {episode['total_reward']}")
