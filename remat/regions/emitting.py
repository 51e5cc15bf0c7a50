"""Decisions, carried out: a body that names what is kept, and a JAX policy that keeps those names.

With `save_dots`, `sin(x @ w)` becomes `sin(name(x @ w, "remat.kept0"))`, under a policy that saves that name.
Names are all that every implementation of `jax.checkpoint` asks a policy about.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from jax.ad_checkpoint import Offloadable
from jax.extend.core import Primitive, primitives

from remat._types import Array, Aval, FlatFunction
from remat.compat.jaxprs import inner_eqns, op_name, op_params
from remat.graph.cpu import fenced, unfenced
from remat.graph.ir import Op, Value
from remat.graph.primitives import Kind, names_of
from remat.graph.toolkit import with_bodies
from remat.regions.deciding import Decisions
from remat.regions.dissolving import MUST_OFFLOAD_LABEL, MUST_RECOMPUTE_LABEL, MUST_SAVE_LABEL
from remat.regions.policy import Fate, OpView, Policy, Site, Verdict
from remat.regions.saving import bind_saved, is_complex, kept, named

_MUST_LABELS = {
    Fate.SAVE: MUST_SAVE_LABEL,
    Fate.RECOMPUTE: MUST_RECOMPUTE_LABEL,
    Fate.OFFLOAD: MUST_OFFLOAD_LABEL,
}


@dataclass(frozen=True)
class Keeper:
    """The policy that `jax.checkpoint` gets. Equal ones share JAX's caches, so eager calls compile once.

    It also sees what differentiation takes out of custom rules, and judges the names and matmuls there.
    """

    policy: Policy
    answers: frozenset[tuple[str, bool | Offloadable]]  # For each label in the body.
    own_prefix: str
    judged: frozenset[str]  # No matmuls if one in the body is dropped, since none can be told from it.
    on_use: Callable[[], None] | None = field(default=None, compare=False)

    @classmethod
    def of(cls, decisions: Decisions, policy: Policy, respelled: Collection[str]) -> Keeper:
        """A user's label does the keeping where all its values share a fate, and ours elsewhere."""
        judged = [(b.sites[value], v) for b in decisions.walk() for value, v in b.verdicts.items()]
        taken = labels_in(decisions.graph.ops)  # Inner regions' labels among them.
        prefixes = (f"remat.kept{number}" for number in itertools.count())
        prefix = next(p for p in prefixes if not any(label.startswith(p) for label in taken))
        fates = defaultdict(set)
        for site, verdict in judged:
            for label in (*site.labels, _own_label(prefix, verdict)):
                fates[label].add(verdict.for_jax)
        answers = frozenset((label, len(found) == 1 and found.pop()) for label, found in fates.items())
        dropped = {site.op.primitive.name for site, verdict in judged if not verdict.for_jax}
        matmuls = names_of(Kind.MATMUL) if dropped.isdisjoint(names_of(Kind.MATMUL)) else frozenset()
        # A respelled op's raw result would be kept beside the named one. Within a custom rule it has no name.
        closed = (op for body in decisions.walk() for op in body.graph.ops if op not in body.inner)
        matmuls -= {*respelled} - {op_name(eqn) for op in closed for eqn in inner_eqns(op.eqn)}
        return cls(policy, answers, prefix, matmuls)

    def __call__(self, primitive: Primitive, /, *operands: Aval, **params: object) -> bool | Offloadable:
        if self.on_use is not None:
            self.on_use()
        if any(map(is_complex, operands)):  # `bind_saved` keeps these as two real arrays.
            return False
        if primitive is primitives.name_p:
            if (answer := dict(self.answers).get(label := str(params["name"]))) is not None:
                return answer
            site = Site.of_name(label, operands[0])
        elif primitive.name in self.judged:
            result, _ = primitive.abstract_eval(*operands, **params)
            site = Site(OpView(primitive, params, operands, (result,)), result)
        else:
            return False
        return self.policy.verdict(site).for_jax

    def __repr__(self) -> str:
        return repr(self.policy)

    def bind(self, op: Op, operands: Sequence[Array], decisions: Decisions) -> list[Array]:
        """Apply `op`, with each result that is kept under a label that this policy keeps."""
        if op.name == "name":
            (result,) = op.outputs
            label = self._label(decisions, decisions.original.get(result, result))
            if label == op.params["name"]:  # Its operand may have this name already.
                return list(operands) if result in decisions.original else kept(op, operands, [label])
        labels = [self._label(decisions, value) for value in op.outputs]
        if not any(labels):
            return op.bind(*operands)
        # A label asks for one value. Any other verdict is on the op, which then should not run again.
        by_label = any(decisions.sites[value].labels for value in op.outputs)
        return bind_saved(op, operands, labels, residuals=not by_label)

    def _label(self, decisions: Decisions, value: Value) -> str | None:
        if value not in decisions.verdicts or not (verdict := decisions.verdicts[value]).for_jax:
            return None
        labels = decisions.sites[value].labels
        usable = (label for label in labels if (label, verdict.for_jax) in self.answers)
        return min(usable, default=_own_label(self.own_prefix, verdict))


def bind_musts(op: Op, operands: Sequence[Array], decisions: Decisions) -> list[Array]:
    """Apply `op`, and name the results about which the policy insists."""
    verdicts = [decisions.verdicts.get(value) for value in op.outputs]
    return named(op, op.bind(*operands), [_MUST_LABELS[v.fate] if v and v.must else None for v in verdicts])


def emit(
    decisions: Decisions, bind: Callable[[Op, list[Array], Decisions], list[Array]], *, fences: bool = True
) -> FlatFunction:
    """The graph as a function that applies each op with `bind`, inner fences left out on request."""

    def apply(op: Op, operands: list[Array]) -> list[Array]:
        if op not in decisions.inner:
            return bind(op, operands, decisions)
        bodies = [emit(inner, bind, fences=fences) for inner in decisions.inner[op]]
        if unfenced(op.eqn) is None:
            return with_bodies(op, bodies, operands)
        with op.context():
            return list((fenced(bodies[0]) if fences else bodies[0])(*operands[1:]))

    return lambda *args: decisions.graph(*args, apply=apply)


def labels_in(ops: Sequence[Op]) -> set[str]:
    """The label of every name among `ops`, at any depth."""
    eqns = (eqn for op in ops for eqn in (op.eqn, *inner_eqns(op.eqn)))
    return {op_params(eqn)["name"] for eqn in eqns if op_name(eqn) == "name"}


def _own_label(prefix: str, verdict: Verdict) -> str:
    if verdict.fate is Fate.OFFLOAD:
        return f"{prefix}.on_{verdict.route[1]}"
    return prefix if verdict.for_jax else f"{prefix}.not"
