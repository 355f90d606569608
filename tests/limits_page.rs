//! `docs/security.md` lists every limit, with the value that the source gives it.

use std::collections::BTreeMap;

/// Reads `256 * MIB`, `256 MiB`, `1 << 20` or `65_536`.
fn number(text: &str) -> u64 {
    match text.split(' ').collect::<Vec<_>>()[..] {
        [count, "*", "MIB"] | [count, "MiB"] => number(count) << 20,
        [base, "<<", shift] => number(base) << number(shift),
        _ => text.replace('_', "").parse().unwrap_or_else(|_| panic!("cannot read the limit {text:?}")),
    }
}

#[test]
fn the_security_page_lists_every_limit() {
    let constant = |line: &'static str| {
        let (name, rest) = line.strip_prefix("pub const ")?.split_once(':')?;
        Some((name, number(rest.split_once("= ")?.1.trim_end_matches(';'))))
    };
    let row = |line: &'static str| {
        let (name, rest) = line.strip_prefix("| `")?.split_once("` | ")?;
        Some((name, number(rest.split_once(" |")?.0)))
    };
    let source: BTreeMap<_, _> =
        include_str!("../common/src/step/limits.rs").lines().filter_map(constant).collect();
    let section = include_str!("../docs/security.md").split("\n## ").find(|text| text.starts_with("Limits"));
    let page: BTreeMap<_, _> = section.unwrap().lines().filter_map(row).collect();
    assert_eq!(source["FRAME_BYTES"], fenceline::step::limits::FRAME_BYTES);
    assert_eq!(page, source);
}
