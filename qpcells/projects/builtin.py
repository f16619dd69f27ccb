"""The backend that writes data files in pure Python."""

from pathlib import Path
from typing import Any

from qpcells.core.files import open_large
from qpcells.core.images import ImageEntry
from qpcells.core.objects import is_score
from qpcells.projects.edit import Edit
from qpcells.projects.javastream.nodes import class_name
from qpcells.projects.javastream.records import Records
from qpcells.projects.javastream.writer import write_stream
from qpcells.projects.qpdata import classes
from qpcells.projects.qpdata.building import image_type_node
from qpcells.projects.qpdata.document import IMAGE_TYPES
from qpcells.projects.qpdata.objects import PathObject


class BuiltinBackend:
    """Changes the parsed graph and writes it again, so all else passes through untouched."""

    name = "builtin"

    def write(
        self, image: ImageEntry, source: Path | None, edit: Edit, target: Path, scratch: Path
    ) -> None:
        _rearrange(edit)
        items = edit.data.items
        if edit.image_type:
            types = [
                at for at, item in enumerate(items) if class_name(item) == classes.IMAGE_TYPE.name
            ]
            at = types[-1] if types else items.index(edit.data.hierarchy)
            items[at : at + bool(types)] = [image_type_node(IMAGE_TYPES[edit.image_type])]
        with open_large(target) as file:
            write_stream(file, items)

    def close(self) -> None:
        """Nothing is held open."""


def _rearrange(edit: Edit) -> None:
    for step in edit.rearrangements():
        children: list[Any] = []
        for child, removed in zip(step.holder.children, step.removed, strict=True):
            if not removed.any():
                children.append(child)
            elif not isinstance(child, Records):
                view = PathObject(child)
                children += view.children
                view.children = []  # a property may still refer to it
            elif not removed.all():
                children.append(child[~removed])
        step.holder.children = children + step.added
        if step.scores is not None:
            kept = {name: v for name, v in step.holder.measurements.items() if not is_score(name)}
            step.holder.set_measurements(
                edit.builder.measurements({**kept, **step.scores}, double=True)
            )
