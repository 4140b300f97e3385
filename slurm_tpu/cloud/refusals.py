"""Recognises the refusals that only an admin can end, on either API, and adds the next step.

They come with various codes. Some of those would count as transient or as a lack of capacity, and
so would move the slice on to a dearer tier. Google's messages quote the names of TPUs, so each
pattern here is one that no name can match.
"""

import re

from slurm_tpu.core.model.cloud import Fault, FaultKind
from slurm_tpu.words import printable

# Google's text is cut to this length, to leave room for the next step in a node's Reason.
_MAX_CAUSE = 170

_CONSTRAINT = re.compile(r"\b(?:constraints|customConstraints)/(\w+(?:\.\w+)+)")
_OTHER_SUBNETWORK = "set subnetwork to one that the policy allows"
# By the last part of a constraint's name, which Google's managed constraints share.
_CONSTRAINT_FIXES = {
    "requireShieldedVm": "set secure_boot: true, with a boot image that supports it",
    "restrictNonCmekServices": "set boot_disk_key to a Cloud KMS key",
    "restrictCmekCryptoKeyProjects": "set boot_disk_key to a key in a project that is allowed",
    "vmExternalIpAccess": "remove enable_public_ip, and give the subnetwork a route out",
    "requireOsLogin": "set metadata.enable-oslogin to TRUE",
    "trustedImageProjects": "set boot_image to an image in a trusted project",
    "resourceLocations": "use only the zones that the policy allows",
    "restrictSharedVpcHostProjects": _OTHER_SUBNETWORK,
    "restrictSharedVpcSubnetworks": _OTHER_SUBNETWORK,
}
_PERMISSION_FIXES = {
    re.compile(r"Cloud KMS|\bcloudkms\.crypto|/cryptoKeys/"): (
        "check that boot_disk_key exists and is enabled, and give Compute Engine's service agent "
        "roles/cloudkms.cryptoKeyEncrypterDecrypter on it"
    ),
    re.compile(r"service[ _]account|'serviceAccount'|iam\.serviceAccount", re.IGNORECASE): (
        "create the account and give the controller roles/iam.serviceAccountUser on it, "
        "or set service_account.email to another account or to default"
    ),
}


def setup_fault(text: str) -> Fault | None:
    """Returns the fault if the text blames an organisation policy, a disk's key or an account."""
    cause = printable(text.removesuffix("."), _MAX_CAUSE)
    if constraints := _CONSTRAINT.findall(text):
        fixes = dict.fromkeys(map(_constraint_fix, constraints))
        return Fault(FaultKind.INVALID, "; ".join((cause, *fixes)))
    fix = next((fix for pattern, fix in _PERMISSION_FIXES.items() if pattern.search(text)), None)
    return Fault(FaultKind.PERMISSION, f"{cause}; {fix}") if fix else None


def _constraint_fix(constraint: str) -> str:
    exemption = f"have the project exempted from the organisation policy {constraint}"
    return _CONSTRAINT_FIXES.get(constraint.rpartition(".")[2], exemption)
