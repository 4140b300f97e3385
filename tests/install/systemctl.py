"""A stand-in for systemctl, which runs real services inside a cluster's namespace.

It reads a unit's User, Environment and ExecStart at `daemon-reload`, and knows the verbs that
slurm-tpu uses. Every start is appended to /run/systemd/starts.
"""

import json
import os
import pwd
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

RUN, UNITS = Path("/run/systemd"), Path("/etc/systemd/system")
STATE = RUN / "units.json"


def daemon_reload(units):
    for name in [name for name in units if not (UNITS / name).exists()]:
        del units[name]
    for path in UNITS.glob("slurm*.service"):
        parts = [path, *UNITS.glob(f"{path.name}.d/*.conf")]
        lines = [line for part in parts for line in part.read_text().splitlines()]
        pairs = [line.split("=", 1) for line in lines if "=" in line and line[0] != "#"]
        variables = [shlex.split(value)[0] for key, value in pairs if key == "Environment"]
        units.setdefault(path.name, {}).update(
            user=dict(pairs).get("User", "root"),
            command=dict(pairs)["ExecStart"],
            env=dict(each.split("=", 1) for each in variables),
        )


def is_alive(unit):
    try:
        return ") Z " not in Path(f"/proc/{unit.get('pid')}/stat").read_text()
    except OSError:
        return False


def stop(unit):
    if is_alive(unit):
        os.kill(unit["pid"], signal.SIGTERM)
    while is_alive(unit):
        time.sleep(0.02)
    unit["pid"] = None


def start(name, unit):
    account = pwd.getpwnam(unit["user"])
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, signal.SIG_DFL)
    unit["started"] = time.monotonic_ns() // 1000
    with open(f"/var/log/{name.removesuffix('.service')}.log", "ab") as log:
        unit["pid"] = subprocess.Popen(
            shlex.split(unit["command"]),
            env={"PATH": os.defpath, **unit["env"]},
            user=account.pw_uid,
            group=account.pw_gid,
            extra_groups=[],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ).pid
    with (RUN / "starts").open("a") as starts:
        print(name, file=starts)


def show(unit):
    dead = "failed" if unit.get("pid") else "inactive"
    print(f"ActiveState={'active' if is_alive(unit) else dead}")
    print(f"UnitFileState={'enabled' if unit.get('enabled') else 'disabled'}")
    print(f"ExecMainStartTimestampMonotonic={unit.get('started', 0)}")
    print(f"ExecStart={{ argv[]={unit.get('command', '')} }}")


def main(verb, *words):
    units = json.loads(STATE.read_text()) if STATE.exists() else {}
    names = [word for word in words if not word.startswith("--")]
    if verb == "show":
        return show(units.get(names[0], {}))
    if verb == "daemon-reload":
        daemon_reload(units)
    for name in names:
        if name not in units:
            return f"Unit {name} not found."
        if verb in ("enable", "disable"):
            units[name]["enabled"] = verb == "enable"
        if verb in ("stop", "restart", "reset-failed") or "--now" in words:
            stop(units[name])
        if verb == "restart":
            start(name, units[name])
    STATE.with_suffix(".new").write_text(json.dumps(units))
    STATE.with_suffix(".new").replace(STATE)
    return None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
