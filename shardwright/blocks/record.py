"""How a manifest stores blocks. Each block's file declares its record, which is its schema.

A record's keys are released, and never change. When a block's field is renamed, its record's `keys`
say where it is stored. A new key needs a default that changes nothing; any other change raises
`ModelRecord.version`, and needs a step in `artifact/migrations.py`.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any, ClassVar, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict

RECORDS: dict[type, type["Record"]] = {}
"""By the class that each stores."""


class Record(BaseModel):
    # An unknown key may change the arithmetic, so it is refused and not passed over.
    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True
    )

    stores: ClassVar[type]
    keys: ClassVar[Mapping[str, str | None]] = {}
    """For fields stored under another name. None marks one that follows from the others."""

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        RECORDS[cls.stores] = cls

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)


def recorded(value: Any) -> Any:
    """Raises if a block has a field that its record lacks."""
    if isinstance(value, tuple):
        return tuple(map(recorded, value))
    if (record := RECORDS.get(type(value))) is None:
        return value
    stored = ((record.keys.get(name, name), item) for name, item in vars(value).items())
    return record(**constants(record) | {key: recorded(item) for key, item in stored if key})


def restored(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(restored, value))
    if not isinstance(value, Record):
        return value
    names, fixed = {key: name for name, key in value.keys.items()}, constants(type(value))
    items = ((key, item) for key, item in vars(value).items() if key not in fixed)
    return value.stores(**{names.get(key, key): restored(item) for key, item in items})


@cache
def constants(record: type[Record]) -> dict[str, Any]:
    """The keys that allow only one value, such as the `type` that tells records apart."""
    types = {key: field.annotation for key, field in record.model_fields.items()}
    choices = {key: get_args(hint) for key, hint in types.items() if get_origin(hint) is Literal}
    return {key: values[0] for key, values in choices.items() if len(values) == 1}
