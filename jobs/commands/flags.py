"""The options as flags, under the headings that `--help` sorts them by."""

from copy import copy
from typing import Annotated, Any

from cyclopts import Group, Parameter
from pydantic import create_model

from shardwright.options import Options

HEADINGS = {
    "gpu": "Target",
    "tp": "Split",
    "quant": "Quantisation",
    "config": "Additions to the source",
    "builder": "Engines",
    "verify": "Running the job",
    "source_endpoint": "S3",
}
"""By the first option under each, in the order of `Options`."""


def _fields_with_headings() -> dict[str, Any]:
    fields = {}
    for position, (name, field) in enumerate(Options.model_fields.items()):
        if name in HEADINGS:
            group = Group(HEADINGS[name], sort_key=position)
        shown = Parameter(group=group, show_default=bool(field.default))
        fields[name] = Annotated[field.annotation, shown], copy(field)
    return fields


_Headed = create_model("Flags", __base__=Options, **_fields_with_headings())
Json = Annotated[bool, Parameter(name="--json")]
Flags = Annotated[_Headed | None, Parameter(name="*")]  # type: ignore[valid-type]
