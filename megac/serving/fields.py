"""The fields of a request's body. One that is null counts as absent."""

import json
from typing import Any

from megac.errors import InputError


class Fields:
    def __init__(self, body: bytes) -> None:
        try:
            record = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise InputError(f"the body is not valid JSON: {error}") from None
        if not isinstance(record, dict):
            raise InputError(f"the body is a JSON {type(record).__name__}, expected an object")
        self.given: dict[str, Any] = {name: value for name, value in record.items() if value is not None}

    def switch(self, name: str) -> bool:
        if not isinstance(value := self.given.get(name, False), bool):
            raise InputError(f"{name} must be a boolean value")
        return value

    def integer(self, name: str, default: Any, least: float, most: float, refusal: str = "") -> Any:
        return self._bounded(name, default, (int,), least, most, refusal)

    def number(self, name: str, default: Any, least: float, most: float, refusal: str = "") -> Any:
        return self._bounded(name, default, (int, float), least, most, refusal)

    def _bounded(
        self, name: str, default: Any, kinds: tuple[type, ...], least: float, most: float, refusal: str
    ) -> Any:
        if name not in self.given:
            return default
        if type(value := self.given[name]) not in kinds or not least <= value <= most:
            kind = "a number" if float in kinds else "an integer"
            raise InputError(refusal or f"{name} is {value!r:.60}, expected {kind} from {least} to {most}")
        return value
