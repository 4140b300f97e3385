import pytest

from slurm_tpu.cloud.tpu.replies import FaultOrigin, sort_fault
from slurm_tpu.core.model.cloud import FaultKind

CALL, OPERATION, QUEUE = FaultOrigin.CALL, FaultOrigin.OPERATION, FaultOrigin.QUEUE

CASES = {
    FaultKind.STOCKOUT: [
        (8, OPERATION, 'There is no more capacity in the zone "us-east5-b" [EID: 0x1]'),
        (8, CALL, "Insufficient capacity. Try again"),
        (8, OPERATION, "words we have never seen"),
        (4, QUEUE, ""),
        (0, QUEUE, ""),
        (9, QUEUE, "valid_until_time has passed"),
    ],
    FaultKind.QUOTA: [
        (8, CALL, "Quota limit 'TPUV6EPerProjectPerZoneForTPUAPI' has been exceeded. Limit: 0"),
        (8, OPERATION, "Quota 'TPUV5sPodPerProjectPerRegion' exhausted. Limit 32 in region R"),
        (3, OPERATION, "You have reached IN_USE_ADDRESSES limit"),
    ],
    FaultKind.RATE_LIMIT: [
        (8, CALL, "Quota exceeded for 'Maximum number of CreateNode requests per minute'"),
        (8, OPERATION, "Quota limit 'CreatesPerMinutePerProject' has been exceeded"),
        (7, CALL, "Rate Limit Exceeded"),
        (8, CALL, "words we have never seen"),
    ],
    FaultKind.RESERVATION: [
        (9, OPERATION, "Insufficient reserved capacity"),
        (8, QUEUE, "Insufficient reserved capacity"),
    ],
    FaultKind.INVALID: [
        (3, OPERATION, "A target reservation must be specified"),
        (5, OPERATION, "Reservation not found"),
        (5, QUEUE, "The subnetwork was not found"),
        (3, CALL, "Cloud TPU received a bad request. the accelerator v9 was not found in zone Z"),
        (3, CALL, '"StopNode" is not supported on pod nodes'),
    ],
    FaultKind.PERMISSION: [
        (7, CALL, "Permission 'tpu.nodes.list' denied on 'projects/p'"),
        (3, CALL, "User does not have permission to submit requests for accelerator type v4"),
        (16, CALL, "Request had invalid authentication credentials"),
        (14, CALL, "Getting metadata from plugin failed with error: ('invalid_grant: Bad')"),
    ],
    FaultKind.CONFLICT: [
        (6, CALL, "Resource 'nodes/lab-quota-0' already exists"),
        (6, CALL, "Resource 'nodes/lab-quota' already exists"),
        (10, CALL, "unable to queue the operation"),
        (3, OPERATION, "update is not supported while in state PREEMPTED"),
        (9, OPERATION, "DeleteQueuedResource is not supported when state is PROVISIONING"),
    ],
    FaultKind.NOT_FOUND: [
        (5, CALL, "Resource 'nodes/lab-reservation-0' was not found"),
        (5, OPERATION, "Resource 'nodes/lab-capacity-0' was not found"),
    ],
    FaultKind.TRANSIENT: [
        (13, OPERATION, "an internal error has occurred"),
        (13, QUEUE, "an internal error has occurred"),
        (4, CALL, "Deadline Exceeded"),
        (14, CALL, ""),
        (10, OPERATION, "aborted"),
        (99, CALL, "a code from the future"),
    ],
}


@pytest.mark.parametrize(
    ("kind", "error"), [(kind, error) for kind, errors in CASES.items() for error in errors]
)
def test_each_error_is_sorted_and_keeps_its_words(kind, error):
    fault = sort_fault(*error)
    assert fault.kind is kind
    assert fault.message
    assert error[2] in fault.message


def test_a_message_is_one_short_printable_line():
    message = sort_fault(13, CALL, "a\nb\x1b[31m" + "x" * 10**6).message
    assert message.isprintable()
    assert len(message) <= 600


def test_a_full_subnetwork_fails_over_under_any_code():
    text = "IP space of 'projects/p/regions/us-east5/subnetworks/s' is exhausted."
    assert sort_fault(9, FaultOrigin.OPERATION, text).kind is FaultKind.QUOTA
