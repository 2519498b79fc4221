"""The order of described TPUs, against their geometry. And on real CPU devices, that results do not depend on it."""

import dataclasses
import itertools
import random

import chex
import described
import jax
import numpy as np
import processes
import pytest
import tiny

from ripo_jax.cluster import device_order, hardware, sharding
from ripo_jax.core.errors import UserError
from ripo_jax.planning.layout import Layout, architecture
from ripo_jax.sampler.sampler import Sampler
from ripo_jax.sampler.sampling import Sampling
from ripo_jax.sampler.sizes import Sizes
from ripo_jax.training import loop

SLICES = {
    "v5e 2x2": described.tpus((2, 2, 1)),
    "v5e 2x4 on one host": described.tpus((2, 4, 1), host=(2, 4, 1)),
    "v6e 2x4 on two hosts": described.tpus((2, 4, 1)),
    "v5e 4x4": described.tpus((4, 4, 1)),
    "v5e 4x4, a process to a chip": described.tpus((4, 4, 1), host=(1, 1, 1)),
    "v6e 8x16": described.tpus((8, 16, 1)),
    "v5p 2x2x2": described.tpus((2, 2, 2)),
    "v4 2x4x4": described.tpus((2, 4, 4)),
    "v5p 4x4x12": described.tpus((4, 4, 12)),
    "tpu7x 2x2x1": described.tpus((2, 2, 1), cores=2),
    "tpu7x 4x4x4": described.tpus((4, 4, 4), cores=2),
}


def grid(devices, data=1, tensor=1):
    fsdp = len(devices) // (data * tensor)
    return np.array(device_order.ordered(devices, fsdp, tensor)).reshape(data, fsdp, tensor)


@pytest.mark.parametrize("name", SLICES)
def test_the_default_ring_visits_each_chip_once_by_neighbours_without_wraparound(name):
    chips = len({device.coords for device in SLICES[name]})
    hops = described.hops(grid(SLICES[name]), axis=1)
    assert hops.max() == 1 and hops.sum() == chips


def test_hosts_in_a_line_close_their_ring_by_one_longer_step():
    ring = grid(described.tpus((2, 2, 4)))
    assert sorted(described.hops(ring, axis=1)) == [1] * 15 + [3]
    assert set(described.hops(ring, axis=1, torus=(2, 2, 4))) == {1}


@pytest.mark.parametrize(
    ("shape", "data", "tensor", "longest"),
    [
        ((4, 4, 1), 1, 2, [0, 2, 1]),  # pairs that lie end to end are 2 apart
        ((4, 4, 1), 1, 4, [0, 2, 1]),  # hosts are 2 chips wide
        ((4, 4, 1), 2, 1, [2, 1, 0]),  # two halves of 4x2
        ((16, 16, 1), 1, 8, [0, 4, 1]),  # boxes of 4x2
        ((4, 4, 4), 1, 8, [0, 2, 1]),  # cubes of 2x2x2
    ],
)
def test_each_axis_steps_from_a_box_to_the_next(shape, data, tensor, longest):
    mesh = grid(described.tpus(shape), data, tensor)
    assert [described.hops(mesh, axis).max() for axis in range(3)] == longest


@pytest.mark.parametrize("name", SLICES)
def test_on_any_mesh_a_host_s_devices_stay_together(name):
    """So a replica of the sampler, whose size divides a host, has one host."""
    devices = SLICES[name]
    per_host = sum(device.process_index == 0 for device in devices)
    for data, tensor in itertools.product((1, 2, 3, 8), (1, 2, 3, 4, 16)):
        if len(devices) % (data * tensor) == 0:
            mesh = grid(devices, data, tensor)
            assert sorted(device.id for device in mesh.flat) == list(range(len(devices)))
            assert all(len({device.process_index for device in row}) == 1 for row in mesh.reshape(-1, per_host))


def test_the_order_follows_places_and_not_the_numbers_of_hosts_or_devices():
    devices, numbers = described.tpus((4, 8, 1)), random.Random(0).sample(range(8), 8)
    renumbered = [dataclasses.replace(d, id=99 - d.id, process_index=numbers[d.process_index]) for d in devices]
    random.Random(0).shuffle(renumbered)
    assert [device.coords for device in grid(renumbered).flat] == [device.coords for device in grid(devices).flat]


