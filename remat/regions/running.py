"""One call of a region: trace it, decide what to keep, and emit the checkpoint."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from remat.compat.versions import FENCE_NEEDED, asks_custom_policies
from remat.graph.cpu import Workarounds, fence_depth
from remat.graph.editing import edited
from remat.graph.ir import Graph, flatten
from remat.graph.replays import edited_graph, printing_once
from remat.graph.sources import warn
from remat.regions import effects
from remat.regions.checks import warn_of_typos, warn_of_unreachable_labels
from remat.regions.deciding import Decisions, decide, replayed
from remat.regions.dissolving import is_dissolved
from remat.regions.emitting import Keeper, bind_musts, emit
from remat.regions.flag import flagging_rules, recompute_context
from remat.regions.policy import SAVE_EVERYTHING, SAVE_NOTHING, Policy, function_name
from remat.regions.selective import confirm
from remat.trees.calls import Call, lift

FlatFun = Callable[..., Any]

# Each level of fences doubles the code that is compiled.
_MOST_NESTED_FENCES = 3


@dataclass(frozen=True)
class Region:
    """The options of `checkpoint`."""

    policy: Policy = SAVE_NOTHING
    static_argnums: tuple[int, ...] = ()
    static_argnames: tuple[str, ...] = ()
    prevent_cse: bool = True

    def __call__(self, fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = lift(
            fun, args, kwargs, static_argnums=self.static_argnums, static_argnames=self.static_argnames
        )
        outputs = self._outputs(call, function_name(fun))
        # A constant result leaves a checkpoint as one of JAX's literals.
        return call.finish([x if isinstance(x, jax.Array) else jax.numpy.asarray(x) for x in outputs])

    def _outputs(self, call: Call, name: str) -> Any:
        if call.initializes:
            with recompute_context:
                return call.pure(*call.arrays)
        if self.policy == SAVE_EVERYTHING or (self.policy == SAVE_NOTHING and is_dissolved()):
            # Closed over, a NumPy argument stays one, so the ops are those of a direct call.
            return flatten(_trace(lambda: call.pure(*call.arrays), (), name), opens=lambda _: False)()
        jaxpr = _trace(call.pure, call.arrays, name)
        if is_dissolved():
            return emit(self._decide(flatten(jaxpr), name), bind_musts)(*call.arrays)
        fences = fence_depth(jaxpr) if FENCE_NEEDED else 0
        wrap = functools.partial(self._checkpoint, name=name, fences=fences)
        if effects.has_effects(jaxpr):
            return effects.around(flatten(jaxpr), wrap)(*call.arrays)
        as_traced = self.policy == SAVE_NOTHING and (not fences or _is_staging())
        return wrap(flatten(jaxpr, opens=lambda _: False) if as_traced else flatten(jaxpr))(*call.arrays)

    def _decide(self, graph: Graph, name: str) -> Decisions:
        decisions = decide(graph, self.policy)
        warn_of_typos(self.policy, decisions, name)
        warn_of_unreachable_labels(self.policy, decisions, name)
        return decisions

    def _checkpoint(self, graph: Graph, name: str, fences: int) -> FlatFun:
        graph = edited_graph(graph, printing_once)
        # Run eagerly, a fence saves nothing and compiles on every call.
        fencing = FENCE_NEEDED and _is_staging() and (asks_custom_policies() or self.policy == SAVE_NOTHING)
        if self.policy == SAVE_NOTHING and (fencing or not fences):
            body, keeper = graph.__call__, None
        else:
            body, keeper = _keeping(self._decide(graph, name), self.policy, fencing)
        cpu = Workarounds.for_region(fence=fencing and self.prevent_cse and fences < _MOST_NESTED_FENCES)
        return cpu.checkpoint(body, keeper, self.prevent_cse)


def _trace(fun: FlatFun, arrays: Sequence[Any], name: str) -> Any:
    """A new trace every time: a cached one would miss a change to what the function closes over."""

    def body(*arrays: Any) -> Any:
        return fun(*arrays)

    body.__name__ = name
    try:
        with recompute_context:
            return edited(jax.make_jaxpr(body)(*arrays), flagging_rules)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError) as error:
        error.add_note(
            f"The arrays in the region {name} are traced, even in an eager call. Pass a Python value "
            "instead, or list the argument in static_argnums or static_argnames."
        )
        raise


def _keeping(decisions: Decisions, policy: Policy, fences: bool) -> tuple[FlatFun, Callable[..., Any]]:
    """A body and a JAX policy that together keep what `decisions` say."""
    asked = [step for step in replayed(decisions) if step.answers]
    keeper = Keeper.of(decisions, policy, fences)
    body = emit(decisions, keeper.bind, fences=fences)
    if not asks_custom_policies():
        return body, _names_only(keeper, bool(asked))
    if not asked:
        return body, keeper

    @functools.cache
    def ask_again() -> None:
        for step in asked:
            confirm(step)

    def marked(*args: Any) -> list[Any]:
        # JAX consults a policy when it differentiates, but under JAX_REMAT3=1 only if there is a name.
        return checkpoint_name(body(*args), f"{keeper.own_prefix}.not")  # type: ignore[no-any-return]

    return marked, dataclasses.replace(keeper, on_use=ask_again)


def _names_only(keeper: Keeper, asks_again: bool) -> Callable[..., Any]:
    mode = f"With JAX_REMAT3=1, jax {jax.__version__}"
    if any(not isinstance(answer, bool) for _, answer in keeper.answers):
        warn(f"{mode} cannot offload, so {keeper.policy!r} keeps those values on the device.")
    if asks_again:
        warn(f"{mode} does not report replays, so {keeper.policy!r} is not asked with is_recompute=True.")
    kept = (label for label, answer in keeper.answers if answer)
    return jax.checkpoint_policies.save_only_these_names(*kept)  # type: ignore[no-any-return]


def _is_staging() -> bool:
    """Whether ops are being recorded for a compiler, as under `jit` but not under `grad` alone."""
    return isinstance(jax.lax.iota(int, 1), jax.core.Tracer)
