from unittest import mock

import jax
import pytest

from remat.pipeline import hosts


@pytest.mark.parametrize(
    ("channels", "is_refused"), [("", True), ("127.0.0.1:0,", True), ("127.0.0.1:0", False)]
)
def test_data_channels_never_listen_on_every_interface_by_default(channels, is_refused, monkeypatch):
    flags = {
        "jax_cross_host_transfer_socket_address": "127.0.0.1:7100",
        "jax_cross_host_transport_addresses": channels,
    }
    meshes = [jax.sharding.Mesh([device], ("one",)) for device in jax.devices()[:2]]
    monkeypatch.setattr(hosts, "processes_of", meshes.index)
    with mock.patch.object(jax.config, "read", flags.get):
        if is_refused:
            with pytest.raises(ValueError, match=r'every network interface.*"127\.0\.0\.1:0"'):
                hosts.check_transfers(meshes)
        else:
            assert hosts.check_transfers(meshes) is None
