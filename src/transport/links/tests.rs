use super::*;
use crate::durations::*;
use crate::step::{App, Layout, NodeId, Secret};
use crate::wire::Framed;
use std::net::Ipv4Addr;

const ME: Peer = Peer { step: StepId(0), node: NodeId(0) };
const PEER: Peer = Peer { step: StepId(0), node: NodeId(1) };
const PROTOCOL: Protocol = Protocol { wire: 1, pmix_major: 4, shape: 0 };
const HELLO: Hello = Hello { protocol: PROTOCOL, job: 1, from: PEER, to: ME, port: 7, nonce: [0; 16] };

/// One node's links, and a network in which the peer cannot be dialled.
struct Rig {
    links: Links,
    step: Arc<StepDescriptor>,
    start: Instant,
    now: Instant,
    spare_connections: usize,
    /// Whether dials are refused. If not, they get no answer.
    refuses: bool,
    /// Slurm's answer to each relay, or `None` if it gives none.
    forward: Option<Result<(), ForwardError>>,
    /// Each output, with its time since the start.
    outputs: Vec<(Duration, LinkOutput)>,
}

impl Rig {
    fn new() -> Self {
        let app = App { ranks: (0..2).into(), command: None };
        let layout =
            Layout::new(vec!["n0".into(), "n1".into()], vec![ME.node, PEER.node], vec![app]).unwrap();
        let step = StepDescriptor {
            id: ME.step,
            namespace: "step".into(),
            layout,
            secret: Secret([0; 32]),
            port: 7,
        };
        let start = Instant::now();
        Self {
            links: Links::new(ME, PROTOCOL),
            step: Arc::new(step),
            start,
            now: start,
            spare_connections: 1,
            refuses: true,
            forward: None,
            outputs: Vec::new(),
        }
    }

    /// With a kept link whose connection has just broken.
    fn after_a_break() -> Self {
        let mut rig = Self::new();
        rig.links.keep(PEER);
        rig.links.accepted(&HELLO, ConnectionId(1));
        rig.links.closed(PEER, ConnectionId(1));
        rig
    }

    fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        loop {
            while self.links.advance(self.now, self.spare_connections, |_| Some(&self.step)) {
                while let Some(output) = self.links.poll_output() {
                    self.answer(&output);
                    self.outputs.push((self.now - self.start, output));
                }
            }
            let Some(next) = self.links.next_deadline().filter(|&at| at <= end) else { break };
            self.now = next;
        }
        self.now = end;
    }

    fn answer(&mut self, output: &LinkOutput) {
        match (output, self.forward) {
            (LinkOutput::Resolve { .. }, _) => {
                self.links.resolved(self.now, PEER, Some(Ipv4Addr::LOCALHOST.into()))
            }
            (LinkOutput::Dial { .. }, _) if self.refuses => self.links.dial_failed(
                self.now,
                PEER,
                DialFailure { refused: true, reason: "refused".into() },
            ),
            (LinkOutput::Relay { .. }, Some(result)) => self.links.relay_finished(self.now, PEER, result),
            _ => {}
        }
    }

    fn times(&self, wanted: fn(&LinkOutput) -> bool) -> Vec<Duration> {
        self.outputs.iter().filter(|(_, output)| wanted(output)).map(|(time, _)| *time).collect()
    }

    fn frame_numbers(&mut self, connection: usize) -> Vec<u64> {
        std::iter::from_fn(|| self.links.next_frame(PEER, ConnectionId(connection)))
            .map(|frame| frame.number)
            .collect()
    }
}

fn is_dial(output: &LinkOutput) -> bool {
    matches!(output, LinkOutput::Dial { .. })
}

fn is_relay(output: &LinkOutput) -> bool {
    matches!(output, LinkOutput::Relay { .. })
}

fn is_gone(output: &LinkOutput) -> bool {
    *output == LinkOutput::Event(LinkEvent::Gone(PEER))
}

fn is_blocked(output: &LinkOutput) -> bool {
    matches!(output, LinkOutput::Event(LinkEvent::Blocked { .. }))
}

fn ping(number: u64, acknowledged: u64) -> Frame {
    Frame { number, acknowledged, body: Message::Ping.into_body().unwrap() }
}

const MINUTE: Duration = Duration::from_secs(60);

