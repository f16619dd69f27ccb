"""Write the command and API references from the code: `python -m scripts.reference`."""

import dataclasses
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from typer.main import get_command

import qpcells
from qpcells.cli import app

DOCS = Path(__file__).parents[1] / "docs"
_MADE = "`python -m scripts.reference` writes this page from the code."
_API = f"""# Python API

Each [command](commands.md) has a function, with keyword arguments for its options. An argument that
takes several values also takes one, and a path may be text. {_MADE}

```python
import qpcells

qpcells.new("study", ["slides/a.svs"], type="he")
result = qpcells.infer("study")
for image in result.images:
    print(image.name, image.area_mm2, image.counts)
qpcells.cells("study", "cells.parquet")
```

They raise `qpcells.QpcellsError`. When only some images fail, the rest are done first, and
`qpcells.PartlyFailedError` carries `errors` and `result`. Notes are warnings of the `qpcells`
logger.
"""


def _commands(group: Any, name: str) -> Iterator[str]:
    for word, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _commands(command, f"{name}{word} ")
            continue
        shown_params = [p for p in command.params if not p.hidden]
        arguments = [p.metavar for p in shown_params if p.param_type_name == "argument"]
        yield f"\n## `{' '.join([name + word, *arguments])}`\n\n{command.help}\n"
        yield "| Argument | Meaning |\n|---|---|"
        for p in shown_params:
            value = "" if getattr(p, "is_flag", False) else p.metavar or "VALUE"
            shown = f"{p.opts[0]} {value}".strip() if p.param_type_name == "option" else value
            usual = "" if p.default is None or p.default is False else f" Default: {p.default}."
            cells = (f"`{shown}`", f"{p.help or ''}{usual}".strip())
            yield "| {} | {} |".format(*(cell.replace("|", r"\|") for cell in cells))


def _functions() -> Iterator[str]:
    for name in qpcells.__all__:
        if inspect.isfunction(function := getattr(qpcells, name)):
            signature = inspect.signature(function)
            parameters = ", ".join(
                p.name
                if p.default is p.empty
                else f"{p.name}={'…' if callable(p.default) else repr(p.default)}"
                for p in signature.parameters.values()
            )
            yield f"\n## `{name}`\n\n`{name}({parameters})`\n\n{inspect.getdoc(function)}"
            if dataclasses.is_dataclass(result := signature.return_annotation):
                fields = ", ".join(f"`{field.name}`" for field in dataclasses.fields(result))
                yield f"\nThe result has {fields}."


def pages() -> dict[Path, str]:
    commands = [
        f"# Commands\n\n`qpcells COMMAND --help` says the same. {_MADE}",
        *_commands(get_command(app), ""),
    ]
    texts = {"commands.md": commands, "api.md": [_API.rstrip(), *_functions()]}
    return {DOCS / name: "\n".join(lines) + "\n" for name, lines in texts.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_bytes(text.encode())
