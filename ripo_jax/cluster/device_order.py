"""The order in which a mesh takes its devices.

A TPU chip is linked only to its neighbours in a grid, so each axis of the mesh is laid out as a ring that steps from
neighbour to neighbour. The rings need no wraparound links, which small slices lack.

Each host's devices always come one after another. The sampler regroups the trainer's mesh without reordering it, so its
replicas then lie within a host, whatever their size. `jax.make_mesh` does not promise that.
"""

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax

T = TypeVar("T")
Point = tuple[int, ...]
Block = list[jax.Device]  # devices that stay together and in this order; the first one gives the block's place


def slices(devices: Sequence[jax.Device]) -> list[Block]:
    """Each TPU slice's devices. GPUs have a `slice_index` too, but there it is usual to shard weights across hosts."""
    if devices[0].platform != "tpu":
        return [list(devices)]
    return _grouped(devices, _slice_index)


def ordered(devices: Sequence[jax.Device], fsdp: int, tensor: int) -> Block:
    """The devices, ready to be reshaped to (data, fsdp, tensor). Those that form no grid go host by host."""
    by_host = sorted(devices, key=lambda device: (_slice_index(device), device.process_index, device.id))
    order: Block = []
    for one in slices(by_host):
        order += _nested_rings(one, [fsdp * tensor, tensor]) if _is_grid(one) else one
    return order


def _nested_rings(devices: Block, sizes: list[int]) -> Block:
    """A ring of boxes of `sizes[0]` devices, each of them a ring of boxes of the next size, and so on down to chips."""
    if sizes:
        blocks = [_nested_rings(box, sizes[1:]) for box in _boxes(devices, sizes[0])]
    else:
        blocks = _grouped(devices, lambda device: tuple(device.coords))
    return [device for block in _ring_by_host(blocks) for device in block]


def _boxes(devices: Block, size: int) -> list[Block]:
    """Cuts a grid into equal boxes, as near to cubes as hosts allow. It stays whole if no such box has this size."""
    whole = _extent(devices)
    chips = max(size * math.prod(whole) // len(devices), 1)  # in a box
    box = [1] * len(whole)
    for limit in (_extent(_hosts(devices)[0]), whole):
        while math.prod(box) < chips:
            can_double = [axis for axis, side in enumerate(limit) if side % (2 * box[axis]) == 0]
            if not can_double:
                break
            shortest = min(can_double, key=lambda axis: box[axis])
            box[shortest] *= 2
    if math.prod(box) != chips:
        return [devices]
    corner = min(tuple(device.coords) for device in devices)

    def box_of(device: jax.Device) -> Point:
        return tuple((x - low) // side for x, low, side in zip(device.coords, corner, box, strict=True))

    return _grouped(devices, box_of)


def _ring_by_host(blocks: list[Block]) -> list[Block]:
    """Visits the hosts in a ring. It enters each next to the host before, and leaves it next to the host after."""
    hosts = [_ring(own, _place) for own in _grouped(blocks, lambda block: block[0].process_index)]
    hosts = _ring(hosts, lambda own: _place(own[0]))
    if len(hosts) == 1:
        return hosts[0]
    ring: list[Block] = []
    for i, own in enumerate(hosts):
        before = ring[-1:] or hosts[-1]
        after = hosts[i + 1] if i + 1 < len(hosts) else ring[:1]
        ways_round = [way[start:] + way[:start] for way in (own, own[::-1]) for start in range(len(own))]
        costs = [_hops(way[0], before) + _hops(way[-1], after) for way in ways_round]
        ring += ways_round[costs.index(min(costs))]
    return ring


def _ring(items: list[T], place: Callable[[T], Point]) -> list[T]:
    """Orders items that lie on a grid, so that each is next to the one before and the last is next to the first.

    A single line has no such ring, nor has a grid whose sides are all odd. There the last step is longer.
    """
    at = {place(item): item for item in items}
    axes = [sorted(set(values)) for values in zip(*at, strict=True)]
    spine = next((a for a, values in enumerate(axes) if len(values) % 2 == 0), 0)
    # A comb: out along a row and back along the next, which leaves the first column free for the way home.
    first, *rest = _snake(axes[:spine] + axes[spine + 1 :])
    steps = [(x, point) for i, x in enumerate(axes[spine]) for point in (rest[::-1] if i % 2 else rest)]
    home = [(x, first) for x in reversed(axes[spine])]
    return [at[(*point[:spine], x, *point[spine:])] for x, point in home[-1:] + steps + home[:-1]]


def _snake(axes: list[list[int]]) -> list[Point]:
    """Every point of a grid, each next to the one before."""
    if not axes:
        return [()]
    rest = _snake(axes[1:])
    return [(x, *point) for i, x in enumerate(axes[0]) for point in (rest[::-1] if i % 2 else rest)]


def _is_grid(devices: Block) -> bool:
    """Whether these are TPUs that fill a box, as a whole slice does, with hosts that are equal boxes within it."""
    if devices[0].platform != "tpu":
        return False
    hosts = _hosts(devices)
    host_shapes = {(_extent(own), len(own)) for own in hosts}
    return all(map(_fills_box, [devices, *hosts])) and len(host_shapes) == 1


def _fills_box(devices: Block) -> bool:
    on_chip = collections.Counter(tuple(device.coords) for device in devices)
    return len(on_chip) == math.prod(_extent(devices)) and len(set(on_chip.values())) == 1


def _extent(devices: Block) -> Point:
    return tuple(max(values) - min(values) + 1 for values in zip(*(device.coords for device in devices), strict=True))


def _hops(block: Block, others: list[Block]) -> int:
    """The number of links to the nearest of the others."""
    return min(sum(abs(a - b) for a, b in zip(_place(block), _place(other), strict=True)) for other in others)


def _place(block: Block) -> Point:
    return tuple(block[0].coords)


def _hosts(devices: Block) -> list[Block]:
    return _grouped(devices, lambda device: device.process_index)


def _slice_index(device: jax.Device) -> int:
    return getattr(device, "slice_index", 0)


def _grouped(items: Iterable[T], key: Callable[[T], Any]) -> list[list[T]]:
    return [list(group) for _, group in itertools.groupby(sorted(items, key=key), key)]
