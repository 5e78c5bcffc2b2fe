"""The report as a Python object."""

import json
from typing import Any


class Fields(dict[str, Any]):
    """A JSON object whose keys also read as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"there is no field {name!r}, only {', '.join(self)}") from None

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self]


class Report(Fields):
    """The fields of `dryfit run --json`. `str()` gives the text that the command prints."""

    def __init__(self, json_text: str, text: str) -> None:
        super().__init__(json.loads(json_text, object_hook=Fields))
        self._text = text

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        # The charts' thousands of numbers would bury the rest, in a notebook or a failed assertion.
        return repr({name: value for name, value in self.items() if name != "details"})

    def __bool__(self) -> bool:
        # Otherwise `assert dryfit.rehearse(...)` would pass whatever the verdict.
        return bool(self["verdict"] == "fits")
