"""Lets several of Gymnasium's MuJoCo envs render in one process.

Each has an OpenGL context of its own, but makes it current only once, when it is made. So an env
draws with the textures of whichever rendered for the first time last, and frees those as its own.
"""

import sys
from functools import cache
from typing import Any


def keep_apart() -> None:
    """Have each MuJoCo viewer render in its own context, if an env has imported that module."""
    if rendering := sys.modules.get("gymnasium.envs.mujoco.mujoco_rendering"):
        _mend(rendering.OffScreenViewer)


@cache
def _mend(viewer_class: Any) -> None:
    render, free = viewer_class.render, viewer_class.free

    def render_in_own_context(viewer: Any, *args: Any, **kwargs: Any) -> Any:
        viewer.make_context_current()
        return render(viewer, *args, **kwargs)

    def free_in_own_context(viewer: Any) -> None:
        if (resources := vars(viewer).pop("con", None)) is not None:
            viewer.make_context_current()
            resources.free()
            free(viewer)

    viewer_class.render = render_in_own_context
    # Its own `close` goes on to end GLFW, and with that every other env's context.
    viewer_class.free = viewer_class.close = free_in_own_context
