//! Slurm's notation for lists of node names: `n[0-3,7],login`.

/// A list longer than any cluster is a mistake, and is not expanded.
pub const MOST_NAMES: usize = 1 << 20;

/// Folds neighbouring names that differ only in a final number. The order is kept.
pub fn fold<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let split: Vec<_> = names.into_iter().map(split_number).collect();
    let family = |a: &(&str, &str), b: &(&str, &str)| a.0 == b.0 && !a.1.is_empty() && !b.1.is_empty();
    let fold_family = |names: &[(&str, &str)]| {
        if let [(prefix, digits)] = names {
            return format!("{prefix}{digits}");
        }
        let runs = names.chunk_by(|a, b| successor(a.1).as_deref() == Some(b.1)).map(|run| match run {
            [first, .., last] => format!("{}-{}", first.1, last.1),
            _ => run[0].1.to_owned(),
        });
        format!("{}[{}]", names[0].0, runs.collect::<Vec<_>>().join(","))
    };
    split.chunk_by(family).map(fold_family).collect::<Vec<_>>().join(",")
}

fn split_number(name: &str) -> (&str, &str) {
    name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len())
}

fn successor(digits: &str) -> Option<String> {
    Some(format!("{:01$}", digits.parse::<u64>().ok()?.checked_add(1)?, digits.len()))
}

/// The names in a list, in its order, or `None` if it is malformed.
pub fn expand(list: &str) -> Option<Vec<String>> {
    let mut in_brackets = false;
    let separates = |c: char| {
        in_brackets = (in_brackets || c == '[') && c != ']';
        !in_brackets && (c == ',' || c.is_whitespace())
    };
    let mut names = Vec::new();
    for pattern in list.split(separates).filter(|pattern| !pattern.is_empty()) {
        names.extend(expand_pattern(pattern, MOST_NAMES.checked_sub(names.len())?)?);
    }
    Some(names)
}

fn expand_pattern(mut pattern: &str, room: usize) -> Option<Vec<String>> {
    const LONGEST_NAME: usize = 255;
    let mut names = vec![String::new()];
    while let Some((text, rest)) = pattern.split_once('[') {
        let (ranges, rest) = rest.split_once(']')?;
        let mut longer = Vec::new();
        for name in &names {
            for range in ranges.split(',').map(str::trim) {
                let (first, last) = range.split_once('-').unwrap_or((range, range));
                let (low, high): (u64, u64) = (first.parse().ok()?, last.parse().ok()?);
                let too_long = name.len() + text.len() + first.len() > LONGEST_NAME;
                if too_long || high.checked_sub(low)? >= (room - longer.len()) as u64 {
                    return None;
                }
                longer.extend((low..=high).map(|number| format!("{name}{text}{number:00$}", first.len())));
            }
        }
        (names, pattern) = (longer, rest);
    }
    let sound = !pattern.contains(']') && pattern.len() <= LONGEST_NAME;
    sound.then(|| names.into_iter().map(|name| name + pattern).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folding_undoes_expanding() {
        for list in ["n[0-3,7],login", "n[08-11]", "n[9-10],m1", "n[3,1-2]", "a"] {
            assert_eq!(fold(expand(list).unwrap().iter().map(String::as_str)), list);
        }
        assert_eq!(expand("r[1-2]n[0,5] x").unwrap(), ["r1n0", "r1n5", "r2n0", "r2n5", "x"]);
    }

    #[test]
    fn malformed_and_huge_lists_are_refused() {
        for list in ["n[1", "n1]", "n[3-1]", "n[a]", "n[0-99999999999]"] {
            assert_eq!(expand(list), None, "{list}");
        }
    }
}
