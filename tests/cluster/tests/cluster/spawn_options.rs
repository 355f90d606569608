//! A spawn's launch prefix, binding and labels.

use fenceline_cluster_tests::{Cluster, Job, Outcome};

use crate::spawn::yield_when_idle;

const PREFIX: &str = "SLURM_PMIX_SPAWN_PREFIX";
/// A directory that only the container has. It holds the program `inner`.
const INSIDE: &str = "/mnt/it's $HOME";

/// Writes `./container IMAGE COMMAND...`, which runs a command in namespaces of its own, as Apptainer does.
fn write_container(cluster: &Cluster) {
    let script = format!(
        r#"#!/bin/sh
        [ "$1" = --entered ] || exec unshare -rm "$0" --entered "$@"
        set -e
        export IMAGE="$2"
        shift 2
        mount -t tmpfs none /mnt
        mkdir "/mnt/it's \$HOME"
        cd "/mnt/it's \$HOME"
        ln -s {0} inner
        ln -s {0} ./-inner
        exec "$@""#,
        cluster.program("mpi_spawn.py")
    );
    cluster.write("container", &script);
}

fn one_parent<'a>(cluster: &'a Cluster, options: &str) -> Job<'a> {
    yield_when_idle(cluster.srun(&format!("-N1 -n1 {options}"))).within("-N2 --exclusive")
}

/// The parent spawns two copies of itself with these info keys.
fn spawn_with(job: Job<'_>, hints: &[&str]) -> Outcome {
    let job = job.program("mpi_spawn.py", "hinted").program("mpi_spawn.py", "2");
    hints.iter().copied().fold(job, Job::arg).run()
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn children_start_inside_their_parents_container() {
    let cluster = Cluster::builder(2).cpus(1).start();
    write_container(&cluster);
    let parent = || one_parent(&cluster, "./container parent");
    // Neither the program nor the parent's directory exists outside.
    let outside = parent().program("mpi_spawn.py", "refused inner 1 map_by=:oversubscribe").run();
    assert!(outside.reports()[0].contains("cannot be run"), "{outside}");

    for command in ["inner", "./inner", "-inner"] {
        let job = parent().env(PREFIX, "./container 'a b;$(touch run)*'");
        let outcome = job.program("mpi_spawn.py", &format!("hinted {command} 1")).run();
        outcome.assert_ok(1).assert_line(&[&format!("child 0 of image <a b;$(touch run)*> in <{INSIDE}>")]);
    }
    assert!(!cluster.work().join("run").exists());

    let missing = parent().env(PREFIX, "./container child").program("mpi_spawn.py", "other nothing 1").run();
    assert!(missing.assert_code(127).stderr.contains("nothing: not found"), "{missing}");
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_spawns_prefix_comes_before_the_jobs_and_that_before_the_sites() {
    let cluster = Cluster::builder(2).cpus(4).mpi_conf(r#"PMIxSpawnPrefix="env 'IMAGE=the site'""#).start();
    let job = || one_parent(&cluster, "").env(PREFIX, "env IMAGE=job");
    spawn_with(one_parent(&cluster, ""), &[]).assert_ok(1).assert_line(&["image <the site>"]);
    spawn_with(job(), &[]).assert_ok(1).assert_line(&["image <job>"]);
    spawn_with(job(), &[&format!("env={PREFIX}=none")]).assert_ok(1).assert_line(&["image <>"]);

    // The children pass the prefix on to their own child, which starts in the root directory.
    let outcome = spawn_with(job(), &[&format!("env={PREFIX}=env IMAGE=spawn\nSPAWN_AGAIN=1")]);
    outcome.assert_ok(1).assert_line(&["child 1 of image <spawn>"]).assert_line(&["image <spawn> in </>"]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_prefix_in_pmixenv_overrules_the_job_and_the_spawn() {
    let cluster = Cluster::builder(2).mpi_conf(&format!(r#"PMIxEnv="{PREFIX}=env IMAGE=forced""#)).start();
    let job = one_parent(&cluster, "").env(PREFIX, "env IMAGE=job");
    spawn_with(job, &[&format!("env={PREFIX}=none")]).assert_ok(1).assert_line(&["image <forced>"]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_bad_prefix_refuses_the_spawn() {
    let cluster = Cluster::start(2);
    for (prefix, cause) in [
        ("no-such-runtime exec", "\"no-such-runtime\" cannot be run"),
        ("env 'A=1", "the launch prefix \"env 'A=1\" ends inside quotes"),
    ] {
        let job = one_parent(&cluster, "").program("mpi_spawn.py", "refused true 1");
        job.arg(&format!("env={PREFIX}={prefix}"))
            .run()
            .assert_code(0)
            .assert_report(&["cannot spawn", cause]);
    }
    cluster.assert_clean();
}

/// The CPUs of each child, in the order of their lists.
#[track_caller]
fn bindings(outcome: &Outcome) -> Vec<&str> {
    let lines = outcome.assert_code(0).stdout.lines();
    let mut cpus: Vec<_> = lines.filter_map(|line| line.split_once("CPUs <")?.1.strip_suffix('>')).collect();
    cpus.sort_unstable();
    cpus
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn children_are_bound_on_request() {
    let cluster = Cluster::builder(2).cpus(2).slurm_conf("TaskPlugin=task/affinity").start();
    let spawn = |job, hint| spawn_with(job, &["host=n1", hint]);
    let parent = || one_parent(&cluster, "");
    let unbound = spawn(parent(), "unknown=key");
    assert!(bindings(&unbound).iter().all(|cpus| cpus.contains(',')), "{unbound}");

    let by_key = spawn(parent(), "bind_to=hwthread");
    let by_variable = spawn(parent().env("SLURM_PMIX_SPAWN_BIND", "hwthread"), "unknown=key");
    for bound in [by_key, by_variable] {
        let cpus = bindings(bound.assert_ok(1));
        assert!(cpus[0] != cpus[1] && cpus.iter().all(|cpus| !cpus.contains(',')), "{bound}");
    }

    let unknown = spawn(parent(), "bind_to=l2cache");
    unknown.assert_report(&["binding policy \"l2cache\" is ignored"]);
    assert_eq!(bindings(&unknown), bindings(&unbound));
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn childrens_output_is_labelled_on_request() {
    let cluster = Cluster::start(2);
    let labelled = || one_parent(&cluster, "").env("SLURM_PMIX_SPAWN_LABEL", "yes");
    let by_key = spawn_with(one_parent(&cluster, ""), &["env=SLURM_PMIX_SPAWN_LABEL=yes"]);
    for outcome in [by_key, spawn_with(labelled(), &[])] {
        outcome.assert_ok(1).assert_line(&["0: child 0"]).assert_line(&["1: child 1"]);
    }
    let plain = spawn_with(labelled(), &["env=SLURM_PMIX_SPAWN_LABEL=no", "bind_to=core"]);
    plain.assert_code(0).assert_report(&["\"core\" is ignored", "TaskPlugin"]);
    assert!(plain.stdout.lines().any(|line| line.starts_with("child 1")), "{plain}");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn pmixs_own_keys_ask_for_the_same() {
    let cluster = Cluster::start(2);
    let spawn = |policy| {
        let job = one_parent(&cluster, "").program("spawn_keys", "").arg("env IMAGE=agent");
        job.arg(policy).args("printenv IMAGE").run()
    };
    spawn("none").assert_ok(1).assert_line(&["spawned"]).assert_line(&["0: agent"]);
    spawn("l2cache").assert_ok(1).assert_line(&["not supported"]);
}
