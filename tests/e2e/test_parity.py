"""A job sees the same on a TPU node as on the site's own node, however it was submitted."""

from itertools import product

import pytest

from slurm_tpu.sandbox.images import WORKER_IMAGE
from tests.e2e import parity
from tests.e2e.parity import EVA, IMAGE, PROBE, SITES, differences, environment
from tests.support import scenes

long = pytest.mark.long

# In a script, $at is where to run, $probe is the command that looks round, and $out takes files.
ODD = r"""odd=$'a\nJobId=1 "b" \'c\' $(d) %j \\ \xff\xfe\n| NodeList=cpu0 \t'; """
BATCH = "sbatch -Q $at -o $out/output"
FORGET = "unset ${!SLURM_@}"
LOGIN = "export MINE=submitted UNWANTED=1; "
SUBMISSIONS = {
    # This comes first, so that no host has met the user yet.
    "export_none": LOGIN + BATCH + " --export=NONE --wrap \"bash -c 'greet me'; exec $probe\"",
    "odd_text": ODD
    + """mkdir -p -- "$odd"; cd -- "$odd"; umask 027; ulimit -Ss 4000; f() { echo "$1"; }
        export -f f; export ODD="$odd" status=1 kit=2 LONG=$(printf %0100000d 0)
        printf '#!/bin/bash\\nf called; echo in | srun "$@"' |
        env a.b=c PS4=+++ SHELLOPTS=pipefail """
    + BATCH
    + """ -J "$odd" --comment="$odd" /dev/stdin $probe "$odd" '' "${LONG::20000}" """,
    "srun": "trap '' HUP; echo in | srun -Q $at $probe a",
}
MORE_SUBMISSIONS = {
    "sbatch": LOGIN + BATCH + " $probe a b",
    "stdin_file": "echo in >input; " + BATCH + " -i input $probe",
    "export_all": LOGIN + BATCH + " --export=ALL $probe",
    "export_all_and_more": LOGIN + BATCH + " --export=ALL,A=b $probe",
    "export_list": LOGIN + BATCH + " --export=MINE,A=b $probe",
    "export_nil": LOGIN + BATCH + " --export=NIL $probe",
    "export_file": "printf 'A=b\\nc\\0PATH=/bin\\0' >vars; " + BATCH + " --export-file=vars $probe",
    "get_user_env": LOGIN + BATCH + " --get-user-env $probe",
    "step_of_export_none": LOGIN + BATCH + ' --export=NONE --wrap "srun $probe"',
    "step_exports_none": LOGIN + BATCH + ' --wrap "srun --export=NONE $probe"',
    "srun_exports_none": LOGIN + "srun -Q $at --export=NONE $probe",
    "srun_exports_list": LOGIN + "srun -Q $at --export=MINE,A=b $probe",
    "srun_with_odd_text": ODD + 'ODD="$odd" srun -Q $at -J "$odd" $probe "$odd"',
    "salloc": "salloc -Q $at srun $at $probe",
    "no_environment": "env -i /usr/bin/srun -Q $at $probe",
    "no_environment_batch": "env -i /usr/bin/" + BATCH + " $probe",
    "useless_path": "PATH=/nowhere SQUEUE_STATES=pd /usr/bin/srun -Q $at $probe",
    "array": BATCH + " --array=3 $probe",
    "chdir": "ln -sfn /home/lab link; srun -Q $at -D $HOME/link $probe",
    "propagate": "ulimit -St 999; srun -Q $at --propagate=CPU $probe",
    "task_prolog": """printf '#!/bin/sh\\necho export PATH=/home/mine:$PATH' >mine; chmod +x mine
        srun -Q $at --task-prolog=$HOME/mine $probe""",
    "from_a_cpu_job": f'srun -Q -pbynode {BATCH} --wrap "srun $probe"',
    "from_a_cleaned_job": f"srun -Q -pcpu bash -c '{FORGET}; exec \"$@\"' - {BATCH} $probe",
    "heterogeneous": BATCH + ' : -pother --wrap "srun --het-group=0 $probe"',
}


def cases(quick, more):
    return [*quick, *(pytest.param(name, marks=long) for name in more)]


@pytest.fixture(scope="module", params=cases(list(SITES)[:1], list(SITES)[1:]))
def site(request):
    return SITES[request.param]


@pytest.fixture(scope="module")
def lab(new_sandbox, site):
    container = {"env": {"TPU_OF_OTHER": "a|b=c"}}
    other = scenes.nodeset("other", "v6e-4", container=container, job_images=[IMAGE])
    with parity.open_lab(new_sandbox, site, other) as lab:
        yield lab


@pytest.mark.parametrize("name", cases(SUBMISSIONS, MORE_SUBMISSIONS))
def test_a_job_sees_the_same_everywhere(lab, name):
    seen = lab.everywhere((SUBMISSIONS | MORE_SUBMISSIONS)[name])
    assert "signals" in seen["cpu"], seen["cpu"]
    assert not differences(seen), differences(seen)


