//! Turns a `--multi-prog` file into applications.

use super::{App, Rank};

/// One application for each line that gives a program to a rank. As in Slurm, a rank belongs to the
/// first line that names it. Returns `None` if a rank is left without one.
pub fn apps(config: &str, size: u32) -> Option<Vec<App>> {
    let mut taken = vec![false; size as usize];
    let mut apps = Vec::new();
    for line in config.replace("\\\n", "").lines().map(str::trim) {
        let Some((ranks, command)) = line.split_once(char::is_whitespace) else { continue };
        if line.starts_with('#') {
            continue;
        }
        let named =
            ranks.split(',').filter_map(|item| bounds(item, size)).flat_map(|(first, end)| first..end);
        let fresh = named.filter(|&rank| !std::mem::replace(&mut taken[rank as usize], true));
        let app = App { ranks: fresh.map(Rank).collect(), command: Some(command.trim().into()) };
        if !app.ranks.is_empty() {
            apps.push(app);
        }
    }
    taken.iter().all(|taken| *taken).then_some(apps)
}

fn bounds(item: &str, size: u32) -> Option<(u32, u32)> {
    if item == "*" {
        return Some((0, size));
    }
    let (first, last) = item.split_once('-').unwrap_or((item, item));
    Some((first.parse().ok()?, last.parse::<u32>().ok()?.saturating_add(1).min(size)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_line_that_gets_a_rank_is_an_application() {
        let apps = apps("# 0 note\n\n 1,3-4 a x\\\n y\r\n9 unused\n*\tb\n", 6).unwrap();
        let seen: Vec<_> =
            apps.iter().map(|app| (app.ranks.to_string(), app.command.clone().unwrap())).collect();
        assert_eq!(seen, [("1,3-4".into(), "a x y".into()), ("0,2,5".into(), "b".into())]);
    }

    #[test]
    fn a_rank_without_a_program_is_noticed() {
        assert_eq!(apps("0 a\n", 2), None);
    }
}
