//! `fenceline report`. Its sample is a made-up log of version 1, which every later release must read whole.

use fenceline::step_record::StepRecord;
use serde_json::{Value, json};
use std::{fs, process::Command};

const LOG: &str = include_str!("steps-version-1.jsonl");

/// The exit code, the output with the errors, and the plot.
fn report(log: impl AsRef<[u8]>, options: &[&str]) -> (i32, String, String) {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("log"), log).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_fenceline"));
    let output = command
        .current_dir(&directory)
        .args(["report", "log", "--plot=plot"])
        .args(options)
        .output()
        .unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (
        output.status.code().unwrap(),
        text,
        fs::read_to_string(directory.path().join("plot")).unwrap_or_default(),
    )
}

fn summary(log: impl AsRef<[u8]>) -> Value {
    serde_json::from_str(&report(log, &["--json"]).1).unwrap()
}

#[test]
fn every_field_of_version_1_is_read() {
    for line in LOG.lines() {
        let again = serde_json::to_value(serde_json::from_str::<StepRecord>(line).unwrap()).unwrap();
        let stored: Value = serde_json::from_str(line).unwrap();
        assert!(stored.as_object().unwrap().iter().all(|(field, value)| again[field] == *value), "{line}");
    }
}

#[test]
fn times_nodes_and_links_are_summed_up() {
    let all = summary(LOG);
    assert_eq!(all["outcomes"], json!({"completed": 9, "node_lost": 1}));
    assert_eq!(all["sizes"][0]["ranks"], "5-16");
    assert_eq!(all["sizes"][0]["connected_ms"], json!({"median": 500, "p95": 900, "max": 900}));
    assert_eq!(
        all["sizes"][1],
        json!({"ranks": "257-1024", "steps": 1, "connected_ms": null, "first_fence_ms": null})
    );
    let [lost, last] = &all["nodes"].as_array().unwrap()[..] else { panic!("{all}") };
    assert_eq!(
        json!([lost["node"], lost["lost"], last["node"], last["last"], last["habitually_last"]]),
        json!(["n2", 1, "n3", 9, true])
    );
    assert_eq!(all["blocked_links"], json!([{"from": "n0", "to": "n1", "steps": 1}]));
    let (code, text, plot) = report(LOG, &[]);
    assert!(code == 0 && text.contains("9 of 9, habitually") && plot.contains("257-1024"), "{text}");
}

#[test]
fn a_node_that_is_last_by_chance_does_not_stand_out() {
    let first = LOG.lines().next().unwrap();
    let lines = (0..40).map(|step| first.replace("\"n3\"", &format!("\"n{}\"", step % 5 % 4)) + "\n");
    assert_eq!(summary(lines.collect::<String>())["nodes"], json!([]));
}

#[test]
fn a_log_as_editors_and_syslog_leave_it_gives_the_same() {
    let from_syslog = LOG.replace("{\"version", "Dec 30 10:00:00 n0 slurmstepd[7]: fenceline: {\"version");
    let with_new_field = LOG.replace("\"job\"", "\"later\":1,\"job\"");
    for variant in [
        format!("\u{feff}{LOG}\n\n"),
        LOG.replace('\n', "\r\n"),
        LOG.trim().into(),
        from_syslog,
        with_new_field,
    ] {
        assert_eq!(summary(variant), summary(LOG));
    }
}

#[test]
fn lines_that_are_no_records_are_counted_and_a_file_of_them_is_refused() {
    let (code, text, _) = report(format!("{}\n{LOG}{{\"version\":2}}\n", &LOG[..50]), &[]);
    assert!(
        code == 0
            && text.contains("10 steps")
            && text.contains("Skipped 2 lines of log. The first is line 1"),
        "{text}"
    );
    let (code, text, _) = report("{\"version\":2}", &[]);
    assert!(code == 3 && text.contains("it has version 2"), "{text}");
    let (code, text, _) = report(b"\x1f\x8b\x08\0", &[]);
    assert!(code == 3 && text.contains("zcat"), "{text}");
    assert_eq!(summary("")["steps"], 0);
}
