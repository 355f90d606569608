//! Properties of the messages that root takes from the server, on inputs from a fixed seed.

mod stepd;

use bytes::Bytes;
use fenceline::step::{Failure, Kind, Proc, ProcList, Rank, StepId, limits};
use fenceline::stepd::server::{Admission, Violation};
use fenceline_common::channel::{self, ClientEvent, KnownBug, Notice};
use fenceline_common::frame::{FrameError, Framed};
use fenceline_common::{Collective, EventBody, Lookup, Persistence, Program, Range, Report, Request, Ticket};
use proptest::{collection::vec, option, prelude::*, sample::Index, sample::select, test_runner::RngSeed};
use std::time::Duration;
use stepd::{LOCAL_RANKS, NAMESPACE};

fn bytes() -> impl Strategy<Value = Bytes> {
    vec(0..3_u8, 0..4).prop_map(Bytes::from)
}

fn rank() -> impl Strategy<Value = Rank> {
    prop_oneof![30 => 0..2_u32, 1 => 2..5_u32, 1 => Just(u32::MAX)].prop_map(Rank)
}

fn timeout() -> impl Strategy<Value = Option<Duration>> {
    option::of(select(&[0, 1, 2, 400, u32::MAX as u64, u64::MAX][..]).prop_map(Duration::from_secs))
}

fn collective() -> impl Strategy<Value = Collective> {
    let kinds = [
        Kind::Fence,
        Kind::Connect,
        Kind::Disconnect,
        Kind::Construct("g".into()),
        Kind::Destruct("g".into()),
    ];
    let procs =
        vec((select(&[0, 0, 0, 7][..]).prop_map(StepId), option::of((0..5_u32).prop_map(Rank))), 0..4);
    let unknown = Proc { step: StepId(9), rank: Rank(9) };
    let refusal = option::weighted(
        0.1,
        select(vec![Failure::Unsupported, Failure::Ending, Failure::NoSuchRank(unknown)]),
    );
    (select(kinds.to_vec()), procs, bytes(), any::<[bool; 3]>(), timeout(), refusal).prop_map(
        |(kind, procs, data, [collect, wants_context_id, incomplete], timeout, refusal)| Collective {
            kind,
            procs: ProcList(procs),
            data: data.into(),
            collect,
            wants_context_id,
            timeout,
            incomplete,
            refusal,
        },
    )
}

fn request() -> impl Strategy<Value = Request> {
    let range = select(&[Range::Process, Range::Node, Range::Step, Range::Job][..]);
    let others = (0..10, rank(), vec(bytes(), 0..3), range, timeout(), any::<u32>(), ".{0,5}").prop_map(
        |(which, rank, keys, range, timeout, number, text)| match which {
            0 => {
                let proc = Proc { step: StepId(number % 2), rank: Rank(number % 5) };
                Request::Fetch { proc, packed_key: keys.first().cloned(), refresh: number % 3 == 0, timeout }
            }
            1 => Request::Abort { rank, status: number as i32, message: text },
            2 => {
                let pairs = keys.into_iter().map(|key| (key.clone(), key)).collect();
                Request::Publish { rank, pairs, range, persistence: Persistence::FirstRead }
            }
            3 => Request::Lookup {
                rank,
                lookup: Lookup { keys, range, wait_for: number as usize % 5, timeout },
            },
            4 => Request::Unpublish { rank, keys, range: Some(range) },
            5 => {
                let event = EventBody {
                    code: 1,
                    range: number as u8,
                    source: (NAMESPACE.into(), rank.0),
                    info: text.into(),
                };
                Request::Notify { event, whole_job: number % 2 == 0 }
            }
            6 => Request::Log(vec![Report::once(text)]),
            7 => Request::Tasks { local_only: number % 2 == 0 },
            8 => Request::Spawn {
                rank,
                programs: vec![Program { count: number, ..Program::default() }],
                oversubscribe: true,
            },
            _ if number % 2 == 0 => Request::FindStep(StepId(number)),
            _ => Request::Namespaces,
        },
    );
    prop_oneof![1 => collective().prop_map(Request::Collective), 2 => others]
}

fn notice() -> impl Strategy<Value = Notice> {
    prop_oneof![
        10 => (0..1000_u64, request()).prop_map(|(ticket, request)| Notice::Request(Ticket(ticket), request)),
        1 => rank().prop_map(|rank| Notice::Client(rank, ClientEvent::Finalized)),
        1 => (0..9_u64, option::of(bytes())).prop_map(|(id, data)| Notice::LocalData { id, data: data.map(Into::into) }),
        1 => (rank(), bytes()).prop_map(|(rank, data)| Notice::Saved(rank, data.into())),
        1 => any::<String>().prop_map(Notice::Warning),
    ]
}

fn frame(notice: Notice) -> Bytes {
    channel::to_frame(notice).unwrap().joined()
}

