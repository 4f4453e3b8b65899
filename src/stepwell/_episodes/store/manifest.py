"""`store.json`: what all the episodes of a store have in common."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

from gymnasium import Space

from stepwell._agents.seat import Seat
from stepwell._episodes.store import values
from stepwell._episodes.store.folder import FORMAT, MANIFEST, check_format, reading, writing
from stepwell._episodes.store.identity import describe_envs
from stepwell._episodes.store.spaces import build_space, describe_space
from stepwell._episodes.store.values import Encoder, Json
from stepwell._pool.envs import Envs
from stepwell._seeding import check_seed

_ADVICE = "The episodes can be read without it. To resume or export them, restore it from a copy."


@dataclass(frozen=True)
class Manifest:
    """Its fields stay encoded: that way `==` compares them, NaN and arrays included."""

    seed: int
    max_episode_steps: int | None
    envs: list[dict[str, Json]]
    agents: Json
    observation_space: Json
    action_space: Json

    @classmethod
    def of(cls, envs: Envs, seed: int, max_episode_steps: int | None) -> Self:
        pairs = envs.agents if isinstance(envs, Seat) else None
        described = {
            "agents": pairs and list(dict.fromkeys(agent for _, agent in pairs)),
            "observation_space": describe_space(envs.observation_space),
            "action_space": describe_space(envs.action_space),
        }
        encoded = {name: Encoder().encode(value, name) for name, value in described.items()}
        return cls(seed, max_episode_steps, describe_envs(envs), **encoded)

    @classmethod
    def read(cls, folder: Path) -> Self:
        with reading(folder / MANIFEST, _ADVICE):
            content = json.loads((folder / MANIFEST).read_bytes())
            check_format(folder / MANIFEST, content["format"])
            manifest = cls(**{field.name: content[field.name] for field in fields(cls)})
            # Fail here, where the file is named, rather than wherever a field is used.
            check_seed(manifest.seed)
            manifest.spaces()
            for index in range(max(1, len(manifest.envs))):
                manifest.env_of(index)
            return manifest

    def write(self, folder: Path) -> None:
        entries = {"format": FORMAT, **asdict(self)}
        lines = [f' "{name}": {json.dumps(value)}' for name, value in entries.items()]
        with writing(folder / MANIFEST, sync=True) as file:
            file.write(("{\n" + ",\n".join(lines) + "\n}\n").encode())

    def spaces(self) -> tuple[Space[Any], Space[Any]]:
        """The observation space and the action space."""
        return build_space(_decode(self.observation_space)), build_space(_decode(self.action_space))

    def env_of(self, index: int) -> tuple[str | None, dict[str, Any]]:
        """The id, if it has one, and the kwargs of the env that plays an episode."""
        entry = self.envs[index % len(self.envs)]
        return entry["id"] and str(entry["id"]), dict(_decode(entry["kwargs"]))

    def env_names(self) -> list[str]:
        return list(dict.fromkeys(str(entry["id"] or entry.get("class")) for entry in self.envs))

    def differences(self, other: Self) -> list[str]:
        """Each way in which `other` is not this, in words."""
        stored, given = self._for_comparing(), other._for_comparing()
        return [line for name in stored for line in _differences(name, stored[name], given[name])]

    def _for_comparing(self) -> dict[str, Json]:
        rest = {name: value for name, value in asdict(self).items() if name != "envs"}
        return {"env": self.envs[0] if len(self.envs) == 1 else self.envs, **rest}


def _decode(encoded: Json) -> Any:
    return values.loads(json.dumps(encoded))


_ABSENT = object()


def _differences(name: str, stored: Json, given: Json) -> Iterator[str]:
    if stored == given:
        return
    if isinstance(stored, dict) and isinstance(given, dict):
        for key in stored | given:
            pair = stored.get(key, _ABSENT), given.get(key, _ABSENT)
            yield from _differences(f"{name}.{key}", *pair)
    elif name == "env" and type(stored) is type(given) and len(stored) == len(given):
        for position, pair in enumerate(zip(stored, given, strict=True)):
            yield from _differences(f"env[{position}]", *pair)
    elif name == "env":
        was, now = (
            f"a list of {len(e)}" if type(e) is list else "no list" for e in (stored, given)
        )
        yield f"env was {was} and is now {now}"
    else:
        was, now = ("not given" if each is _ABSENT else f"{each!r:.80}" for each in (stored, given))
        yield f"{name} was {was} and is now {now}"
