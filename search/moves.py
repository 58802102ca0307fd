"""MCMC proposals. Most change several calls, since a change to one alone seldom gains."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from random import Random

from search.estimate.candidate import Candidate
from search.plan.placement import Layout
from search.space import Space, first_devices, is_mesh, moved

# The meshes that some calls move to, by their index.
Meshes = dict[int, range]
MAX_PREFETCH = 3


class Moves:
    def __init__(self, space: Space, random: Random) -> None:
        self._space, self._problem, self._random = space, space.problem, random
        self._estimator, self._graph = space.estimator, space.estimator.graph
        self._calls = range(len(self._graph.placed))
        self._firsts = {size: first_devices(self._problem, size) for size in space.sizes}
        names, ancestors = self._graph.placed, self._graph.ancestors
        self._unordered = [
            [b for b in self._calls if names[b] not in ancestors[name] | {name}] for name in names
        ]
        weights: dict[Callable[[Candidate], Candidate | None], int] = {
            self._change_layout: 5,
            self._share_layout: 2,
            self._move: 5,
            self._shift_border: 3,
            self._divide: 3,
            self._merge: 1,
            self._swap: 1,
            self._mirror: 1,
            self._toggle_offload: 2,
            self._toggle_host_optimizer: bool(self._estimator.may_stream),
            self._change_prefetch: 2,
            self._reorder: 2,
        }
        self._moves = [move for move, weight in weights.items() for _ in range(weight)]

    def propose(self, candidate: Candidate) -> Candidate:
        """One move, and now and then more."""
        while True:
            candidate = self._random.choice(self._moves)(candidate) or candidate
            if self._random.random() > 0.25:
                return self._space.normalize(candidate)

    def _change_layout(self, candidate: Candidate) -> Candidate | None:
        call = self._random.choice(self._calls)
        chosen = self._colocated(candidate, call) if self._random.random() < 0.3 else [call]
        return self._place(candidate, {each: candidate.layouts[each].devices for each in chosen})

    def _share_layout(self, candidate: Candidate) -> Candidate:
        """Gives one call another's layout, which saves a reallocation or communicators."""
        call, models = self._random.choice(self._calls), self._estimator.models
        alike = [each for each in self._calls if models[each] == models[call] and each != call]
        other = self._random.choice(alike or self._calls)
        return candidate.with_call(other, layouts=candidate.layouts[call])

    def _move(self, candidate: Candidate) -> Candidate | None:
        call = self._random.choice(self._calls)
        return self._place(
            candidate, dict.fromkeys(self._group(candidate, call), self._mesh(candidate, call))
        )

    def _shift_border(self, candidate: Candidate) -> Candidate | None:
        """Moves the border between neighbouring meshes, which stay neighbours."""
        mesh = self._random.choice(candidate.layouts).devices
        old = self._random.choice((mesh.start, mesh.stop))
        stride = self._random.choice((1, *[self._problem.devices_per_node] * 3))
        new = old + self._random.choice((-1, 1)) * stride * self._steps()
        everyone = self._random.random() < 0.6
        meshes = {}
        for call, layout in enumerate(candidate.layouts):
            ends = layout.devices.start, layout.devices.stop
            if old in ends and (everyone or self._random.random() < 0.5):
                meshes[call] = range(*(new if end == old else end for end in ends))
        return self._place(candidate, meshes)

    def _divide(self, candidate: Candidate) -> Candidate | None:
        """Two calls, or two groups of them, divide their devices and run side by side."""
        one = self._random.choice(self._calls)
        other = self._random.choice(self._unordered[one] or self._calls)
        both = _hull(candidate, (one, other))
        if self._random.random() < 0.3:
            both = range(self._problem.devices)
        per_node = self._problem.devices_per_node
        cuts = both[per_node::per_node] if len(both) > per_node else both[1:]
        if not cuts:
            return None
        cut = self._random.choice(cuts)
        sides = [range(both.start, cut), range(cut, both.stop)]
        self._random.shuffle(sides)
        meshes = dict.fromkeys(self._group(candidate, one), sides[0])
        return self._place(
            candidate, meshes | dict.fromkeys(self._group(candidate, other), sides[1])
        )

    def _merge(self, candidate: Candidate) -> Candidate | None:
        calls = [self._random.choice(self._calls) for _ in range(2)]
        chosen = [each for call in calls for each in self._group(candidate, call)]
        return self._place(candidate, dict.fromkeys(chosen, _hull(candidate, calls)))

    def _swap(self, candidate: Candidate) -> Candidate | None:
        one, other = (self._random.choice(self._calls) for _ in range(2))
        meshes = dict.fromkeys(self._group(candidate, one), candidate.layouts[other].devices)
        meshes |= dict.fromkeys(self._group(candidate, other), candidate.layouts[one].devices)
        return self._place(candidate, meshes)

    def _mirror(self, candidate: Candidate) -> Candidate:
        """Some calls go to the other end of the cluster, in the same layouts."""
        layouts = list(candidate.layouts)
        for call, each in enumerate(layouts):
            if self._random.random() < 0.5:
                layouts[call] = self._space.mirrored(each)
        return candidate._replace(layouts=tuple(layouts))

    def _toggle_offload(self, candidate: Candidate) -> Candidate:
        home = self._random.choice(self._estimator.offloadable(candidate))
        return candidate.with_offload_toggled(home, prefetch=self._random.randrange(2))

    def _toggle_host_optimizer(self, candidate: Candidate) -> Candidate:
        call = self._random.choice(self._estimator.may_stream)
        return candidate.with_host_optimizer(call, call not in candidate.host_optimizer)

    def _change_prefetch(self, candidate: Candidate) -> Candidate | None:
        fetching = [call for call in self._calls if self._space.fetches(candidate, call)]
        if not fetching:
            return None
        call, count = self._random.choice(fetching), self._random.randint(0, MAX_PREFETCH)
        return candidate.with_call(call, prefetch=count)

    def _reorder(self, candidate: Candidate) -> Candidate:
        order, ancestors = list(candidate.order), self._graph.ancestors
        name = order.pop(self._random.randrange(len(order)))
        before = [n + 1 for n, other in enumerate(order) if other in ancestors[name]]
        after = [n for n, other in enumerate(order) if name in ancestors[other]]
        position = self._random.randint(max(before, default=0), min(after, default=len(order)))
        return candidate._replace(order=(*order[:position], name, *order[position:]))

    def _mesh(self, candidate: Candidate, call: int) -> range:
        """A random mesh: another call's, its complement, or one of about the call's size."""
        random, devices = self._random, self._problem.devices
        other, draw = random.choice(candidate.layouts).devices, random.random()
        if draw < 0.25:
            return other
        if draw < 0.4:
            return range(other.start) or range(other.stop, devices)
        sizes = self._space.sizes
        near = bisect_left(sizes, len(candidate.layouts[call].devices))
        near += random.choice((-1, 0, 1)) * self._steps()
        size = sizes[near] if draw < 0.75 and 0 <= near < len(sizes) else random.choice(sizes)
        first = random.choice((other.start, other.stop, other.start - size, other.stop - size))
        if not is_mesh(self._problem, range(first, first + size)) or random.random() < 0.1:
            first = random.choice(self._firsts[size])
        return range(first, first + size)

    def _group(self, candidate: Candidate, call: int) -> list[int]:
        """Calls to move together: this one alone, with its model's, or with its mesh's."""
        draw, models = self._random.random(), self._estimator.models
        if draw < 0.55:
            return [call]
        if draw < 0.8:
            return [each for each in self._calls if models[each] == models[call]]
        return self._colocated(candidate, call)

    def _colocated(self, candidate: Candidate, call: int) -> list[int]:
        own = candidate.layouts[call].devices
        return [each for each in self._calls if candidate.layouts[each].devices == own]

    def _place(self, candidate: Candidate, meshes: Meshes) -> Candidate | None:
        """Puts calls on new meshes, mostly in fast layouts. Equal layouts often stay equal."""
        layouts, models = list(candidate.layouts), self._estimator.models
        drawn: dict[tuple[object, ...], Layout] = {}
        keeps = self._random.random() < 0.5
        for call in sorted(meshes, key=lambda _: self._random.random()):
            mesh = meshes[call]
            ranked = self._space.layouts[call].get(len(mesh))
            if not ranked or not is_mesh(self._problem, mesh):
                return None
            rank = int(self._random.expovariate(self._random.choice((1.5, 1.5, 0.25))))
            layouts[call] = moved(ranked[rank % len(ranked)], mesh.start)
            if keeps:
                layouts[call] = drawn.setdefault(
                    (models[call], candidate.layouts[call], mesh), layouts[call]
                )
        for call in meshes:
            if call in candidate.host_optimizer and self._random.random() < 0.5:
                candidate = candidate.with_host_optimizer(call, False)
            candidate = self._space.with_layout(candidate, call, layouts[call])
        return candidate

    def _steps(self) -> int:
        """A step size: mostly 1, and now and then up to the number of nodes."""
        return int(max(2, self._problem.config.cluster.nodes) ** (self._random.random() ** 2))


def _hull(candidate: Candidate, calls: Iterable[int]) -> range:
    meshes = [candidate.layouts[call].devices for call in calls]
    return range(min(each.start for each in meshes), max(each.stop for each in meshes))
