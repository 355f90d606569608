"""The rows for Debian's MPICH, which speaks PMI."""

from .rows import NONE, Rows, Subject

NODES = 64
# The benchmark's own allocation holds a CPU of each node.
CPUS = 64
# The nodes, and the ranks on each.
SHAPES = [(NODES, 1), (2, 32)]
LIMIT = 180
PMI2 = Subject("pmi2", "pmi2")
MPIEXEC = Subject("mpiexec", "none")


def build(rows: Rows) -> None:
    rows.cluster.shell("mpicc.mpich -O2 -include ucx_close.h hello.c -o mpich-hello")


def hello(rows: Rows, subject: Subject) -> None:
    for nodes, each in SHAPES:
        allocation = ("salloc", "--quiet", f"-N{nodes}", f"--ntasks-per-node={each}")
        launcher = ["mpiexec.mpich"] if subject == MPIEXEC else ["srun", f"--mpi={subject.mpi}"]
        # The hosts share a kernel, but no memory.
        variables = ["UCX_TLS=tcp,self", f"SLURM_MPI_TYPE={subject.mpi}", *subject.variables]
        program = "true" if subject == NONE else "./mpich-hello"
        outcome = rows.cluster.run(["env", *variables, *launcher, program], LIMIT, allocation)
        greetings = sum(f" of {nodes * each} on " in line for line in outcome.lines)
        if subject != NONE and not outcome.failure and greetings != nodes * each:
            outcome.failure = f"failed: the job did not have {nodes * each} ranks"
        rows.add_wall_time(f"mpich-{nodes}x{each}", subject, outcome)
