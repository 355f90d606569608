//! With `srun --wait-for-children`, from Slurm 25.05, a task lasts until its own children have ended, and
//! slurmstepd expects no child but the tasks.

use crate::site::{PausedStep, on_site, srun};

#[test]
#[cfg_attr(not(guest), ignore = "needs a guest: run make guest-test")]
#[cfg_attr(any(suite = "bookworm", suite = "trixie"), ignore = "--wait-for-children needs Slurm 25.05")]
fn a_step_runs_to_its_end() {
    on_site(|cluster| {
        PausedStep::start(cluster, "--wait-for-children").finish().assert_ok(2);
    });
}

#[test]
#[cfg_attr(not(guest), ignore = "needs a guest: run make guest-test")]
#[cfg_attr(any(suite = "bookworm", suite = "trixie"), ignore = "--wait-for-children needs Slurm 25.05")]
fn a_rank_is_served_after_the_script_that_started_it_has_exited() {
    on_site(|cluster| {
        let script = format!("(sleep 2; exec {} data 1024) &", cluster.program("fence"));
        srun(cluster, "-N2 -n2 --wait-for-children sh -c").arg(&script).run().assert_ok(2);
    });
}

#[test]
#[cfg_attr(not(guest), ignore = "needs a guest: run make guest-test")]
#[cfg_attr(any(suite = "bookworm", suite = "trixie"), ignore = "--wait-for-children needs Slurm 25.05")]
fn a_killed_server_ends_the_step_with_one_line() {
    on_site(|cluster| {
        let step = PausedStep::start(cluster, "--wait-for-children");
        let server = step.server(1);
        step.lose(server).assert_report(&["the PMIx server on n1 (libpmix ", "was killed"]);
    });
}
