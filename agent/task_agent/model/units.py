"""Kinds of value that configuration files write with a unit."""

from typing import Annotated

from msgspec import Meta, Struct

Seconds = Annotated[float, Meta(ge=0, extra={"unit": "duration"})]  # 60s, "2h", 30
Bytes = Annotated[int, Meta(ge=0, extra={"unit": "size"})]  # "50GB", "512m"
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]


class Section(Struct, frozen=True, kw_only=True, rename=lambda name: name.removesuffix("_s")):
    """Base of all settings. Files leave the unit out of a name: the field `timeout_s` is the key `timeout`."""
