"""`store.json`: what all the episodes of a store have in common."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, fields
from pathlib import Path
from typing import Any, Self

from gymnasium import Space

from stepwell._seeding import check_seed, seed_of_group
from stepwell._store import values
from stepwell._store.digests import UnorderedEncoder, digest
from stepwell._store.folder import FORMAT, MANIFEST, check_format, open_when_free, reading, writing
from stepwell._store.spaces import build_space
from stepwell._store.values import Json

_ADVICE = "The episodes can be read without it. To resume or export them, restore it from a copy."


@dataclass(frozen=True)
class Manifest:
    """Its fields stay encoded: that way `==` compares them, NaN and arrays included."""

    seed: int | list[int]
    max_episode_steps: int | None
    envs: list[dict[str, Json]]
    agents: Json
    observation_space: Json
    action_space: Json
    # These are left out of the file while they have these values.
    group_size: int = 1
    tasks: Json = None  # What `describe_tasks` returns. Each episode holds its own.
    reward_shape: list[int] | None = None
    gymnasium_spec: str | None = None  # For Minari. A resume does not compare it.
    format: int = FORMAT

    @classmethod
    def read(cls, folder: Path) -> Self:
        with reading(folder / MANIFEST, _ADVICE), open_when_free(folder / MANIFEST, "rb") as file:
            content = json.load(file)
            check_format(folder / MANIFEST, content["format"])
            manifest = cls(**{field.name: _entry(content, field) for field in fields(cls)})
            # Fail here, where the file is named, rather than wherever a field is used.
            for seed in manifest.seed if isinstance(manifest.seed, list) else [manifest.seed]:
                check_seed(seed)
            _check_count(manifest.group_size, "group_size")
            if manifest.tasks is not None:
                _check_count(manifest.tasks["count"], "the count of tasks")
            manifest.spaces()
            for index in range(max(1, len(manifest.envs))):
                manifest.env_of(index * manifest.group_size)
            return manifest

    @property
    def streams_tasks(self) -> bool:
        return self.tasks is not None and "streamed" in self.tasks

    def seed_of(self, index: int) -> int | None:
        """Return an episode's seed, or None if the list of seeds is too short for it."""
        group = index // self.group_size
        is_beyond = isinstance(self.seed, list) and group >= len(self.seed)
        return None if is_beyond else seed_of_group(self.seed, group)

    def write(self, folder: Path) -> None:
        used = (field.name for field in fields(self) if getattr(self, field.name) != field.default)
        entries = {name: getattr(self, name) for name in ("format", *used)}
        lines = [f' "{name}": {json.dumps(value)}' for name, value in entries.items()]
        with writing(folder / MANIFEST, sync=True) as file:
            file.write(("{\n" + ",\n".join(lines) + "\n}\n").encode())

    def spaces(self) -> tuple[Space[Any], Space[Any]]:
        """The observation space and the action space."""
        return build_space(_decode(self.observation_space)), build_space(_decode(self.action_space))

    def env_of(self, index: int) -> tuple[str | None, dict[str, Any]]:
        """The id, if it has one, and the kwargs of the env that plays an episode."""
        entry = self.envs[index // self.group_size % len(self.envs)]
        return entry["id"] and str(entry["id"]), dict(_decode(entry["kwargs"]))

    def env_names(self) -> list[str]:
        return list(dict.fromkeys(str(entry["id"] or entry.get("class")) for entry in self.envs))

    def seed_in_words(self) -> str:
        return f"{len(self.seed):,} seeds" if isinstance(self.seed, list) else f"seed {self.seed}"

    def differences(self, other: Self) -> list[str]:
        """Each way in which `other` is not this, in words."""
        stored, given = _for_comparing(self, other), _for_comparing(other, self)
        return [line for name in stored for line in _differences(name, stored[name], given[name])]


def _for_comparing(manifest: Manifest, other: Manifest) -> dict[str, Json]:
    envs = manifest.envs
    if len(envs) == len(other.envs):
        envs = list(map(_by_shared_models, envs, other.envs))
    left_out = "envs", "gymnasium_spec", "format"
    rest = {name: value for name, value in vars(manifest).items() if name not in left_out}
    return {"env": envs[0] if len(envs) == 1 else envs, **rest}


def _by_shared_models(entry: dict[str, Json], other: dict[str, Json]) -> dict[str, Json]:
    """A model is compared by its digest if both entries have one, and else by its path."""
    models = {k: v for k, v in entry.get("models", {}).items() if k in other.get("models", ())}
    arguments = {
        part: {name: value for name, value in entry[part].items() if name not in models}
        for part in ("kwargs", "factory_arguments")
        if part in entry
    }
    return entry | arguments | {"models": models}


def _check_count(value: Json, name: str) -> None:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} is {value!r:.40}")


def _entry(content: dict[str, Json], field: Field[Any]) -> Json:
    if field.default is MISSING:
        return content[field.name]
    return content.get(field.name, field.default)


def describe_tasks(tasks: Sequence[Mapping[str, Any]], *, is_streamed: bool = False) -> Json:
    """Return their count and digest, or refuse one that cannot be stored.

    If they are streamed, more are to follow.
    """
    encoder = UnorderedEncoder()
    encoded = (encoder.encode(task, f"tasks[{number}]") for number, task in enumerate(tasks))
    return {"count": len(tasks), "digest": digest(encoded)} | (
        {"streamed": True} if is_streamed else {}
    )


def _decode(encoded: Json) -> Any:
    return values.loads(json.dumps(encoded))


_ABSENT = object()


def _differences(name: str, stored: Json, given: Json) -> Iterator[str]:
    if stored == given:
        return
    if name == "tasks":
        was, now = map(_count_in_words, (stored, given))
        change = "differ in content or order" if was == now else f"were {was} and are now {now}"
        yield f"the tasks {change}"
    elif isinstance(stored, dict) and isinstance(given, dict):
        for key in stored | given:
            pair = stored.get(key, _ABSENT), given.get(key, _ABSENT)
            yield from _differences(f"{name}.{key}", *pair)
    elif name in ("env", "seed") and _are_lists_alike(stored, given):
        for position, pair in enumerate(zip(stored, given, strict=True)):
            yield from _differences(f"{name}[{position}]", *pair)
    elif name in ("env", "seed") and list in (type(stored), type(given)):
        was, now = (
            f"a list of {len(e)}" if type(e) is list else "no list" for e in (stored, given)
        )
        yield f"{name} was {was} and is now {now}"
    else:
        was, now = ("not given" if each is _ABSENT else f"{each!r:.80}" for each in (stored, given))
        yield f"{name} was {was} and is now {now}"


def _count_in_words(tasks: Json) -> str:
    if not tasks:
        return "none"
    return "from an iterator" if "streamed" in tasks else f"{tasks['count']:,}"


def _are_lists_alike(stored: Json, given: Json) -> bool:
    return type(stored) is type(given) is list and len(stored) == len(given)
