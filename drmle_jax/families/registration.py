"""How a family's class becomes a pytree, so that a new value of a parameter does not compile anew."""

import dataclasses
import json
from collections.abc import Hashable, Iterable
from typing import Any, TypeVar, dataclass_transform

import jax

from drmle_jax.families.base import Family
from drmle_jax.runtime.types import PyTree

_Class = TypeVar("_Class", bound=type)


@dataclass_transform(frozen_default=True)
def family_class(cls: _Class) -> _Class:
    """Make a class a frozen dataclass and a pytree. Its fields are leaves, unless they are marked `static`."""
    fields = dataclasses.fields(dataclasses.dataclass(frozen=True)(cls))
    static_names = [field.name for field in fields if field.metadata.get("static")]
    leaf_names = [field.name for field in fields if field.name not in static_names]

    def flatten(family: Family) -> tuple[list[PyTree], tuple[Hashable, ...]]:
        leaves = [getattr(family, name) for name in leaf_names]
        static_values = tuple(getattr(family, name) for name in static_names)
        return leaves, static_values

    def unflatten(static_values: Iterable[Hashable], leaves: Iterable[PyTree]) -> Family:
        return cls(**dict(zip(static_names + leaf_names, (*static_values, *leaves), strict=True)))

    # With `register_dataclass` in jax 0.10, the structures of two classes compare equal if their fields do, and jit
    # then now and again runs one family's program for another.
    jax.tree_util.register_pytree_node(cls, flatten, unflatten)
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"drmle_jax.{cls.__name__}",
        serialize_auxdata=lambda static_values: json.dumps(static_values).encode(),
        deserialize_auxdata=lambda text: tuple(json.loads(text)),
    )
    return cls


def static() -> Any:
    """Mark a field that fixes shapes or code, so that a new value compiles anew.

    Like `dataclasses.field`, it is typed so that it can stand as the default of a field of any type.
    """
    return dataclasses.field(metadata={"static": True})
