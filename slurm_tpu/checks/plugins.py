"""Checks the site's plugins that size a job or start its tasks."""

from collections.abc import Iterator

from slurm_tpu.checks.finding import Finding, error_at, warning_at
from slurm_tpu.slurm.render.target import Target


def plugin_hazards(target: Target) -> Iterator[Finding]:
    yield from _sized_after_the_guard(target)
    yield from _images_not_started(target)


def _sized_after_the_guard(target: Target) -> Iterator[Finding]:
    """Reports Slurm's job_submit/tpu if it would set a node count that the guard never sees."""
    line, names = target.site.line("JobSubmitPlugins"), target.site.plugins("JobSubmitPlugins")
    if line and "lua" in names and "tpu" in names[names.index("lua") :]:
        message = (
            "the tpu plugin sizes a --layout job after the guard has checked it, so the job could "
            "split a slice or overrun a pool"
        )
        yield error_at(line, message, "put tpu before lua in JobSubmitPlugins")


def _images_not_started(target: Target) -> Iterator[Finding]:
    line, runtime = target.site.line("DefRuntimePlugin"), target.site.plugins("DefRuntimePlugin")
    if line and runtime not in ([], ["oci"]) and any(each.job_images for each in target.nodesets):
        message = "only runtime/oci starts job_images, so a job or step with any other is refused"
        fix = "remove DefRuntimePlugin, or give those jobs and their steps --runtime=oci"
        yield warning_at(line, message, fix)
