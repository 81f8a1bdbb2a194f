"""The edits that the page sends, and their application to an `InteractiveSegmenter`."""

from threading import Lock
from typing import Annotated, Literal

from msgspec import Meta, Struct

from vgcn.interactive.segmenter import InteractiveSegmenter


class BaseEdit(Struct, rename="camel", forbid_unknown_fields=True):
    id: Annotated[str, Meta(min_length=1, max_length=64)]


class DrawEdit(BaseEdit, tag="draw"):
    tool: Literal["brush", "polygon", "eraser"]
    image_id: str
    points: list[tuple[float, float]]
    width: float
    class_name: str


class PutClassEdit(BaseEdit, tag="putClass"):
    """Add a class, or rename and recolour the class ``old_name`` if that exists."""

    name: str
    colour: Annotated[str, Meta(pattern="^#[0-9a-f]{6}$")]
    old_name: str


class RemoveClassEdit(BaseEdit, tag="removeClass"):
    name: str


class UndoEdit(BaseEdit, tag="undo"):
    pass


class RedoEdit(BaseEdit, tag="redo"):
    pass


type Edit = DrawEdit | PutClassEdit | RemoveClassEdit | UndoEdit | RedoEdit


class EditLog:
    """Applies each edit once, even if the page sends it again because a response was lost.

    After a restart the IDs are gone. A repeated edit then has no effect either, since stroke IDs
    are stored in the project and the undo history is empty.
    """

    def __init__(self, editor: InteractiveSegmenter, image_ids: list[str]) -> None:
        self._editor, self._image_ids = editor, image_ids
        self._applied_ids: set[str] = set()
        self._lock = Lock()

    @property
    def version(self) -> int:
        return len(self._applied_ids)

    def apply_edit(self, edit: Edit) -> int | None:
        """Save ``edit``. For an undo or a redo, return the index of the image that it changed."""
        with self._lock:
            if edit.id in self._applied_ids:
                return None
            image_index = None
            match edit:
                case DrawEdit():
                    self._draw_stroke(edit)
                case PutClassEdit():
                    if edit.old_name != edit.name and edit.old_name in self._editor.class_names:
                        self._editor.rename_class(edit.old_name, edit.name)
                    self._editor.add_class(edit.name, edit.colour)
                    self._editor.set_class_colour(edit.name, edit.colour)
                case RemoveClassEdit() if edit.name in self._editor.class_names:
                    self._editor.remove_class(edit.name)
                case UndoEdit():
                    image_index = self._editor.undo()
                case RedoEdit():
                    image_index = self._editor.redo()
            self._applied_ids.add(edit.id)
            return image_index

    def _draw_stroke(self, edit: DrawEdit) -> None:
        if edit.image_id not in self._image_ids:
            raise ValueError(f"The project has no image with imageId={edit.image_id!r:.80}.")
        editor, index = self._editor, self._image_ids.index(edit.image_id)
        if edit.tool == "brush":
            editor.add_stroke(edit.points, edit.class_name, edit.width, index, stroke_id=edit.id)
        elif edit.tool == "polygon":
            editor.add_polygon(edit.points, edit.class_name, index, stroke_id=edit.id)
        else:
            editor.add_eraser_stroke(edit.points, edit.width, index, stroke_id=edit.id)
