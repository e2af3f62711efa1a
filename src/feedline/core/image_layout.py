"""Tells an image op whether the op before it left the channels first, which a shape such as (3, 50, 3) does not say."""

from __future__ import annotations

from contextvars import ContextVar

#: Whether the column that this thread is transforming has its channels first, or None if that is not known.
is_planar: ContextVar[bool | None] = ContextVar("is_planar", default=None)
#: The layouts of the images that the op has been given so far, where they were beyond doubt.
given_layouts: ContextVar[set[bool] | None] = ContextVar("given_layouts", default=None)


class LayoutLink:
    """The layouts in which one op has left a column, and the link of the op before it."""

    def __init__(self, earlier: LayoutLink | None = None) -> None:
        self.earlier = earlier
        self.layouts: set[bool | None] = set()
        self._given: set[bool] = set()

    def __enter__(self) -> None:
        layouts = tuple(self.earlier.layouts) if self.earlier else ()
        is_planar.set(layouts[0] if len(layouts) == 1 else None)
        given_layouts.set(self._given)

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is None:
            self.layouts.add(is_planar.get())
        is_planar.set(None)
        given_layouts.set(None)
