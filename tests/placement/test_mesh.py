import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh

from remat import ProcessMesh

MESH = ProcessMesh([[2, 4, 5], [0, 1, 3]], ["x", "y"])


@pytest.mark.parametrize("make", [list, np.array, jax.numpy.array])
def test_ids_keep_their_order(make):
    mesh = ProcessMesh(make([[2, 4, 5], [0, 1, 3]]))
    assert (mesh.shape, mesh.process_ids, mesh.dim_names) == ([2, 3], [2, 4, 5, 0, 1, 3], ["d0", "d1"])
    assert mesh.jax_mesh.device_ids.tolist() == [[2, 4, 5], [0, 1, 3]]
    assert mesh.jax_mesh.axis_types == (AxisType.Auto,) * 2


def test_sub_meshes():
    assert MESH[1] == ProcessMesh([0, 1, 3], ["y"])
    assert MESH[:, -1] == ProcessMesh([5, 3], ["x"])
    assert MESH[:, 1:] == ProcessMesh([[4, 5], [1, 3]], ["x", "y"])
    assert MESH[0][1] == MESH[0, 1] == ProcessMesh([4])
    assert MESH["y"] == ProcessMesh([2, 4, 5], ["y"])
    assert MESH["y", "x"] == MESH.get_mesh_with_dim("y") == ProcessMesh(MESH.mesh.T, ["y", "x"])
    assert MESH.get_mesh_with_dim("y", 1) == ProcessMesh([4, 1], ["x"])
    assert list(MESH) == [MESH[0], MESH[1]]
    with pytest.raises(ValueError, match=r"no axis named 'z'; its axes are \['x', 'y'\]"):
        MESH["z"]


def test_axis_types_reach_jax_and_sub_meshes():
    mesh = ProcessMesh(MESH.mesh, ["x", "y"], axis_types=[AxisType.Auto, AxisType.Explicit])
    assert mesh[0].jax_mesh.axis_types == (AxisType.Explicit,)


def test_equal_means_same_shape_ids_and_names():
    mesh = ProcessMesh([0, 1], ["x"])
    same = [ProcessMesh(range(2), ("x",)), ProcessMesh(mesh.jax_mesh), pickle.loads(pickle.dumps(mesh))]
    assert {mesh, *same} == {mesh}
    assert mesh not in [ProcessMesh([1, 0], ["x"]), ProcessMesh([0, 1], ["y"]), ProcessMesh([[0, 1]])]


def test_a_jax_mesh_round_trips():
    mesh = Mesh(np.array(jax.devices())[[3, 1]], ["x"], axis_types=(AxisType.Explicit,))
    assert ProcessMesh(mesh).jax_mesh == mesh


def test_jit_takes_and_returns_a_mesh_and_sees_its_axis_types():
    first_row = jax.jit(lambda mesh: mesh[0])
    explicit = ProcessMesh(MESH.mesh, MESH.dim_names, axis_types=AxisType.Explicit)
    assert first_row(MESH) == MESH[0]
    assert first_row(explicit).axis_types == (AxisType.Explicit,)


@pytest.mark.parametrize(
    ("ids", "names", "message"),
    [
        ([[0, 1], [2]], None, "ragged"),
        ([0, 1, 1], None, r"\[1\] are repeated"),
        ([0, -1], None, "negative"),
        ([], None, "at least one device"),
        ([0.0, 1.0], None, "integers"),
        ([True, False], None, "integers"),
        (3, None, "nested list"),
        ([0, 1], ["x", "y"], "2 name"),
        ([[0, 1]], ["x", "x"], "repeated"),
        ([[0, 1]], "xy", "list of non-empty strings"),
        ([0, 1], [0], "list of non-empty strings"),
    ],
)
def test_bad_meshes(ids, names, message):
    with pytest.raises(ValueError, match=message):
        ProcessMesh(ids, names)


def test_too_few_devices_says_how_to_get_more():
    with pytest.raises(ValueError, match=r"only 8 cpu.*'jax_num_cpu_devices', 12"):
        _ = ProcessMesh([0, 11]).jax_mesh


def test_building_a_mesh_initialises_no_backend():
    # JAX refuses to change the device count once a backend exists.
    script = (
        "import jax, remat; mesh = remat.ProcessMesh([[0, 2]]); repr(remat.DistAttr(mesh[0], ['d1']));"
        "remat.jit(abs); jax.config.update('jax_num_cpu_devices', 3); assert len(jax.devices('cpu')) == 3"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_meshes_of_other_axis_types_are_other_static_arguments():
    meshes = [ProcessMesh([0, 1], ["x"], axis_types=kind) for kind in (AxisType.Auto, AxisType.Explicit)]
    count = jax.jit(lambda mesh: len(mesh.jax_mesh.explicit_axes), static_argnums=0)
    assert meshes[0] != meshes[1]
    assert [count(mesh) for mesh in meshes] == [0, 1]


def test_paddles_spellings():
    mesh = ProcessMesh(mesh=[[2, 4, 5], [0, 1, 3]], dim_names=["x", "y"])
    assert mesh == ProcessMesh([[2, 4, 5], [0, 1, 3]], ["x", "y"])
    assert mesh.get_submesh_with_dim("x") == mesh["x"] == ProcessMesh([2, 0], ["x"])
    assert mesh.get_submesh_with_dim("x", 3) == ProcessMesh([5, 3], ["x"])
    assert mesh.get_submesh_with_dim("y", process_id=1) == ProcessMesh([0, 1, 3], ["y"])
    with pytest.raises(ValueError, match="has no device 7"):
        mesh.get_submesh_with_dim("x", 7)
    with pytest.raises(TypeError, match="device indices once"):
        ProcessMesh([0], mesh=[1])
