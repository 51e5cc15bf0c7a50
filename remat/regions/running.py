"""One call of a region: trace it, decide what to keep, and emit the checkpoint."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr

from remat._types import Array, FlatFunction, Function, PyTree
from remat.compat.versions import asks_custom_policies
from remat.graph.cpu import Workarounds
from remat.graph.ir import Graph, flatten
from remat.graph.replays import edited_graph, printing_once
from remat.graph.sources import warn
from remat.regions import effects
from remat.regions.checks import warn_of_typos, warn_of_unreachable_labels
from remat.regions.deciding import Decisions, decide, replayed
from remat.regions.dissolving import is_dissolved
from remat.regions.emitting import Keeper, bind_musts, emit
from remat.regions.flag import flagged_trace, recompute_context
from remat.regions.policy import SAVE_EVERYTHING, SAVE_NOTHING, Policy, function_name
from remat.trees.calls import Call, lift


@dataclass(frozen=True)
class Region:
    """The options of `checkpoint`."""

    policy: Policy = SAVE_NOTHING
    static_argnums: tuple[int, ...] = ()
    static_argnames: tuple[str, ...] = ()
    prevent_cse: bool = True

    def __call__(self, fun: Function, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        call = lift(
            fun, args, kwargs, static_argnums=self.static_argnums, static_argnames=self.static_argnames
        )
        outputs = self._outputs(call, function_name(fun))
        # A constant result leaves a checkpoint as one of JAX's literals.
        return call.finish([x if isinstance(x, jax.Array) else jax.numpy.asarray(x) for x in outputs])

    def _outputs(self, call: Call, name: str) -> list[Array]:
        if call.initializes:
            with recompute_context:
                return call.pure(*call.arrays)
        if self.policy == SAVE_EVERYTHING or (self.policy == SAVE_NOTHING and is_dissolved()):
            # Closed over, a NumPy argument stays one, so the ops are those of a direct call.
            return flatten(_trace(lambda: call.pure(*call.arrays), name), opens=lambda _: False)()
        jaxpr = _trace(call.pure, name, *call.arrays)
        if is_dissolved():
            return emit(self._decide(flatten(jaxpr), name), bind_musts)(*call.arrays)
        return self._checkpoint(jaxpr, name)(*call.arrays)

    def _decide(self, graph: Graph, name: str) -> Decisions:
        decisions = decide(graph, self.policy)
        warn_of_typos(self.policy, decisions, name)
        warn_of_unreachable_labels(self.policy, decisions, name)
        return decisions

    def _checkpoint(self, jaxpr: Jaxpr, name: str) -> FlatFunction:
        saves = self.policy != SAVE_NOTHING
        cpu = Workarounds() if saves and not asks_custom_policies() else Workarounds.for_region(jaxpr)
        outer = cpu.round(jaxpr) if self.prevent_cse else Workarounds()
        rewrites = saves or cpu.must_remove_fences(jaxpr)

        def wrap(graph: Graph) -> FlatFunction:
            graph = edited_graph(graph, printing_once)
            if not rewrites:
                return outer.checkpoint(graph.__call__, None, self.prevent_cse)
            return outer.checkpoint(*_keeping(self._decide(graph, name), self.policy, cpu), self.prevent_cse)

        if effects.has_effects(jaxpr):
            return effects.around(flatten(jaxpr), wrap)
        return wrap(flatten(jaxpr) if rewrites else flatten(jaxpr, opens=lambda _: False))


def _trace(fun: FlatFunction, name: str, *arrays: Array) -> Jaxpr:
    """A new trace every time: a cached one would miss a change to what the function closes over."""

    def body(*arrays: Array) -> list[Array]:
        return fun(*arrays)

    body.__name__ = name
    try:
        return flagged_trace(body, *arrays)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError) as error:
        error.add_note(
            f"The arrays in the region {name} are traced, even in an eager call. Pass a Python value "
            "instead, or list the argument in static_argnums or static_argnames."
        )
        raise


def _keeping(
    decisions: Decisions, policy: Policy, cpu: Workarounds
) -> tuple[FlatFunction, Callable[..., object]]:
    """A body and a JAX policy that together keep what `decisions` say."""
    asked = [confirm for op in replayed(decisions) for confirm in op.confirmations]
    keeper = Keeper.of(decisions, policy, cpu.respelled)
    body = emit(decisions, keeper.bind, fences=cpu.fence)
    if not asks_custom_policies():
        return body, _names_only(keeper, bool(asked))
    if not asked:
        return body, keeper

    @functools.cache
    def ask_again() -> None:
        for confirm in asked:
            confirm()

    def marked(*args: Array) -> list[Array]:
        # JAX consults a policy when it differentiates, but under JAX_REMAT3=1 only if there is a name.
        return checkpoint_name(body(*args), f"{keeper.own_prefix}.not")  # type: ignore[no-any-return]

    return marked, dataclasses.replace(keeper, on_use=ask_again)


def _names_only(keeper: Keeper, asks_again: bool) -> Callable[..., object]:
    mode = f"With JAX_REMAT3=1, jax {jax.__version__}"
    if any(not isinstance(answer, bool) for _, answer in keeper.answers):
        warn(f"{mode} cannot offload, so {keeper.policy!r} keeps those values on the device.")
    if asks_again:
        warn(f"{mode} does not report replays, so {keeper.policy!r} is not asked with is_recompute=True.")
    kept = (label for label, answer in keeper.answers if answer)
    return jax.checkpoint_policies.save_only_these_names(*kept)  # type: ignore[no-any-return]
