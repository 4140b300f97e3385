"""What the commands say of jobs that share a host, and of money spent on a later entry."""

import csv
import io

import pytest

from tests.driver.test_failback import RESERVED
from tests.support.world import PROJECT, ZONE, nodeset


def test_each_job_has_its_own_line_chip_and_price(new_admin):
    admin = new_admin(nodeset("sweep", "v6e-8", 1, share_hosts=True))
    world = admin.world
    world.reconciles = True
    busy, idle = (world.slurm.submit("sweep", 9999, one_chip=True) for _ in range(2))
    world.chips.set("busy", busy.id)
    world.chips.set("idle", idle.id)
    world.advance(90)
    (row,) = admin.json("status")["slices"]
    assert [(each["chips"]["busy"], each["chips"]["idle"]) for each in row["sharing"]] == [
        (1, 0),
        (0, 1),
    ]
    lines = [line.split() for line in admin("status").out.splitlines() if "1 chip " in line]
    assert [line[3] for line in lines] == [str(busy.id), str(idle.id)]
    stories = [admin.json("explain", str(job.id))["story"] for job in (busy, idle)]
    assert sum(each["hourly_cost"] for each in stories) == pytest.approx(row["hourly_cost"])


def test_a_slice_that_works_beside_a_free_pool_shows_what_that_costs(new_admin):
    admin = new_admin(
        nodeset("one", "v6e-8", 1, capacity=[RESERVED, "on_demand"]),
        nodeset("pod", "v6e-16", 4, capacity=[RESERVED]),
        pools={"big": 16},
    )
    world = admin.world
    world.control.add_reservation(PROJECT, ZONE, "big", 16, [])
    world.reconciles = True
    blocker = world.start_job("pod")
    world.start_job("one")
    assert admin.json("usage")["total"]["avoidable_cost"] == 0
    world.slurm.cancel(blocker.id)
    world.advance(360)
    (row,) = admin.json("status", "one")["slices"]
    wasted = admin.json("usage")["total"]["avoidable_cost"]
    assert 250 < row["earlier_free_for"] <= 360
    assert wasted == pytest.approx(21.6 * row["earlier_free_for"] / 3600, abs=0.02)
    assert f"${wasted:.2f}" in admin("usage").out
    assert f"${wasted:.2f}" in admin("status").out
    (line,) = csv.DictReader(io.StringIO(admin("usage", "--csv").out))
    assert float(line["avoidable_cost"]) == wasted
