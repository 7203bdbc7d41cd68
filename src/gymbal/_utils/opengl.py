"""Pictures from Gymnasium's MuJoCo renderer, in a process that has several."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def draw_with(renderer: Any, render: Callable[[], Any]) -> Any:
    """Call `render`, which draws with this `MujocoRenderer`, in the renderer's own OpenGL context.

    Gymnasium uses whichever context is current, which may be another env's. A renderer that is dropped also
    deletes its buffers there, and so they may have to be made again.
    """
    viewer: Any = getattr(renderer, "viewer", None)
    if not hasattr(viewer, "opengl_context"):  # the first picture makes it
        return render()
    from OpenGL import GL

    viewer.make_context_current()
    frame = render()
    GL.glGetError()  # PyOpenGL would raise what drawing into a lost buffer has left
    if GL.glIsRenderbuffer(viewer.con.offColor):
        return frame
    viewer.con.free()
    viewer.con = type(viewer.con)(viewer.model, 150)  # the scale of its fonts
    viewer._set_mujoco_buffer()
    return render()
