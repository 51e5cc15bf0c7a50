"""What a policy is: a frozen value that gives a verdict on each value that a region computes.

Unlike a JAX policy, it is asked about a value together with its labels, so the two kinds of test combine:
in `name(x @ w, "a")`, both `save_dots` and `save_names("a")` are about the same `Site`.
"""

from __future__ import annotations

import abc
import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

import jax
from jax.ad_checkpoint import Offloadable, Recompute, Saveable
from jax.extend.core import Primitive, primitives

from remat._types import Aval, Params
from remat.compat.versions import policy_name
from remat.graph.sources import Source, warn


class Fate(enum.IntEnum):
    """What becomes of a value that the backward pass reads. Of two fates, `|` gives the later."""

    RECOMPUTE = enum.auto()
    USUAL = enum.auto()  # Kept, unless that would only put it in the place of a recomputed value.
    SAVE = enum.auto()
    OFFLOAD = enum.auto()


@dataclass(frozen=True, order=True)
class Verdict:
    fate: Fate
    must: bool = False  # The planner may overrule any other.
    route: tuple[str, str] = ("device", "pinned_host")

    @classmethod
    def save_if(cls, condition: bool) -> Verdict:
        return cls(Fate.SAVE if condition else Fate.RECOMPUTE)

    @property
    def for_jax(self) -> bool | Offloadable:
        return Offloadable(*self.route) if self.fate is Fate.OFFLOAD else self.fate is not Fate.RECOMPUTE


@dataclass(frozen=True, eq=False)
class OpView:
    """An op, by the types of its operands and results, and what users' functions have said of it."""

    primitive: Primitive
    params: Params
    operands: tuple[Aval, ...]
    results: tuple[Aval, ...]
    source: Callable[[], Source] | None = None  # None inside a custom derivative rule.
    answers: dict[Policy, Verdict] = field(default_factory=dict)
    confirmations: list[Callable[[], None]] = field(default_factory=list)  # To call if it is replayed.

    def __str__(self) -> str:
        return f"{self.primitive.name} at {self.source() if self.source else 'a custom rule'}"


@dataclass(frozen=True)
class Site:
    """One result of an op, with the labels on it, and those on it or any reshaped copy of it."""

    op: OpView
    aval: Aval
    labels: frozenset[str] = frozenset()
    copy_labels: frozenset[str] = frozenset()

    @classmethod
    def of_name(cls, label: str, aval: Aval) -> Site:
        """A named value inside a custom derivative rule."""
        labels = frozenset([label])
        return cls(OpView(primitives.name_p, {"name": label}, (aval,), (aval,)), aval, labels, labels)


class Policy(abc.ABC):
    """Says which values a region keeps. `a | b` keeps what either does, `a & b` what both do."""

    @abc.abstractmethod
    def verdict(self, site: Site) -> Verdict: ...

    def parts(self) -> Iterator[Policy]:
        """The policies that this one combines."""
        yield self

    def labels(self) -> tuple[str, ...]:
        """The labels that it expects a region to have."""
        return ()

    def op_names(self) -> tuple[str, ...]:
        """The primitives that it was given by name."""
        return ()

    def __or__(self, other: PolicyLike) -> Policy:
        return _Combination(self, "|", as_policy(other))

    def __ror__(self, other: PolicyLike) -> Policy:
        return _Combination(as_policy(other), "|", self)

    def __and__(self, other: PolicyLike) -> Policy:
        return _Combination(self, "&", as_policy(other))

    def __rand__(self, other: PolicyLike) -> Policy:
        return _Combination(as_policy(other), "&", self)

    def __invert__(self) -> Policy:
        return _Not(self)

    def __bool__(self) -> bool:
        raise TypeError("A policy has no truth value. Combine policies with |, & and ~, not or, and and not.")


PolicyLike: TypeAlias = Policy | Callable[..., object]


