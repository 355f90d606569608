//! Requests for names that the head cannot answer yet.

use crate::step::{Budget, Peer, Reservation, limits, size_in_bytes};
use crate::wire::NameRequest;
use bytes::Bytes;
use std::collections::{BTreeMap, BTreeSet};

/// A node, and its number for a request.
pub type RequestId = (Peer, u64);

/// Each request has a place, which counts up in the order of their coming.
#[derive(Default)]
pub struct Waiting {
    requests: BTreeMap<u64, (RequestId, NameRequest, Reservation)>,
    by_id: BTreeMap<RequestId, u64>,
    /// The lookups, under each of their keys.
    by_key: BTreeSet<(Bytes, u64)>,
    next_place: u64,
    budget: Budget<{ limits::WAITING_NAME_BYTES }, { limits::WAITING_REQUESTS }>,
}

fn awaited_keys(request: &NameRequest) -> &[Bytes] {
    match request {
        NameRequest::Lookup(_, lookup) => &lookup.keys,
        NameRequest::Publish(_) | NameRequest::Remove(_) => &[],
    }
}

fn memory(request: &NameRequest) -> u64 {
    /// A key's own allocation, and its entry in the index.
    const KEY_OVERHEAD: u64 = 192;
    size_in_bytes(request) + KEY_OVERHEAD * awaited_keys(request).len() as u64
}

impl Waiting {
    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub fn has_room_for(&self, request: &NameRequest) -> bool {
        self.budget.has_room(memory(request))
    }

    pub fn push(&mut self, id: RequestId, request: NameRequest) {
        let place = self.next_place;
        self.next_place += 1;
        self.by_id.insert(id, place);
        self.by_key.extend(awaited_keys(&request).iter().map(|key| (key.clone(), place)));
        let room = self.budget.reserve(memory(&request));
        self.requests.insert(place, (id, request, room));
    }

    pub fn remove(&mut self, id: RequestId) -> Option<NameRequest> {
        let place = self.by_id.remove(&id)?;
        let (_, request, _) = self.requests.remove(&place)?;
        for key in awaited_keys(&request) {
            self.by_key.remove(&(key.clone(), place));
        }
        Some(request)
    }

    /// Oldest first.
    pub fn all(&self) -> impl Iterator<Item = (RequestId, &NameRequest)> {
        self.requests.values().map(|(id, request, _)| (*id, request))
    }

    /// The oldest lookup of this key from this place on, with its place.
    pub fn next_lookup(&self, key: &Bytes, from: u64) -> Option<(u64, RequestId, &NameRequest)> {
        let (_, place) = self.by_key.range((key.clone(), from)..=(key.clone(), u64::MAX)).next()?;
        self.requests.get(place).map(|(id, request, _)| (*place, *id, request))
    }
}
