"""Windows and renderers, which only show an env, and stay as they are in a restore."""

import importlib
import zlib
from functools import lru_cache
from typing import Any

from stepwell._state.copying.own_code import library_of

# By library, so that none has to be imported. Their subclasses there count too.
_CLASSES = {
    "glfw": ("LP__GLFWwindow",),
    "gym": ("MujocoRenderer", "SimpleImageViewer", "Viewer"),
    "gymnasium": ("MujocoRenderer",),
    "matplotlib": (
        *("_AxesBase", "Colorbar", "FigureBase", "FigureCanvasBase", "FigureManagerBase"),
        *("_ImageBase", "Collection", "Legend", "Line2D", "Text"),
    ),
    "mujoco": ("GLContext", "Handle", "MjrContext", "Renderer"),
    "pygame": ("Clock", "Font", "Window"),
    "pyglet": ("BaseWindow",),
    "tkinter": ("Misc",),
}


@lru_cache(maxsize=1024)
def _is_renderer_class(kind: type) -> bool:
    """Whether a library's class only draws. A user's subclass may have a state of its own."""
    library = str(getattr(kind, "__module__", "")).partition(".")[0]
    return any(each.__name__ in _CLASSES.get(library, ()) for each in kind.__mro__)


def _is_surface(value: Any) -> bool:
    return type(value).__name__ == "Surface" and library_of(value) == "pygame"


def is_renderer(value: Any) -> bool:
    """Whether it only shows the env. A surface off the screen is state: an env may observe it."""
    if _is_surface(value):
        return value is importlib.import_module("pygame.display").get_surface()
    # What matplotlib has drawn on no figure may be a shape, to tell what is inside.
    kind: type = type(value)
    return _is_renderer_class(kind) and getattr(value, "figure", True) is not None


def reduce(value: Any) -> Any:
    if (library := library_of(value)) not in _CLASSES:
        return None
    if is_renderer(value):
        return type(None), ()
    if library == "matplotlib" and getattr(value, "figure", None) is not None:
        raise TypeError("it is part of a figure, and may be a part of the env's state too")
    if not _is_surface(value):
        return None
    if (parent := value.get_parent()) is not None and not is_renderer(value.get_abs_parent()):
        area = *value.get_offset(), *value.get_size()
        key = value.get_colorkey()
        return load_subsurface, (parent, area, key and tuple(key), value.get_alpha())
    pygame = importlib.import_module("pygame")
    mode = "RGBA" if value.get_flags() & pygame.SRCALPHA else "RGB"
    pixels = zlib.compress(pygame.image.tobytes(value, mode), 1)
    key = value.get_colorkey()
    return load_surface, (pixels, value.get_size(), mode, key and tuple(key), value.get_alpha())


def load_surface(pixels: bytes, size: Any, mode: str, key: Any, alpha: int | None) -> Any:
    pygame = importlib.import_module("pygame")
    drawn = pygame.image.frombytes(zlib.decompress(pixels), size, mode)
    surface = drawn if mode == "RGBA" else pygame.Surface(size)
    if surface is not drawn:
        surface.blit(drawn, (0, 0))
    surface.set_colorkey(key)
    surface.set_alpha(alpha)
    return surface


def load_subsurface(parent: Any, area: Any, key: Any, alpha: int | None) -> Any:
    surface = parent.subsurface(area)
    surface.set_colorkey(key)
    surface.set_alpha(alpha)
    return surface


def follow(fields: dict[str, Any], before: dict[str, Any]) -> None:
    """Have MuJoCo's renderers among a layer's `fields` draw the model and data that it has now."""
    new = {id(old): fields.get(name) for name, old in before.items() if library_of(old) == "mujoco"}
    for renderer in filter(is_renderer, fields.values()) if new else ():
        for holder in (renderer, *getattr(renderer, "_viewers", {}).values()):
            for name in ("model", "data", "_model"):
                if id(old := getattr(holder, "__dict__", {}).get(name)) in new:
                    setattr(holder, name, new[id(old)])
