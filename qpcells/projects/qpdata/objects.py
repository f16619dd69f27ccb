"""A view of one QuPath object in the graph."""

import uuid
from collections.abc import Sized
from contextlib import suppress
from typing import Any

from qpcells.core.objects import Colour, unpack_colour
from qpcells.projects.javastream.nodes import (
    PRIMITIVES,
    Block,
    DamagedStreamError,
    Instance,
    ObjectArray,
    PrimitiveArray,
    String,
    class_name,
    expect,
)
from qpcells.projects.qpdata import classes

ID_KEY = "Object ID"
MAX_CLASS_DEPTH = 64
DETECTION_KINDS = ("detection", "cell", "tile")
_KINDS = {descriptor.name: kind for kind, descriptor in classes.PATH_OBJECTS.items()}


def is_detection(node: Instance) -> bool:
    return _KINDS.get(node.descriptor.name) in DETECTION_KINDS


def number(node: object, field: str, role: str) -> Any:
    """Return a numeric field of an object that the format says has one."""
    value = expect(node, Instance, role).get(field)
    if not isinstance(value, int | float):
        raise DamagedStreamError(f"{role} is not a number")
    return value


def members(node: object) -> list[Any]:
    """Return the elements of a Java collection; of a map, its keys and values in turn."""
    collection = expect(node, Instance, "a list")
    if class_name(collection).startswith("java.util.Collections$Unmodifiable"):
        collection = expect(collection.get("c"), Instance, "a list")
    return [item for item in collection.extra() if not isinstance(item, Block)]


def _int32(item: object, role: str) -> int:
    data = expect(item, Block, role).data
    if len(data) != 4:
        raise DamagedStreamError(f"{role} is not a number")
    return int.from_bytes(data, signed=True)


def _size(child: object) -> int:
    return len(child) if isinstance(child, Sized) else 1  # packed records count as many


