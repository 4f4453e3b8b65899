"""Lists the pairs of geoms that can touch, so that MuJoCo need not search for them at every step.

The list gives the same contacts in the same order, or there is none. MuJoCo's own search supplies
the order and the mixed parameters, on a model whose margins are so wide that every pair touches.
"""

from copy import copy
from itertools import combinations
from typing import Any, NamedTuple

import mujoco
import numpy as np

from stepwell._values.spaces import Array

_MOST_PAIRS = 200  # Beyond about this many, the search is the faster way.
_MOST_GEOMS = 100
_WIDE = 1e3
_GEOM = mujoco.mjtGeom
_PLANE = int(_GEOM.mjGEOM_PLANE)
_ROUND = {int(_GEOM.mjGEOM_SPHERE), int(_GEOM.mjGEOM_CAPSULE)}
_SIMPLE = {_PLANE, *_ROUND, int(_GEOM.mjGEOM_CYLINDER), int(_GEOM.mjGEOM_BOX)}
_SIMPLE |= {int(_GEOM.mjGEOM_ELLIPSOID), int(_GEOM.mjGEOM_MESH)}
_MIXED = tuple(
    f"pair_{name}" for name in ("dim", "friction", "solref", "solreffriction", "solimp", "adhesion")
)
_MASKS = ("geom_contype", "geom_conaffinity", "body_contype", "body_conaffinity")
# An env may change these fields and still use the list. With any other change it searches.
_UNRELATED = (
    *("actuator_", "cam_", "dof_", "eq_", "jnt_", "key_", "light_", "mat_", "numeric_", "qpos"),
    *("sensor_", "site_", "tendon_", "geom_rgba", "geom_user", "body_user", "body_gravcomp"),
    *("body_mass", "body_inertia", "body_pos", "body_quat", "body_subtreemass", "body_invweight0"),
    *("opt.gravity", "opt.wind", "opt.density", "opt.viscosity", "opt.timestep", "opt.impratio"),
)


class Pairs(NamedTuple):
    fields: dict[str, Array]  # The model's arrays that change.
    # For each pair, the two geoms whose greater friction it has. None if the rule is another.
    friction_geoms: Array | None

    def follows(self, field: str) -> bool:
        """Whether the list holds for any value of this field."""
        is_mixed = field == "geom_friction" and self.friction_geoms is not None
        return is_mixed or field.startswith(_UNRELATED)


def list_pairs(model: Any) -> Pairs | None:
    if model.npair or model.nflex or model.nplugin or model.opt.enableflags:
        return None
    candidates = _candidates(model)
    if candidates is None or not all(_is_clear_cut(model, *pair) for pair in candidates):
        return None
    wide = copy(model)
    wide.geom_margin[:] = wide.body_margin[:] = _WIDE
    data = mujoco.MjData(wide)
    mujoco.mj_kinematics(wide, data)
    mujoco.mj_collision(wide, data)
    contact = data.contact
    found = np.sort(contact.geom.reshape(-1, 2), axis=1)
    firsts = [i for i in range(len(found)) if i == 0 or (found[i] != found[i - 1]).any()]
    geoms = found[firsts]
    if sorted(map(tuple, geoms.tolist())) != candidates:
        return None
    bodies = model.geom_bodyid[geoms]
    values = {
        "pair_geom1": geoms[:, 0],
        "pair_geom2": geoms[:, 1],
        "pair_signature": (bodies[:, 0] << 16) + bodies[:, 1],
        "pair_margin": model.geom_margin[geoms].sum(1),
        "pair_gap": model.geom_gap[geoms].sum(1),
        **{field: getattr(contact, field.removeprefix("pair_"))[firsts] for field in _MIXED},
        **{field: getattr(model, field) * 0 for field in _MASKS},
    }
    if {field for field in dir(model) if field.startswith("pair_")} - values.keys():
        return None  # A pair has a property that is new to us.
    fields = {name: np.array(each, getattr(model, name).dtype) for name, each in values.items()}
    return Pairs(fields, _friction_geoms(model, geoms))


def _candidates(model: Any) -> list[tuple[int, int]] | None:
    """The pairs that pass the filters of MuJoCo's manual, or None if they are too many."""
    kinds, affinities = model.geom_contype.tolist(), model.geom_conaffinity.tolist()
    geoms = [geom for geom in range(model.ngeom) if kinds[geom] or affinities[geom]]
    if len(geoms) > _MOST_GEOMS:
        return None
    bodies, excluded = model.geom_bodyid.tolist(), set(model.exclude_signature.tolist())
    welds = model.body_weldid[bodies]
    parents = model.body_weldid[model.body_parentid[welds]].tolist()
    moves, welds = (model.body_dofnum[welds] > 0).tolist(), welds.tolist()
    pairs = [
        (a, b)
        for a, b in combinations(geoms, 2)
        if (kinds[a] & affinities[b] or kinds[b] & affinities[a])
        and (moves[a] or moves[b])
        and welds[a] != welds[b]
        and not (welds[a] and welds[b] and (parents[a] == welds[b] or parents[b] == welds[a]))
        and (bodies[a] << 16) + bodies[b] not in excluded
    ]
    return pairs if len(pairs) <= _MOST_PAIRS else None


def _is_clear_cut(model: Any, *geoms: int) -> bool:
    """Whether rounding cannot decide if the search finds this pair, as it can for flat faces."""
    shapes = set(model.geom_type[list(geoms)].tolist())
    has_margin = model.geom_margin[list(geoms)].any()
    is_plain = not (model.geom_adhesion[list(geoms)].any() or model.flg_surfacevel)
    return is_plain and shapes <= _SIMPLE and (_PLANE in shapes or shapes <= _ROUND or has_margin)


def _friction_geoms(model: Any, geoms: Array) -> Array | None:
    if model.opt.fricmix != 0:  # The default, which takes the greater.
        return None
    priorities = model.geom_priority[geoms]
    deciding: Array = np.where(priorities < priorities[:, ::-1], geoms[:, ::-1], geoms)
    return deciding.astype(np.int64)
