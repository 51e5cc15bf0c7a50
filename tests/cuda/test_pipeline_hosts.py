import jax
import jax.numpy as jnp

import remat


def test_stages_on_the_cards_of_other_hosts_are_measured_too():
    cards = remat.devices("h100", 16)[::8]
    assert [card.process_index for card in cards] == [0, 1]
    pipe = remat.Pipeline([jnp.multiply] * 2, lambda y, _: jnp.sin(y).mean(), microbatches=2, devices=cards)
    weight, x = jax.ShapeDtypeStruct((256,), "float32"), jax.ShapeDtypeStruct((64, 256), "float32")
    assert min(pipe.plan_for([weight] * 2, x).peak_bytes) >= 32 * 256 * 4


def test_a_split_backward_pass_offloads_where_its_work_hides_the_copies():
    def plan(**options):
        devices, stages = remat.devices("l4", 2), [lambda w, x: x @ w] * 2
        pipe = remat.Pipeline(
            stages, lambda y, _: (y * y).mean(), microbatches=8, schedule="zb-h2", devices=devices, **options
        )
        return pipe.plan_for([weight] * 2, x)

    weight, x = (jax.ShapeDtypeStruct((rows, 2**14), "bfloat16") for rows in (2**14, 2**17))
    budget = int(0.9 * plan().peak_bytes[1])
    offloading = plan(budget=budget, offload=True)
    assert offloading.spans[1] == "offload"
    assert max(offloading.peak_bytes) <= budget