def test_a_user_of_a_directory_service_has_the_sites_account(lab):
    seen = lab.everywhere(BATCH + " --export=NONE $probe", EVA)
    assert environment(seen["cpu"])["FROM_THE_PROFILE"] == f"{EVA.home} {EVA.shell} shared"
    assert not differences(seen), differences(seen)


@long
def test_a_job_runs_in_the_group_that_it_was_submitted_in(lab):
    """Slurm's credential has that group in place of the one in the passwd entry."""
    seen = lab.everywhere('sg lab "srun -Q $at $probe"')
    assert {each["account"].split()[2] for each in seen.values()} == {"lab"}
    assert seen["tpu"]["groups"] == seen["cpu"]["groups"]


def test_a_job_ends_the_same_everywhere(lab):
    script = """printf '#!/bin/sh\\nexit 5' >here; chmod +x here
        salloc -Q $at bash -c 'for command; do srun $0 $command 2>/dev/null; echo $?; done' "$at" \\
            /bin/true here no-such-program 'timeout -sUSR1 --preserve-status .1 sleep 9'"""
    seen = lab.everywhere(script)
    assert [word for word in seen["cpu"]["said"].split() if word.isdigit()] == [
        "0",
        "5",
        "2",
        "138",
    ]
    assert not differences(seen), differences(seen)


@long
@pytest.mark.parametrize("signal", ["USR1", "TERM", "INT", "HUP"])
@pytest.mark.parametrize(("start", "option"), [("", "--batch"), ("srun", "")])
def test_a_signal_arrives_the_same_everywhere(lab, signal, start, option):
    task = f"trap 'echo caught >$out/signal; exit' {signal}; echo >$out/up; sleep 99 & wait"
    script = f"""job=$(sbatch --parsable $at -o /dev/null --wrap "exec {start} sh -c \\"{task}\\"")
        until [ -e $out/up ]; do sleep 0.1; done; scancel {option} --signal={signal} $job"""
    seen = lab.everywhere(script)
    assert (seen["cpu"]["signal"], differences(seen)) == ("caught\n", "")


def submit_from(lab, parent, child, prepare=":", command="srun -n1"):
    """Returns the environment of a step of a job that another job has submitted."""
    script = f"""printf '#!/bin/bash -l\\n%s\\n' '{prepare}' \\
        "sbatch -Q {child} -o $out/child --wrap '{command} {PROBE} $out'" |
        sbatch -Q {parent} -o $out/parent"""
    seen = lab.run(script)
    assert "environment" in seen, seen
    return environment(seen)


def ours(variables):
    return {name: variables[name] for name in parity.matching(variables, TPU_VARIABLES)}


TPU_VARIABLES = parity.documented_variables()
BOTH = "-pother : -psolo"


@pytest.mark.parametrize("prepare", [FORGET, pytest.param(":", marks=long)])
def test_a_job_gets_no_tpu_variable_of_the_job_that_submitted_it(lab, prepare):
    on_the_cpu = submit_from(lab, BOTH, "-pcpu", prepare)
    assert ours(on_the_cpu) == {}
    on_another = ours(submit_from(lab, BOTH, "-psolo", prepare))
    assert on_another == ours(environment(lab.run(f"srun -psolo {PROBE} $out")))


def test_each_host_has_its_own_values_but_for_those_that_the_user_chose(lab):
    prepare = f"{FORGET}; export PJRT_DEVICE=CPU"
    child = f"--export=ALL,TPU_OF_OTHER {BOTH}"
    variables = submit_from(lab, BOTH, child, prepare, "srun --export=ALL --het-group=1")
    names = ("MEGASCALE_SLICE_ID", "SLURM_TPU_TYPE", "PJRT_DEVICE", "TPU_OF_OTHER")
    assert [variables.get(name) for name in names] == ["1", "v6e-8", "CPU", None]


def test_a_step_of_a_job_that_a_step_submitted_has_its_own_values(lab):
    """The second job's script has the first step's id and hosts in its environment."""
    child = f"sbatch -Q -o $out/child {BOTH} --wrap 'srun --het-group=1 {PROBE} $out'"
    seen = lab.run(f'srun -psolo sh -c "{child}"')
    assert environment(seen)["SLURM_TPU_TYPE"] == "v6e-8"
    assert environment(seen)["MEGASCALE_SLICE_ID"] == "1"


@long
@pytest.mark.suites("trixie", "sid")
def test_a_component_on_the_sites_node_cannot_name_an_image_for_another(lab):
    """The guard checks only the images of TPU components."""
    script = f"""first=$(($(sbatch --parsable -o /dev/null --wrap true) + 1))
        sbatch -Q -o $out/output -psolo --container={IMAGE} : -punset \\
            --container="$(printf 'x\\n%s a {WORKER_IMAGE}' $first)" --wrap "{PROBE} $out" """
    assert environment(lab.run(script))["SLURM_TPU_IMAGE"] == IMAGE


