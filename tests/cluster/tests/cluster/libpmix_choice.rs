//! The site lists the builds of libpmix that may serve, and a job picks among them.

use fenceline_cluster_tests::{Cluster, Job, Libpmix, Outcome};

use crate::paused_job::PausedJob;

const OFFERED: [&str; 3] = ["6.1.0", "5.0.6", "5.0.8"];

fn offering(versions: &[&'static str]) -> Cluster {
    let site = versions.iter().fold(Cluster::builder(2), |site, v| site.libpmix(Libpmix::Conda(v)));
    site.start()
}

fn asking_for<'a>(cluster: &'a Cluster, requested: &str) -> Job<'a> {
    cluster.srun("-N2 -n2").env("SLURM_PMIX_LIBRARY", requested)
}

/// Runs a job whose servers must have loaded that version's file, and no other libpmix.
#[track_caller]
fn run_served_by(cluster: &Cluster, job: Job<'_>, version: &'static str) -> Outcome {
    let job = PausedJob::start(cluster, job, 2);
    let expected = cluster.run(&format!("realpath {}", cluster.libpmix(Libpmix::Conda(version))));
    for node in cluster.nodes() {
        let maps = format!("/proc/{}/maps", cluster.server(&node));
        assert_eq!(cluster.on(&node, &format!("grep -o '/.*/libpmix\\.so.*' {maps} | sort -u")), expected);
    }
    let outcome = job.finish();
    cluster.assert_clean();
    outcome
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_first_is_the_default_and_a_job_picks_by_the_start_of_a_version() {
    let cluster = offering(&OFFERED);
    run_served_by(&cluster, cluster.srun("-N2 -n2"), "6.1.0").assert_ok(2);
    for (requested, version) in [("5", "5.0.6"), ("5.0.8", "5.0.8"), ("6.1", "6.1.0")] {
        run_served_by(&cluster, asking_for(&cluster, requested), version).assert_ok(2);
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_job_can_name_no_path() {
    let cluster = offering(&["6.1.0"]);
    let own = cluster.libpmix(Libpmix::Conda("5.0.8"));
    let outcome = run_served_by(&cluster, asking_for(&cluster, &own), "6.1.0");
    outcome.assert_code(0).assert_ranks_ok(0..2).assert_report(&["SLURM_PMIX_LIBRARY", "is ignored"]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_version_that_is_not_on_offer_is_refused_with_those_that_are() {
    let cluster = offering(&OFFERED);
    for requested in ["4", "5.0.7"] {
        let outcome = asking_for(&cluster, requested).program("fence", "data 1").run();
        outcome.assert_failed().assert_report(&["cannot start on n"]).assert_report(&OFFERED);
    }
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_version_is_matched_by_whole_numbers() {
    let cluster = Cluster::builder(1).libpmix(Libpmix::Renamed("42.1.30")).start();
    for requested in ["4", "42.1.3"] {
        let outcome = cluster.srun("-n1 true").env("SLURM_PMIX_LIBRARY", requested).run();
        outcome.assert_failed().assert_report(&["cannot start on n0", "42.1.30"]);
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_missing_library_is_named_and_no_other_takes_its_place() {
    let cluster = Cluster::builder(1).mpi_conf("PMIxLibrary=/opt/absent/libpmix.so.2").start();
    let outcome = cluster.srun("-n1").program("fence", "data 1").run();
    outcome.assert_failed().assert_report(&["cannot start on n0", "/opt/absent/libpmix.so.2"]);
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_group_that_breaks_across_majors_names_both_and_the_setting_that_mends_it() {
    let cluster = offering(&["6.1.0", "5.0.8"]);
    let client = format!("env LD_PRELOAD={}", cluster.libpmix(Libpmix::Conda("5.0.8")));
    let groups =
        |requested| asking_for(&cluster, requested).args(&client).program("groups", "cycles 1").run();
    groups("6").assert_report(&["5.0.8", "6.1.0", "SLURM_PMIX_LIBRARY"]);
    groups("5").assert_ok(2);
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn nodes_with_different_majors_end_only_a_step_that_uses_pmix() {
    let cluster = offering(&["6.1.0", "5.0.8"]);
    let run = |command: &str| {
        let part = |major| format!("-N1 -n1 --export=ALL,SLURM_PMIX_LIBRARY={major} {command}");
        cluster.srun(&format!("{} : --mpi=pmix {}", part(5), part(6))).run()
    };
    run("sleep 2").assert_code(0).assert_unreported();
    let outcome = run(&format!("{} data 1", cluster.program("fence")));
    outcome.assert_failed().assert_report(&["it has libpmix", "install one major version on all nodes"]);
}
