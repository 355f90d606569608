//! Puts a collective's result together in the server. slurmstepd passes it on as it comes, while it is still in the
//! processor's cache, and holds only what the server has yet to read.

use crate::step::{Failure, Payload};
use crate::{Reply, Ticket};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// Pieces of the result of the call with this ticket. Its answer follows the last, and has no data of its own.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub ticket: Ticket,
    /// The length of the whole result.
    pub total: u64,
    /// Each piece's offset in the result, and its length.
    pub spans: Vec<(u64, u32)>,
    pub data: Payload,
}

/// The results whose answers have yet to come.
#[derive(Default)]
pub struct Parts(BTreeMap<Ticket, Vec<u8>>);

impl Parts {
    pub fn add(&mut self, part: Part) {
        let result = self.0.entry(part.ticket).or_insert_with(|| vec![0; part.total as usize]);
        let mut data = part.data.joined();
        for (offset, length) in part.spans {
            result[offset as usize..][..length as usize].copy_from_slice(&data.split_to(length as usize));
        }
    }

    /// Gives an answer the data that came ahead of it, if any did. A failure drops that data.
    pub fn complete(&mut self, ticket: Ticket, answer: &mut Result<Reply, Failure>) {
        if let (Some(result), Ok(Reply::Collective { data, .. })) = (self.0.remove(&ticket), answer) {
            *data = Bytes::from(result).into();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn part(ticket: u64, spans: &[(u64, u32)], data: &'static str) -> Part {
        Part { ticket: Ticket(ticket), total: 4, spans: spans.into(), data: Bytes::from(data).into() }
    }

    fn answer(data: &'static str) -> Result<Reply, Failure> {
        Ok(Reply::Collective { data: Bytes::from(data).into(), context_id: None })
    }

    #[test]
    fn each_call_gets_its_own_parts_in_order_and_a_failure_drops_them() {
        let mut parts = Parts::default();
        parts.add(part(1, &[(3, 1), (0, 1)], "da"));
        parts.add(part(2, &[(0, 2)], "xy"));
        parts.add(part(1, &[(1, 2)], "bc"));
        let mut answers = [answer(""), Err(Failure::Timeout), answer("whole")];
        for (answer, ticket) in answers.iter_mut().zip(1..) {
            parts.complete(Ticket(ticket), answer);
        }
        assert_eq!(answers, [answer("abcd"), Err(Failure::Timeout), answer("whole")]);
        assert!(parts.0.is_empty());
    }
}
