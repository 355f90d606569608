//! Remote ranks' data that slurmstepd has sent unasked, so that a get of it need not leave this process.

use bytes::Bytes;
use fenceline_common::step::Rank;
use std::{collections::HashMap, time::Instant};

/// What a job's memory limit has to bear for data that its ranks may never want.
const MOST_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct Pushed {
    data: HashMap<Rank, Bytes>,
    /// All that has come since the data was last dropped.
    bytes: usize,
    /// When all of it is to be dropped.
    pub expiry: Option<Instant>,
}

impl Pushed {
    pub fn insert(&mut self, expiry: Instant, rank: Rank, data: Bytes) {
        if self.bytes + data.len() > MOST_BYTES {
            self.clear();
        }
        self.expiry = Some(self.expiry.map_or(expiry, |earlier| earlier.min(expiry)));
        self.bytes += data.len();
        self.data.insert(rank, data);
    }

    /// The rank's data, if it holds the key. It is dropped either way, since libpmix keeps what it is given next.
    pub fn take(&mut self, now: Instant, rank: Rank, packed_key: Option<&Bytes>) -> Option<Bytes> {
        self.expire(now);
        self.data
            .remove(&rank)
            .filter(|data| packed_key.is_some_and(|key| memchr::memmem::find(data, key).is_some()))
    }

    pub fn expire(&mut self, now: Instant) {
        if self.expiry.is_some_and(|expiry| expiry <= now) {
            self.clear();
        }
    }

    pub fn clear(&mut self) {
        *self = Self::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    const LIFE: Duration = Duration::from_secs(1);

    fn holding_a_colour(now: Instant) -> Pushed {
        let mut pushed = Pushed::default();
        pushed.insert(now + LIFE, Rank(3), "colour=red".into());
        pushed
    }

    #[test]
    fn data_answers_one_get_of_a_key_that_it_holds() {
        let (now, colour) = (Instant::now(), Bytes::from("colour"));
        for (key, is_answered) in [(Some("colour"), true), (Some("size"), false), (None, false)] {
            let mut pushed = holding_a_colour(now);
            assert_eq!(pushed.take(now, Rank(3), key.map(Bytes::from).as_ref()).is_some(), is_answered);
            assert_eq!(pushed.take(now, Rank(3), Some(&colour)), None);
        }
    }

    #[test]
    fn later_data_does_not_prolong_the_life_of_earlier() {
        let now = Instant::now();
        let mut pushed = holding_a_colour(now);
        pushed.insert(now + 2 * LIFE, Rank(4), "colour=blue".into());
        assert_eq!(pushed.take(now + LIFE, Rank(3), Some(&"colour".into())), None);
        assert_eq!(pushed.expiry, None);
    }

    #[test]
    fn old_data_gives_way_at_the_limit() {
        let now = Instant::now();
        let mut pushed = holding_a_colour(now);
        pushed.insert(now, Rank(4), vec![0; MOST_BYTES].into());
        assert_eq!(Vec::from_iter(pushed.data.keys()), [&Rank(4)]);
    }
}
