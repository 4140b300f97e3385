"""What the model's hosts do with their chips. The record of it is the agent's real one."""

from dataclasses import replace

from slurm_tpu.worker.chip_history import HostHistory
from slurm_tpu.worker.questions import LOG_NAMES, Answer, Sample

GIB = 1 << 30
DUTY = 0.8


def sample_of(state, chips):
    """`error` is idle with an error gauge set, and `silent` is busy on a host that won't answer."""
    if state in ("unopened", "unknown"):
        return Sample(**{state: chips})
    memory = {"hbm_used": 8 * GIB, "hbm_total": 32 * GIB}
    if state in ("busy", "silent"):
        return Sample(busy=chips, duty=DUTY * chips, **memory)
    return Sample(idle=chips, errors=["slice error: ICI"] if state == "error" else [], **memory)


class ChipsModel:
    def __init__(self, world):
        self._world = world
        self._hosts = {}  # by address: its node, its chips and its history
        self._sampled_at = {}
        self.states = {}  # by node, of all its chips while a job runs there; unopened if not given
        self.used_at = {}  # by node: when a chip was last busy or unknown, in truth

    def boot(self, node, host):
        self._hosts[host.address] = node, host.chips, HostHistory(self._world.clock())
        self._sampled_at[host.address] = self.used_at[node] = self._world.clock()

    def halt(self, host):
        self._hosts.pop(host.address, None)

    def set(self, state, *nodes):
        """A job's id in place of a node stands for that job's one chip."""
        self.sample()
        self.states |= dict.fromkeys(nodes, state)
        self.sample()

    def sample(self):
        for address in self._hosts:
            self._sample(address)

    def answer(self, address, question):
        node, *_ = self._hosts.get(address, [None])
        if not node or node in self._world.firewalled or self.states.get(node) == "silent":
            return "no answer; open the firewall"
        self._sample(address)
        node, _, history = self._hosts[address]
        offset, summaries = self._world.clock() - question.now, []
        for period in question.periods:
            summary = history.summary(period, offset)
            logs = {name: f"{name} of {node}\n\x1b[2J" for name in LOG_NAMES if period.log_bytes}
            summaries.append(replace(summary, logs=logs))
        return Answer(summaries)

    def _sample(self, address):
        """Takes the samples that were due since the last one, as the clock moves in leaps."""
        node, chips, history = self._hosts[address]
        jobs = self._world.slurm.nodes[node].jobs if node in self._world.slurm.nodes else ()
        state = self.states.get(node, "unopened") if jobs else "unopened"
        sharing = {j.id: sample_of(self.states.get(j.id, state), 1) for j in jobs if j.one_chip}
        sample, now = sharing or {0: sample_of(state, chips)}, self._world.clock()
        if jobs:  # with none, no test asks about that time
            while (at := self._sampled_at[address] + 5) < now:
                history.add(at, sample)
                self._sampled_at[address] = at
        history.add(now, sample)
        self._sampled_at[address] = now
        if state in ("busy", "silent", "unknown"):
            self.used_at[node] = now
