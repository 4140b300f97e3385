"""A Backend straight over the emulator's model: no gRPC, no threads and no real time.

It shares the real backend's request bodies, state tables, error sorting and report parsing, and
tests/cloud/test_backend.py holds the two to the same behaviour. Its reads are tried once.
"""

import functools

from slurm_tpu.cloud.backend import CloudError, parse_reports
from slurm_tpu.cloud.compute.api import ComputeApi
from slurm_tpu.cloud.tpu import orders
from slurm_tpu.cloud.tpu.backend import Queued, Tpu
from slurm_tpu.cloud.tpu.replies import QUEUE_STATES, TPU_STATES, FaultOrigin, sort_fault
from slurm_tpu.core.model.cloud import FaultKind, Listing, Operation, Ref
from slurm_tpu.sandbox.emulator.api import Api
from slurm_tpu.sandbox.emulator.controls import Controls
from slurm_tpu.sandbox.emulator.resources import Key
from slurm_tpu.sandbox.emulator.status import ApiError
from slurm_tpu.worker.protocol import REPORT_ATTRIBUTE
from tests.support.direct_compute import DirectTransport


class FakeClock:
    def __init__(self, now=1_800_000_000.0):
        self.now = now

    def __call__(self):
        return self.now

    def advance(self, seconds):
        self.now += seconds


def _sorted(method):
    @functools.wraps(method)
    def call(*args, **kwargs):
        try:
            return method(*args, **kwargs)
        except ApiError as error:
            raise CloudError(sort_fault(error.code, FaultOrigin.CALL, error.message)) from None

    return call


class DirectBackend:
    """`clock` is any function that gives seconds. `control` injects faults; `api` is the model."""

    def __init__(self, clock, hosts=None):
        self.api = Api(clock, hosts=hosts)
        self.control = Controls(self.api)
        self.compute = ComputeApi(DirectTransport(self.api))

    def list_tpus(self, project, zone):
        nodes, unreachable = _all_pages(self.api.list_nodes, project, zone)
        return Listing(tuple(map(_tpu, nodes)), unreachable)

    def list_queued(self, project, zone):
        queued, unreachable = _all_pages(self.api.list_queued, project, zone)
        return Listing(tuple(map(_queued, queued)), unreachable)

    def get_tpu(self, ref):
        node = _unless(FaultKind.NOT_FOUND, self.api.get_node, _key(ref))
        return node and _tpu(node)

    def get_queued(self, ref):
        queued = _unless(FaultKind.NOT_FOUND, self.api.get_queued, _key(ref))
        return queued and _queued(queued)

    @_sorted
    def get_operation(self, name):
        operation = self.api.get_operation(Key(*name.split("/")[1::2]))
        if operation.ended_at is None:
            return Operation(done=False)
        return Operation(done=True, fault=_fault(operation.error, FaultOrigin.OPERATION))

    @_sorted
    def create(self, order):
        if not order.entry.queued:
            return _name(self.api.create_node(_key(order.ref), orders.node_body(order)))
        body, version = orders.queued_body(order), orders.api_version(order)
        return _name(self.api.create_queued(_key(order.ref), body, version))

    @_sorted
    def start(self, ref):
        return _name(self.api.start_node(_key(ref)))

    @_sorted
    def stop(self, ref):
        return _name(self.api.stop_node(_key(ref)))

    @_sorted
    def delete(self, ref):
        return _name(self.api.delete_node(_key(ref)))

    @_sorted
    def withdraw(self, ref):
        return _name(self.api.delete_queued(_key(ref), force=True))

    @_sorted
    def relabel(self, ref, labels):
        return _name(self.api.update_node(_key(ref), {"labels": labels}, ["labels"]))

    def boot_reports(self, ref):
        path = REPORT_ATTRIBUTE
        entries = _unless(FaultKind.INVALID, self.api.guest_attributes, _key(ref), path, [])
        return parse_reports([entry.get(path, "") for entry in entries or ()])

    def accelerator_types(self, project, zone):
        shapes, _ = _all_pages(self.api.list_accelerator_types, project, zone)
        return tuple(shape.name for shape in shapes)

    def runtime_versions(self, project, zone):
        return tuple(_all_pages(self.api.list_runtime_versions, project, zone)[0])

    def close(self):
        pass


@_sorted
def _all_pages(list_page, project, zone):
    page = list_page(project, zone, 1000)
    items, unreachable = page.items, page.unreachable
    while page.next_token:
        page = list_page(project, zone, 1000, page.next_token)
        items += page.items
        unreachable += page.unreachable
    return items, tuple(dict.fromkeys(unreachable))


def _unless(kind, call, *args):
    try:
        return call(*args)
    except ApiError as error:
        fault = sort_fault(error.code, FaultOrigin.CALL, error.message)
        if fault.kind is kind:
            return None
        raise CloudError(fault) from None


def _key(ref):
    return Key(ref.project, ref.zone, ref.name)


def _name(operation):
    return operation.key.path("operations")


def _fault(error, place):
    return error and sort_fault(error.code, place, error.message)


def _tpu(node):
    return Tpu(
        ref=Ref(*node.key),
        state=TPU_STATES[node.state],
        accelerator_type=node.shape.name,
        labels=dict(node.spec.labels),
        addresses=tuple(vm.addresses[0] for vm in node.vms),
        created_at=node.created_at,
        queued=node.queue is not None,
    )


def _queued(queued):
    return Queued(
        ref=Ref(*queued.key),
        state=QUEUE_STATES[queued.state],
        accelerator_type=queued.shape.name,
        labels=dict(queued.spec.tpu.node_spec[0].node.labels),
        created_at=queued.created_at,
        fault=_fault(queued.error, FaultOrigin.QUEUE) if queued.state == "FAILED" else None,
    )
