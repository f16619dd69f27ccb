"""ImageNet weights for ResNet-18, which are downloaded once."""

import hashlib
import os
import urllib.request
from pathlib import Path

from qpcells.core.errors import QpcellsError
from qpcells.core.files import exists, write_whole

NAME = "timm/resnet18.a1_in1k"
URL = f"https://huggingface.co/{NAME}/resolve/main/model.safetensors"
_SHA256 = "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612"


def imagenet_path() -> Path:
    return Path(
        os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache",
        "qpcells",
        "resnet18.a1_in1k.safetensors",
    )


def imagenet_weights() -> Path:
    if not exists(path := imagenet_path()):
        try:
            with urllib.request.urlopen(URL, timeout=60) as response:
                content = response.read()
            if hashlib.sha256(content).hexdigest() != _SHA256:
                raise OSError("it is not the expected file")
        except OSError as error:
            raise QpcellsError(
                f"Cannot download {URL}: {error}. Fetch it elsewhere and save it as {path}, or "
                "pass --from scratch."
            ) from error
        write_whole(path, content)
    return path