class PathObject:
    """Finds the parts of an object's payload, and decodes them on demand."""

    def __init__(self, node: object) -> None:
        self.node = expect(node, Instance, "an object")
        # Extensions may derive their own objects from QuPath's.
        ancestor = self.node.descriptor
        while ancestor.name not in _KINDS and ancestor.parent:
            ancestor = ancestor.parent
        if ancestor.name not in _KINDS:
            raise DamagedStreamError(f"its hierarchy holds a {self.node.descriptor.name!r}")
        self.kind = _KINDS[ancestor.name]
        self._items = self.node.levels[-1]
        try:
            self._find_parts()
        except IndexError:
            raise DamagedStreamError("an object lacks some of its parts") from None

    def _find_parts(self) -> None:
        items = self._items
        self._uuid = items[2] if class_name(items[2]) == "java.util.UUID" else None
        if self._uuid:
            optional, at = 4, 4 + max(_int32(items[3], "a field count"), 0)
        else:
            optional, at = 2, 4 if class_name(items[2]) == classes.METADATA_MAP.name else 3
        self._metadata = self.measurement_list = None
        self._measurements_at: int | None = None
        for place, part in enumerate(items[optional:at], optional):
            if class_name(part) == classes.METADATA_MAP.name:
                self._metadata = part
            elif part is not None or self._measurements_at is None:
                self.measurement_list = part and expect(part, Instance, "a measurement list")
                self._measurements_at = place
        self._count_at = at
        left = _int32(items[at], "a child count")
        while left > 0:
            at += 1
            left -= _size(items[at])
        if left:
            raise DamagedStreamError("an object's children do not match their count")
        self._children_end = at = at + 1

        self.locked, self.class_node, self.roi, self.nucleus, self._tail = (
            False,
            None,
            None,
            None,
            b"",
        )
        if self.kind != "root":
            if class_name(items[at]) == classes.BOOLEAN.name:
                self.locked = bool(number(items[at], "value", "a lock"))
                at += 1
            self._class_at, self.class_node, self.roi = at, items[at], items[at + 1]
            self._tail = expect(items[at + 2], Block, "a class probability").data
            self.nucleus = items[at + 3] if self.kind == "cell" else None

    @property
    def children(self) -> list[Any]:
        """Nodes, and packed records."""
        return self._items[self._count_at + 1 : self._children_end]

    @children.setter
    def children(self, children: list[Any]) -> None:
        count = Block(sum(map(_size, children)).to_bytes(4))
        self._items[self._count_at : self._children_end] = [count, *children]
        self._children_end = self._count_at + 1 + len(children)

    def copied(self, class_node: Instance | None, measurement_list: Instance | None) -> Instance:
        """Return a detection that shares all its parts but its class and its measurements."""
        items = list(self._items)
        items[self._class_at] = class_node
        self._put_measurements(items, measurement_list)
        return Instance(self.node.descriptor, [items])

    def set_measurements(self, measurement_list: Instance | None) -> None:
        self._put_measurements(self._items, measurement_list)
        self._find_parts()

    def _put_measurements(self, items: list[Any], measurement_list: Instance | None) -> None:
        if self._measurements_at is None:
            items[3:4] = [Block((self._count_at - 3).to_bytes(4)), measurement_list]
        else:
            items[self._measurements_at] = measurement_list

    def append(self, child: Any) -> None:
        count = _int32(self._items[self._count_at], "a child count") + _size(child)
        self._items[self._count_at] = Block(count.to_bytes(4))
        self._items.insert(self._children_end, child)
        self._children_end += 1

    @property
    def name(self) -> str:
        return "" if self._items[0] is None else expect(self._items[0], String, "a name").text

    @property
    def colour(self) -> Colour | None:
        return _colour(self._items[1])

    @property
    def missing(self) -> bool:
        return self.kind == "tma_core" and any(self._tail[8:9])

    @property
    def probability(self) -> float:
        return float(PRIMITIVES["D"].unpack(self._tail[:8].ljust(8, b"\xff"))[0])

    @property
    def class_name(self) -> str:
        names: list[str] = []
        link = self.class_node
        for _ in range(MAX_CLASS_DEPTH):
            if link is None:
                return ": ".join(reversed(names))
            link = expect(link, Instance, "a class")
            if link.get("name") is not None:
                names.append(expect(link.get("name"), String, "a class name").text)
            link = link.get("parentClass")
        raise DamagedStreamError(f"a class is derived more than {MAX_CLASS_DEPTH} times")

    @property
    def class_colour(self) -> Colour | None:
        return self.class_node and _colour(
            expect(self.class_node, Instance, "a class").get("colorRGB")
        )

    def _metadata_nodes(self) -> dict[str, Any]:
        parts = self._metadata.extra()[1:3] if self._metadata else []
        if len(parts) < 2 or None in parts:
            return {}
        keys, values = (expect(part, ObjectArray, "metadata").items for part in parts)
        return {k.text: v for k, v in zip(keys, values, strict=False) if isinstance(k, String)}

    @property
    def metadata(self) -> dict[str, str]:
        pairs = self._metadata_nodes().items()
        return {key: v.text for key, v in pairs if key != ID_KEY and isinstance(v, String)}

    @property
    def id_node(self) -> Any:
        """The string or the UUID object that holds the ID, if any."""
        return self._uuid or self._metadata_nodes().get(ID_KEY)

    @property
    def id(self) -> uuid.UUID | None:
        if self._uuid:
            high, low = (
                number(self._uuid, f"{half}SigBits", "an ID") for half in ("most", "least")
            )
            return uuid.UUID(int=int(high) % 2**64 << 64 | int(low) % 2**64)
        if isinstance(node := self.id_node, String):
            with suppress(ValueError):
                return uuid.UUID(node.text)
        return None

    @property
    def marked(self) -> bool:
        """Whether it has anything that a person, and never a model, gives an object."""
        return bool(self.name or self.colour or self.locked or self.children or self.metadata)

    def numeric_measurements(self) -> tuple[list[str], PrimitiveArray] | None:
        """Return names and values, if the measurements are stored as one array."""
        if class_name(self.measurement_list) not in (
            classes.FLOAT_LIST.name,
            classes.DOUBLE_LIST.name,
        ):
            return None
        assert self.measurement_list
        names = members(self.measurement_list.get("names"))
        values = expect(self.measurement_list.get("values"), PrimitiveArray, "measurements")
        return [expect(name, String, "a measurement's name").text for name in names], values

    @property
    def measurements(self) -> dict[str, float]:
        if self.measurement_list is None:
            return {}
        if numeric := self.numeric_measurements():
            names, values = numeric
            numbers = PRIMITIVES[values.descriptor.name[1]].iter_unpack(values.data)
            return {name: value for name, (value,) in zip(names, numbers, strict=False)}
        pairs = [
            expect(m, Instance, "a measurement") for m in members(self.measurement_list.get("list"))
        ]
        return {
            expect(pair.get("name"), String, "a name").text: number(pair, "value", "a measurement")
            for pair in pairs
        }


def _colour(node: object) -> Colour | None:
    return None if node is None else unpack_colour(int(number(node, "value", "a colour")))
