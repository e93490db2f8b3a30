"""The S3 flags, which every command that names a URL takes as `build` does."""

from copy import copy
from typing import Annotated, Any

from cyclopts import Group, Parameter
from pydantic import BaseModel, create_model

from shardwright.options import Options

NAMES = (
    *("source_endpoint", "source_profile", "dest_endpoint", "dest_profile"),
    *("sse", "sse_kms_key_id"),
)

_fields: dict[str, Any] = {
    name: (field.annotation, copy(field))
    for name, field in Options.model_fields.items()
    if name in NAMES
}
_Model = create_model("S3Flags", **_fields)
S3Flags = Annotated[_Model | None, Parameter(name="*", group=Group("S3"))]  # type: ignore[valid-type]


def options_of(s3_flags: BaseModel | None) -> Options:
    """For their `locate_input` and `locate_dest`."""
    return Options(**s3_flags.model_dump(exclude_unset=True)) if s3_flags else Options()
