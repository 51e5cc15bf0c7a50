"""Which workarounds a region, a loop or a plan uses."""

from __future__ import annotations

from dataclasses import dataclass

import jax
from jax.extend.core import Jaxpr

from remat._types import Array, Function
from remat.compat.jaxprs import all_eqns
from remat.compat.transforms import is_staging
from remat.compat.versions import FENCE_NEEDED
from remat.graph.cpu.fence import behind_fence, fence_depth
from remat.graph.cpu.respelling import bind_respelled, respelled
from remat.graph.cpu.spellings import CONVOLUTION, DOT
from remat.graph.ir import Op
from remat.graph.primitives import Kind, is_a

# Each level of fences doubles the code that is compiled.
_MOST_NESTED_FENCES = 3


@dataclass(frozen=True)
class Workarounds:
    """Whether checkpoints get a fence, and which ops are respelled. The default is none."""

    fence: bool = False
    respelled: tuple[str, ...] = ()

    @classmethod
    def for_plan(cls, *, is_cpu: bool, is_sharded: bool, fence: bool) -> Workarounds:
        """Merging a matmul's axes could move data between devices."""
        return cls(fence, () if not is_cpu else (CONVOLUTION,) if is_sharded else (CONVOLUTION, DOT))

    @classmethod
    def for_loop(cls) -> Workarounds:
        return cls(respelled=(CONVOLUTION,) if jax.default_backend() == "cpu" else ())

    @classmethod
    def for_region(cls, body: Jaxpr) -> Workarounds:
        """Run eagerly, a fence saves nothing and compiles on every call.

        Every version needs one round a loop, whose stacks XLA would make for all regions at the start.
        """
        needed = FENCE_NEEDED or any(is_a(eqn, Kind.LOOP) for eqn in all_eqns(body))
        return cls(True, (CONVOLUTION,)) if needed and is_staging() else cls()

    @staticmethod
    def fences_to_try(*, is_cpu: bool) -> tuple[bool, ...]:
        """The likeliest first. Even where a fence is not needed, it changes the compiler's ordering."""
        return (False,) if not is_cpu else (True,) if FENCE_NEEDED else (False, True)

    def round(self, body: Jaxpr) -> Workarounds:
        """Those for a checkpoint of `body`, which may have fences of its own."""
        return self if self.fence and fence_depth(body) < _MOST_NESTED_FENCES else Workarounds()

    def must_remove_fences(self, body: Jaxpr) -> bool:
        """Whether `body` has fences only because it was traced, and will run eagerly."""
        return not self.fence and fence_depth(body) > 0

    def apply(self, op: Op, operands: list[Array]) -> list[Array]:
        """`op.bind(*operands)`."""
        return bind_respelled(op, operands, self.respelled)

    def wrap(self, fun: Function) -> Function:
        """`fun`, with each op applied by `apply`."""
        return respelled(fun, self.respelled)

    def checkpoint(self, fun: Function, policy: Function | None = None, prevent_cse: bool = True) -> Function:
        """`jax.checkpoint` of a flat function, with the same residuals. Behind a fence, it is `wrap`ped."""
        if not self.fence:
            return jax.checkpoint(fun, policy=policy, prevent_cse=prevent_cse)
        # A conditional returns copies of the arguments that its backward half reads, so in a scan it would
        # stack the weights. A second checkpoint outside keeps the arguments themselves, and replays only that
        # copying. Its barrier serves both, so other platforms get just one.
        inner = jax.checkpoint(fun, prevent_cse=False)
        return jax.checkpoint(behind_fence(inner, self.wrap(inner)), policy=policy)


def fenced(fun: Function) -> Function:
    """A flat function, usually a checkpoint, behind a fence. There XLA would run a convolution slowly."""
    return behind_fence(fun, respelled(fun, (CONVOLUTION,)))
