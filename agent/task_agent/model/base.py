"""The base classes of values and of settings."""

from msgspec import Struct


class Value(Struct, frozen=True, omit_defaults=True):
    """Base of every value that is stored or sent. Field names are part of the stored format."""


class Section(Struct, frozen=True, kw_only=True, rename=lambda name: name.removesuffix("_s")):
    """Base of a section of a configuration file, such as a backend's `Options`.

    Subclass it with `frozen=True`, and declare one typed field for each key. Files are checked against those types.
    A key leaves out the suffix `_s` of its field: the field `timeout_s` is the key `timeout`.
    """
