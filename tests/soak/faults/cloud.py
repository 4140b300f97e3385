"""What Google does: preemptions, stockouts, quota, and slow and failing calls."""

from slurm_tpu.errors import Error
from tests.soak import config, workload
from tests.soak.faults.strike import NoTarget
from tests.support.direct_compute import ON_COMPUTE


def preemption(strike):
    _preempt(strike, strike.choose(lambda: strike.ready_tpus(config.slices(config.SPOT))))


def preemption_under_job(strike):
    def busy_spot_tpus():
        busy = {node for run in strike.jobs.running() for nodes in run.nodes for node in nodes}
        return strike.ready_tpus(busy.intersection(config.slices(config.SPOT)))

    _preempt(strike, strike.choose(busy_spot_tpus))


def component_cancel(strike):
    """Cancel a running job's second component, and perhaps preempt the slice that it left."""

    def spare_components():
        return [
            (run.name, run.nodes[1][0])
            for run in strike.jobs.running()
            if run.name.startswith(workload.LEADER_ONLY)
            and not strike.jobs.submissions[run.name].cancelled
        ]

    name, tpu = strike.choose(spare_components, wait=240)  # such jobs are rare
    strike.note(f"component 1 of {name}, on {tpu}")
    strike.jobs.cancel(name, component=1)
    strike.last(3, 6)
    if strike.rng.random() < 0.7:
        _preempt(strike, tpu)


def stockout(strike):
    zones = strike.rng.sample(config.ZONES, strike.rng.randint(1, 2))
    strike.note(f"no capacity in {', '.join(zones)}")
    for zone in zones:
        strike.cluster.cloud.set_capacity(zone, 0)
    strike.last()
    for zone in zones:
        strike.cluster.cloud.set_capacity(zone, None)
    strike.note(f"capacity is back in {', '.join(zones)}")


def late_stockout(strike):
    _inject(strike, "late_stockout", "CreateNode", times=2, zone=strike.rng.choice(config.ZONES))


def quota_for_one(strike):
    """A job of two slices cannot have both. If it is held for that, the admin then releases it."""
    strike.note("spot quota for one TPU")
    places = (*config.ZONES, config.REGION)
    for zone, chips in zip(places, (config.SPOT_CHIPS, 0, 0), strict=True):
        strike.cluster.cloud.set_quota(config.PROJECT, zone, chips, spot=True)
    strike.last(45, 120)
    for zone in places:
        strike.cluster.cloud.set_quota(config.PROJECT, zone, None, spot=True)
    strike.note("the quota is lifted")
    strike.jobs.refresh()
    strike.jobs.release_held()


def failing_calls(strike):
    fault = strike.rng.choice(["unavailable", "rate_limit", "internal", "lost_reply"])
    method = strike.rng.choice(["", "CreateNode", "DeleteNode", "ListNodes", "GetNode"])
    _inject(strike, fault, method, times=strike.rng.randint(1, 8))


def stuck_delete(strike):
    _inject(strike, "stuck", "DeleteNode", times=1)


def slow_calls(strike):
    seconds = strike.rng.choice([2, 5, 11])
    strike.note(f"each call takes {seconds} s")
    strike.cluster.cloud.set_call_delay(seconds)
    strike.last()
    strike.cluster.cloud.set_call_delay(0)
    strike.note("calls are quick again")


def _preempt(strike, tpu):
    strike.note(f"preempt {tpu}")
    try:
        strike.cluster.cloud.preempt(tpu)
    except Error as error:  # it was deleted after it was chosen
        raise NoTarget from error


def _inject(strike, fault, method, **options):
    strike.note(f"{fault} in {method or 'any call'}, {options}")
    for each in (method, *ON_COMPUTE.get(method, ())):
        strike.cluster.cloud.inject(fault, each, **options)
    strike.last()
    strike.cluster.cloud.clear_faults()
    strike.note("no call is slow, stuck or failing any more")
