"""The benchmark behind scripts/bench. docs/performance.md gives each row's method.

rows/       what is measured and what it is held to, one module a group of rows
rig         a real slurmctld with slurm-tpu installed, and the emulator
clocks      when things happened, by slurmctld's log and the emulator's
footprint   what our processes used, by the kernel's account
steps       what several rows do: wake, wait, boot
usual_way   the baseline
schedule    what runs alone, and what side by side
"""
