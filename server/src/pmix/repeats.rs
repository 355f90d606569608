//! At every collecting fence libpmix hands over all that the node's ranks have ever committed. If that is
//! the same, byte for byte, as what the fence's members already have, it is left out.

use bytes::Bytes;
use fenceline_common::step::ProcList;

/// What a fence carries, to be confirmed when it succeeds.
pub struct Receipt {
    edition: u64,
    /// `None` is the whole step.
    audience: Option<ProcList>,
}

#[derive(Default)]
pub struct Repeats {
    latest: Bytes,
    /// Tells `latest` from any data before it.
    edition: u64,
    everyone_has_it: bool,
    /// The last subset that has been given it.
    subset: Option<ProcList>,
}

impl Repeats {
    /// `subset` is `None` for the whole step.
    pub fn trim(&mut self, data: Bytes, subset: Option<&ProcList>) -> (Bytes, Receipt) {
        if data != self.latest {
            self.forget();
            self.latest = data.clone();
        }
        let is_known = self.everyone_has_it || (subset.is_some() && subset == self.subset.as_ref());
        (
            if is_known { Bytes::new() } else { data },
            Receipt { edition: self.edition, audience: subset.cloned() },
        )
    }

    pub fn confirm(&mut self, receipt: Receipt) {
        match receipt.audience {
            _ if receipt.edition != self.edition => {}
            Some(subset) => self.subset = Some(subset),
            None => self.everyone_has_it = true,
        }
    }

    /// Ranks' data has gone out another way, so others may hold values that no fence has seen.
    pub fn forget(&mut self) {
        *self = Self { edition: self.edition + 1, ..Self::default() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use fenceline_common::step::{Rank, StepId};

    /// Returns whether the data was sent.
    fn fence(repeats: &mut Repeats, data: &'static str, subset: Option<&ProcList>) -> bool {
        let (sent, receipt) = repeats.trim(data.into(), subset);
        repeats.confirm(receipt);
        !sent.is_empty()
    }

    #[test]
    fn data_is_left_out_only_for_members_that_have_just_that() {
        let (mut repeats, subset) = (Repeats::default(), ProcList::listed(StepId(0), [Rank(0), Rank(1)]));
        assert!(fence(&mut repeats, "a", Some(&subset)));
        assert!(!fence(&mut repeats, "a", Some(&subset)));
        assert!(fence(&mut repeats, "a", None));
        assert!(!fence(&mut repeats, "a", None));
        assert!(fence(&mut repeats, "b", Some(&subset)));
        assert!(fence(&mut repeats, "a", None));
    }

    #[test]
    fn a_fence_that_failed_or_was_overtaken_by_a_get_proves_nothing() {
        let mut repeats = Repeats::default();
        let (_, overtaken) = repeats.trim("a".into(), None);
        repeats.forget();
        repeats.trim("a".into(), None);
        repeats.confirm(overtaken);
        assert!(fence(&mut repeats, "a", None));
    }
}
