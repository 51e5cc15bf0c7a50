"""Reading slices of an array inside a loop without first copying it into blocks."""

from __future__ import annotations

from typing import Any

import jax


@jax.custom_jvp
def graft(value: Any, carrier: Any) -> Any:
    """`value`, with the derivative of `carrier`, which holds the same numbers by another route.

    The cheapest route for a value is often the worst for its gradient. A slice is best read straight
    from the whole array, but then each step would add a gradient the size of that array. The compiler
    drops the unused forward half of the carrier's route.
    """
    return value


@graft.defjvp
def _graft_jvp(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    return graft(*primals), tangents[1].astype(primals[0].dtype)


def at(array: Any, index: Any) -> Any:
    """`array[index]`, for a traced index that is in range."""
    return jax.lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def put(array: Any, index: Any, row: Any) -> Any:
    """`array.at[index].set(row)`, for a traced index that is in range."""
    return jax.lax.dynamic_update_index_in_dim(array, row, index, 0, allow_negative_indices=False)
