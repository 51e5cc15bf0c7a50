import jax
import jax.numpy as jnp

import remat


def test_stages_on_the_cards_of_other_hosts_are_measured_too():
    cards = remat.devices("h100", 16)[::8]
    assert [card.process_index for card in cards] == [0, 1]
    pipe = remat.Pipeline([jnp.multiply] * 2, lambda y, _: jnp.sin(y).mean(), microbatches=2, devices=cards)
    weight, x = jax.ShapeDtypeStruct((256,), "float32"), jax.ShapeDtypeStruct((64, 256), "float32")
    assert min(pipe.plan_for([weight] * 2, x).peak_bytes) >= 32 * 256 * 4