#[test]
fn a_kept_peer_that_has_not_started_is_dialled_once() {
    let mut rig = Rig::new();
    rig.links.keep(PEER);
    rig.run_for(MINUTE);
    assert_eq!(rig.times(is_dial), [Duration::ZERO]);
    assert_eq!(rig.times(is_relay), []);
    assert_eq!(rig.links.next_deadline(), None);
}

#[test]
fn a_message_is_dialled_for_with_growing_pauses_and_then_goes_through_slurm() {
    let mut rig = Rig::new();
    rig.forward = Some(Ok(()));
    rig.links.send(PEER, Message::Ping).unwrap();
    rig.run_for(MINUTE);
    assert_eq!(rig.times(is_dial), [0, 1, 3, 7, 15].map(|pauses| pauses * DIAL_PAUSE_FIRST));
    assert_eq!(rig.times(is_relay), [RELAY_DELAY]);
}

#[test]
fn without_direct_links_a_message_goes_through_slurm_at_once() {
    let mut rig = Rig::new();
    rig.spare_connections = 0;
    rig.links.send(PEER, Message::Ping).unwrap();
    rig.run_for(MINUTE);
    assert_eq!(rig.times(is_relay), [Duration::ZERO]);
    assert_eq!(rig.times(is_dial), []);
    assert!(!rig.links.is_flushed());
    rig.links.relay_finished(rig.now, PEER, Ok(()));
    assert!(rig.links.is_flushed());
}

#[test]
fn a_peer_that_was_never_reached_is_never_gone() {
    let mut rig = Rig::new();
    rig.forward = Some(Err(ForwardError::NoListener));
    rig.links.send(PEER, Message::Ping).unwrap();
    rig.run_for(MINUTE);
    assert!(rig.times(is_relay).len() > 10);
    assert_eq!(rig.times(is_gone), []);
}

#[test]
fn a_late_peer_is_not_gone_for_slurms_answers_from_before_its_start() {
    let mut rig = Rig { forward: Some(Err(ForwardError::NoListener)), ..Rig::new() };
    rig.links.send(PEER, Message::Ping).unwrap();
    rig.run_for(MINUTE);
    rig.forward = Some(Ok(()));
    rig.links.receive_relayed(&HELLO, None, Vec::new());
    rig.run_for(MINUTE);
    assert_eq!(rig.times(is_gone), []);
    assert!(rig.links.is_flushed());
}

#[test]
fn after_a_break_the_time_until_a_peer_is_gone_depends_on_the_evidence() {
    let third_relay = RELAY_DELAY_AFTER_TROUBLE + 3 * RELAY_PAUSE_FIRST;
    for (refuses, forward, expected) in [
        (true, Err(ForwardError::NoListener), vec![third_relay]),
        (true, Err(ForwardError::Unreachable), vec![GONE_WHEN_REFUSING]),
        (false, Err(ForwardError::Unreachable), vec![]),
        (true, Ok(()), vec![]),
    ] {
        let mut rig = Rig { refuses, forward: Some(forward), ..Rig::after_a_break() };
        rig.run_for(MINUTE);
        assert_eq!(rig.times(is_gone), expected, "{refuses} {forward:?}");
    }
}

#[test]
fn a_peer_that_refuses_dials_is_not_gone_while_slurm_has_yet_to_answer() {
    let mut rig = Rig::after_a_break();
    rig.run_for(MINUTE);
    assert_eq!(rig.times(is_gone), []);
}

#[test]
fn a_peer_that_was_never_reached_can_be_gone_once_it_is_known_to_have_started() {
    let mut rig = Rig { forward: Some(Err(ForwardError::NoListener)), ..Rig::new() };
    rig.links.send(PEER, Message::Ping).unwrap();
    rig.run_for(MINUTE);
    rig.links.all_have_started = true;
    rig.run_for(2 * RELAY_PAUSE_LONGEST);
    assert_eq!(rig.times(is_gone), []);
    rig.run_for(MINUTE);
    assert_eq!(rig.times(is_gone).len(), 1);
}

#[test]
fn a_last_message_is_waited_for_after_a_break_unless_nothing_listens() {
    for refuses in [false, true] {
        let mut rig = Rig { refuses, ..Rig::after_a_break() };
        rig.links.send(PEER, Message::Ping).unwrap();
        rig.run_for(Duration::ZERO);
        assert_eq!(rig.links.is_flushed(), refuses);
    }
}

