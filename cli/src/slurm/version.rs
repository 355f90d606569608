//! The version of the installed Slurm.

use super::programs::output_of;
use std::fmt;

/// Slurm's version, packed as a plugin's `plugin_version` is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version(pub u32);

impl Version {
    /// slurmd is asked first, since it answers even when slurm.conf is broken.
    pub fn installed() -> Option<Self> {
        let of = |program| Self::parse(&output_of(program, &["-V"]).ok()?);
        ["slurmd", "srun", "/usr/sbin/slurmd"].into_iter().find_map(of)
    }

    /// Reads a text such as `slurm-wlm 22.05.8`.
    fn parse(banner: &str) -> Option<Self> {
        let mut numbers = banner.split_whitespace().nth(1)?.split(['.', '-']).map(|part| part.parse().ok());
        Some(Self(u32::from_be_bytes([0, numbers.next()??, numbers.next()??, numbers.next()??])))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [_, major, minor, micro] = self.0.to_be_bytes();
        write!(f, "{major}.{minor:02}.{micro}")
    }
}

#[cfg(test)]
mod tests {
    use super::Version;

    #[test]
    fn banners_are_read() {
        assert_eq!(Version::parse("slurm-wlm 22.05.8\n"), Some(Version(0x16_05_08)));
        assert_eq!(Version::parse("slurm 26.05.0-0rc1").unwrap().to_string(), "26.05.0");
        assert_eq!(Version::parse("slurm"), None);
    }
}
