use std::fmt;

/// A release of libpmix: its major, minor and micro numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u16, pub u16, pub u16);

impl Version {
    pub const OLDEST: Self = Self(4, 2, 0);

    /// Reads the first version in a text such as `OpenPMIx 5.0.7 (PMIx Standard: 5.1)`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut numbers =
            text.trim_start_matches(|c: char| !c.is_ascii_digit()).split(|c: char| !c.is_ascii_digit());
        let mut next = || numbers.next()?.parse().ok();
        Some(Self(next()?, next()?, next().unwrap_or(0)))
    }

    pub fn major(self) -> u16 {
        self.0
    }

    /// Whether what Fenceline assumes has been checked against this release's source.
    pub fn is_seen(self) -> bool {
        matches!(self, Self(4, 2, 0..=9) | Self(5, 0, 0..=11) | Self(6, 0 | 1, 0) | Self(7, 0, 0))
    }

    /// Whether it is one of the seen releases from `first` to `last`.
    pub fn is_among(self, first: Self, last: Self) -> bool {
        self.is_seen() && (first..=last).contains(&self)
    }

    pub fn starts_with(self, numbers: &[u16]) -> bool {
        [self.0, self.1, self.2].starts_with(numbers)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}

#[cfg(test)]
mod tests {
    use super::Version;

    #[test]
    fn versions_are_read_from_libpmixs_banner() {
        assert_eq!(Version::parse("OpenPMIx 4.2.2 (PMIx Standard: 4.2)"), Some(Version(4, 2, 2)));
        assert_eq!(Version::parse("7.0.0rc1"), Some(Version(7, 0, 0)));
        assert_eq!(Version::parse("unknown"), None);
    }

    #[test]
    fn a_range_holds_no_release_that_has_not_been_seen() {
        let (first, last) = (Version(4, 2, 0), Version(6, 1, 0));
        assert!(Version(5, 0, 11).is_among(first, last));
        assert!(!Version(5, 0, 12).is_among(first, last));
    }

    #[test]
    fn a_job_names_whole_numbers_of_a_version() {
        assert!(Version(5, 0, 11).starts_with(&[5]));
        assert!(!Version(5, 0, 11).starts_with(&[5, 0, 1]));
    }
}
