"""Which of the sandbox's reservations are in calendar mode."""

from slurm_tpu.config.load import parse_config
from slurm_tpu.sandbox import rehearsal
from tests.config.builders import text_of


def test_only_a_calendar_entries_reservation_is_stocked_as_one():
    capacity_list = [
        {"kind": "reservation", "reservation": "march", "calendar": True},
        {"kind": "reservation", "reservation": "projects/owner/reservations/march"},
        {"kind": "reservation"},
    ]
    config = parse_config(text_of(capacity=capacity_list))
    stocked = [key for key in rehearsal.reservations(config) if rehearsal.is_calendar(config, *key)]
    assert stocked == [("mine", "us-east5-b", "march")]
