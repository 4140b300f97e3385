"""An ordinary toolkit nodeset of TPU machines in our keys, with notes on what differs."""

from slurm_tpu.config import accelerators, keys
from slurm_tpu.config.importers.cluster import (
    ANY_ADDRESS,
    ImportedCluster,
    MachineNodeset,
    Settings,
    is_true,
)
from slurm_tpu.config.model import Accelerator, Api, Tier, Timeouts
from slurm_tpu.config.problems import Invalid

_WEEK = "604800"  # the toolkit's default for dws_flex.max_run_duration
_SPOT_OR_NOT = "spot or on_demand, as in its template"  # the loader refuses it until one is chosen


class MachineTranslator:
    """Converts one nodeset. Its notes are complete once `settings` and `timeouts` have run."""

    def __init__(self, nodeset: MachineNodeset, cluster: ImportedCluster) -> None:
        self._nodeset = nodeset
        self._cluster = cluster
        self.not_carried = list(nodeset.others)
        self.changed: list[str] = []

    def settings(self) -> Settings:
        nodeset = self._nodeset
        zones = list(dict.fromkeys(filter(None, (nodeset.zone, *nodeset.zones))))
        self._note_software()
        return {
            **nodeset.shared,
            **self._type(),
            **self._public_ip(),
            "nodeset_name": nodeset.nodeset_name,
            "api": Api.COMPUTE.value,
            "zone": "".join(zones[:1]),
            "capacity": self._capacity(zones),
            "docker_image": self._cluster.docker_image,
            "boot_disk_gb": nodeset.disk_size_gb,
            "metadata": nodeset.metadata | self._os_login(),
            # The toolkit's firewall rules look for the cluster's tag.
            "tags": list(dict.fromkeys([self._cluster.name, *nodeset.tags])),
        }

    def timeouts(self, written: dict[str, str]) -> dict[str, str]:
        """The partition's timeouts, less those too short for a slice that pulls an image."""
        timeouts = dict(written)
        if self._is_flex():  # the toolkit then waits as long as Slurm can
            timeouts["resume_timeout"] = str(keys.MAX_SLURM_TIMEOUT)
        for key in ("resume_timeout", "suspend_timeout"):
            text, ours = timeouts.get(key, ""), getattr(Timeouts(), key)
            if text.isascii() and text.isdigit() and float(text) < ours:
                del timeouts[key]
                self.changed.append(f"timeouts.{key} is our default of {ours}, no longer {text}")
        return timeouts

    def _type(self) -> Settings:
        machine, written = self._nodeset.machine_type, self._nodeset.accelerator_topology
        try:
            found = accelerators.from_machine_type(
                machine, written and keys.TOPOLOGY.parse(written)
            )
        except Invalid as error:
            self.not_carried.append(f"accelerator_topology, as {error.cause}: set node_type")
            return {}
        if found is None:
            return {}
        self._note_hosts(found)
        return _type_keys(found)

    def _note_hosts(self, accelerator: Accelerator) -> None:
        name, hosts = self._nodeset.nodeset_name, accelerator.hosts
        if not self._nodeset.accelerator_topology:
            self.changed.append(
                f"it has no accelerator_topology, so each host is a {accelerator.name} of its "
                "own. For larger slices set node_type: a nodeset has one shape"
            )
        elif hosts > 1:
            self.changed.append(
                f"-N still counts hosts, but a job takes one whole slice: -N{hosts}, or no -N. For "
                f"several, give each its own component: srun -p {name} COMMAND : -p {name} COMMAND"
            )

    def _capacity(self, zones: list[str]) -> list[Settings]:
        entries = [*self._reservation(), *self._flex_start(), *self._spot()]
        if not entries and self._tier_is_in_template():
            entries = [{"kind": _SPOT_OR_NOT}]
        if len(zones) < 2:
            return entries
        self.changed.append(f"its zones are now tried in order: {', '.join(zones)}")
        return [entry | {"zones": zones} for entry in entries or [{"kind": Tier.ON_DEMAND.value}]]

    def _tier_is_in_template(self) -> bool:
        return bool(self._nodeset.instance_template) and not self._nodeset.enable_spot_vm

    def _reservation(self) -> list[Settings]:
        """A future reservation gives an unnamed entry, which the loader refuses until it is named.

        With no entry at all, the nodeset would be billed on demand.
        """
        name, future = self._nodeset.reservation_name, self._nodeset.future_reservation
        if future:
            self.not_carried.append(
                f"future_reservation: under capacity, name the reservation that {future} creates, "
                "with calendar: true if it is in calendar mode"
            )
        return [{"kind": Tier.RESERVATION.value, "reservation": name}] if name or future else []

    def _is_flex(self) -> bool:
        return is_true(self._nodeset.dws_flex.get("enabled"))

    def _flex_start(self) -> list[Settings]:
        if not self._is_flex():
            return []
        flex = dict(self._nodeset.dws_flex)
        del flex["enabled"]
        duration = flex.pop("max_run_duration", _WEEK)
        self.not_carried += [f"dws_flex.{key}" for key in flex if flex[key].lower() != "false"]
        return [{"kind": Tier.FLEX_START.value, "max_run_duration": duration}]

    def _spot(self) -> list[Settings]:
        spot, preemptible = map(is_true, (self._nodeset.enable_spot_vm, self._nodeset.preemptible))
        if preemptible and not spot:
            self.changed.append("preemptible becomes spot: Compute Engine has no preemptible TPUs")
        return [{"kind": Tier.SPOT.value}] if spot or preemptible else []

    def _public_ip(self) -> Settings:
        addresses = self._nodeset.access_config
        if any(address != {"nat_ip": ANY_ADDRESS} for address in addresses):
            self.not_carried.append("the address and tier in access_config")
        return {"enable_public_ip": "true", "enable_public_ips": "true"} if addresses else {}

    def _os_login(self) -> dict[str, str]:
        written = self._nodeset.enable_oslogin
        return {"enable-oslogin": "TRUE" if is_true(written) else "FALSE"} if written else {}

    def _note_software(self) -> None:
        nodeset = self._nodeset
        if nodeset.instance_template:
            self.not_carried.append(
                "what only its instance template holds: spot, the image, the disk's size, "
                "labels, tags, metadata, the service account and public IPs"
            )
        if image := _image_path(nodeset):
            self.not_carried.append(
                f"its VM image, as hosts need no Slurm of their own; boot_image: {image} keeps it"
            )
        fill_in = "" if self._cluster.docker_image else ", which you must set, or pass --image"
        self.changed += [
            f"slurmd and jobs now run in a container, from docker_image{fill_in}. "
            "Build it from etc/Dockerfile, with the software that jobs found on the VM",
            "hosts boot Google's TPU image and install Docker, so they need NAT (egress: nat), "
            "a public IP, or a boot_image that has Docker",
        ]


def _type_keys(accelerator: Accelerator) -> Settings:
    """The fewest keys that give this slice. A type's name stands for its usual shape and hosts."""
    usual = accelerators.find(accelerator.name)
    if usual is None or usual.topology != accelerator.topology:
        shape = {"version": accelerator.generation, "topology": accelerator.topology}
        return {"accelerator_config": shape}
    hosts = "" if usual.hosts == accelerator.hosts else str(accelerator.hosts)
    return {"node_type": accelerator.name, "hosts_per_slice": hosts}


def _image_path(nodeset: MachineNodeset) -> str:
    """The VM image in the form that boot_image takes, or empty if none is written."""
    image = nodeset.instance_image
    name = image.get("name", nodeset.source_image)
    family = image.get("family", nodeset.source_image_family)
    # The controller's variable may hold a path that begins projects/PROJECT.
    owner = image.get("project", nodeset.source_image_project).removeprefix("projects/")
    folder = f"projects/{owner.partition('/')[0]}/global/images/" if owner else ""
    return folder + (name or f"family/{family}") if name or family else ""
