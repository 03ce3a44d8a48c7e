"""Versioned JSON files, written whole or not at all. Imports nothing else of qmix."""

import base64
import contextlib
import json
import math
import os
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1

FilePath = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` only if the writing succeeds."""
    target = Path(path)
    if target.exists() and not target.is_file():
        yield target  # a pipe or a device cannot be replaced
        return
    target = target.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The folder {target.parent} does not exist.")
    draft = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
    try:
        draft.touch(target.stat().st_mode if target.exists() else 0o666)
        yield draft
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def plain(value: Any) -> Any:
    """Arrays as lists, and NaN as None, since JSON has no NaN."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def pack(value: Any) -> Any:
    """Arrays, in dicts too, as little-endian bytes in base64: exact, and a quarter the size."""
    if isinstance(value, dict):
        return {name: pack(item) for name, item in value.items()}
    if not getattr(value, "ndim", 0):
        return value
    array = value.astype(value.dtype.newbyteorder("<"), copy=False)
    text = base64.b64encode(array.tobytes()).decode()
    return {"dtype": array.dtype.str, "shape": array.shape, "base64": text}


def unpack(value: Any) -> Any:
    """The inverse of `pack`. A TypeError means that the value is damaged."""
    if not isinstance(value, dict):
        return value
    if "base64" not in value:
        return {name: unpack(item) for name, item in value.items()}
    import numpy as np

    try:
        content = base64.b64decode(value["base64"], validate=True)
        return np.frombuffer(content, value["dtype"]).reshape(value["shape"])
    except ValueError as error:
        raise TypeError(error) from None


def save(path: FilePath, kind: str, content: dict[str, Any]) -> None:
    record = {"format": "qmix", "version": FORMAT_VERSION, "kind": kind} | content
    with replacing(path) as draft:
        draft.write_text(json.dumps(plain(record), default=str) + "\n", encoding="utf-8")


def load(path: FilePath, kinds: Collection[str]) -> dict[str, Any]:
    try:
        record = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not a file that qmix saved: {error}") from None
    if not isinstance(record, dict) or record.get("format") != "qmix":
        raise ValueError(f"{path} is not a fit that qmix saved.")
    if record.get("version") != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {record.get('version')}, and this qmix reads version "
            f"{FORMAT_VERSION}. Upgrade qmix."
        )
    if str(record.get("kind")) not in kinds:
        raise ValueError(f"{path} holds an unknown kind of result. Upgrade qmix.")
    return record
