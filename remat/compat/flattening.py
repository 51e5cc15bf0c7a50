"""Who is flattening a pytree, as told by the names of the frames on the stack.

Neither JAX nor an optimizer library has a hook that says so. The names hold for jax 0.10 to 0.12, optax 0.2,
Equinox 0.13 and Flax 0.12. Each goes when its library lets a pytree node opt out.
"""

from __future__ import annotations

import enum
import re
from types import FrameType

# Modules that flatten on their caller's behalf. Under `JAX_CUSTOM_JVP3=1` a `custom_jvp` flattens its
# arguments several times, through `jit(f).trace`, and each time must give the same structure.
_GO_BETWEEN = re.compile(
    r"jax\.(\w+\.)?(tree|tree_util|flattree|pjit|(api_|traceback_)?util)|flax\.nnx\.graph(lib)?"
)


class Flattener(enum.Enum):
    """The callers that can be told apart, each with the pattern of its package and qualified name."""

    CUSTOM_JVP = re.compile(r"jax:custom_jvp\d?\.__call__")
    APPLY_UPDATES = re.compile(r"(optax|equinox):apply_updates")
    WEIGHT_DECAY = re.compile(r"optax:add_decayed_weights\.<locals>\.update_fn")
    NNX_OPTIMIZER = re.compile(r"flax:Optimizer\.update")


def flattener(frame: FrameType | None) -> Flattener | None:
    """Who called the tree function, of JAX or NNX, that is running in `frame`."""
    while frame and _GO_BETWEEN.fullmatch(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    if frame is None:
        return None
    name = f"{frame.f_globals.get('__name__', '').partition('.')[0]}:{frame.f_code.co_qualname}"
    return next((caller for caller in Flattener if caller.value.fullmatch(name)), None)
