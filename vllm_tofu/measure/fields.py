"""The fields of a reply that is JSON."""

import json
import re
from collections.abc import Iterator

_FENCED = re.compile(r"```(?:json)?(.*?)```", re.DOTALL | re.IGNORECASE)


def json_fields(text: str) -> dict[str, str] | None:
    """Each value as JSON, by its path, such as `items[0].price`. None unless the text is, or has
    in a code fence, an object or a list."""
    fenced = None if text.lstrip().startswith(("{", "[")) else _FENCED.search(text)
    try:
        value = json.loads(fenced[1] if fenced else text)
        return dict(_leaves(value, "")) if isinstance(value, dict | list) else None
    except (ValueError, RecursionError):
        return None


def _leaves(value: object, path: str) -> Iterator[tuple[str, str]]:
    if value and isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves(inner, f"{path}.{key}" if path else key)
    elif value and isinstance(value, list):
        for index, inner in enumerate(value):
            yield from _leaves(inner, f"{path}[{index}]")
    elif isinstance(value, float) and value.is_integer():
        yield path, str(int(value))
    else:
        yield path, json.dumps(value, ensure_ascii=False)
