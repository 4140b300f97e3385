"""Compute Engine's transport, straight onto the emulator's model: no sockets and no retries."""

import msgspec

from slurm_tpu.cloud.backend import CloudError
from slurm_tpu.cloud.compute import replies
from slurm_tpu.cloud.compute.api import API_VERSION, ComputeApi
from slurm_tpu.cloud.compute.backend import Clock, ComputeBackend
from slurm_tpu.sandbox.emulator.compute import service
from slurm_tpu.sandbox.emulator.resources import Key
from slurm_tpu.sandbox.emulator.runtime import HTTP_STATUS
from slurm_tpu.sandbox.emulator.service import reservation_json
from slurm_tpu.sandbox.emulator.status import ApiError

# Where a fault that is injected into a call of the TPU API strikes on Compute Engine.
ON_COMPUTE = {
    "CreateNode": ("CreateInstance", "CreateGroup"),
    "ListNodes": ("ListInstances", "ListGroups"),
    "DeleteNode": ("DeleteInstance", "DeleteGroup"),
    "StartNode": ("CreateTemplate",),
    "StopNode": ("DeleteTemplate", "DeletePolicy"),
    "CreateQueuedResource": ("CreatePolicy",),
    "ListQueuedResources": ("ListGroups",),
    "GetNode": ("GetInstance", "GetGroup"),
    "GetOperation": ("GetComputeOperation",),
}


class DirectTransport:
    """`check` is given each call, with its status and its reply."""

    def __init__(self, api, check=lambda *_: None):
        self._api, self._check = api, check

    def send(self, call):
        if "/reservations/" in call.path:
            return self._reservation(call)
        request = service.Request(call.method, call.path, call.query, call.body or {}, API_VERSION)
        status, reply = service.answer(self._api, request)
        self._check(call, status, reply)
        if status != 200:
            raise CloudError(replies.refusal_fault(status, msgspec.json.encode(reply)))
        return msgspec.json.encode(reply)

    def close(self):
        pass

    def _reservation(self, call):
        """The emulator keeps reservations with the TPU API's model."""
        try:
            reply = reservation_json(self._api.get_reservation(Key(*call.path.split("/")[1::2])))
        except ApiError as error:
            body = msgspec.json.encode({"error": {"message": error.message}})
            raise CloudError(replies.refusal_fault(HTTP_STATUS[error.code], body)) from None
        return msgspec.json.encode(reply)


def direct_compute(transport, clock):
    """The real backend, on a FakeClock."""
    return ComputeBackend(ComputeApi(transport), Clock(clock, clock.advance))