@long
def test_a_client_that_is_not_the_images_passes_no_value_on_as_the_users(lab):
    """It is as if the job had submitted through Slurm's library or its REST API."""
    saved = lab.run(f"sbatch -Q -o /dev/null {BOTH} --wrap '{PROBE} '$out")
    inherited = {
        name: value for name, value in environment(saved).items() if not name.startswith("SLURM")
    }
    lab.path("/home/inherited").write_text("".join(f"{n}={v}\0" for n, v in inherited.items()))
    seen = lab.run(f"xargs -0 sh -c 'env \"$@\" srun -psolo {PROBE} '$out - </home/inherited")
    assert ours(environment(seen)) == ours(environment(lab.run(f"srun -psolo {PROBE} $out")))


@long
@pytest.mark.suites("trixie", "sid")
def test_a_job_in_an_image_passes_on_the_path_that_it_was_submitted_with(lab):
    script = f"""PATH=/home/mine:$PATH srun -Q $at sbatch -Q -pcpu -o /dev/null {PROBE} $out"""
    plain, *others = (environment(lab.run(script, at=at)) for at in lab.places.values())
    assert [each["PATH"] for each in others] == [plain["PATH"]] * 2
    assert IMAGE not in others[-1].values()


def test_odd_text_hides_no_slice(lab):
    show = (
        "echo $MEGASCALE_SLICE_ID/$MEGASCALE_NUM_SLICES $MEGASCALE_COORDINATOR_ADDRESS >>$0/ranks"
    )
    task = f"""-J "$odd" --comment="$odd" sh -c '{show}' $out "$odd" """
    seen = lab.run(f"{ODD} srun -pother {task} : -psolo {task}")
    (first,) = scenes.node_field(lab.sandbox, "lab-other-0", "NodeAddr")
    assert sorted(seen["ranks"].splitlines()) == [f"0/2 {first}", f"1/2 {first}"]


SITE_MEMORY = ["-pcpu", "-pbynode", "-punset", "-pcpu --mem=150", "-pbynode --mem-per-cpu=150"]
TPU_MEMORY = ["-psolo", "-psolo --mem=150", "-psolo --mem-per-cpu=150"]
MIXES = [
    *product(SITE_MEMORY, TPU_MEMORY),
    *product(TPU_MEMORY, SITE_MEMORY),
    *((parent, child) for parent, child in product(TPU_MEMORY, repeat=2) if parent != child),
]
USUAL_MIXES = [("-pcpu", "-psolo"), ("-psolo", "-pcpu")]


def memory(variables):
    return {name: variables[name] for name in parity.matching(variables, ["SLURM_MEM_PER_*"])}


@pytest.mark.parametrize(
    ("parent", "child"),
    [pytest.param(*mix, marks=() if mix in USUAL_MIXES else long) for mix in MIXES],
)
def test_a_job_has_its_own_memory_and_not_that_of_the_job_that_submitted_it(lab, parent, child):
    alone = lab.run(f"sbatch -Q {child} -o /dev/null --wrap 'srun -n1 {PROBE} '$out")
    assert memory(submit_from(lab, parent, child)) == memory(environment(alone))


@pytest.mark.parametrize(
    "components",
    [
        "-pcpu : -psolo",
        "-psolo : -pcpu",
        *(pytest.param(f"{first} : -psolo", marks=long) for first in SITE_MEMORY[1:]),
        pytest.param("-psolo --mem-per-cpu=150 : -pother", marks=long),
        pytest.param("-pcpu : -psolo --mem=150", marks=long),
        pytest.param("-pbynode : -psolo --mem-per-cpu=150", marks=long),
    ],
)
def test_components_may_count_memory_differently(lab, components):
    task = "sh -c 'echo \\${PJRT_DEVICE-none} \\$SLURMD_NODENAME >>$out/hosts'"
    seen = lab.run(f'sbatch -Q -o $out/output {components} --wrap "srun --het-group=0,1 {task}"')
    hosts = dict(line.split()[::-1] for line in seen.get("hosts", "").splitlines())
    assert len(hosts) == 2, seen
    assert hosts == {host: "none" if host == "cpu0" else "TPU" for host in hosts}


@long
@pytest.mark.suites("sid")
def test_one_job_on_two_slices_gives_each_host_its_own_values(new_sandbox):
    capacity = [{"kind": "on_demand", "api": "compute"}]
    pod = scenes.nodeset("pod", "v5p-16", slices=2, capacity=capacity)
    show = "echo $SLURM_PROCID $MEGASCALE_SLICE_ID $TPU_WORKER_ID $TPU_WORKER_HOSTNAMES\n:"
    with parity.open_lab(new_sandbox, SITES["plain"], pod) as lab:
        direct = lab.run(f"srun -Q -ppod -N4 sh -c '{show}'")["said"]
        lab.path("/home/show").write_text(f"srun sh -c '{show}'")
        lab.path("/home/parent").write_text(
            f"#!/bin/bash\n{FORGET}\nsbatch -ppod -N4 -o $1/child --wrap 'sh /home/show\n:'"
        )
        nested = lab.run("sbatch -ppod -N4 -o /dev/null /home/parent $out")["child"]
    ranks = sorted(line.split() for line in direct.splitlines())
    assert [" ".join(rank[:3]) for rank in ranks] == ["0 0 0", "1 0 1", "2 1 0", "3 1 1"]
    assert ranks[0][3] != ranks[2][3]
    assert sorted(line.split() for line in nested.splitlines()) == ranks
