"""Errors about the hosts' service account, which is missing or which the controller may not use."""

import re

from slurm_tpu.core.values.cloud import Fault, FaultKind
from slurm_tpu.core.values.text import printable

# Messages quote the names of TPUs, and no name can hold one of these.
_NAMES_AN_ACCOUNT = re.compile(
    r"service[ _]account|'serviceAccount'|iam\.serviceAccount", re.IGNORECASE
)
_FIXES = (
    "create the account and give the controller roles/iam.serviceAccountUser on it, "
    "or set service_account.email to another account or to default"
)
# This leaves room for both fixes in a node's Reason.
_MAX_CAUSE = 170


def account_fault(text: str) -> Fault | None:
    """Returns the fault, with its fixes, if Google's text blames a service account.

    The codes for it vary, and some would be taken for a transient error and lead to a dearer tier.
    """
    if not _NAMES_AN_ACCOUNT.search(text):
        return None
    cause = printable(text.removesuffix("."), _MAX_CAUSE)
    return Fault(FaultKind.PERMISSION, f"{cause}; {_FIXES}")
