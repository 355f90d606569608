//! Stacks under Yama, which lets a process be traced only by the one that it has named.

use crate::site::{job_id, on_site, srun};

const SCOPE: &str = "/proc/sys/kernel/yama/ptrace_scope";

#[test]
#[cfg_attr(not(guest), ignore = "needs a guest: run make guest-test")]
fn a_task_is_sampled_and_a_wrappers_child_is_listed_with_the_reason() {
    on_site(|cluster| {
        let before = cluster.on("head", &format!("cat {SCOPE}; echo 1 >{SCOPE}"));
        let script = "[ $SLURM_PROCID = 0 ] && exec $0 late 0; $0 late 0; true";
        let job = srun(cluster, "-N2 -n2").args("sh -c").arg(script).program("hang", "").spawn();
        job.wait_for_lines(2, "waits");
        let (command, id) = (cluster.dir().join("plugin/fenceline"), job_id(cluster));
        let outcome =
            cluster.attempt("nobody", &format!("{} status --stacks --timeout 60 {id}", command.display()));
        cluster.on("head", &format!("echo {} >{SCOPE}; scancel {id}", before.trim()));
        job.wait().assert_failed();
        outcome
            .assert_code(0)
            .assert_line(&["do_something_else from hang.c:"])
            .assert_line(&["sleep", "0 on n0"]);
        outcome.assert_line(&["(not sampled) 1 on n1 (Yama's ptrace_scope is 1", "; sleeping)"]);
    });
}
