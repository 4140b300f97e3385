"""What the driver sees of the Cloud TPU API's nodes and queued resources: one slice."""

import pytest
from msgspec import structs

from slurm_tpu.cloud.tpu.backend import TpuBackend
from slurm_tpu.config.model import Tier
from slurm_tpu.core.model.cloud import ENTRY_LABEL, EVERY_ZONE, Deletion, FaultKind, TpuState
from tests.support.direct_backend import DirectBackend, FakeClock
from tests.support.orders import PROJECT, ZONE, order, ref

QUEUED = {"queued": True, "max_wait": 600}


class Cloud(TpuBackend):
    def __init__(self):
        self.clock = FakeClock()
        api = DirectBackend(self.clock)
        super().__init__(api)
        self.control = api.control
        self.control.set_latency(create=10, delete=10, queue=10, refuse=1)

    def after(self, seconds):
        """The one slice, which a listing and a read by name must agree on."""
        self.clock.advance(seconds)
        listed = self.list_slices(PROJECT, EVERY_ZONE).items
        assert listed == tuple(filter(None, [self.get_slice(ref())]))
        return listed[0] if listed else None


@pytest.fixture
def cloud():
    return Cloud()


def test_a_queued_slice_is_one_value_from_its_request_to_its_end(cloud):
    cloud.create(order(kind=Tier.SPOT, **QUEUED))
    pending, provisioning, ready = (cloud.after(seconds) for seconds in (1, 10, 20))
    assert (pending.state, pending.deletion) == (TpuState.PENDING, Deletion.POSSIBLE)
    assert provisioning.deletion is Deletion.NOT_YET
    assert (ready.state, len(ready.addresses), ready.queued) == (TpuState.READY, 4, True)

    cloud.control.preempt(ref().name)
    remains = cloud.after(60)
    assert (remains.has_hosts, remains.dead) == (False, True)
    cloud.delete(remains)
    assert cloud.after(60) is None


@pytest.mark.parametrize("entry", [{}, QUEUED])
def test_one_delete_leaves_nothing(cloud, entry):
    cloud.create(order(**entry))
    cloud.delete(cloud.after(60))
    assert cloud.after(1).deletion is Deletion.UNDER_WAY
    assert (cloud.after(60), cloud.control.tpus(), cloud.control.queued()) == (None, [], [])


def test_a_request_that_expires_says_why(cloud):
    cloud.control.set_capacity(ZONE, 0)
    cloud.create(structs.replace(order(**QUEUED), expires_in=100))
    expired = cloud.after(200)
    assert (expired.dead, expired.fault.kind) == (True, FaultKind.STOCKOUT)


@pytest.mark.parametrize(
    ("chips", "kind", "entry", "can_stop"),
    [
        (4, Tier.ON_DEMAND, {}, True),
        (16, Tier.ON_DEMAND, {}, False),
        (4, Tier.SPOT, {}, False),
        (4, Tier.ON_DEMAND, QUEUED, False),
    ],
)
def test_which_slices_can_be_stopped(cloud, chips, kind, entry, can_stop):
    wanted = order(chips=chips, kind=kind, **entry)
    cloud.create(structs.replace(wanted, labels={ENTRY_LABEL: kind.value}))
    assert cloud.after(60).can_stop is can_stop
