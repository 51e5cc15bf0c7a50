"""Where `auto_pipeline` cuts GPT-2 small for four devices, against three layers on each. Nothing is run.

python benchmarks/automatic_stages.py
"""

import time

import jax
from models import Gpt, cross_entropy

import remat
from remat.graph.costs import jaxpr_cost

jax.config.update("jax_num_cpu_devices", 4)

RANKS, MICROBATCHES = 4, 16
MODEL = Gpt(blocks=12, width=768, heads=12, vocab=50257, batch=MICROBATCHES, tokens=1024)


def last_stage_by_layers(params):
    """FLOPs per microbatch of the stage with the head, when the layers are dealt out equally."""

    def stage(layers, embedding, x, targets):
        for layer in layers:
            x = MODEL.block(layer, x)
        return cross_entropy(embedding, x, targets)

    x = jax.ShapeDtypeStruct((1, MODEL.tokens, MODEL.width), "float32")
    targets = jax.ShapeDtypeStruct((1, MODEL.tokens), "int32")
    layers = params["layers"][-MODEL.blocks // RANKS :]
    step = jax.value_and_grad(stage, argnums=(0, 1, 2))
    return jaxpr_cost(jax.make_jaxpr(step)(layers, params["embedding"], x, targets)).flops


def main():
    params, ids = jax.eval_shape(MODEL.args)
    devices = (jax.devices() * RANKS)[:RANKS]
    pipe = remat.auto_pipeline(MODEL.loss(), devices=devices, microbatches=MICROBATCHES)
    began = time.process_time()
    pipe.place(params, ids)
    seconds = time.process_time() - began
    plan = pipe.plan_for(params, ids)
    print(plan)
    ratio = max(stage.flops for stage in plan.stages) / last_stage_by_layers(params)
    print(f"\nSlowest stage: {ratio:.2f} of its FLOPs with three layers per stage.")
    print(f"Tracing and cutting: {seconds:.1f} CPU seconds on {jax.devices()[0].device_kind}.")


if __name__ == "__main__":
    main()