@dataclass(frozen=True, repr=False)
class _Always(Policy):
    fate: Fate

    def verdict(self, site: Site) -> Verdict:
        return Verdict(self.fate)

    def __invert__(self) -> Policy:
        return SAVE_EVERYTHING if self == SAVE_NOTHING else SAVE_NOTHING

    def __repr__(self) -> str:
        return "save_nothing" if self.fate is Fate.RECOMPUTE else "save_everything"


SAVE_NOTHING: Policy = _Always(Fate.RECOMPUTE)
SAVE_EVERYTHING: Policy = _Always(Fate.USUAL)


@dataclass(frozen=True, repr=False)
class _Combination(Policy):
    left: Policy
    symbol: str
    right: Policy

    def verdict(self, site: Site) -> Verdict:
        verdicts = self.left.verdict(site), self.right.verdict(site)
        vetoes = [verdict for verdict in verdicts if self.symbol == "&" and verdict.fate is Fate.RECOMPUTE]
        return max(vetoes or verdicts)

    def parts(self) -> Iterator[Policy]:
        yield from self.left.parts()
        yield from self.right.parts()

    def __repr__(self) -> str:
        return f"{_operand(self.left)} {self.symbol} {_operand(self.right)}"


@dataclass(frozen=True, repr=False)
class _Not(Policy):
    inner: Policy

    def verdict(self, site: Site) -> Verdict:
        return Verdict(Fate.USUAL if self.inner.verdict(site).fate is Fate.RECOMPUTE else Fate.RECOMPUTE)

    def parts(self) -> Iterator[Policy]:
        return self.inner.parts()

    def __invert__(self) -> Policy:
        return self.inner

    def __repr__(self) -> str:
        return f"~{_operand(self.inner)}"


@dataclass(frozen=True, repr=False)
class _FromJax(Policy):
    """A function in the style of `jax.checkpoint_policies`."""

    function: Callable[..., object] = field(hash=False)

    def verdict(self, site: Site) -> Verdict:
        answers = [self.function(site.op.primitive, *site.op.operands, **site.op.params)]
        if site.op.primitive is not primitives.name_p:
            answers += [self.function(primitives.name_p, site.aval, name=n) for n in sorted(site.labels)]
        return max(map(self._verdict, answers))

    def _verdict(self, answer: object) -> Verdict:
        if isinstance(answer, Offloadable):
            return Verdict(Fate.OFFLOAD, route=(answer.src, answer.dst))
        if answer is Saveable or answer is Recompute or answer in (True, False):
            return Verdict.save_if(answer is not Recompute and bool(answer))
        raise TypeError(
            f"The policy {self!r} returned {answer!r}, but a JAX policy returns a bool, Saveable, Recompute "
            "or Offloadable. Wrap a function that returns a CheckpointPolicy in policies.selective."
        )

    def __repr__(self) -> str:
        return function_name(self.function)


def as_policy(policy: PolicyLike | None) -> Policy:
    if isinstance(policy, Policy):
        return policy
    if policy is None or policy is jax.checkpoint_policies.nothing_saveable:
        return SAVE_NOTHING
    if policy is jax.checkpoint_policies.everything_saveable:
        return SAVE_EVERYTHING
    if not callable(policy):
        raise TypeError(
            f"A policy comes from remat.policies or jax.checkpoint_policies, but this is {policy!r}. "
            "For labels use policies.save_names, and for a list of ops policies.selective."
        )
    if getattr(policy, "__module__", None) == "remat.policies":
        raise TypeError(f"policies.{function_name(policy)} makes a policy: call it with its arguments.")
    if policy_name(policy) == "save_anything_except_these_names":
        warn("JAX's save_anything_except_these_names ignores its names. Use policies.recompute_names.")
    return _FromJax(policy)


def function_name(function: Callable[..., object]) -> str:
    return policy_name(function) or getattr(function, "__qualname__", type(function).__name__).split(".")[-1]


def _operand(policy: Policy) -> str:
    return f"({policy!r})" if isinstance(policy, _Combination) else repr(policy)
