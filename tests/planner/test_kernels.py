"""What the prices of kernels make the planner do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

import remat
from benchmarks import meters
from remat.graph.ir import flatten
from remat.planner.cost.block import Block, Boundary
from remat.planner.cost.times import op_cost
from remat.targets.chips import hardware_of
from tests.helpers import compiled_gradient

DEPTH = 6
ARGS = [np.eye(64, dtype="float32")] * DEPTH, np.ones((512, 64), "float32")

calls = []


def counted(x):
    calls.append(x.shape)
    return x


kernel_p = Primitive("kernel")
kernel_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(
    kernel_p, mlir.lower_fun(lambda x: jax.pure_callback(counted, x, x), multiple_results=False)
)
ad.defjvp(kernel_p, lambda tangent, x: tangent * jnp.cos(x))


@jax.custom_vjp
def wrapped_kernel(x):
    return kernel_p.bind(x)


wrapped_kernel.defvjp(lambda x: (kernel_p.bind(x), x), lambda x, g: (g * jnp.cos(x),))


@pytest.mark.parametrize("kernel", [kernel_p.bind, wrapped_kernel], ids=["bare", "in a custom rule"])
def test_matmuls_are_replayed_before_a_kernel_with_no_price(kernel):
    def loss(weights, x):
        for w in weights:
            x = kernel(x @ w)
        return jnp.mean(x**2)

    # Each layer can keep the matmul's result and replay the kernel, or the other way round.
    plan = remat.plan(loss, *ARGS, budget=0.8, tile=False)
    planned, plain = (compiled_gradient(f, *ARGS) for f in (plan.apply(loss), loss))
    assert planned.memory_analysis().temp_size_in_bytes <= 0.8 * plan.unplanned_bytes
    assert meters.matmul_flops(planned) > meters.matmul_flops(plain)
    calls.clear()
    jax.block_until_ready(planned(*ARGS))
    assert len(calls) == DEPTH


@pytest.mark.parametrize(("dtype", "slowdown"), [("bfloat16", 1), ("float32", 2), ("float8_e4m3fn", 0.5)])
def test_only_matmuls_take_the_time_of_their_format(monkeypatch, dtype, slowdown):
    hardware, rates = hardware_of("cpu"), {"half": 1, "float32": 2, "float8": 0.5}
    monkeypatch.setattr(type(hardware), "slowdown", lambda self, number_format: rates[number_format])
    graph = flatten(jax.make_jaxpr(lambda x: -(x @ x))(jax.ShapeDtypeStruct((8, 8), dtype)))
    block = Block(graph, {}, Boundary(varied=graph.inputs))
    assert [op_cost(block, op, hardware) for op in graph.ops] == [slowdown * 2 * 8**3, 8**2]
