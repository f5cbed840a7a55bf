"""Takes the two options that Python may give as objects, where the command line has only text."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from runner.core.interface.arrays import is_tensor


@dataclass(frozen=True)
class SampleRequest:
    samples: Sequence[Any] | None = None
    """These are calls, texts or prompts. A file of samples stays in the options."""
    metric: Callable[[Any, Any], Any] | None = None

    @classmethod
    def taken_from(cls, keywords: dict[str, Any]) -> SampleRequest:
        """Removes `inputs` from the keywords unless it is a path, and `metric` unless it is a name.

        One tensor holds a sample in each row, as a file does.
        """
        inputs = keywords.get("inputs")
        metric = keywords.pop("metric") if callable(keywords.get("metric")) else None
        if isinstance(inputs, str | bytes | os.PathLike) or not isinstance(inputs, Iterable):
            return cls(None, metric)
        del keywords["inputs"]
        if is_tensor(rows := inputs) and (size := keywords.pop("batch_size", None) or 1):
            return cls([rows[n : n + size] for n in range(0, len(rows), size)], metric)  # type: ignore[index, arg-type]
        return cls([*inputs], metric)


NO_REQUEST = SampleRequest()
