"""Canaries: the flags of transfers between hosts."""

import jax

from remat.compat.transfers import ADDRESS_FLAG, CHANNELS_FLAG


def test_both_flags_exist_and_are_empty_until_set():
    assert [jax.config.read(flag) for flag in (ADDRESS_FLAG, CHANNELS_FLAG)] == ["", ""]