#[test]
fn a_peer_that_relays_and_cannot_be_dialled_is_reported_once_as_blocked() {
    for (refuses, expected) in [(true, Duration::ZERO), (false, DIAL_UNANSWERED)] {
        let mut rig = Rig { refuses, ..Rig::new() };
        for number in 1..=2 {
            rig.links.receive_relayed(&HELLO, None, vec![ping(number, 0)]);
            rig.run_for(MINUTE);
        }
        assert_eq!(rig.times(is_blocked), [expected]);
    }
}

#[test]
fn a_peer_whose_host_answers_is_slow_and_not_blocked() {
    let mut rig = Rig { refuses: false, ..Rig::new() };
    rig.links.receive_relayed(&HELLO, None, Vec::new());
    rig.run_for(Duration::ZERO);
    rig.links.dial_answered(PEER);
    rig.run_for(HANDSHAKE_TIMEOUT);
    assert_eq!(rig.times(is_blocked), []);
    assert_eq!(rig.times(|output| *output == LinkOutput::AbortDial(PEER)), [HANDSHAKE_TIMEOUT]);
}

#[test]
fn unacknowledged_frames_go_again_on_the_newest_connection_alone() {
    let mut rig = Rig::new();
    rig.links.accepted(&HELLO, ConnectionId(1));
    for _ in 0..3 {
        rig.links.send(PEER, Message::Ping).unwrap();
    }
    assert_eq!(rig.frame_numbers(1), [1, 2, 3]);
    rig.links.receive(PEER, ping(1, 1));
    rig.links.accepted(&HELLO, ConnectionId(2));
    assert!(rig.frame_numbers(1).is_empty());
    assert_eq!(rig.frame_numbers(2), [2, 3]);
    rig.links.closed(PEER, ConnectionId(2));
    assert_eq!(rig.frame_numbers(1), [2, 3]);
}

#[test]
fn a_frame_that_comes_both_ways_is_delivered_once() {
    let mut rig = Rig::new();
    rig.links.accepted(&HELLO, ConnectionId(1));
    rig.links.receive(PEER, ping(1, 0));
    rig.links.receive_relayed(&HELLO, None, vec![ping(1, 0)]);
    rig.run_for(MINUTE);
    assert_eq!(rig.times(|output| matches!(output, LinkOutput::Event(LinkEvent::Message(..)))).len(), 1);
    assert_eq!(rig.times(is_dial), []);
}

#[test]
fn a_third_connection_closes_the_oldest_and_forgetting_closes_the_rest() {
    let mut rig = Rig::new();
    for connection in 1..=3 {
        rig.links.accepted(&HELLO, ConnectionId(connection));
    }
    rig.run_for(MINUTE);
    rig.links.forget(PEER);
    rig.run_for(MINUTE);
    assert_eq!(rig.times(|output| *output == LinkOutput::Close(PEER, ConnectionId(1))), [Duration::ZERO]);
    assert_eq!(rig.times(|output| matches!(output, LinkOutput::Close(..))), [Duration::ZERO, MINUTE, MINUTE]);
}

#[test]
fn a_peer_with_another_libpmix_is_linked_and_reported() {
    let mut rig = Rig::new();
    let protocol = Protocol { pmix_major: 5, ..PROTOCOL };
    assert!(rig.links.accepted(&Hello { protocol, ..HELLO }, ConnectionId(1)));
    let report = LinkEvent::OtherLibpmix { peer: PEER, ours: 4, theirs: 5 };
    assert_eq!(rig.links.poll_output(), Some(LinkOutput::Event(report)));
}

#[test]
fn a_peer_of_another_wire_version_is_refused() {
    let mut rig = Rig::new();
    let theirs = Protocol { wire: 2, ..PROTOCOL };
    assert!(!rig.links.accepted(&Hello { protocol: theirs, ..HELLO }, ConnectionId(1)));
    let refusal = LinkEvent::Incompatible { peer: PEER, ours: PROTOCOL, theirs };
    assert_eq!(rig.links.poll_output(), Some(LinkOutput::Event(refusal)));
}
