//! Which messages from peers are acted on.

use super::context::Context;
use crate::step::{Peer, StepId};
use crate::wire::{Broadcast, HeadMessage, Message};

#[derive(Debug, PartialEq)]
pub enum Disposition {
    Accept(Message),
    Drop,
    /// It names this step, which must be looked up first.
    Hold(StepId, Message),
    /// The sender's step lives on and waits for this one, which has taken it for dead. It must be told.
    TurnAway,
}

pub fn admit(cx: &Context, from: Peer, message: Message) -> Disposition {
    let is_allowed = !cx.status.has_finished()
        && !cx.tree.is_dead(from)
        && (from.step == cx.me.step || may_come_from_another_step(&message, cx.me))
        && (!cx.steps.is_gone(from.step) || may_come_from_an_ended_step(&message))
        && (cx.status.serves_ranks() || matters_while_ending(&message));
    if !is_allowed {
        return Disposition::Drop;
    }
    if let Some(step) = cx.steps.first_unknown(message.steps()) {
        return Disposition::Hold(step, message);
    }
    match message {
        Message::Ping | Message::HeadMessage(HeadMessage::Welcome { .. })
            if cx.steps.has_given_up_on(from.step) =>
        {
            Disposition::TurnAway
        }
        // Another step's cancel is its own business, but the rank that died of it is lost to us too.
        Message::Broadcast(Broadcast::Cancelled { victim: Some((proc, loss)), .. })
            if from.step != cx.me.step =>
        {
            Disposition::Accept(Message::Broadcast(Broadcast::RankLost(proc, loss)))
        }
        message => Disposition::Accept(message),
    }
}

/// Another step shares collectives and gets with this one, and tells of their losses. It has no say in this
/// step's tree or its end.
fn may_come_from_another_step(message: &Message, me: Peer) -> bool {
    match message {
        Message::Broadcast(Broadcast::Refused(..) | Broadcast::RankLost(..)) => true,
        Message::Broadcast(Broadcast::NodeLost { peer, .. }) => *peer != me,
        Message::Broadcast(Broadcast::Cancelled { victim, .. }) => victim.is_some(),
        Message::Broadcast(_) | Message::Done | Message::Routed { .. } | Message::StepFound(..) => false,
        _ => !message.is_optional(),
    }
}

/// A step that has ended may still deliver its part of a round, and its questions are answered.
fn may_come_from_an_ended_step(message: &Message) -> bool {
    matches!(
        message,
        Message::Release { .. }
            | Message::Chunk { .. }
            | Message::HeadMessage(_)
            | Message::StallProbe { .. }
            | Message::Ping
    )
}

/// A node that is ending the step does no more work for ranks. It still shows that it lives, and passes on
/// what the step's end needs.
fn matters_while_ending(message: &Message) -> bool {
    message.is_optional()
        || matches!(
            message,
            Message::Ping
                | Message::Pong
                | Message::StallProbe { .. }
                | Message::Broadcast(_)
                | Message::Done
                | Message::Print { .. }
        )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::lifecycle::Lifecycle;
    use crate::engine::testing::{OTHER_HEAD, context, peer};

    #[test]
    fn another_step_cannot_end_this_one() {
        let cx = context(0, &[]);
        let given_up = Broadcast::NodeLost { peer: cx.me, had_finished: false };
        for broadcast in [Broadcast::Abort, Broadcast::Over, given_up] {
            let message = Message::Broadcast(broadcast);
            assert_eq!(admit(&cx, OTHER_HEAD, message.clone()), Disposition::Drop);
            assert_eq!(admit(&cx, peer(1), message.clone()), Disposition::Accept(message));
        }
    }

    #[test]
    fn a_question_about_an_unknown_step_is_held() {
        let message = Message::FindStep(StepId(9));
        assert_eq!(admit(&context(0, &[]), peer(1), message.clone()), Disposition::Hold(StepId(9), message));
    }

    #[test]
    fn a_node_that_ends_the_step_answers_pings_and_does_no_work() {
        let mut cx = context(0, &[]);
        Lifecycle::new(true).fault(&mut cx, "a reason".into());
        assert_eq!(admit(&cx, peer(1), Message::Ping), Disposition::Accept(Message::Ping));
        assert_eq!(admit(&cx, peer(1), Message::Withdrawn { serial: 1 }), Disposition::Drop);
    }
}
