//! Parsing and precedence of the settings, and the two lists that must match their table.

use fenceline::step::Algorithm;
use fenceline::step::settings::{Origin, Resolved, TABLE};
use std::time::Duration;

fn resolve(conf: &[(&str, &str)], job: &[(&str, &str)]) -> Resolved {
    let owned = |pairs: &[(&str, &str)]| -> Vec<_> {
        pairs.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect()
    };
    fenceline::step::settings::resolve(&owned(conf), &owned(job))
}

fn timeout(conf: &[(&str, &str)], job: &[(&str, &str)]) -> (u64, Origin, bool) {
    let Resolved { settings, in_force, .. } = resolve(conf, job);
    let origin = in_force.iter().find(|row| row.setting.key == "PMIxTimeout").unwrap().origin;
    (settings.timeout.as_secs(), origin, settings.timeout_is_strict)
}

#[test]
fn pmixenv_beats_the_job_which_beats_mpi_conf_which_beats_the_default() {
    let (key, site) = (("PMIxTimeout", "10"), ("PMIxEnv", "A=1; SLURM_PMIX_TIMEOUT=30;"));
    let job = [("SLURM_PMIX_TIMEOUT", "20")];
    assert_eq!(timeout(&[], &[]), (300, Origin::Default, false));
    assert_eq!(timeout(&[key], &[]), (10, Origin::Conf, false));
    assert_eq!(timeout(&[key], &job), (20, Origin::Job, false));
    assert_eq!(timeout(&[key, site], &job), (30, Origin::SiteEnv, false));
}

#[test]
fn only_a_jobs_timeout_below_the_sites_bounds_every_wait() {
    let is_strict = |conf, seconds| timeout(conf, &[("SLURM_PMIX_TIMEOUT", seconds)]).2;
    assert_eq!(["9", "10", "11"].map(|job| is_strict(&[("PMIxTimeout", "10")], job)), [true, false, false]);
    assert_eq!(["299", "300", "UNLIMITED"].map(|job| is_strict(&[], job)), [true, false, false]);
}

#[test]
fn a_grace_is_a_finite_number_of_seconds() {
    let grace = |value| resolve(&[("PMIxKillGrace", value)], &[]);
    assert_eq!(grace("0.25").settings.kill_grace, Duration::from_millis(250));
    for value in ["-1", "NaN", "inf", "1e300", "1,5", "2s"] {
        assert_eq!(grace(value).complaints.len(), 1, "{value}");
    }
}

#[test]
fn single_quotes_around_pmixenv_get_a_complaint() {
    assert_eq!(resolve(&[("PMIxEnv", "'A=1'")], &[]).complaints.len(), 1);
}

#[test]
fn letter_case_and_stray_spaces_do_not_matter() {
    let resolved = resolve(&[(" pmixdirectconn", "No ")], &[("SLURM_PMIX_FENCE", "\tRiNg ")]);
    assert_eq!((resolved.settings.direct_links, resolved.settings.algorithm), (false, Some(Algorithm::Ring)));
    assert_eq!(resolved.complaints, [""; 0]);
}

#[test]
fn switches_take_every_usual_spelling() {
    for (on, off) in [("1", "0"), ("true", "false"), ("yes", "no"), ("on", "off"), ("up", "down")] {
        let settings = resolve(&[("PMIxRecover", on), ("PMIxHierarchy", off)], &[]).settings;
        assert!(settings.recover && !settings.hierarchy, "{on} and {off}");
    }
}

#[test]
fn a_bad_value_is_named_in_one_line_and_yields_to_the_next() {
    let resolved = resolve(&[("PMIxTimeout", "10")], &[("SLURM_PMIX_TIMEOUT", "soon\ner")]);
    assert_eq!(resolved.settings.timeout, Duration::from_secs(10));
    let line = r#"SLURM_PMIX_TIMEOUT="soon\ner" is ignored: it takes a whole number of seconds, at least 1"#;
    assert_eq!(resolved.complaints, [line]);
}

#[test]
fn values_out_of_range_change_nothing() {
    for pair @ (key, _) in [
        ("PMIxTimeout", "0"),
        ("PMIxTimeout", "-1"),
        ("PMIxTimeout", "99999999999"),
        ("PMIxTreeWidth", "1"),
        ("PMIxTreeWidth", "1025"),
        ("PMIxLinkSpeed", "0"),
        ("PMIxLinkSpeed", "NaN"),
        ("PMIxLinkSpeed", "10G"),
        ("PMIxLinkSpeed", "25000"),
        ("PMIxDebug", "101"),
        ("PMIxCliTmpDirBase", "relative"),
        ("PMIxCollFence", "star"),
        ("PMIxRingOrder", "n[1-"),
        ("PMIxEnv", "A=1;B"),
        ("PMIxDirectConnUCX", "perhaps"),
    ] {
        let Resolved { settings, complaints, .. } = resolve(&[pair], &[]);
        assert_eq!(settings, resolve(&[], &[]).settings, "{pair:?}");
        assert!(matches!(&complaints[..], [line] if line.starts_with(key) && line.contains("in mpi.conf")));
    }
}

#[test]
fn empty_values_and_settings_without_meaning_are_accepted() {
    let job = [("SLURM_PMIX_FENCE", " "), ("SLURM_PMIX_DIRECT_CONN_UCX", "true"), ("UCX_TLS", "rc,sm")];
    let resolved = resolve(&[], &job);
    assert_eq!((resolved.settings, resolved.complaints), (resolve(&[], &[]).settings, vec![]));
}

#[test]
fn a_job_cannot_set_what_only_the_site_may() {
    let job = [("PMIxEnv", "A=1"), ("PMIxShareServerTopology", "no")];
    assert_eq!(resolve(&[], &job).settings, resolve(&[], &[]).settings);
}

#[test]
fn the_settings_page_lists_exactly_the_table() {
    let code = |text: &str| if text.is_empty() { String::new() } else { format!("`{text}`") };
    let rows = include_str!("../docs/settings.md").lines().filter(|line| line.starts_with("| `PMIx"));
    let mut page: Vec<Vec<_>> =
        rows.map(|row| row.split('|').skip(1).take(4).map(|cell| cell.trim().to_owned()).collect()).collect();
    let mut table: Vec<_> = TABLE
        .iter()
        .map(|row| vec![code(row.key), code(row.variable.unwrap_or("")), row.takes.into(), code(row.default)])
        .collect();
    page.sort();
    table.sort();
    assert_eq!(page, table);
}

#[test]
fn the_glue_declares_exactly_the_tables_keys() {
    let lines = include_str!("../slurm-glue/conf.c").lines();
    let glue: Vec<_> =
        lines.filter_map(|line| line.trim().strip_prefix("KEY(\"")?.strip_suffix("\"),")).collect();
    assert_eq!(glue, TABLE.iter().map(|row| row.key).collect::<Vec<_>>());
}
