//! All that differs between libpmix versions.

use crate::step::Kind;
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    pub major: u16,
    pub minor: u16,
}

impl Version {
    pub const OLDEST: Self = Self { major: 4, minor: 2 };

    /// Reads the first number of a text such as `OpenPMIx 5.0.7 (PMIx Standard: 5.1)`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut numbers =
            text.trim_start_matches(|c: char| !c.is_ascii_digit()).split(|c: char| !c.is_ascii_digit());
        Some(Self { major: numbers.next()?.parse().ok()?, minor: numbers.next()?.parse().ok()? })
    }

    /// Whether a client's greeting, and the order in which it is handled, have been checked against the source.
    pub(super) fn greeting_is_known(self) -> bool {
        self.major <= 7
    }

    /// Whether the way to the progress thread's event loop has been checked against the source.
    pub(super) fn event_loop_is_known(self) -> bool {
        self.major <= 7
    }

    /// Whether it searches its keys one by one, in a way that has been checked against the source.
    pub(super) fn dictionary_is_known(self) -> bool {
        self == Self { major: 5, minor: 0 }
    }

    /// Whether the private way into the `hash` store has been checked against the source.
    pub(super) fn store_is_known(self) -> bool {
        matches!((self.major, self.minor), (4, 2) | (5, 0))
    }

    /// 4 and 5 answer a greeting before they tell their host of the client; later ones after.
    pub(super) fn answers_before_connected(self) -> bool {
        self.major <= 5
    }

    /// `hash` is the fastest for ordinary steps, needs no files, and is the one store that clients of
    /// every version share. It gives each client its own copy of the job's description, though, so
    /// large steps use shared memory where that is safe: 4's store makes its files in a directory that it
    /// gives to the user, and from 6 on the store also holds fence data, and aborts when it fills.
    pub(super) fn store_for(self, ranks: u32) -> &'static str {
        if self.major == 5 && ranks > super::describe::LARGE_STEP { "shmem2,hash" } else { "hash" }
    }

    /// 4 and 5 share one format for a fence's data.
    pub(super) fn fence_data_is_known(self) -> bool {
        self.major <= 5
    }

    /// 4 and 5 number the ranks in a fence's data by the namespaces that each node happens to host.
    pub(super) fn tells_namespaces_apart(self) -> bool {
        self.major >= 6
    }

    /// 4 and 5 tell only the rank that spawned another step which of its ranks share the node.
    pub(super) fn tells_all_of_neighbours(self) -> bool {
        self.major >= 6
    }

    /// A client of 7 refuses another step's whole description if it has more than one application.
    pub(super) fn reads_several_apps_of_others(self) -> bool {
        self.major <= 6
    }

    /// 4 and 5 hand over a group's data as one packed object; later ones as an entry for each rank.
    pub(super) fn packs_group_data(self) -> bool {
        self.major <= 5
    }

    /// 5 makes the upcall twice, with one context, if the first is not answered on the spot.
    pub(super) fn repeats_local_destruct(self) -> bool {
        self.major == 5
    }

    /// Whether libpmix leaves a timer of its own running during the upcall. It frees the call when that
    /// fires, or in 4's groups crashes, so the host must answer first.
    pub(super) fn times_out_by_itself(self, kind: &Kind) -> bool {
        match kind {
            Kind::Fence => false,
            Kind::Connect | Kind::Disconnect => self.major <= 6,
            Kind::Construct(_) | Kind::Destruct(_) => self.major == 4,
        }
    }

    /// 4 to 6 free a collective within the node once for each member that goes at the same moment.
    pub(super) fn needs_single_file(self) -> bool {
        self.major <= 6
    }

    /// When a rank goes, 4 to 6 end a collective that lies within the node without their host. The way
    /// around that is checked for 4 and 5.
    pub(super) fn must_not_see_whole_step(self) -> bool {
        self.major <= 5
    }

    /// 5 and 6 give a fence's error to the first local rank, and success to the others.
    pub fn fence_errors_reach_all(self) -> bool {
        !matches!(self.major, 5 | 6)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

#[cfg(test)]
mod tests {
    use super::Version;

    #[test]
    fn versions_are_read_from_libpmixs_banner() {
        assert_eq!(Version::parse("OpenPMIx 4.2.2 (PMIx Standard: 4.2)"), Some(Version::OLDEST));
        assert_eq!(Version::parse("7.0.0rc1"), Some(Version { major: 7, minor: 0 }));
        assert_eq!(Version::parse("unknown"), None);
    }
}
