//! A cgroup's CPUs are not a binding.

use crate::site::{on_site, srun};

#[test]
#[cfg_attr(not(guest), ignore = "needs a guest: run make guest-test")]
fn only_ranks_that_slurm_has_bound_get_a_locality() {
    on_site(|cluster| {
        let unbound = "-N1 -n2 --overcommit --cpu-bind=none";
        let job_of_one_cpu = srun(cluster, unbound).within("-N1 -n1");
        let step_of_one_cpu = srun(cluster, "-N1 -n1 -c1 --exact --cpu-bind=none").within("-N1 -n2");
        for (job, ranks) in [(job_of_one_cpu, 2), (step_of_one_cpu, 1)] {
            let script =
                format!("grep Cpus_allowed_list /proc/self/status; exec {}", cluster.program("locality"));
            let outcome = job.args("sh -c").arg(&script).run();
            outcome.assert_ok(ranks).assert_line(&["rank 0: cpuset none", "locality none"]);
            assert!(!outcome.stdout.contains("0-1"), "the step is not confined{outcome}");
        }
        let bound = srun(cluster, "-N1 -n2 --cpu-bind=map_cpu:0,1").program("locality", "").run();
        bound
            .assert_ok(2)
            .assert_line(&["rank 0: cpuset hwloc:0,"])
            .assert_line(&["rank 1: cpuset hwloc:1,"]);
    });
}
