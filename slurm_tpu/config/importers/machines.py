"""The toolkit's ordinary nodesets whose machine type has TPUs, which run on Compute Engine."""

from typing import Any

from slurm_tpu.config import accelerators
from slurm_tpu.config.importers.cluster import ANY_ADDRESS, MachineNodeset, Settings, pruned, shaped

# Every input of the toolkit's module, as a deployment variable feeds the one of its name.
MODULE_INPUTS = (
    *("project_id", "region", "zone", "zones", "zone_target_shape", "machine_type"),
    *("accelerator_topology", "node_count_static", "node_count_dynamic_max", "node_conf"),
    *("preemptible", "enable_spot_vm", "spot_instance_config", "dws_flex", "reservation_name"),
    *("future_reservation", "instance_image", "instance_image_custom", "instance_template"),
    *("instance_properties", "disk_type", "disk_size_gb", "disk_auto_delete", "disk_labels"),
    *("disk_resource_manager_tags", "disk_encryption_key", "disk_encryption_key_service_account"),
    *("additional_disks", "labels", "tags", "metadata", "resource_manager_tags", "startup_script"),
    *("service_account", "service_account_email", "service_account_scopes", "enable_oslogin"),
    *("subnetwork_self_link", "enable_public_ips", "disable_public_ips", "access_config"),
    *("additional_networks", "bandwidth_tier", "can_ip_forward", "network_storage"),
    *("enable_placement", "placement_max_distance", "on_host_maintenance", "maintenance_interval"),
    *("enable_maintenance_reservation", "enable_opportunistic_maintenance", "guest_accelerator"),
    *("enable_confidential_vm", "confidential_instance_type", "enable_shielded_vm", "enable_smt"),
    *("shielded_instance_config", "advanced_machine_features", "min_cpu_platform"),
    *("allow_automatic_updates", "machine_configs"),
)
# The controller's spellings, and the module's.
_OTHER_SPELLINGS = {"spot": "enable_spot_vm", "zone_policy_allow": "zones"}
# These mean in our config what they mean in the toolkit's.
_SHARED_KEYS = (
    *("project_id", "node_count_static", "node_count_dynamic_max", "node_conf", "labels"),
    *("network_self_link", "subnetwork", "subnetwork_self_link", "network_storage"),
    *("enable_public_ip", "enable_public_ips", "disable_public_ips"),
    *("service_account", "service_account_email", "service_account_scopes"),
)
_IMPLIED_BY_ZONES = ("region", "zone_policy_deny")
_CONVERTED = set(MachineNodeset.__struct_fields__) - {"shared", "others"}
_ONLY_NOTED = {"instance_image", "source_image", "source_image_family", "source_image_project"}
# The settings whose values our config depends on.
CARRIED = {"name", *_SHARED_KEYS, *_OTHER_SPELLINGS, *_CONVERTED} - _ONLY_NOTED


def is_tpu_machine(machine_type: object) -> bool:
    return accelerators.from_machine_type(str(machine_type)) is not None


def read_machine_nodeset(settings: Settings, source: str) -> MachineNodeset:
    """The nodeset with each of its settings sorted: to convert, to keep as it is, or neither."""
    written = {_OTHER_SPELLINGS.get(key, key): value for key, value in settings.items()}
    known = {*_CONVERTED, *_SHARED_KEYS, *_IMPLIED_BY_ZONES}
    sorted_out = {
        "shared": {key: written[key] for key in _SHARED_KEYS if key in written},
        "others": [key for key in written if key not in known],
    }
    return shaped(written | sorted_out, MachineNodeset, source)


def tidied(settings: Settings) -> Settings:
    """Returns the settings without those that are unset."""
    kept: Settings = pruned(_with_blanks_filled(settings))
    return kept


def _with_blanks_filled(value: Any) -> Any:
    """The document with a value in each setting that asks for something even when it is blank.

    `dws_flex = {}` turns flex-start on, and an `access_config` of nulls gives a public IP. Anywhere
    else blank means unset, and is pruned.
    """
    if isinstance(value, list):
        return [_with_blanks_filled(item) for item in value]
    if not isinstance(value, dict):
        return value
    filled = {key: _with_blanks_filled(item) for key, item in value.items()}
    if isinstance(flex := filled.get("dws_flex"), dict):
        flex["enabled"] = flex.get("enabled") or "true"
    if isinstance(addresses := filled.get("access_config"), list):
        for address in (each for each in addresses if isinstance(each, dict)):
            address["nat_ip"] = address.get("nat_ip") or ANY_ADDRESS
    return filled
