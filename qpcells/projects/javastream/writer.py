"""Write a graph as a stream, with fresh handles."""

from collections.abc import Iterable
from typing import Any, BinaryIO

from qpcells.projects.javastream import nodes
from qpcells.projects.javastream.nodes import (
    Block,
    ClassObject,
    Descriptor,
    EnumConstant,
    Instance,
    Leaf,
    Node,
    ObjectArray,
    Primitive,
    PrimitiveArray,
    String,
)


def write_stream(file: BinaryIO, items: Iterable[Any]) -> None:
    """Write top-level items. What was read and not changed comes out byte for byte."""
    file.write(nodes.MAGIC)
    writer = Writer(file)
    for item in items:
        writer.item(item)


class Writer:
    """Defines each node where it is first met, and refers to it afterwards."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.handles: dict[Node, int] = {}
        self.next_handle = nodes.FIRST_HANDLE

    def item(self, item: Any) -> None:
        if item is None:
            self.tag(nodes.NULL)
        elif isinstance(item, Primitive):
            self.leaf(item)
        elif isinstance(item, Block):
            self.tag(nodes.LONG_BLOCK if item.long else nodes.BLOCK)
            self.file.write(len(item.data).to_bytes(4 if item.long else 1))
            self.leaf(item)
        elif not isinstance(item, Node):
            item.write(self)  # packed records
        elif self.is_defined(item):
            self.tag(nodes.REFERENCE)
            self.reference(item)
        elif isinstance(item, Instance):
            self.begin(nodes.OBJECT, item)
            for owner, level in zip(item.descriptor.chain, item.levels, strict=True):
                for member in level:
                    self.item(member)
                if owner.has_extra:
                    self.tag(nodes.END)
        elif isinstance(item, String):
            self.tag(nodes.LONG_STRING if item.long else nodes.STRING)
            self.define(item)
            self.file.write(len(item.data).to_bytes(8 if item.long else 2))
            self.leaf(item)
        elif isinstance(item, PrimitiveArray):
            self.begin(nodes.ARRAY, item)
            self.leaf(item)
        elif isinstance(item, ObjectArray):
            self.begin(nodes.ARRAY, item)
            self.file.write(len(item.items).to_bytes(4))
            for member in item.items:
                self.item(member)
        elif isinstance(item, EnumConstant):
            self.begin(nodes.ENUM, item)
            self.item(item.name)
        elif isinstance(item, ClassObject):
            self.begin(nodes.CLASS, item)
        else:
            assert isinstance(item, Descriptor)
            self.descriptor(item)

    def is_defined(self, node: Node) -> bool:
        return node in self.handles

    def reference(self, node: Node) -> None:
        self.file.write(self.handles[node].to_bytes(4))

    def leaf(self, leaf: Leaf) -> None:
        if isinstance(leaf, PrimitiveArray):
            self.file.write((len(leaf.data) // leaf.item_size).to_bytes(4))
        self.file.write(leaf.data)

    def tag(self, tag: int) -> None:
        self.file.write(tag.to_bytes())

    def define(self, node: Node) -> None:
        self.handles[node] = self.next_handle
        self.next_handle += 1

    def begin(
        self, tag: int, node: Instance | PrimitiveArray | ObjectArray | EnumConstant | ClassObject
    ) -> None:
        self.tag(tag)
        self.item(node.descriptor)
        self.define(node)

    def name(self, name: str) -> None:
        self.file.write(len(name).to_bytes(2) + name.encode("latin-1"))

    def descriptor(self, descriptor: Descriptor) -> None:
        self.tag(nodes.DESCRIPTOR)
        self.define(descriptor)
        self.name(descriptor.name)
        self.file.write(descriptor.uid.to_bytes(8, signed=True))
        self.file.write(descriptor.flags.to_bytes() + len(descriptor.fields).to_bytes(2))
        for field in descriptor.fields:
            self.file.write(field.code.encode())
            self.name(field.name)
            if field.signature is not None:
                self.item(field.signature)
        self.tag(nodes.END)
        self.item(descriptor.parent)
