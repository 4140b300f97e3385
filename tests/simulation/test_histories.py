from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from tests.simulation import mutations, seeded
from tests.simulation.history import FIRST_CONFIGS, MOVES


class Cluster(RuleBasedStateMachine):
    """The rules are checked at each side effect, and coming to rest at the end."""

    def __init__(self):
        super().__init__()
        self._stack = ExitStack()
        self._sound = False

    @initialize(
        keeps_reasons=st.booleans(),
        keeps_drains=st.booleans(),
        config=st.sampled_from(FIRST_CONFIGS),
        early_hosts=st.booleans(),
        family=st.sampled_from(seeded.FAMILIES),
        users_stay=st.booleans(),
    )
    def begin(self, users_stay, **choices):
        self.history = self._stack.enter_context(seeded.new_history(**choices))
        self._users_stay = users_stay
        self._sound = True

    def make(self, move, arguments):
        self._sound = False
        getattr(self.history, move)(**arguments)
        self._sound = True

    def teardown(self):
        with self._stack:
            if self._sound:
                self.history.settle(self._users_stay)


def _as_rule(move, choices):
    def make(self, **arguments):
        self.make(move, arguments)

    make.__name__ = move
    return rule(**{name: st.sampled_from(values) for name, values in choices.items()})(make)


for _move, (_, _choices) in MOVES.items():
    setattr(Cluster, _move, _as_rule(_move, _choices))

TestAnyHistory = Cluster.TestCase
TestAnyHistory.settings = settings(
    max_examples=50,
    stateful_step_count=30,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def test_the_first_seeded_histories_keep_every_rule():
    assert seeded.failures(range(100)) == {}


@pytest.mark.long
def test_further_histories_of_the_rarer_families_keep_every_rule():
    seeds = (seed for seed in range(100, 800) if 0 < seed % seeded.CYCLE < len(seeded.FAMILIES))
    assert seeded.failures(seeds) == {}


def test_a_job_that_inherits_a_wake_with_no_stage_yet_gets_no_empty_comment():
    with seeded.new_history(False, "spot only", False, "tpu") as history:
        history.submit("pod", 500, wait=False)
        history.fail_api(("unavailable", "ListNodes"), 10)
        history.pass_time(11)
        history.submit("pod", 1, wait=False)
        history.make_a_pass(watching=False)
        history.make_a_pass(watching=False)
        history.rename_controller(pass_first=False)
        history.spoil_cache("delete")
        history.edit_config("bigger slices", render=False)
        history.rename_controller(pass_first=True)
        history.settle(users_stay=False)
        assert "slurm-tpu:" not in [job.comment for job in history.slurm.all_jobs.values()]


# Where to start looking, from `scripts/simulate --mutations`. A stale seed only costs time.
LATE_FAILURES = {
    "release orphans": 288,
    "regroup a job whose slices are in two zones": 283,
    "hold a job back until its slices share a zone": 257,
    "set no host down that another job is tied to": 752,
}


@pytest.mark.long
@pytest.mark.parametrize("name", mutations.MUTATIONS)
def test_a_history_fails_once_a_safety_rule_is_removed(name):
    seed, _ = mutations.first_failure(name, start=LATE_FAILURES.get(name, 0))
    assert seed is not None
    assert seeded.failures([seed]) == {}


def test_a_queued_request_that_only_a_listing_has_shown_gets_no_twin():
    """The cache has lost it, and the config no longer has a queued entry."""
    with seeded.new_history(False, "queued", False, "mixed") as history:
        history.submit("pod", 500, wait=False)
        history.run_out_of_spot()
        history.edit_config("new image", render=True)
        history.pass_time(1)
        history.make_a_pass(watching=False)
        history.slow_calls(3, late_creates=1)
        history.fail_api(("empty", "ListNodes"), 3)
        history.fail_slurm("read", 1)
        history.spoil_cache("cut short")
        for seconds in (11, 1, 1):
            history.pass_time(seconds)
            assert len(history.watch.holdings()["lab-pod-0"]) <= 1


def test_a_tpu_whose_create_the_cache_has_lost_still_moves_with_its_job():
    """Its sibling breaks while it is made, and is left with the other zone alone."""
    with seeded.new_history(False, "spot only", True, "compute") as history:
        history.submit_multislice(batch=True, wait=False)
        history.slow_calls(0, late_creates=1)
        history.pass_time(3)
        history.strike_tpu("fail_link", "lab-pod-0")
        history.spoil_cache("delete")
        history.submit_multislice(batch=True, wait=False)
        history.pass_time(65)
        history.strike_tpu("vanish", "lab-pod-0")
        history.settle(users_stay=True)
        assert {job.state for job in history.slurm.all_jobs.values()} == {"COMPLETED"}


def test_a_slice_binds_its_job_to_a_zone_that_was_silent_when_the_cache_was_lost():
    with seeded.new_history(True, "usual", True, "tpu") as history:
        history.submit_multislice(batch=True, wait=False)
        history.pass_time(3)
        history.strike_tpu("preempt", "lab-pod-0")
        history.trouble_zone("us-east5-a", "unreachable")
        history.pass_time(1)
        history.spoil_cache("cut short")
        history.pass_time(1)
        history.settle(users_stay=True)
        assert {job.state for job in history.slurm.all_jobs.values()} == {"COMPLETED"}


def test_two_jobs_that_fall_back_on_a_pool_do_not_wait_for_each_other():
    with seeded.new_history(True, "spot only", True, "pool first") as history:
        history.fail_api(("internal_created", "CreateNode"), 10)
        history.run_out_of_spot()
        history.make_a_pass(watching=False)
        history.crowd_the_pool(then=2)
        history.submit("pod", 500, wait=True)
        history.crowd_the_pool(then=1)
        history.make_a_pass(watching=True)
        history.break_host("lab-pod-1", "down")
        history.break_site_hook("Prolog")
        for pods in (1, 2, 2, 1):
            history.crowd_the_pool(then=pods)
        history.settle(users_stay=True)
        assert {job.state for job in history.slurm.all_jobs.values()} <= {"COMPLETED", "CANCELLED"}
