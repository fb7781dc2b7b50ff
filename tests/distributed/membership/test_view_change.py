"""The leader's decisions after a fault, from made-up heartbeats."""

import collections

import numpy as np
import pytest

from edgefuse.distributed.comm import wire
from edgefuse.distributed.comm.heartbeat import Exit, Heartbeat, ViewRequest
from edgefuse.distributed.faults import Fault, Reason, RejoinRequest
from edgefuse.distributed.membership.history import History
from edgefuse.distributed.membership.view import MembershipView, first_hops
from edgefuse.distributed.membership.view_change import Absence, next_view


def change(old, calls, reasons=(), absent=(), up=None):
    present = {
        number: Heartbeat(
            links_up=(up or {}).get(number, list(calls)),
            view_request=ViewRequest(old.epoch, call, False, list(reasons), {}),
        )
        for number, call in calls.items()
    }
    return next_view(old, present, dict.fromkeys(absent, Absence(Fault.DEAD_WORKER, "")), 1, 6.0)


def test_a_heartbeat_arrives_as_it_was_sent():
    reasons = [Reason(Fault.CUT_LINK, (0, 1), {"down": True}), Reason(Fault.NAN, (), {"origins": [1]})]
    view = change(MembershipView(0, [0, 1, 2, 3]), dict.fromkeys(range(3), 5), reasons, absent=[3])
    rejoin = RejoinRequest(1, 5, 2.5, {(Fault.CORRUPT_LINK, 0): 2})
    request = ViewRequest(1, 5, True, [*reasons, Reason(None, (3,), {}, rejoin)], {2: 7})
    sent = Heartbeat(view=view, view_request=request, exceptions={4: [["a.B"], "text"]}, exit=Exit.FAILED)
    arrived = wire.decode(Heartbeat, wire.encode(sent))
    assert arrived == sent and arrived.view.probations[0, 1].fault is Fault.CUT_LINK


def test_three_strikes_within_a_hundred_calls():
    view = MembershipView(0, [0, 1, 2])
    for call, members in ((1, 3), (200, 3), (250, 3), (290, 2)):
        view = change(view, dict.fromkeys(range(3), call), [Reason(Fault.WRONG_RESULTS, (1,), {})])
        assert len(view.members) == members


def test_who_missed_a_commit_gets_it_from_who_made_it():
    view = change(MembershipView(0, [0, 1, 2]), {1: 7, 2: 8}, absent=[0])
    assert (view.members, view.call, view.lagging) == ([1, 2], 8, {1: 7})
    assert view.state_source == view.first_worker == 2


def test_a_worker_behind_two_cut_links_goes_and_one_cut_is_relayed():
    calls = dict.fromkeys(range(3), 5)
    assert change(MembershipView(0, [0, 1, 2]), calls, up={0: [], 1: [2], 2: [1]}).members == [1, 2]
    view = change(MembershipView(0, [0, 1, 2]), calls, up={0: [2]})
    assert (view.members, first_hops(0, view.members, view.avoided_links)) == ([0, 1, 2], {0: 0, 2: 2, 1: 2})


@pytest.mark.parametrize(
    ("second", "verdict", "members"), [([1], "permanent", [0, 2]), ([2], "model", [0, 1, 2])]
)
def test_a_nan_is_a_workers_only_if_it_stays_there(second, verdict, members):
    view = MembershipView(0, [0, 1, 2], call=5)
    for origins in ([0, 1, 2], [1], second):
        view = change(view, dict.fromkeys(range(3), 5), [Reason(Fault.NAN, (), {"origins": origins})])
    assert ([each.verdict for each in view.events + view.retried], sorted(view.members)) == (
        [verdict],
        members,
    )


def test_a_returning_worker_is_not_held_to_old_faults():
    old = change(MembershipView(0, [0, 1]), {0: 5, 1: 5}, [Reason(Fault.CORRUPT_LINK, (0, 1), {})])
    assert old.members == [0]
    errors = {(Fault.CORRUPT_LINK, 0): 2}
    new = change(old, {0: 9}, [Reason(None, (1,), {}, RejoinRequest(1, 5, 12.0, errors))])
    assert (new.members, new.lagging, new.probations, new.handled_errors[1]) == ([0, 1], {1: 5}, {}, errors)
    assert change(new, {0: 9, 1: 5}, [Reason(Fault.MISSED_RESULTS, (1,), {})]).lagging == {}


def test_a_worker_that_dies_as_it_passes_stays_out():
    old = change(MembershipView(0, [0, 1]), {0: 5, 1: 5}, [Reason(Fault.SLOW_WORKER, (1,), {"slowdown": 4})])
    assert (old.members, old.row_shares()) == ([0, 1], [1, 0.25])
    assert change(old, {0: 9}, [Reason(None, (1,), {})], absent=[1]).members == [0]


def test_a_result_is_replayed_as_it_was_or_not_at_all():
    history = History()
    history.add(1, {"result": {"scores": (np.arange(3), 2)}})
    history.add(2, {"result": collections.namedtuple("Pair", "a b")(1, 2)})
    assert history.replay(1)["scores"][0].tolist() == [0, 1, 2]
    assert history.between(1, 2) and history.between(1, 3) is None


def test_the_process_group_is_blamed_only_if_nothing_else_is():
    broken = [Reason(Fault.CUT_LINK, (), {"process group": "closed"})]
    calls = dict.fromkeys(range(3), 5)
    whole = MembershipView(0, [0, 1, 2])
    shrunk = change(whole, {0: 5, 1: 5}, broken, absent=[2])
    assert [each.fault for each in shrunk.events + shrunk.retried] == [Fault.DEAD_WORKER]
    once = change(whole, calls, broken)
    twice = change(once, calls, broken)
    again = change(twice, calls, [Reason(None, (), {})])
    assert [view.is_relaying for view in (shrunk, once, twice, again)] == [False, False, True, False]


def test_a_link_to_a_lost_worker_needs_no_relay():
    cut = change(MembershipView(0, [0, 1, 2]), dict.fromkeys(range(3), 5), up={0: [2]})
    assert cut.is_relaying and not change(cut, {0: 6, 2: 6}, absent=[1]).is_relaying
