use super::*;
use crate::engine::testing::{context, peer, proc};

const RECOVER: &[(&str, &str)] = &[("PMIxRecover", "yes")];

/// Node n0, with both its ranks connected.
fn running(conf: &[(&str, &str)]) -> (Lifecycle, Context) {
    let (mut lifecycle, mut cx) = (Lifecycle::new(true), context(0, conf));
    for rank in 0..2 {
        lifecycle.rank_changed(&mut cx, Rank(rank), RankEvent::Connected);
    }
    (lifecycle, cx)
}

#[test]
fn what_each_loss_means() {
    use Consequence::{End, GracePeriod, Nothing, Reported};
    let rank = |loss| Failure::RankLost(proc(1), loss);
    let (crashed, killed) =
        (rank(Loss::Unfinalized(Exit::Signal(11))), rank(Loss::Unfinalized(Exit::Signal(9))));
    let finished = rank(Loss::Finished(Exit::Code(0)));
    let go_on = &[("PMIxEndOnLostRank", "no")][..];
    for (conf, failure, is_needed, expected) in [
        (&[][..], &crashed, false, End { code: 139 }),
        (&[], &killed, false, GracePeriod { code: 137, is_vague: false }),
        (&[], &finished, false, Nothing),
        (&[], &finished, true, End { code: 1 }),
        (&[], &Failure::NodeLost(peer(3)), false, End { code: 1 }),
        (go_on, &crashed, false, Nothing),
        (go_on, &crashed, true, Reported),
        (go_on, &Failure::StepGone(StepId(1)), false, End { code: 1 }),
        (RECOVER, &crashed, false, Reported),
        (RECOVER, &Failure::StepGone(StepId(1)), false, Reported),
    ] {
        let found = policy::consequence(&running(conf).1, failure, is_needed);
        assert_eq!(found, expected, "{conf:?} {failure:?} {is_needed}");
    }
}

#[test]
fn a_task_that_never_connected_matters_only_once_another_does() {
    let (mut lifecycle, mut cx) = (Lifecycle::new(true), context(0, &[]));
    lifecycle.rank_changed(&mut cx, Rank(0), RankEvent::Exited(Exit::Code(3)));
    assert!(cx.status.is_healthy());
    lifecycle.rank_changed(&mut cx, Rank(1), RankEvent::Connected);
    assert!(matches!(cx.take_outputs()[..], [Output::End { code: 3, .. }]));
}

#[test]
fn the_step_is_killed_only_after_its_reason_is_printed() {
    let (mut lifecycle, mut cx) = running(&[]);
    lifecycle.abort(&mut cx, Ticket(0), Rank(1), 7, "");
    lifecycle.fault(&mut cx, "a later reason".into());
    assert!(matches!(cx.take_outputs()[..], [Output::End { code: 7, .. }]));
    lifecycle.end_reported(&mut cx, EndOutcome::Printed);
    assert!(matches!(cx.take_outputs()[..], [Output::KillStep]));
    assert!(matches!(
        cx.take_events()[..],
        [Event::Blamed(_), Event::Ending { code: 7, .. }, Event::Broadcast(Broadcast::Abort)]
    ));
}

#[test]
fn a_cancel_within_the_grace_period_blames_nobody() {
    let (mut lifecycle, mut cx) = running(&[]);
    lifecycle.rank_changed(&mut cx, Rank(1), RankEvent::Exited(Exit::Signal(SIGTERM)));
    assert!(cx.status.is_failing() && cx.status.serves_ranks());
    lifecycle.hear_cancelled(&mut cx, CancelSign::Controller, None);
    lifecycle.state_expired(&mut cx);
    assert!(cx.take_outputs().is_empty());
}

#[test]
fn ranks_that_die_of_a_failed_server_are_not_announced_as_lost() {
    let (mut lifecycle, mut cx) = running(RECOVER);
    lifecycle.server_failed(&mut cx, "the server was killed".into(), false);
    lifecycle.rank_changed(&mut cx, Rank(1), RankEvent::Exited(Exit::Code(1)));
    assert!(matches!(cx.take_events()[..], [Event::Ending { .. }, Event::RankExited(_)]));
}

#[test]
fn an_abort_cuts_a_long_grace_short() {
    let (mut lifecycle, mut cx) = running(&[("PMIxKillGrace", "600")]);
    lifecycle.rank_changed(&mut cx, Rank(0), RankEvent::Exited(Exit::Code(1)));
    lifecycle.end_reported(&mut cx, EndOutcome::Printed);
    assert_eq!(cx.timers.next(), Some(cx.now + Duration::from_secs(600)));
    lifecycle.abort(&mut cx, Ticket(0), Rank(1), 7, "");
    assert_eq!(cx.timers.next(), Some(cx.now + PRINT_TIME));
}

#[test]
fn under_a_shell_an_abort_ends_the_step_only_if_its_program_stays() {
    for stays in [false, true] {
        let (mut lifecycle, mut cx) = running(&[]);
        std::sync::Arc::make_mut(&mut cx.settings).is_interactive = true;
        lifecycle.abort(&mut cx, Ticket(0), Rank(0), 7, "");
        assert!(matches!(cx.take_outputs()[..], [Output::Log(..)]));
        if !stays {
            lifecycle.rank_changed(&mut cx, Rank(0), RankEvent::Disconnected);
        }
        lifecycle.end_lingering_abort(&mut cx);
        assert_eq!(matches!(cx.take_outputs()[..], [Output::End { code: 7, .. }]), stays);
    }
}
