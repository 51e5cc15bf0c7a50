"""Plans a pipeline that trains every weight of Llama-3-70B with AdamW, for 16 GPUs that need not be there.

    python examples/plan_llama_pipeline.py --device h100 --memory 72GiB
    python examples/plan_llama_pipeline.py --small

The first needs `jax[cuda13]`, and no weights: it compiles, and runs nothing. The second plans a small model
for four CPU devices. Each stage splits its matrices over a few devices, and remat chooses where the stages
meet and what each recomputes.
"""

import argparse
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from plan_llama import SMALL, Llama, Weights

import remat

LARGE = Llama(layers=80, width=8192, mlp_width=28672, query_heads=64)
BY_ROWS = ("o_proj", "down_proj", "embedding")


def sharded_shapes(model: Llama, mesh: Mesh) -> Weights:
    """Megatron's layout: a block's first matrices are split by columns, and its last by rows."""

    def sharded(path: tuple[jax.tree_util.DictKey, ...], x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        last = ("model", None) if path[-1].key in BY_ROWS else (None, "model")
        spec = () if "norm" in path[-1].key else (*[None] * (x.ndim - 2), *last)
        return x.update(sharding=NamedSharding(mesh, jax.P(*spec)))

    return jax.tree.map_with_path(sharded, jax.eval_shape(model.init, jax.random.key(0))[1])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", default="h100", help="a name that remat.devices knows")
    parser.add_argument("--memory", help="all that a device may hold (default: 72GiB)")
    parser.add_argument("--schedule", default="1f1b")
    parser.add_argument("--small", action="store_true", help="plan a small model for the CPU")
    options = parser.parse_args(argv)
    model, rows, tokens, memory = (SMALL, 4, 64, "8MiB") if options.small else (LARGE, 32, 4096, "72GiB")
    try:
        if options.small:
            devices = np.reshape(jax.devices("cpu")[:4], (2, 2))
        else:
            devices = np.reshape(remat.devices(options.device, 16), (4, 4))
        mesh = Mesh(devices, ("stage", "model"))
        pipe = remat.auto_pipeline(
            lambda weights, text: model.loss({}, weights, text),
            devices=mesh,
            microbatches=rows,
            schedule=options.schedule,
            memory=options.memory or memory,
        )
        pipe.optimizer(optax.adamw(1e-5))
        print(pipe.plan_for(sharded_shapes(model, mesh), jax.ShapeDtypeStruct((rows, tokens + 1), jnp.int32)))
    except (ImportError, ValueError) as error:  # a BudgetError is a ValueError
        sys.exit(str(error))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    main()
