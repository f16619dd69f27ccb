"""Read a stream into a graph, keeping identity and everything that is not understood."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, BinaryIO

from qpcells.projects.javastream import nodes
from qpcells.projects.javastream.nodes import (
    PRIMITIVES,
    Block,
    ClassObject,
    DamagedStreamError,
    Descriptor,
    EnumConstant,
    Field,
    Instance,
    Node,
    ObjectArray,
    Primitive,
    PrimitiveArray,
    String,
    expect,
)

if TYPE_CHECKING:
    from qpcells.projects.javastream.packer import Packer

MAX_NESTING = 200
MAX_SUPERCLASSES = 32
_END = object()


def read_stream(file: BinaryIO, packable: Callable[[Instance], bool] | None = None) -> list[Any]:
    """Return the top-level items.

    Siblings that resemble an object for which `packable` is true come back as `Records`,
    which stay in `file`; it must then stay open for as long as they are used.
    """
    return _Reader(file, packable).read()


class _Reader:
    def __init__(self, file: BinaryIO, packable: Callable[[Instance], bool] | None) -> None:
        self.file = file
        self.size = file.seek(0, os.SEEK_END)
        file.seek(0)
        self.packable = packable
        self.packer: Packer | None = None
        self.nodes: dict[int, Node] = {}
        self.next_handle = nodes.FIRST_HANDLE

    def read(self) -> list[Any]:
        if self.file.read(4) != nodes.MAGIC:
            raise DamagedStreamError("it is empty or is not a QuPath data file")
        items = []
        while self.file.tell() < self.size:
            items.append(self.item(0, blocks=True))
            if items[-1] is _END:
                raise DamagedStreamError("an object ends that never began")
        if self.packer:
            self.packer.finish()
        return items

    def take(self, count: int) -> bytes:
        if count < 0 or (count > 0xFFFF and count > self.size - self.file.tell()):
            raise DamagedStreamError("it is cut short")
        data = self.file.read(count)
        if len(data) < count:
            raise DamagedStreamError("it is cut short")
        return data

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), signed=size > 2)

    def name(self) -> str:
        # Latin-1 maps bytes to characters and back without loss.
        return self.take(self.number(2)).decode("latin-1")

    def register(self, node: Node) -> Any:
        node.handle = self.next_handle
        self.nodes[node.handle] = node
        self.next_handle += 1
        return node

    def item(self, depth: int, blocks: bool = False) -> Any:
        tag = self.take(1)[0]
        if tag == nodes.REFERENCE:
            handle = self.number(4)
            if handle not in self.nodes and self.packer:
                self.nodes.update((node.handle, node) for node in self.packer.unpack(handle))
            if handle not in self.nodes:
                raise DamagedStreamError("it refers to an object that it does not hold")
            return self.nodes[handle]
        if tag == nodes.NULL:
            return None
        if depth > MAX_NESTING:
            raise DamagedStreamError(f"its objects are nested more than {MAX_NESTING} deep")
        if tag == nodes.OBJECT:
            return self.instance(depth + 1)
        if tag == nodes.ARRAY:
            return self.array(depth + 1)
        if tag in (nodes.STRING, nodes.LONG_STRING):
            long = tag == nodes.LONG_STRING
            return self.register(String(self.take(self.number(8 if long else 2)), long))
        if blocks and tag in (nodes.BLOCK, nodes.LONG_BLOCK):
            long = tag == nodes.LONG_BLOCK
            return Block(self.take(self.number(4 if long else 1)), long)
        if blocks and tag == nodes.END:
            return _END
        if tag == nodes.DESCRIPTOR:
            return self.new_descriptor(depth + 1)
        if tag == nodes.ENUM:
            constant = self.register(EnumConstant(self.descriptor(depth + 1), String(b"")))
            constant.name = expect(self.item(depth + 1), String, "a constant's name")
            return constant
        if tag == nodes.CLASS:
            return self.register(ClassObject(self.descriptor(depth + 1)))
        raise DamagedStreamError(f"byte {self.file.tell() - 1} starts nothing that QuPath writes")

    def descriptor(self, depth: int) -> Descriptor:
        descriptor = expect(self.item(depth), Descriptor, "a class")
        if not descriptor.chain:
            raise DamagedStreamError("a class is used inside its own description")
        return descriptor

    def new_descriptor(self, depth: int) -> Descriptor:
        descriptor: Descriptor = self.register(
            Descriptor(self.name(), self.number(8), self.number(1))
        )
        fields = []
        for _ in range(self.number(2)):
            code, name = chr(self.number(1)), self.name()
            if code in PRIMITIVES:
                fields.append(Field(code, name))
            elif code in "L[":
                fields.append(Field(code, name, expect(self.item(depth), String, "a field's type")))
            else:
                raise DamagedStreamError("a field has a type that Java lacks")
        descriptor.fields = tuple(fields)
        raw = descriptor.flags & nodes.EXTERNALIZABLE and not descriptor.flags & nodes.BLOCK_DATA
        if self.number(1) != nodes.END or raw:
            raise DamagedStreamError("a class is described in a way that QuPath never uses")
        if (parent := self.item(depth)) is not None:
            descriptor.parent = expect(parent, Descriptor, "a superclass")
            if not 0 < len(descriptor.parent.chain) <= MAX_SUPERCLASSES:
                raise DamagedStreamError(f"a class has over {MAX_SUPERCLASSES} superclasses")
        return descriptor.complete()

    def instance(self, depth: int) -> Instance:
        descriptor = self.descriptor(depth)
        instance: Instance = self.register(Instance(descriptor, []))
        for owner in descriptor.chain:
            level: list[Any] = []
            instance.levels.append(level)
            for field in owner.fields:
                primitive = PRIMITIVES.get(field.code)
                level.append(
                    Primitive(field, self.take(primitive.size)) if primitive else self.item(depth)
                )
            if owner.has_extra:
                self.read_extra(level, depth, bool(owner.flags & nodes.EXTERNALIZABLE))
        return instance

    def read_extra(self, level: list[Any], depth: int, external: bool) -> None:
        while True:
            first_handle = self.next_handle
            item = self.item(depth, blocks=True)
            if item is _END:
                return
            level.append(item)
            if (
                external
                and self.packable
                and isinstance(item, Instance)
                and item.handle == first_handle
                and self.packable(item)
            ):
                if self.packer is None:
                    from qpcells.projects.javastream.packer import Packer  # loads numba

                    self.packer = Packer(self.file)
                self.next_handle = self.packer.pack_after(item, level, self.next_handle)

    def array(self, depth: int) -> Node:
        descriptor = self.descriptor(depth)
        count = self.number(4)
        if not descriptor.name.startswith("[") or count < 0:
            raise DamagedStreamError("an array has no type or no length")
        array: Node
        if primitive := PRIMITIVES.get(descriptor.name[1:]):
            array = self.register(PrimitiveArray(descriptor, self.take(count * primitive.size)))
        else:
            items: list[Any] = []
            array = self.register(ObjectArray(descriptor, items))
            for _ in range(count):
                items.append(self.item(depth))  # noqa: PERF401 - one frame less for each level
        return array
