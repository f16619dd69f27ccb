"""What is remembered of the runs on an image: the ground that they covered, and their settings."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from qpcells import __version__
from qpcells.core.objects import Plane


@dataclass(frozen=True)
class Runs:
    ground: Mapping[Plane, BaseGeometry] = field(default_factory=dict)
    steps: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """By command, what its latest run used."""

    @property
    def classes(self) -> list[str]:
        """Those that the latest step could give."""
        return next(
            (s["classes"] for s in reversed(list(self.steps.values())) if "classes" in s), []
        )

    def covering(self, areas: Mapping[Plane, BaseGeometry]) -> Runs:
        grown = {p: a.union(self.ground[p]) if p in self.ground else a for p, a in areas.items()}
        return Runs({**self.ground, **grown}, self.steps)

    def with_step(self, command: str, about: Mapping[str, Any]) -> Runs:
        """A step that gives classes replaces any earlier one that did."""
        earlier = {name: s for name, s in self.steps.items() if name == "infer" != command}
        return Runs(self.ground, {**earlier, command: {"qpcells": __version__, **about}})

    def packed(self) -> NDArray[np.uint8]:
        ground = [[*plane, shapely.to_wkb(area, hex=True)] for plane, area in self.ground.items()]
        return np.frombuffer(json.dumps({"ground": ground, "steps": self.steps}).encode(), np.uint8)

    @classmethod
    def unpacked(cls, packed: NDArray[np.uint8] | None) -> Runs:
        if packed is None:
            return cls()
        stored = json.loads(packed.tobytes())
        return cls(
            {Plane(z, t): shapely.from_wkb(w) for z, t, w in stored["ground"]}, stored["steps"]
        )
