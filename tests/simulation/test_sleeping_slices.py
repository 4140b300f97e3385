from slurm_tpu.core import plan
from slurm_tpu.core.model.step import Step
from slurm_tpu.core.slice import machine
from tests.simulation import seeded


def test_the_planner_skips_only_slices_that_the_state_machine_would_leave_alone(mocker):
    has_nothing_to_do, unchanged = plan._has_nothing_to_do, []

    def checked(view, fleet):
        if skipped := has_nothing_to_do(view, fleet):
            step = machine.decide(view, fleet)
            unchanged.append(step == Step(view.record) and not plan._has_stale_entry(view))
        return skipped

    mocker.patch.object(plan, "_has_nothing_to_do", checked)
    assert not seeded.failures(range(12))
    assert unchanged
    assert all(unchanged)
