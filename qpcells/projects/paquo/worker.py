"""The child process that holds the JVM. It answers pickled requests on its standard streams.

paquo finds QuPath and starts it. Its project class is not used, because that skips saving when
a slide is unreachable, saves after exceptions, and opens a damaged file as empty. The worker
sees only a snapshot and a scratch file, never the project.
"""

import json
import os
import pickle
from collections.abc import Callable
from contextlib import closing
from functools import lru_cache
from typing import Any

OLDEST_QUPATH = "0.4.0"
_CACHE_BYTES = 1 << 30


def find() -> str | None:
    """Return QuPath's folder as paquo's settings lead to it, or None if it is not installed."""
    from paquo import settings
    from paquo._config import to_kwargs
    from paquo.jpype_backend import find_qupath

    options = to_kwargs(settings)
    try:
        return str(find_qupath(**options).app_dir)
    except ValueError, OSError:
        if options.get("qupath_dir"):
            raise RuntimeError(f"{options['qupath_dir']} holds no QuPath for this system") from None
        return None


class QuPath:
    def __init__(self) -> None:
        import jpype
        from paquo import java

        if java.qupath_version is None or java.qupath_version < java.QuPathVersion(OLDEST_QUPATH):
            raise RuntimeError(f"QuPath {java.qupath_version} is older than {OLDEST_QUPATH}")
        self.version = str(java.qupath_version)
        self._paquo: Any = java
        self._class = jpype.JClass
        self._servers: dict[int, Any] = {}
        self._regions: dict[int, Callable[..., Any]] = {}

    def _io(self, name: str) -> Any:
        return self._class(f"java.io.{name}")

    def _read(self, path: str) -> tuple[Any, list[Any]]:
        """Load the parts of a data file with QuPath's classes and filter. No slide is needed."""
        with closing(
            self._io("BufferedInputStream")(self._io("FileInputStream")(path), 1 << 20)
        ) as file:
            stream = self._paquo.PathIO.createObjectInputStream(file)
            header, parts = stream.readUTF(), []
            # Java looks for classes with the loader of the nearest Java caller. A call straight
            # from Python has none, so it goes through a callback.
            nothing = self._class("java.util.Optional").empty()
            while file.available():
                parts.append(nothing.orElseGet(lambda: stream.readObject()))
        return header, parts

    def _root(self, parts: list[Any]) -> Any:
        hierarchies = [part for part in parts if isinstance(part, self._paquo.PathObjectHierarchy)]
        return hierarchies[-1].getRootObject()

    def edit(
        self,
        source: str,
        parcel: str,
        target: str,
        steps: list[dict[str, Any]],
        image_type: str | None,
    ) -> None:
        """Apply rearrangements; the parcel has one wrapper object of new children for each."""
        header, parts = self._read(source)
        root, wrappers = (
            self._root(parts),
            self._root(self._read(parcel)[1]).getChildObjectsAsArray(),
        )
        found = {(): (root, root.getChildObjectsAsArray())}
        for path in (step["path"] for step in steps):
            for depth in range(1, len(path) + 1):
                if path[:depth] not in found:
                    holder = found[path[: depth - 1]][1][path[depth - 1]]
                    found[path[:depth]] = holder, holder.getChildObjectsAsArray()
        for step, wrapper in zip(steps, wrappers, strict=True):
            holder, array = found[step["path"]]
            children, removed = (
                self._class("java.util.Arrays").asList(array),
                self._paquo.ArrayList(),
            )
            for first, end in step["removed"]:
                removed.addAll(children.subList(first, end))
            holder.removeChildObjects(removed)
            for emptied in (*(array[number] for number in step["unwrapped"]), wrapper):
                moved = self._paquo.ArrayList(emptied.getChildObjects())
                emptied.clearChildObjects()
                holder.addChildObjects(moved)
            if step["stale"] or step["scores"]:
                measurements = holder.getMeasurementList()
                for name in step["stale"]:
                    measurements.remove(name)
                for name, value in step["scores"].items():
                    measurements.put(name, float(value))
                measurements.close()
        if image_type:
            kept = [part for part in parts[1:] if not isinstance(part, self._paquo.ImageType)]
            parts = [parts[0], self._paquo.ImageType.valueOf(image_type), *kept]
        file = self._io("BufferedOutputStream")(self._io("FileOutputStream")(target), 1 << 20)
        with closing(self._io("ObjectOutputStream")(file)) as stream:
            stream.writeUTF(header)
            for part in parts:
                stream.writeObject(part)

    def open_server(self, key: int, builder: str, region_pixels: int) -> dict[str, Any]:
        """Open an image with QuPath's own readers; return its metadata as the project stores it."""
        gson = self._paquo.GsonTools.getInstance()
        kind = self._class("qupath.lib.images.servers.ImageServerBuilder$ServerBuilder")
        server = self._servers[key] = gson.fromJson(builder, kind).build()
        original, shown = server.getOriginalMetadata(), server.getMetadata()
        # QuPath decodes all channels at once, while we ask for one at a time.
        room = min(
            _CACHE_BYTES, int(self._class("java.lang.Runtime").getRuntime().maxMemory()) // 4
        )
        pixel_bytes = int(server.nChannels() * server.getPixelType().getBytesPerPixel())
        self._regions[key] = lru_cache(room // (region_pixels * pixel_bytes))(server.readRegion)
        return {
            "original": json.loads(str(gson.toJson(original))),
            "shown": json.loads(str(gson.toJson(shown))),
        }

    def read_region(self, key: int, downsample: float, *place: int) -> tuple[int, bytes] | None:
        """Return the width and packed ARGB pixels at x, y, width, height, z and t."""
        image = self._servers[key].readRegion(float(downsample), *place)
        if image is None:
            return None
        width, height = int(image.getWidth()), int(image.getHeight())
        return width, bytes(memoryview(image.getRGB(0, 0, width, height, None, 0, width)))

    def read_channel(
        self, key: int, channel: int, downsample: float, *place: int
    ) -> tuple[int, bytes] | None:
        """Return the width and one channel's values, as floats."""
        image = self._regions[key](float(downsample), *place)
        if image is None:
            return None
        width, height = int(image.getWidth()), int(image.getHeight())
        values = self._class("java.lang.reflect.Array").newInstance(
            self._class("java.lang.Float").TYPE, width * height
        )
        return width, bytes(
            memoryview(image.getRaster().getSamples(0, 0, width, height, channel, values))
        )

    def close_server(self, key: int) -> None:
        del self._regions[key]
        self._servers.pop(key).close()


def _cause(error: BaseException) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def main() -> None:
    # QuPath logs to standard output, so the answers move to a descriptor of their own.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def answer(error: str | None, value: Any = None) -> None:
        pickle.dump((error, value), answers)
        answers.flush()

    try:
        if (folder := find()) is None:
            answer(None)
            return
        qupath = QuPath()
    except Exception as error:
        answer(_cause(error))
        return
    answer(None, (qupath.version, folder))
    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        method, arguments = pickle.load(requests)  # noqa: S301 - from our parent
        try:
            answer(None, getattr(qupath, method)(*arguments))
        except Exception as error:
            answer(_cause(error))


if __name__ == "__main__":
    try:
        main()
    finally:
        os._exit(0)  # an orderly exit would wait for the JVM's threads
