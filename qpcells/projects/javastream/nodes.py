"""The graph that a stream is read into. Nodes compare by identity, as Java's references do."""

import re
import struct
from dataclasses import dataclass
from dataclasses import field as dataclass_field
from typing import Any, NamedTuple

MAGIC = b"\xac\xed\x00\x05"
FIRST_HANDLE = 0x7E0000

NULL, REFERENCE, DESCRIPTOR, OBJECT, STRING, ARRAY, CLASS, BLOCK, END = range(0x70, 0x79)
LONG_BLOCK, LONG_STRING, ENUM = 0x7A, 0x7C, 0x7E
WRITES_EXTRA, SERIALIZABLE, EXTERNALIZABLE, BLOCK_DATA, ENUMERATION = 1, 2, 4, 8, 16

PRIMITIVES = {
    code: struct.Struct(f">{letter}") for code, letter in zip("BCDFIJSZ", "bHdfiqh?", strict=True)
}


class DamagedStreamError(Exception):
    """The bytes are not what their format demands. The message says how."""


def expect[T](item: object, kind: type[T], role: str) -> T:
    """Return `item` if it is a `kind`, else refuse the stream."""
    if not isinstance(item, kind):
        raise DamagedStreamError(f"{role} is not in the form that QuPath writes")
    return item


@dataclass(eq=False, slots=True)
class Node:
    """Something that takes a handle, so that later items can refer to it."""

    handle: int = dataclass_field(default=-1, kw_only=True)
    """Its handle in the stream that it was read from."""


@dataclass(eq=False, slots=True)
class String(Node):
    """Text in Java's modified UTF-8, kept as bytes so that it is rewritten exactly."""

    data: bytes
    long: bool = False

    @classmethod
    def of(cls, text: str) -> String:
        def surrogates(match: re.Match[str]) -> str:
            high, low = divmod(ord(match[0]) - 0x10000, 0x400)
            return chr(0xD800 + high) + chr(0xDC00 + low)

        units = re.sub("[\U00010000-\U0010ffff]", surrogates, text)
        data = units.encode("utf-8", "surrogatepass").replace(b"\0", b"\xc0\x80")
        return cls(data, long=len(data) > 0xFFFF)

    @property
    def text(self) -> str:
        if self.data.isascii():
            return self.data.decode()
        try:
            units = self.data.replace(b"\xc0\x80", b"\0").decode("utf-8", "surrogatepass")
        except UnicodeDecodeError as error:
            raise DamagedStreamError("some text is not in Java's encoding") from error
        return units.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class Field(NamedTuple):
    code: str
    name: str
    signature: String | None = None


@dataclass(eq=False, slots=True)
class Descriptor(Node):
    """A class as the stream describes it."""

    name: str
    uid: int
    flags: int
    fields: tuple[Field, ...] = ()
    parent: Descriptor | None = None
    chain: tuple[Descriptor, ...] = ()
    """The classes whose data an instance holds, topmost first. Empty until `complete`."""

    def complete(self) -> Descriptor:
        alone = self.parent is None or self.flags & EXTERNALIZABLE
        self.chain = (self,) if alone or self.parent is None else (*self.parent.chain, self)
        return self

    @property
    def has_extra(self) -> bool:
        return bool(self.flags & (WRITES_EXTRA | EXTERNALIZABLE))


@dataclass(eq=False, slots=True)
class Primitive:
    """The value of a primitive field, as bytes, since a NaN has many."""

    field: Field
    data: bytes


@dataclass(eq=False, slots=True)
class Block:
    """Primitives that a class wrote by itself."""

    data: bytes
    long: bool = False


@dataclass(eq=False, slots=True)
class Instance(Node):
    """An object: for each class of its chain, the field values and then any extra items."""

    descriptor: Descriptor
    levels: list[list[Any]]

    def get(self, name: str) -> Any:
        """Return a field's value, as a Python number if it is primitive."""
        for descriptor, level in zip(self.descriptor.chain, self.levels, strict=True):
            for field, value in zip(descriptor.fields, level, strict=False):
                if field.name == name:
                    primitive = PRIMITIVES.get(field.code)
                    return primitive.unpack(value.data)[0] if primitive else value
        raise DamagedStreamError(f"a {self.descriptor.name!r} lacks its field {name!r}")

    def extra(self) -> list[Any]:
        """Return what the object's classes wrote after their fields."""
        pairs = zip(self.descriptor.chain, self.levels, strict=True)
        return [item for descriptor, level in pairs for item in level[len(descriptor.fields) :]]


@dataclass(eq=False, slots=True)
class PrimitiveArray(Node):
    descriptor: Descriptor
    data: bytes

    @property
    def item_size(self) -> int:
        return PRIMITIVES[self.descriptor.name[1]].size


@dataclass(eq=False, slots=True)
class ObjectArray(Node):
    descriptor: Descriptor
    items: list[Any]


@dataclass(eq=False, slots=True)
class EnumConstant(Node):
    descriptor: Descriptor
    name: String


@dataclass(eq=False, slots=True)
class ClassObject(Node):
    descriptor: Descriptor


Leaf = String | Primitive | Block | PrimitiveArray


def class_name(item: object) -> str:
    """Return the Java class of an object or enum constant, or an empty string."""
    return item.descriptor.name if isinstance(item, Instance | EnumConstant) else ""
