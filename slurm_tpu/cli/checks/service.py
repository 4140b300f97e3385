"""Are jobs being served? Stalled jobs, open breakers, and TPUs that nothing will release."""

from collections.abc import Iterator

from slurm_tpu import words
from slurm_tpu.cli.checks.findings import Finding, error, note, ok
from slurm_tpu.core.fleet.stalls import ADVICE
from slurm_tpu.reports.partial_snapshot import CACHE, SLURM, PartialSnapshot


def check_service(observed: PartialSnapshot) -> list[Finding]:
    """Report faults in serving jobs. A missing source is left to the other checks to report."""
    findings = list(_errors(observed))
    if not (findings or SLURM in observed.missing or CACHE in observed.missing):
        findings.append(ok("service", "no job is stalled, and no breaker is open"))
    return findings + [note(name, text) for name, text in observed.snapshot.policy.paused.items()]


def _errors(observed: PartialSnapshot) -> Iterator[Finding]:
    for stall in observed.stalls:
        yield error(stall.nodeset, stall.message, ADVICE)
    for nodeset in observed.snapshot.config.nodesets:
        if cause := observed.fleet.breakers.cause(nodeset):
            fix = f"fix the cause, then run `slurm-tpu reset {nodeset.name}`"
            yield error(nodeset.name, f"its breaker is open, so it gets no new TPU: {cause}", fix)
        for user in observed.fleet.breakers.refused_users(nodeset):
            cause = observed.fleet.breakers.cause_for_user(nodeset, user)
            yield error(nodeset.name, cause, "then release their jobs with `scontrol release`")
    for view in observed.unmanaged:
        assert view.cloud_slice
        yield error(view.name, words.unmanaged(view.cloud_slice))
