"""Are jobs being served? Stalled jobs, open breakers, and TPUs that nothing will release."""

from collections.abc import Iterator

from slurm_tpu.cli.checks.findings import Finding, error, ok
from slurm_tpu.core.stalls import ADVICE
from slurm_tpu.reports import words
from slurm_tpu.reports.sight import CACHE, SLURM, Sight


def check_service(sight: Sight) -> list[Finding]:
    """A source that is missing is left to the other checks to report."""
    findings = list(_errors(sight))
    if findings or SLURM in sight.missing or CACHE in sight.missing:
        return findings
    return [ok("service", "no job is stalled, and no breaker is open")]


def _errors(sight: Sight) -> Iterator[Finding]:
    for stall in sight.stalls:
        yield error(stall.nodeset, stall.message, ADVICE)
    for nodeset in sight.snapshot.config.nodesets:
        if cause := sight.fleet.breaker_cause(nodeset):
            fix = f"mend the cause, then run `slurm-tpu reset {nodeset.name}`"
            yield error(nodeset.name, f"its breaker is open, so it gets no new TPU: {cause}", fix)
    for view in sight.unmanaged:
        assert view.holding
        yield error(view.name, words.unmanaged(view.holding))
