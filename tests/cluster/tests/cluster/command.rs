//! `fenceline doctor` and `fenceline check`.

use std::fs;

use fenceline_cluster_tests::{Cluster, Libpmix, Outcome, Suite};

const ROWS: &[&str] = &[
    "direct modex",
    "barrier",
    "data",
    "job description",
    "subsets",
    "names",
    "events",
    "process sets",
    "query",
    "log",
    "connect",
    "groups",
    "spawn",
];

/// The command, in the cluster's copy of the plugin's directory.
pub fn fenceline(cluster: &Cluster) -> String {
    cluster.dir().join("plugin/fenceline").display().to_string()
}

fn doctor(cluster: &Cluster, options: &str) -> Outcome {
    cluster.attempt("root", &format!("{} doctor --node n0 {options}", fenceline(cluster)))
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn check_passes_every_row_that_the_step_is_large_enough_for() {
    let cluster = Cluster::start(4);
    let check = |layout: &str| cluster.srun(layout).arg(&fenceline(&cluster)).arg("check");
    let heterogeneous = format!("-N1 -n2 {} check : -N2 -n2", fenceline(&cluster));
    for layout in ["-N4 -n4", "-N3 -n7 -m cyclic", &heterogeneous] {
        let outcome = check(layout).run();
        outcome
            .assert_code(0)
            .assert_quiet()
            .assert_line(&["Plugin: Fenceline"])
            .assert_line(&["recovery skipped"]);
        for row in ROWS {
            outcome.assert_line(&[&format!("{row} ok")]);
        }
    }
    for (layout, victim) in [("-N3 -n3", "rank 2 on n2"), ("-N2 -n4 --ntasks-per-node=2", "rank 3 on n1")] {
        let outcome = check(layout).env("SLURM_PMIX_RECOVER", "1").run();
        outcome.assert_code(0).assert_line(&["recovery ok"]).assert_report(&[victim]);
    }
    let alone = check("-n1").arg("--json").run();
    alone
        .assert_code(0)
        .assert_line(&[r#"{"test":"direct modex","verdict":"skipped","detail":"needs 2 nodes"}"#]);
    alone.assert_line(&[r#"{"test":"data","verdict":"ok""#]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
#[cfg_attr(suite = "forky", ignore = "forky's Slurm has no PMIx plugin of its own")]
fn check_gives_every_row_a_verdict_under_stock() {
    let cluster = Cluster::start(4);
    let stock = if Suite::current() == Suite::Bookworm { "pmix_v4" } else { "pmix_v5" };
    let command = format!("srun --mpi={stock} -N4 -n4 {} check --timeout 4", fenceline(&cluster));
    let outcome = cluster.attempt("nobody", &command);
    outcome.assert_failed().assert_line(&["Plugin: not Fenceline"]).assert_line(&["data ok"]);
    outcome
        .assert_line(&["barrier FAILED", "before rank 3 entered"])
        .assert_line(&["subsets HUNG", "PMIx_Fence"])
        .assert_line(&["log skipped"]);
    for row in ROWS {
        outcome.assert_line(&[row]);
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn doctor_reads_mpi_conf_as_slurm_does() {
    let cluster = Cluster::builder(1)
        .mpi_conf("pmixtimeout = 70 # a comment\r")
        .mpi_conf("PMIxTreeWidth=4 PMIxSummary=yes")
        .mpi_conf("PMIxStallReport=5\nPMIxStallReport=\"6\"")
        .mpi_conf("PMIxRingOrder=n0,\\\nn1")
        .mpi_conf("PMIxTlsUCX=\"a b\\#c\"")
        .mpi_conf("PMIxDebug: 1\nPMIxRecover=\n\u{feff}PMIxHierarchy=no")
        .mpi_conf("Include more.conf")
        .conf_file("more.conf", "PMIxCollFence+=ring\n")
        .start();
    let outcome = doctor(&cluster, "");
    outcome.assert_code(1).assert_line(&["FAULT", "mpi.conf:2", "ignores \"PMIxSummary=yes\""]);

    // The daemons print what Slurm's parser gave the plugin.
    let config = cluster.run("scontrol show config");
    let given = |key: &str| {
        let pairs = config.lines().filter_map(|line| line.split_once('='));
        let values = pairs.filter(|pair| pair.0.trim() == key).map(|pair| pair.1.trim());
        values.filter(|value| *value != "(null)").collect::<Vec<_>>()
    };
    for (key, value) in [
        ("PMIxTimeout", "70"),
        ("PMIxTreeWidth", "4"),
        ("PMIxStallReport", "6"),
        ("PMIxRingOrder", "n0,n1"),
        ("PMIxTlsUCX", "a b#c"),
        ("PMIxCollFence", "ring"),
    ] {
        assert!(given(key).contains(&value), "{key}\n{config}");
        outcome.assert_line(&[&format!("{key} {value} mpi.conf (")]);
    }
    for key in ["PMIxSummary", "PMIxRecover", "PMIxHierarchy"] {
        assert!(given(key).is_empty(), "{key}\n{config}");
        outcome.assert_line(&[key, "default"]);
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn doctor_names_each_fault_of_a_host() {
    let cluster = Cluster::start(1);
    let healthy = doctor(&cluster, "");
    healthy.assert_code(0).assert_quiet().assert_line(&["ok --mpi=pmix Fenceline"]);
    healthy.assert_line(&["0 faults and 0 warnings"]);

    let with = |line: &str| {
        let conf =
            cluster.write("other.conf", &format!("Include {}/slurm.conf\n{line}\n", cluster.dir().display()));
        doctor(&cluster, &format!("--conf {conf}"))
    };
    with("TmpFS=/nowhere").assert_code(1).assert_line(&["FAULT scratch /nowhere does not exist"]);
    with("SrunPortRange=60001-60003").assert_code(1).assert_line(&["FAULT ports", "3 of the 3"]);
    with("PluginDir=/nowhere")
        .assert_line(&["FAULT PluginDir", "not a directory"])
        .assert_line(&["-> set PluginDir="]);

    // The mount hides libpmix from this one command.
    let hide = "mount --bind /dev/null $(readlink -f /usr/lib/*/libpmix.so.2)";
    let command = format!("unshare --mount sh -ec '{hide}; {} doctor'", fenceline(&cluster));
    cluster.attempt("root", &command).assert_code(1).assert_line(&["FAULT libpmix cannot load"]);

    fs::remove_file(cluster.dir().join("plugin/libfenceline.so")).unwrap();
    doctor(&cluster, "").assert_code(1).assert_line(&["FAULT library", "No such file"]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn doctor_tries_each_of_the_sites_libraries_as_a_user() {
    let cluster = Cluster::start(1);
    let [seen, unseen] =
        [Libpmix::Conda("5.0.8"), Libpmix::Renamed("42.1.3")].map(|one| cluster.libpmix(one));
    let (old, hidden) =
        (cluster.libpmix(Libpmix::Renamed("3.2.3")), cluster.libpmix(Libpmix::Renamed("5.0.1")));
    cluster.on("head", &format!("chmod 600 {hidden}"));
    let conf = cluster.write("new.conf", &format!("PMIxLibrary={seen},{unseen},{old},{hidden},/absent.so\n"));
    let outcome = doctor(&cluster, &format!("--mpi-conf {conf}"));
    outcome.assert_code(1).assert_line(&["ok libpmix version 5.0.8", &seen, "the default"]);
    outcome.assert_line(&["libpmix version 42.1.3", "SLURM_PMIX_LIBRARY=42.1.3", "has not seen it"]);
    outcome.assert_line(&["FAULT", &old, "needs libpmix 4.2.0 or later"]);
    outcome.assert_line(&["FAULT", &hidden, "Permission denied"]);
    outcome.assert_line(&["FAULT", "/absent.so", "No such file"]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn doctor_reports_a_key_that_an_older_glue_drops() {
    let cluster = Cluster::builder(1).mpi_conf("PMIxSpawn=no\nPMIxTimeout=5").start();
    doctor(&cluster, "").assert_code(0);
    let glue = cluster.dir().join("plugin/mpi_pmix_rs.so");
    cluster.on("head", &format!("LC_ALL=C sed -i s/PMIxSpawn/PMIxOther/ {}", glue.display()));
    let outcome = doctor(&cluster, "");
    outcome
        .assert_code(1)
        .assert_line(&["FAULT", "mpi.conf:1: PMIxSpawn has no effect"])
        .assert_line(&["1 fault"]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn doctor_passes_no_value_that_the_daemons_die_of() {
    let cluster = Cluster::start(1);
    let judge = |line: &str| doctor(&cluster, &format!("--mpi-conf {}", cluster.write("new.conf", line)));
    for line in ["PMIxDirectConn=off\n", "PMIxTimeout=10m\n"] {
        judge(line)
            .assert_code(1)
            .assert_line(&["FAULT", "slurmctld and slurmd would not start"])
            .assert_quiet();
    }
    judge("PMIxEnv='A=1'\n").assert_code(1).assert_line(&["FAULT", "PMIxEnv", "is ignored"]);
    judge("PMIxDirectConn=no\nPMIxRecover=off\nPMIxTimeout=600\n").assert_code(0).assert_quiet();
}
