"""What goes wrong. A fault takes a `Strike`, runs on a thread of its own and undoes itself."""

from tests.soak.faults import admin, cloud, edits, processes

# How often each comes in one round.
MOVES = {
    cloud.preemption_under_job: 5,
    cloud.preemption: 2,
    cloud.component_cancel: 2,
    cloud.stockout: 2,
    cloud.late_stockout: 1,
    cloud.quota_for_one: 1,
    cloud.failing_calls: 2,
    cloud.stuck_delete: 1,
    cloud.slow_calls: 1,
    processes.program_kill: 3,
    processes.reconciler_kill: 1,
    processes.slurmctld_restart: 2,
    admin.reboot: 1,
    admin.reboot_asap: 1,
    admin.reboot_resume: 1,
    admin.reboot_down: 1,
    admin.drain: 2,
    admin.pause: 1,
    admin.reservation: 2,
    admin.long_queue: 1,
    edits.label_edit: 1,
    edits.image_edit: 1,
    edits.missing_image: 1,
    edits.syntax_error: 1,
    edits.tpu_false: 1,
    edits.mistyped_cluster_name: 1,
    edits.unrendered_count: 1,
}
