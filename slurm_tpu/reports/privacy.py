"""Takes out of a report what Slurm's PrivateData hides from its reader.

Any text about another user's slice may name a job, so such a row keeps only listed fields.
"""

from msgspec import structs

from slurm_tpu.core.model.events import HostLogs
from slurm_tpu.core.model.slices import SliceState
from slurm_tpu.reports.explanation import ExplainReport, SliceOutlook
from slurm_tpu.reports.queries import Viewer
from slurm_tpu.reports.status import PoolRow, StatusReport, StatusRow
from slurm_tpu.worker.questions import LOG_NAMES

_OF_THE_SLICE = (
    *("slice", "nodeset", "hosts", "state", "slurm", "cache", "cloud", "type", "zone", "tier"),
    *("age", "hourly_cost", "leaked_tpus", "api", "earlier_free_for"),
)


def status_for(report: StatusReport, viewer: Viewer) -> StatusReport:
    if not viewer.hides_past:
        return report
    return structs.replace(
        report,
        slices=[_row_for(row, viewer) for row in report.slices if _is_shown(row, viewer)],
        stalls=[] if _hides_queue(viewer) else report.stalls,
        pools=_pools_for(report.pools, viewer),
        idle_jobs=[each for each in report.idle_jobs if viewer.owns(each.user)],
        private=True,
    )


def explanation_for(report: ExplainReport, viewer: Viewer) -> ExplainReport:
    """Returns the report on one of the viewer's own jobs, less what it says of others."""
    if not viewer.hides_past:
        return report
    shown = (each for each in report.story.slices if _is_shown(each.status, viewer))
    story = structs.replace(report.story, slices=[_outlook_for(each, viewer) for each in shown])
    report = structs.replace(report, story=story, pools=_pools_for(report.pools, viewer))
    if not _hides_queue(viewer):
        return report
    own = {job.id for job in report.jobs}
    return structs.replace(
        report,
        stalls=[stall for stall in report.stalls if stall.job in own],
        ahead=[job for job in report.ahead if viewer.owns(job.user)],
    )


def logs_for(found: list[HostLogs], viewer: Viewer) -> list[HostLogs]:
    """Returns the viewer's own logs. All but libtpu's may name the jobs before and after."""
    names = ("libtpu",) if viewer.hides_past else LOG_NAMES

    def shown(logs: dict[str, str]) -> dict[str, str]:
        return {name: logs[name] for name in names if name in logs}

    return [
        structs.replace(each, hosts={host: shown(logs) for host, logs in each.hosts.items()})
        for each in found
        if viewer.owns(each.user)
    ]


def _hides_queue(viewer: Viewer) -> bool:
    return viewer.hides_jobs or viewer.hides_nodes


def _is_shown(row: StatusRow, viewer: Viewer) -> bool:
    return viewer.owns(row.user) or not viewer.hides_nodes


def _row_for(row: StatusRow, viewer: Viewer) -> StatusRow:
    if viewer.owns(row.user):
        return row
    if not viewer.hides_jobs:
        sharing = tuple(structs.replace(job, chips=None) for job in row.sharing)
        return structs.replace(row, chips=None, why_unknown="", sharing=sharing)
    fields = {name: getattr(row, name) for name in _OF_THE_SLICE}
    return StatusRow(**fields, job=None, user="", detail="", disagreements=())


def _outlook_for(outlook: SliceOutlook, viewer: Viewer) -> SliceOutlook:
    row = outlook.status
    is_plain = row.state in (SliceState.ASLEEP, SliceState.STOPPED) and not row.detail
    next_step = outlook.next if viewer.owns(row.user) or is_plain or not viewer.hides_jobs else ""
    return SliceOutlook(_row_for(row, viewer), next_step, outlook.alike)


def _pools_for(pools: list[PoolRow], viewer: Viewer) -> list[PoolRow]:
    """Returns the pools with only the viewer's own holdings. An idle slice names its last user."""
    return [
        structs.replace(
            pool,
            users=[each for each in pool.users if viewer.owns(each.user)],
            holders=[each for each in pool.holders if viewer.owns(each.user)],
            first_in_line=None if _hides_queue(viewer) else pool.first_in_line,
        )
        for pool in pools
        if not viewer.hides_nodes
    ]
