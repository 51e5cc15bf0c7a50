"""What a lowered program holds, and how its text spells it.

All of it holds on jax 0.10 to 0.12, with Shardy. It goes when JAX can compare two lowered programs.
"""

from __future__ import annotations

import re
from collections.abc import Hashable

import jax
from jax.extend.core import Jaxpr
from jax.interpreters.partial_eval import dce_jaxpr

from remat.compat.jaxprs import open_jaxpr

_BY_POSITION = re.compile(
    r"custom_call @\w*(?:callback|CustomSPMDPartitioning|InspectSharding)|is_host_transfer|jax\.const"
)
_PINNED = r"sdy\.sharding = #sdy\.sharding<@empty_mesh, \[[{}, ]*\]>"
_COMMITMENT = re.compile(rf"  sdy\.mesh @empty_mesh .*\n| \{{{_PINNED}\}}|, {_PINNED}|{_PINNED}, ")


def is_opaque(text: str) -> bool:
    """Whether the text refers by position to something outside it: a callback, or a hoisted constant."""
    return bool(_BY_POSITION.search(text))


def without_commitment(text: str) -> str:
    """The text of a program for one device, as it would be if no argument were committed to that device."""
    return _COMMITMENT.sub("", text)


def quoted(name: Hashable) -> str:
    r"""A mesh axis's name as MLIR prints it.

    >>> print(quoted("dätä"))
    "d\C3\A4t\C3\A4"
    """
    plain = set(range(32, 127)) - {ord('"')}
    encoded = str(name).replace("\\", "\\\\").encode()
    return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:02X}" for byte in encoded) + '"'


def lowered_jaxpr(traced: jax.stages.Traced) -> tuple[Jaxpr, list[bool]]:
    """The jaxpr that is lowered, without its dead code, and which of the arguments that leaves in use."""
    jaxpr = open_jaxpr(traced.lojax.jaxpr)[0]
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
