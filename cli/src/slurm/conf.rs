//! Reads slurm.conf and mpi.conf by Slurm's rules, and also keeps the text that Slurm would ignore.

use anyhow::{Context, Result, bail, ensure};
use std::path::{Path, PathBuf};
use std::{env, fmt, fs};

const DEEPEST_INCLUDE: usize = 16;

/// A line of a file.
#[derive(Clone, Debug)]
pub struct Place {
    pub file: PathBuf,
    pub line: usize,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file.display(), self.line)
    }
}

#[derive(Debug)]
pub struct Entry {
    pub key: String,
    pub value: String,
    pub place: Place,
    /// What follows the value. Only a record such as `NodeName` gives it a meaning.
    pub rest: String,
}

#[derive(Debug, Default)]
pub struct Conf {
    pub entries: Vec<Entry>,
    /// Lines that do not start with an assignment.
    pub unread: Vec<(Place, String)>,
}

/// Where Slurm's programs find slurm.conf.
pub fn locate() -> Result<PathBuf> {
    if let Some(path) = env::var_os("SLURM_CONF") {
        return Ok(path.into());
    }
    // A Slurm that the site built looks under its own prefix.
    let path = env::var_os("PATH").unwrap_or_default();
    let bin = env::split_paths(&path).find(|directory| directory.join("srun").is_file());
    let prefixed = bin.and_then(|bin| Some(bin.parent()?.join("etc/slurm.conf")));
    let usual = ["/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf"].map(PathBuf::from);
    let found = prefixed.into_iter().chain(usual).find(|path| path.exists());
    found.context("found no slurm.conf in /etc/slurm, /run/slurm/conf or Slurm's prefix")
}

impl Conf {
    /// `home` is slurm.conf's directory, where relative includes start.
    pub fn read(file: &Path, home: &Path) -> Result<Self> {
        let mut conf = Self::default();
        conf.add_file(file, home, 0)?;
        Ok(conf)
    }

    /// The last assignment wins, and a key's case does not matter.
    pub fn get(&self, key: &str) -> Option<&Entry> {
        self.entries.iter().rfind(|entry| entry.key.eq_ignore_ascii_case(key))
    }

    pub fn value(&self, key: &str) -> Option<&str> {
        self.get(key).map(|entry| entry.value.as_str())
    }

    fn add_file(&mut self, file: &Path, home: &Path, depth: usize) -> Result<()> {
        let bytes = fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
        ensure!(!bytes.contains(&0), "{} holds NUL bytes, as UTF-16 does; save it as UTF-8", file.display());
        let contents = String::from_utf8_lossy(&bytes);
        ensure!(
            !contents.lines().any(|line| trim(line).contains('\r')),
            "{} ends lines with CR alone, and Slurm reads them as one; save it with LF",
            file.display()
        );
        for (line, text) in logical_lines(&contents) {
            let place = Place { file: file.into(), line };
            if let Some(name) = included(&text) {
                ensure!(depth < DEEPEST_INCLUDE, "{place}: the files include each other without end");
                let name = self.expand(name).with_context(|| place.to_string())?;
                let added = self.add_file(&home.join(name), home, depth + 1);
                if depth == 0 { added.with_context(|| format!("Include at {place}"))? } else { added? }
            } else if let Some((key, value, rest)) = assignment(&text) {
                self.entries.push(Entry { key: key.into(), value: value.into(), place, rest: rest.into() });
            } else if !trim(&text).is_empty() {
                self.unread.push((place, trim(&text).into()));
            }
        }
        Ok(())
    }

    /// `%c` in an included file's name is the cluster's name.
    fn expand(&self, name: &str) -> Result<String> {
        match self.value("ClusterName") {
            _ if !name.contains("%c") => Ok(name.into()),
            Some(cluster) => Ok(name.replace("%c", &cluster.to_lowercase())),
            None => bail!("%c is used before ClusterName is set"),
        }
    }
}

/// C's `isspace`: a no-break space is not one.
fn is_space(character: char) -> bool {
    character.is_ascii_whitespace() || character == '\x0b'
}

fn trim(text: &str) -> &str {
    text.trim_matches(is_space)
}

/// Lines without their comments and escapes, joined where they continue, each with the number of its first
/// physical line.
fn logical_lines(text: &str) -> Vec<(usize, String)> {
    let mut lines = Vec::new();
    let mut continued = None;
    for (physical, number) in text.split('\n').zip(1..) {
        let (first, mut line) = continued.take().unwrap_or((number, String::new()));
        if append_unescaped(&mut line, physical) {
            continued = Some((first, line));
        } else {
            lines.push((first, line));
        }
    }
    lines.extend(continued);
    lines
}

/// Returns whether the line goes on in the next. Quotes do not protect a `#`.
fn append_unescaped(line: &mut String, physical: &str) -> bool {
    let mut characters = physical.chars();
    while let Some(character) = characters.next() {
        let rest = characters.as_str();
        let after_spaces = || rest.trim_start_matches(is_space);
        match character {
            '#' => break,
            '\\' if !rest.starts_with('#') && matches!(after_spaces().chars().next(), None | Some('#')) => {
                return true;
            }
            '\\' => line.extend(characters.next()),
            _ => line.push(character),
        }
    }
    false
}

/// The file that an `Include` line names. Slurm recognises the directive only at the very start of a line.
fn included(line: &str) -> Option<&str> {
    let (word, rest) = line.split_once(is_space)?;
    word.eq_ignore_ascii_case("include").then(|| trim(rest).split(is_space).next())?
}

/// The key, the value and the rest of the line.
fn assignment(line: &str) -> Option<(&str, &str, &str)> {
    let (key, after) = line.split_once('=')?;
    let key = trim(key.strip_suffix(['-', '*', '+', '/']).unwrap_or(key));
    let after = trim(after);
    let is_name = key.chars().all(|c| c.is_ascii_alphanumeric() || "_.".contains(c));
    if key.is_empty() || !is_name || after.is_empty() {
        return None;
    }
    let quoted = after.strip_prefix('"').and_then(|inside| inside.split_once('"'));
    let quoted = quoted.filter(|(_, rest)| rest.chars().next().is_none_or(is_space));
    let (value, rest) = quoted.or_else(|| after.split_once(is_space)).unwrap_or((after, ""));
    Some((key, value, trim(rest)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_holds_one_assignment() {
        assert_eq!(assignment(" Key = 5 \r"), Some(("Key", "5", "")));
        assert_eq!(assignment("A=\"x y\" B=2"), Some(("A", "x y", "B=2")));
        assert_eq!(assignment("A=\"x\"y"), Some(("A", "\"x\"y", "")));
        assert_eq!(assignment("A+=B=1;C=2"), Some(("A", "B=1;C=2", "")));
        for line in ["A=", "A 5", "A: b=1", "\u{feff}A=1", "A\u{a0}=1"] {
            assert_eq!(assignment(line), None, "{line}");
        }
    }

    #[test]
    fn comments_escapes_and_continuations_are_undone() {
        let lines = logical_lines("A=1 # one\nB=x\\#y\\\\\nC=a\\ # more\r\nb");
        assert_eq!(lines, [(1, "A=1 ".into()), (2, "B=x#y\\".into()), (3, "C=ab".into())]);
    }

    #[test]
    fn an_indented_include_is_none() {
        assert_eq!(included("INCLUDE  more.conf\r"), Some("more.conf"));
        assert_eq!(included(" include more.conf"), None);
    }
}
