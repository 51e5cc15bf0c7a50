"""The flags of JAX's transfers between hosts. No supported version differs."""

from __future__ import annotations

import jax

ADDRESS_FLAG = "jax_cross_host_transfer_socket_address"
CHANNELS_FLAG = "jax_cross_host_transport_addresses"


def transfer_address() -> str:
    """Where peers connect. It is empty if unset, and then CPU devices cannot transfer."""
    return str(jax.config.read(ADDRESS_FLAG))


def serves_every_interface() -> bool:
    """Whether a data channel has no address of its own. Goes when JAX binds those to the peers' address."""
    return bool(transfer_address()) and not all(map(str.strip, jax.config.read(CHANNELS_FLAG).split(",")))
