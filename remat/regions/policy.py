"""What a policy is: a frozen value that gives a verdict on each value that a region computes."""

from __future__ import annotations

import abc
import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jax
from jax.ad_checkpoint import Offloadable, Recompute, Saveable
from jax.extend.core import Primitive, primitives

from remat.graph.sources import warn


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
    def for_jax(self) -> Any:
        return Offloadable(*self.route) if self.fate is Fate.OFFLOAD else self.fate is not Fate.RECOMPUTE


@dataclass(frozen=True, eq=False)
class Step:
    """An op, by the types of its operands and results. `answers` holds what users' functions said of it."""

    primitive: Primitive
    params: Mapping[str, Any]
    operands: tuple[Any, ...]
    results: tuple[Any, ...]
    source: Callable[[], object] | None = None  # None inside a custom derivative rule.
    answers: dict[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Site:
    """One result of a step, with the labels on it, and those on it or any reshaped copy of it."""

    step: Step
    aval: Any
    labels: frozenset[str] = frozenset()
    copy_labels: frozenset[str] = frozenset()

    @classmethod
    def of_name(cls, label: str, aval: Any) -> Site:
        """A named value inside a custom derivative rule."""
        labels = frozenset([label])
        return cls(Step(primitives.name_p, {"name": label}, (aval,), (aval,)), aval, labels, labels)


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
        return _Either(self, as_policy(other))

    def __ror__(self, other: PolicyLike) -> Policy:
        return _Either(as_policy(other), self)

    def __and__(self, other: PolicyLike) -> Policy:
        return _Both(self, as_policy(other))

    def __rand__(self, other: PolicyLike) -> Policy:
        return _Both(as_policy(other), self)

    def __invert__(self) -> Policy:
        return _Not(self)

    def __bool__(self) -> bool:
        raise TypeError("A policy has no truth value. Combine policies with |, & and ~, not or, and and not.")


PolicyLike: TypeAlias = Policy | Callable[..., Any]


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
class _Pair(Policy):
    left: Policy
    right: Policy

    def parts(self) -> Iterator[Policy]:
        yield from self.left.parts()
        yield from self.right.parts()


class _Either(_Pair):
    def verdict(self, site: Site) -> Verdict:
        return max(self.left.verdict(site), self.right.verdict(site))

    def __repr__(self) -> str:
        return f"{_operand(self.left)} | {_operand(self.right)}"


class _Both(_Pair):
    def verdict(self, site: Site) -> Verdict:
        verdicts = self.left.verdict(site), self.right.verdict(site)
        return max([verdict for verdict in verdicts if verdict.fate is Fate.RECOMPUTE] or verdicts)

    def __repr__(self) -> str:
        return f"{_operand(self.left)} & {_operand(self.right)}"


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

    function: Callable[..., Any] = field(hash=False)

    def verdict(self, site: Site) -> Verdict:
        step = site.step
        answers = [self.function(step.primitive, *step.operands, **step.params)]
        if step.primitive is not primitives.name_p:
            answers += [self.function(primitives.name_p, site.aval, name=n) for n in sorted(site.labels)]
        return max(map(self._verdict, answers))

    def _verdict(self, answer: Any) -> Verdict:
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
    if function_name(policy) == "save_anything_except_these_names":
        warn("JAX's save_anything_except_these_names ignores its names. Use policies.recompute_names.")
    return _FromJax(policy)


def function_name(function: Callable[..., Any]) -> str:
    name: str = getattr(function, "__qualname__", type(function).__name__)
    from_jax = str(getattr(function, "__module__", "")).startswith("jax.")
    return name.split(".")[0 if from_jax else -1]


def _operand(policy: Policy) -> str:
    return f"({policy!r})" if isinstance(policy, _Pair) else repr(policy)
