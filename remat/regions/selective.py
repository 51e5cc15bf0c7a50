"""PyTorch's selective checkpointing: a function that is asked about each op."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import numpy as np

from remat._types import Array, Aval, PyTree
from remat.regions.policy import Fate, OpView, Policy, Site, Verdict, function_name


class CheckpointPolicy(enum.Enum):
    """What to do with an op's result. A region honours all six; the planner may overrule a `PREFER_`."""

    MUST_SAVE = 0
    PREFER_SAVE = 1
    MUST_RECOMPUTE = 2
    PREFER_RECOMPUTE = 3
    MUST_CPU_OFFLOAD = 4
    PREFER_CPU_OFFLOAD = 5


@dataclass(kw_only=True, eq=False)
class SelectiveCheckpointContext:
    """The first argument of a function given to `policies.selective`.

    `is_recompute` is True when the question is about the backward pass's replay. `op_output` is the
    op's result, or a tuple of its results: a tracer, so its shape and dtype are known but not its values.
    """

    is_recompute: bool
    op_output: PyTree = None


_VERDICTS = {
    CheckpointPolicy.MUST_SAVE: Verdict(Fate.SAVE, must=True),
    CheckpointPolicy.PREFER_SAVE: Verdict(Fate.SAVE),
    CheckpointPolicy.MUST_RECOMPUTE: Verdict(Fate.RECOMPUTE, must=True),
    CheckpointPolicy.PREFER_RECOMPUTE: Verdict(Fate.RECOMPUTE),
    CheckpointPolicy.MUST_CPU_OFFLOAD: Verdict(Fate.OFFLOAD, must=True),
    CheckpointPolicy.PREFER_CPU_OFFLOAD: Verdict(Fate.OFFLOAD),
}


@dataclass(frozen=True, repr=False)
class Selective(Policy):
    function: Callable[..., object] = field(hash=False)

    def verdict(self, site: Site) -> Verdict:
        if (op := site.op).source is None:  # It was asked about the custom rule as a whole.
            return Verdict(Fate.RECOMPUTE)
        if self not in op.answers:
            op.answers[self] = _VERDICTS[first := self._ask(op, is_recompute=False)]
            op.confirmations.append(functools.partial(self._confirm, op, first))
        return op.answers[self]

    def _ask(self, op: OpView, *, is_recompute: bool) -> CheckpointPolicy:
        answers = []

        def ask(operands: list[Array], results: list[Array]) -> None:
            output = results[0] if len(results) == 1 else tuple(results)
            context = SelectiveCheckpointContext(is_recompute=is_recompute, op_output=output)
            answers.append(self.function(context, op.primitive, *operands, **op.params))

        jax.eval_shape(ask, [*map(_stand_in, op.operands)], [*map(_stand_in, op.results)])
        (answer,) = answers
        if isinstance(answer, bool | np.bool_):
            return CheckpointPolicy.PREFER_SAVE if answer else CheckpointPolicy.PREFER_RECOMPUTE
        if not isinstance(answer, CheckpointPolicy):
            raise TypeError(
                f"{self!r} returned {answer!r} for {op}. It must return a CheckpointPolicy or "
                "a bool, decided from shapes, dtypes and parameters: array values are not known yet."
            )
        return answer

    def _confirm(self, op: OpView, first: CheckpointPolicy) -> None:
        if (second := self._ask(op, is_recompute=True)) is not first:
            raise ValueError(
                f"{self!r} changed its answer about {op}: {first.name} in the forward pass, "
                f"{second.name} when asked again with is_recompute=True. What is saved is fixed by then, "
                "so the answer must not depend on ctx.is_recompute or on earlier calls."
            )

    def __repr__(self) -> str:
        return f"selective({function_name(self.function)})"


def _stand_in(aval: Aval) -> jax.ShapeDtypeStruct | None:
    if not hasattr(aval, "dtype"):
        return None
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=getattr(aval, "weak_type", False))
