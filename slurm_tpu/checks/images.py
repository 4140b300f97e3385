"""Checks that hosts can pull each image, and that the Slurm in it suits the controller's."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from slurm_tpu.checks.finding import Finding, error, note, ok, warning
from slurm_tpu.cloud.backend import CloudError
from slurm_tpu.cloud.registry import PLATFORM, Image, LoginNeeded, Reference
from slurm_tpu.config.model import Api, Config, Nodeset
from slurm_tpu.core.model.cloud import FaultKind
from slurm_tpu.errors import UsageError
from slurm_tpu.slurm import version
from slurm_tpu.slurm.version import Version

VERSION_LABEL = "slurm-tpu.slurm-version"  # which our Dockerfile sets
_AT_ONCE = 8


@dataclass(frozen=True)
class Slurmctld:
    """What decides which Slurm the hosts may have."""

    version: Version
    has_blocks: bool = False


def check_images(
    config: Config, controller: Slurmctld | None, read: Callable[[str], Image]
) -> Iterator[Finding]:
    """Asks the registries about all images at once, and about each only once."""
    uses = [(nodeset, image) for nodeset in config.nodesets for image in _images(nodeset)]
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        names = dict.fromkeys(image for _, image in uses if not _is_on_the_host(image))
        answers = {image: pool.submit(read, image) for image in names}
        for nodeset, image in uses:
            if image in answers:
                yield from _judge(nodeset, image, answers[image], controller)
            else:
                yield note(nodeset.name, f"{image} was not looked up, as only its hosts can see it")


def _images(nodeset: Nodeset) -> list[str]:
    return list(dict.fromkeys((nodeset.docker_image, *(each.image for each in nodeset.services))))


def _is_on_the_host(image: str) -> bool:
    return Reference.parse(image).registry.partition(":")[0] == "localhost"


def _judge(
    nodeset: Nodeset, name: str, answer: Future[Image], controller: Slurmctld | None
) -> Iterator[Finding]:
    try:
        image = answer.result()
    except CloudError as failure:
        yield _unread(nodeset, name, failure)
        return
    if PLATFORM not in image.platforms:
        message = f"{name} is built for {', '.join(image.platforms)}, and hosts are {PLATFORM}"
        yield error(nodeset.name, message, f"build it with --platform {PLATFORM}")
        return
    yield ok(nodeset.name, f"its registry has {name}")
    if controller and name == nodeset.docker_image and VERSION_LABEL in image.labels:
        yield from _slurm_version(nodeset, image.labels[VERSION_LABEL], controller)


def _unread(nodeset: Nodeset, image: str, failure: CloudError) -> Finding:
    if failure.fault.kind is FaultKind.NOT_FOUND:
        return error(nodeset.name, f"there is no image {image}", "correct its name, or push it")
    # Only a boot image of the admin's own could hold a login for another registry.
    may_log_in = nodeset.boot_image and Api.COMPUTE in nodeset.apis
    if isinstance(failure, LoginNeeded) and not may_log_in:
        message = f"{image} does not exist or needs a login, and hosts log in only to Google's"
        return error(nodeset.name, message, "correct its name, or copy it to Artifact Registry")
    fix = "only the hosts need to reach it, which `check --live` tries"
    if failure.fault.kind is FaultKind.PERMISSION and Reference.parse(image).is_googles:
        fix = "check its project, and give the controller's account roles/artifactregistry.reader"
    return warning(nodeset.name, f"cannot tell whether {image} exists: {failure}", fix)


def _slurm_version(nodeset: Nodeset, label: str, controller: Slurmctld) -> Iterator[Finding]:
    fix = f"build an image with Slurm {version.spell(controller.version)}, and set docker_image"
    try:
        slurmd = version.parse_version(label)
    except UsageError as failure:
        yield error(nodeset.name, f"its image: {failure}", fix)
        return
    has = f"its image has Slurm {version.spell(slurmd)}"
    if obstacle := _obstacle(slurmd, nodeset, controller):
        yield error(nodeset.name, f"{has}, which is {obstacle}", fix)
    elif slurmd < controller.version:
        yield note(nodeset.name, f"{has}, which is older than slurmctld, but still works", fix)


def _obstacle(slurmd: Version, nodeset: Nodeset, controller: Slurmctld) -> str:
    if slurmd > controller.version:
        return "newer than slurmctld, so no host can join"
    if slurmd < version.oldest_slurmd(controller.version):
        return "too old for slurmctld, so no host can join"
    if controller.has_blocks and slurmd < version.TOPOLOGY_PER_PARTITION:
        return "too old for block topology, so no host can join"
    if nodeset.job_images and slurmd < version.JOB_IMAGES:
        return "too old for job_images, so jobs that name an image fail"
    return ""
