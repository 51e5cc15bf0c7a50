"""Wrapped functions are pickled and copied, run without `jit`, and answer other libraries' call forms."""

import copy
import functools
import inspect
import pickle

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import remat
from tests.helpers import assert_trees_close
from tests.libraries import optional

X = jnp.linspace(0, 1, 6).reshape(3, 2)


def wave(x, scale=2.0):
    return jnp.sin(scale * x)


@remat.checkpoint(policy=remat.policies.save_dots)
def decorated(x):
    return wave(x)


@functools.partial(remat.chunked, size=2)
def sliced(x):
    return wave(x)


@remat.jit(static_argnums=1)
def guarded(x, scale=2.0):
    return wave(x, scale)


def rebound(x):
    return wave(x)


rebound = remat.checkpoint(rebound)


class Owner:
    def plain(self, x):
        return wave(x)

    @remat.checkpoint
    def method(self, x):
        return wave(x)


Owner.patched = remat.checkpoint(Owner.plain)

WRAPPED = {
    "decorated": decorated,
    "decorated chunked": sliced,
    "decorated jit": guarded,
    "jit": remat.jit(remat.checkpoint(wave), max_size=3, static_argnames="scale"),
    "rebound": rebound,
    "wrapped": remat.checkpoint(wave, policy=remat.policies.save_dots | remat.policies.selective(["sin"])),
    "twice": remat.checkpoint(remat.chunked(wave, size=2)),
    "partial": remat.checkpoint(functools.partial(wave, scale=jnp.float32(2))),
    "bound method": remat.chunked(Owner().plain, size=2),
    "decorated method": Owner().method,
}


@pytest.mark.parametrize("fun", WRAPPED.values(), ids=WRAPPED)
def test_a_pickle_or_a_copy_traces_to_the_same_program(fun):
    programs = {str(jax.make_jaxpr(f)(X)) for f in (fun, pickle.loads(pickle.dumps(fun)), copy.deepcopy(fun))}
    assert len(programs) == 1


def test_a_guard_that_has_run_is_pickled_with_its_options_and_without_its_cache():
    (ours := remat.jit(wave, max_size=3, static_argnames="scale"))(X)
    for twin in (pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours)):
        assert_trees_close([twin(X, 1.0), twin(X, 3.0)], [wave(X, 1.0), wave(X, 3.0)])
        assert twin.cache_info() == (0, 2, 2, 2, 3)


def test_a_wrapper_has_the_signature_of_its_function_and_can_be_a_method():
    assert inspect.signature(WRAPPED["twice"]) == inspect.signature(wave)
    assert_trees_close(Owner().patched(X), wave(X))


@pytest.mark.parametrize("library", ["flax.nnx", "equinox"])
def test_a_checkpointed_module_is_pickled_and_copied(library):
    lib = optional(library)
    plain = (
        lib.nn.Linear(2, 2, key=jax.random.key(0))
        if library == "equinox"
        else lib.LayerNorm(2, rngs=lib.Rngs(0))
    )
    module = remat.checkpoint(plain)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert type(twin) is type(module)
        assert_trees_close(twin(X[1]), plain(X[1]))


def test_a_flag_for_each_argument_protects_all_if_any_asks():
    def program(flags):
        return str(jax.make_jaxpr(remat.checkpoint(jnp.multiply, prevent_cse=flags))(X, X))

    assert program((False, True)) == program(True)
    assert program((False, False)) == program(False)


@pytest.mark.parametrize(
    ("call", "fix"),
    [
        (lambda: remat.checkpoint(wave, X), r"remat.recompute\(fun, \*args\)"),
        (lambda: remat.checkpoint(wave, X, use_reentrant=False), "recompute.*use_reentrant. Leave it out"),
        (lambda: remat.recompute(wave, X, preserve_rng_state=True), "Leave it out"),
        (lambda: remat.recompute(wave, X, offload_indices=[0]), "offload_names"),
    ],
)
def test_the_call_forms_of_pytorch_and_paddle_name_the_fix(call, fix):
    with pytest.raises(TypeError, match=fix):
        call()


def test_a_function_may_have_a_keyword_that_pytorch_has():
    assert remat.recompute(lambda x, debug: x * debug, 2, debug=3) == 6


def scanned(scan, **options):
    return lambda x: sum(
        map(jnp.sum, scan(lambda h, row: (wave(h + row), h), x[0], jnp.tile(x, (3, 1)), **options))
    )


def counted(loop, **options):
    return lambda x: loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, wave(c[1])), (0, x), **options)[1]


EAGER = {
    "region": (remat.checkpoint(wave), wave),
    "policy": (WRAPPED["wrapped"], wave),
    "chunked": (sliced, wave),
    "jit": (guarded, wave),
    "nested": (scanned(remat.scan, checkpoints=6), scanned(lax.scan)),
    "binomial": (scanned(remat.scan, checkpoints=2), scanned(lax.scan)),
    "while": (counted(remat.while_loop, max_steps=9), counted(lax.while_loop)),
    "binomial while": (counted(remat.while_loop, max_steps=9, checkpoints=2), counted(lax.while_loop)),
    "empty": (lambda x: remat.scan(lambda h, _: (2 * h, h), x, length=0)[0], lambda x: x),
}


@pytest.mark.slow
@pytest.mark.parametrize("pair", EAGER.values(), ids=EAGER)
def test_with_jit_disabled(pair):
    with jax.disable_jit():
        assert_trees_close(*(jax.value_and_grad(lambda x, f=f: f(x).sum())(X) for f in pair), 1e-4)
