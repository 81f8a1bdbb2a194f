"""Give the reference the docstrings as Python has them: some list their settings only then."""

from dataclasses import is_dataclass

import griffe

import vgcn


class AsImported(griffe.Extension):
    def on_class_instance(self, *, cls, **_):
        if cls.name in vgcn.__all__ and cls.docstring:
            real = getattr(vgcn, cls.name)
            if is_dataclass(real) and "Keyword Args:" in real.__doc__:
                cls.docstring.value = griffe.Docstring(real.__doc__).value