fn stream() -> impl Strategy<Value = Vec<u8>> {
    vec(notice().prop_map(frame), 1..12).prop_map(|frames| frames.concat())
}

fn check(mut notice: Notice) -> Result<Notice, Violation> {
    Admission::new(NAMESPACE, &LOCAL_RANKS).check(&mut notice, 1).map(|()| notice)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn notices_come_out_as_they_went_in_however_the_stream_is_cut(stream in stream(), piece in 1..40_usize) {
        let mut again = Vec::new();
        for (notice, size) in stepd::read(stream.chunks(piece)).0 {
            let frame = frame(notice);
            prop_assert_eq!(frame.len(), size);
            again.extend(frame);
        }
        prop_assert_eq!(again, stream);
    }

    #[test]
    fn the_engine_takes_all_that_is_admitted(notices in vec(notice(), 1..20)) {
        let numbered = notices.into_iter().zip(0..).map(|(notice, number)| match notice {
            Notice::Request(_, request) => Notice::Request(Ticket(number), request),
            other => other,
        });
        let frames: Vec<_> = numbered.filter_map(|notice| check(notice).ok()).map(frame).collect();
        prop_assert_eq!(stepd::feed(&frames.concat()), frames.len());
    }

    #[test]
    fn damage_costs_only_the_notices_from_there_on(mut stream in stream(), changes in vec(any::<(Index, u8)>(), 1..4)) {
        let first = changes.iter().map(|(place, _)| place.index(stream.len())).min().unwrap();
        let undamaged = stepd::feed(&stream[..first]);
        for (place, byte) in changes {
            *place.get_mut(&mut stream) = byte;
        }
        prop_assert!(stepd::feed(&stream) >= undamaged);
    }

    #[test]
    fn a_text_becomes_one_line(text in "(?s).{0,1500}") {
        let Ok(Notice::Warning(line)) = check(Notice::Warning(text)) else { panic!("a warning is admitted") };
        prop_assert!(!line.contains(char::is_control));
    }
}

#[test]
fn a_length_past_a_limit_is_refused_before_its_bytes_come() {
    let refusal = FrameError::TooLarge { bytes: u32::MAX.into(), limit: Notice::FORMAT.longest_body };
    assert_eq!(stepd::read([&u32::MAX.to_be_bytes()[..]]).1, Some(refusal));
}

#[test]
fn a_header_past_its_limit_is_not_decoded() {
    let bytes = limits::HEADER_BYTES + 1;
    let body = [&(bytes as u32).to_be_bytes()[..], &vec![0; bytes as usize]].concat();
    assert_eq!(
        Notice::from_body(body.into()),
        Err(FrameError::TooLarge { bytes, limit: limits::HEADER_BYTES })
    );
}

#[test]
fn large_and_small_frames_pass_through_a_socket() {
    let notices = || {
        let sizes = [10, 20 << 20, 0, 16_370, 16_390, 70_000, 70_000, 5];
        sizes.map(|size| Notice::Saved(Rank(0), Bytes::from(vec![size as u8; size]).into()))
    };
    let (received, error) = stepd::read([&notices().map(frame).concat()[..]]);
    assert!(error.is_none() && received.into_iter().map(|(notice, _)| notice).eq(notices()));
}

#[test]
fn the_server_speaks_only_of_its_own_ranks_and_of_calls_that_can_be_made() {
    let abort = |rank| Notice::Request(Ticket(0), Request::Abort { rank, status: 1, message: String::new() });
    assert!(check(abort(Rank(1))).is_ok());
    assert_eq!(check(abort(Rank(2))), Err(Violation::ForeignRank(Rank(2))));
    assert_eq!(check(Notice::SavedAll(Rank(3))), Err(Violation::ForeignRank(Rank(3))));
    assert_eq!(
        check(Notice::KnownBug(KnownBug::Spins(String::new(), Duration::MAX))),
        Err(Violation::ImpossibleCall)
    );
    let event = EventBody { code: 1, range: 0, source: ("another step".into(), 0), info: Bytes::new() };
    let notify = Notice::Request(Ticket(0), Request::Notify { event, whole_job: true });
    assert_eq!(check(notify), Err(Violation::ImpossibleCall));
}

#[test]
fn waiting_calls_are_bounded_and_an_answer_makes_room() {
    let mut admission = Admission::new(NAMESPACE, &LOCAL_RANKS);
    let call = |admission: &mut Admission, ticket| {
        let half = limits::PENDING_CALL_BYTES as usize / 2;
        admission.check(&mut Notice::Request(Ticket(ticket), Request::TimeLeft), half)
    };
    assert_eq!(call(&mut admission, 0), Ok(()));
    assert_eq!(call(&mut admission, 0), Err(Violation::RepeatedTicket));
    assert_eq!(call(&mut admission, 1), Ok(()));
    assert_eq!(call(&mut admission, 2), Err(Violation::TooManyCalls));
    admission.answered(Ticket(0));
    assert_eq!(call(&mut admission, 2), Ok(()));
}