def test_gpus_and_parts_of_a_slice_go_host_by_host():
    gpus = [described.Device(i, i // 2, slice_index=i // 2, platform="gpu") for i in range(4)]
    assert device_order.ordered(gpus[::-1], 4, 1) == gpus and hardware.present(gpus).slices == 1
    with_a_hole = described.tpus((2, 2, 1))[:3]
    assert device_order.ordered(with_a_hole[::-1], 3, 1) == with_a_hole


@pytest.mark.parametrize(("keys", "shape"), [({}, (2, 8, 1)), ({"mesh__tensor": 2, "mesh__data": 4}, (4, 2, 2))])
def test_only_data_spans_slices(settings, keys, shape):
    devices, config = described.tpus((2, 4, 1), slices=2), settings(rollout__group_size=8, **keys)
    layout = Layout(config, architecture(config, tiny.CONFIG), hardware.present(devices))
    assert layout.shape == shape
    copies = layout.mesh(devices[::-1]).devices
    assert [{device.slice_index for device in copy.flat} for copy in copies] == [
        {number} for number in (0, 1) for _ in range(shape[0] // 2)
    ]
    assert described.hops(copies, axis=1).max() == 1


@pytest.mark.parametrize("sizes", [{"fsdp": 16}, {"tensor": 16}, {"fsdp": 8, "tensor": 2}])
def test_a_mesh_that_would_shard_weights_across_slices_is_refused(sizes):
    with pytest.raises(UserError, match="is 16, but must divide the 8 devices of one TPU slice"):
        sharding.make_mesh(described.tpus((2, 4, 1), slices=2), **sizes)


def test_weights_on_permuted_devices_give_the_same_answers(model_dir, monkeypatch):
    def answers(mesh, tensor):
        model = tiny.load(model_dir, mesh)
        sizes = Sizes(tensor, slots=2, pages=40, page_size=4, max_tokens=16, prefill_rows=1)
        sampler = Sampler(model.arch, mesh, np.float32, Sampling(tiny.VOCAB, ()), sizes)
        groups = sampler.generate(model, [[0, 3], [0, 4, 5]], 2, 6, jax.random.key(0))
        return [answer.tokens.tolist() for group in groups for answer in group]

    expected = answers(tiny.mesh(), tensor=1)
    monkeypatch.setattr(device_order, "ordered", lambda devices, fsdp, tensor: [devices[i] for i in (3, 2, 0, 1)])
    permuted = tiny.mesh(fsdp=4)
    assert [device.id for device in permuted.devices.flat] == [3, 2, 0, 1]
    assert answers(permuted, tensor=2) == expected


# The second host comes first, and its devices are swapped.
PERMUTE = """
from ripo_jax.cluster import device_order
device_order.ordered = lambda devices, fsdp, tensor: [devices[i] for i in (3, 2, 0, 1)]
"""


@pytest.mark.slow
def test_a_run_resumes_on_two_hosts_in_another_order_and_ends_the_same(settings, tmp_path):
    config = settings(mesh__fsdp=2, mesh__tensor=2, rollout__tensor=1, train__learning_rate=1e-4)
    loop.train(config, tmp_path / "usual")
    loop.train(dataclasses.replace(config, steps=1), tmp_path / "moved")
    arguments = (processes.config_flag(config, tmp_path), f"--workdir={tmp_path / 'moved'}")
    with processes.launched(tmp_path, *arguments, hosts=2, devices=2, code=PERMUTE) as (first, second):
        assert "Resuming after step 1" in first.ends_with(0)
        second.ends_with(0)

    runs = [tmp_path / "moved", tmp_path / "usual"]
    assert tiny.rollouts(runs[0], 2) == tiny.rollouts(runs[1], 2)
    assert tiny.rows(runs[0] / "metrics.jsonl")[1]["grad_norm"] > 0
    chex.assert_trees_all_close(*(tiny.stored(run, 2, "optimizer")["mu"] for run in runs), atol=1e-6, rtol=0)
