//! The command, as far as it goes without root or Slurm.

use serde_json::Value;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

fn fenceline(arguments: &[&str], variables: &[(&str, &str)]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_fenceline"));
    command.env_remove("PMIX_NAMESPACE").envs(variables.iter().copied()).args(arguments).output().unwrap()
}

fn text(bytes: &[u8]) -> &str {
    std::str::from_utf8(bytes).unwrap()
}

fn directory(name: &str, files: &[(&str, &str)]) -> PathBuf {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let _ = fs::remove_dir_all(&directory);
    fs::create_dir_all(&directory).unwrap();
    for (name, text) in files {
        fs::write(directory.join(name), text).unwrap();
    }
    directory
}

/// The report on a host that has some fault.
fn doctor(name: &str, mpi_conf: &str, variables: &[(&str, &str)]) -> Value {
    let conf =
        directory(name, &[("slurm.conf", "ClusterName=c\n"), ("mpi.conf", mpi_conf)]).join("slurm.conf");
    let output = fenceline(&["doctor", "--json", "--conf", conf.to_str().unwrap()], variables);
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
fn assert_finding(report: &Value, level: &str, fragment: &str) {
    let mut findings = report["findings"].as_array().unwrap().iter();
    let finding = findings.find(|finding| finding["text"].as_str().unwrap().contains(fragment));
    let finding = finding.unwrap_or_else(|| panic!("nothing says {fragment:?} in {report:#}"));
    assert_eq!(finding["level"], level);
    assert!(finding["remedy"].is_string());
}

#[test]
fn doctor_tells_where_each_setting_came_from() {
    let variables = [("SLURM_PMIX_FENCE", "ring"), ("SLURM_PMIX_SUMMARY", "no")];
    let report = doctor("origins", "PMIxTimeout=9\nPMIxEnv=SLURM_PMIX_SUMMARY=yes\n", &variables);
    let setting = |key: &str| {
        let setting = report["settings"].as_array().unwrap().iter().find(|row| row["key"] == key).unwrap();
        [&setting["value"], &setting["origin"]].map(|field| field.as_str().unwrap())
    };
    assert_eq!(setting("PMIxTimeout"), ["9", "mpi.conf"]);
    assert_eq!(setting("PMIxCollFence"), ["ring", "environment"]);
    assert_eq!(setting("PMIxSummary"), ["yes", "PMIxEnv"]);
    assert_eq!(setting("PMIxDirectConn"), ["yes", "default"]);
}

#[test]
fn doctor_names_what_is_wrong_in_mpi_conf() {
    let conf = "PMIxTimeout=soon\nPMIxTimout=5\nSLURM_PMIX_FENCE=ring\nPMIxDebug 1\nPMIxSummary=no\nPMIxSummary=yes\n";
    let report = doctor("mistakes", conf, &[("SLURM_PMIX_TIMEOUT", "5")]);
    assert_finding(&report, "fault", "PMIxTimeout=\"soon\"");
    assert_finding(&report, "warning", "mpi.conf:2: PMIxTimout is not a key");
    assert_finding(&report, "fault", "mpi.conf:3: SLURM_PMIX_FENCE");
    assert_finding(&report, "fault", "mpi.conf:4: Slurm ignores");
    assert_finding(&report, "warning", "mpi.conf:5: PMIxSummary is set again");
}

#[test]
fn doctor_survives_files_that_cannot_be_read() {
    assert_finding(&doctor("loop", "Include mpi.conf\n", &[]), "fault", "include each other");
    assert_finding(&doctor("missing", "Include gone.conf\n", &[]), "fault", "gone.conf");
    assert_finding(&doctor("cr", "# site\rPMIxTimeout=9\r", &[]), "fault", "CR alone");
    assert_finding(&doctor("wide", "P\0M\0", &[]), "fault", "UTF-16");
}

#[test]
fn check_outside_a_step_says_how_to_run_it() {
    let output = fenceline(&["check"], &[]);
    assert_eq!(output.status.code(), Some(3));
    assert!(text(&output.stderr).contains("srun --mpi=pmix"), "{output:?}");
}

#[test]
fn a_bad_command_line_exits_with_2() {
    for arguments in [&[][..], &["report"], &["status", "1;2"], &["check", "--timeout=0"]] {
        assert_eq!(fenceline(arguments, &[]).status.code(), Some(2), "{arguments:?}");
    }
}

#[test]
fn every_subcommand_has_examples_completions_and_a_manual_page() {
    let pages = directory("pages", &[]);
    assert!(fenceline(&["manual", pages.to_str().unwrap()], &[]).status.success());
    let completions = fenceline(&["completions", "bash"], &[]).stdout;
    for name in ["doctor", "check", "bench", "status", "completions"] {
        assert!(text(&fenceline(&[name, "--help"], &[]).stdout).contains("Examples:"), "{name}");
        assert!(text(&completions).contains(name), "{name}");
        assert!(pages.join(format!("fenceline-{name}.1")).is_file(), "{name}");
    }
    assert_eq!(
        text(&fenceline(&["--version"], &[]).stdout),
        concat!("fenceline ", env!("CARGO_PKG_VERSION"), "\n")
    );
}
