"""Moving a running loop on gives what running it gives. No torch is needed, so any Python can run this."""

import copy
import itertools
import json
import pickle
import random
import weakref
from types import SimpleNamespace

import pytest
from dryfit.rehearsal.lookahead.loops.conditions import Conditions
from dryfit.rehearsal.lookahead.loops.counters import Counters


def skipping():
    """A turn's hook that skips all it may, and the list of what it has skipped."""
    counters, skips = Counters(Conditions({}), lambda value: value is skips), []

    def end_turn():
        counters.watch()
        turns = 0
        while counters.are_known and not counters.stray and counters.conditions.way(turns) and turns < 9999:
            if not counters.skip_turn():
                break
            turns += 1
        if turns:
            counters.catch_up(turns)
            skips.append(turns)

    return end_turn, skips


def enumerated(end_turn, limit, every, events):
    for index, _ in enumerate(itertools.repeat(None), 1):
        if index % every == 0:
            events.add("evaluated")
        end_turn()
        if index == limit:
            break
    return index


def ranged(end_turn, limit, every, events):
    total = 0
    with memoryview(b""):
        for _, step in zip(itertools.count(), range(5, 5 + 3 * limit, 3)):
            for _ in range(2):
                total += 4
            end_turn()
            if not step % (3 * every) - 2:
                events.add("evaluated")
    return step, total


def attributes(end_turn, limit, every, events):
    state = SimpleNamespace(progress={"left": limit, "done": [0]}, losses=[])

    def one():
        state.progress["left"] -= 1
        state.progress["done"][0] += 1
        state.losses += [1.0, 2.0]
        end_turn()
        if divmod(state.progress["done"][0], every)[1] == 0:
            events.add("evaluated")

    while state.progress["left"] > 0.5:
        one()
    return state.progress, state.losses


def nested_conditions(end_turn, limit, every, events):
    step = 0

    def due():
        return step % 7 == 0

    while True:
        step += 1
        end_turn()
        if due():
            if step % every == 0:
                events.add("evaluated")
            if limit < step:
                return step


def generated(end_turn, limit, every, events):
    def steps():
        for step in range(limit):
            end_turn()
            yield step

    return max(steps())


@pytest.mark.parametrize("loop", [enumerated, ranged, attributes, nested_conditions, generated])
def test_a_loop_ends_in_the_same_state_and_takes_each_branch(loop):
    draw = random.Random(0)
    for _ in range(8):
        limit, every = draw.randint(300, 2000), draw.randint(20, 3000)
        (end_turn, skips), events, expected_events = skipping(), set(), set()
        assert loop(end_turn, limit, every, events) == loop(lambda: None, limit, every, expected_events)
        assert events == expected_events
        assert sum(skips) > limit - 30


def test_a_count_from_an_unknown_source_prevents_skipping():
    (end_turn, skips), numbers = skipping(), itertools.count()
    while (step := next(numbers)) != 50:
        end_turn()
    assert (step, skips) == (50, [])


def test_an_inner_loop_that_is_watched_too_leaves_the_outer_one_moving():
    (end_step, skips), rounds = skipping(), []
    for step in range(1000):
        end_step()
        if step == 300:
            end_batch, _ = skipping()
            for _ in range(50):
                end_batch()
        rounds.append(step)
    assert (step, len(rounds), len(skips)) == (999, 1000, 2)


def test_a_script_keeps_its_own_locals():
    def main(rate):
        settings, (end_turn, _) = locals(), skipping()
        for _ in range(20):
            end_turn()
        return settings["rate"]

    assert main(0.5) == 0.5


def test_watching_keeps_no_variable_alive():
    class Tensor:
        pass

    end_turn, _ = skipping()
    for _ in range(100):
        tensor = Tensor()
        alive = weakref.ref(tensor)
        end_turn()
        del tensor
        assert alive() is None


def test_a_spy_is_saved_and_shown_as_a_plain_integer():
    spy = Conditions({}).spy(7, 1, "step") * 6
    copies = [pickle.loads(pickle.dumps(spy)), copy.deepcopy(spy), json.loads(json.dumps(spy))]
    assert [(type(it), it) for it in copies] == [(int, 42)] * 3
    assert (f"{spy:03d} {spy!r}", {42: "found"}[spy], spy / 4, spy * "a") == (
        "042 42",
        "found",
        10.5,
        "a" * 42,
    )
