//! Properties of the codec, the handshake, sets, trees and schedules, on inputs from a fixed seed.

use bytes::Bytes;
use fenceline::collective::{Exchange, Members, Shape, TreeView, schedule};
use fenceline::step::{
    Algorithm, Contribution, Kind, NodeId, Payload, Peer, Proc, ProcList, ProcSet, Rank, RankSet, RoundId,
    Secret, Signature, StepId, limits,
};
use fenceline::wire::handshake::{self, Hello, Protocol, Refusal};
use fenceline::wire::{self, Frame, FrameError, Framed, GetRequest, Inbox, Message, Release, Snapshot};
use fenceline_common::frame::{FrameReader, Received};
use fenceline_common::{Reply, Ticket, parts::Part, parts::Parts};
use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};
use std::{collections::BTreeSet, sync::Arc, time::Duration};
use std::{io::Write, os::unix::net::UnixStream};

const STEP: StepId = StepId(0);

fn peer(node: u32) -> Peer {
    Peer { step: STEP, node: NodeId(node) }
}

fn ranges() -> impl Strategy<Value = Vec<(u32, u32)>> {
    vec((0..60_u32, 0..60_u32), 0..6)
}

fn message() -> impl Strategy<Value = Message> {
    (ranges(), any::<u64>(), vec(any::<u8>(), 0..200), ".{0,9}", 0..7).prop_map(
        |(ranks, id, data, name, which)| {
            let signature =
                Signature { kind: Kind::Construct(name.into()), set: ProcSet::of(STEP, ranks.into()) };
            let (bytes, node) = (Bytes::from(data), peer(id as u32));
            let data = Payload::from(bytes.clone());
            match which {
                0 => {
                    let contribution = Contribution {
                        collecting: Some(node),
                        not_collecting: None,
                        wants_context_id: true,
                        sizes: vec![id],
                        data,
                        waited: Duration::from_nanos(id),
                        last_to_arrive: node,
                    };
                    Message::Arrive { signature, serial: id, contribution }
                }
                1 => Message::Release { serial: id, release: Release::Result { context_id: Some(id), data } },
                2 => Message::Chunk { round: RoundId { root: node, number: id }, spans: vec![(id, 1)], data },
                3 => Message::Fetched { id, result: Ok(Snapshot { epoch: id, data }) },
                4 => {
                    let proc = Proc { step: STEP, rank: Rank(id as u32) };
                    Message::Fetch {
                        id,
                        request: GetRequest { proc, packed_key: Some(bytes), epoch: id, fresh: true },
                    }
                }
                5 => Message::Withdraw { signature, serial: id },
                _ => Message::Ping,
            }
        },
    )
}

fn hello() -> impl Strategy<Value = Hello> {
    any::<(u16, u64, u32, u32, u32, [u8; 16])>().prop_map(|(port, shape, job, from, to, nonce)| {
        let protocol = Protocol { wire: wire::VERSION, pmix_major: 5, shape };
        Hello { protocol, job, from: peer(from), to: peer(to), port, nonce }
    })
}

/// Every member's view of one collective, in tree order.
fn trees() -> impl Strategy<Value = Vec<TreeView>> {
    let table = |values: u32| prop_oneof![Just(Vec::new()), vec(0..values, 64)];
    (vec(0..64_u32, 1..50), 2..6_usize, table(6), table(64)).prop_map(
        |(nodes, width, switch_of, ring_turn)| {
            let shape = Shape { width, switch_of, ring_turn };
            let members = Arc::new(Members::new(nodes.into_iter().map(peer).collect(), &shape));
            members.peers().iter().map(|&me| TreeView::new(members.clone(), me).unwrap()).collect()
        },
    )
}

fn algorithm() -> impl Strategy<Value = Algorithm> {
    prop_oneof![
        Just(Algorithm::Tree),
        Just(Algorithm::Ring),
        Just(Algorithm::Bruck),
        Just(Algorithm::SwitchTree)
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn messages_survive_a_stream_cut_anywhere(messages in vec(message(), 1..5), cut in 1..99_usize) {
        let frame = |message: &Message| Frame { number: 1, acknowledged: 2, body: message.clone().into_body().unwrap() };
        let stream: Vec<u8> = messages.iter().flat_map(|message| frame(message).into_pieces().joined()).collect();
        let (mut reader, mut received) = (FrameReader::new(Message::FORMAT), Vec::new());
        let (mut sender, receiver) = UnixStream::pair().unwrap();
        receiver.set_nonblocking(true).unwrap();
        for piece in stream.chunks(cut) {
            sender.write_all(piece).unwrap();
            loop {
                match reader.receive(&receiver).unwrap() {
                    Received::Frame(mut bytes) => {
                        let frame = Frame::split_from(&mut bytes).unwrap();
                        received.push(Message::from_body(frame.body.joined()).unwrap());
                    }
                    Received::Bytes => {}
                    Received::Nothing | Received::Closed => break,
                }
            }
        }
        prop_assert_eq!((received, reader.held()), (messages, 0));
    }

    #[test]
    fn a_damaged_message_is_refused_or_is_another_sound_one(message in message(), at: Index, byte: u8) {
        let mut body = message.into_body().unwrap().joined().to_vec();
        *at.get_mut(&mut body) = byte;
        if let Ok(other) = Message::from_body(body.into()) {
            prop_assert_eq!(Message::from_body(other.clone().into_body().unwrap().joined()), Ok(other));
        }
    }

    #[test]
    fn an_oversized_frame_is_refused_by_its_first_bytes(length in limits::FRAME_BYTES as u32 + 1..) {
        let (mut reader, (mut sender, receiver)) = (FrameReader::new(Message::FORMAT), UnixStream::pair().unwrap());
        sender.write_all(&length.to_be_bytes()).unwrap();
        prop_assert_eq!(reader.receive(&receiver), Ok(Received::Bytes));
        let refusal = FrameError::TooLarge { bytes: length.into(), limit: limits::FRAME_BYTES };
        prop_assert_eq!(reader.receive(&receiver), Err(refusal));
    }

    #[test]
    fn an_inbox_admits_each_number_once(numbers in vec(1..30_u64, 0..100)) {
        let (mut inbox, mut seen) = (Inbox::default(), BTreeSet::new());
        for number in numbers {
            let frame = Frame { number, acknowledged: 0, body: Payload::default() };
            prop_assert_eq!(inbox.admit(&frame), seen.insert(number));
        }
    }

    #[test]
    fn a_handshake_holds_for_one_nonce_only(hello in hello(), secret: [u8; 32], nonce: [u8; 16], later: [u8; 16]) {
        let secret = Secret(secret);
        let sealed = hello.seal(&secret);
        prop_assert_eq!(Hello::open(&sealed, &secret, hello.job, hello.to), Ok(hello));
        let challenge = handshake::challenge(&secret, &sealed, &nonce);
        let proof = handshake::respond(&secret, &sealed, &challenge).unwrap();
        prop_assert_eq!(handshake::conclude(&secret, &sealed, &nonce, &proof), Ok(()));
        prop_assert_eq!(handshake::conclude(&secret, &sealed, &later, &proof), Err(Refusal::WrongProof));
        let reflected = &challenge[handshake::NONCE_BYTES..];
        prop_assert_eq!(handshake::conclude(&secret, &sealed, &nonce, reflected), Err(Refusal::WrongProof));
    }

    #[test]
    fn a_changed_or_foreign_hello_is_refused(hello in hello(), at: Index, change in 1..=255_u8) {
        let (secret, job) = (Secret([1; 32]), hello.job);
        let mut sealed = hello.seal(&secret);
        prop_assert_eq!(Hello::open(&sealed, &Secret([2; 32]), job, hello.to), Err(Refusal::WrongSecret));
        prop_assert_eq!(Hello::open(&sealed, &secret, !job, hello.to), Err(Refusal::WrongAddress(job, hello.to)));
        *at.get_mut(&mut sealed) ^= change;
        prop_assert!(Hello::open(&sealed, &secret, job, hello.to).is_err());
    }

    #[test]
    fn a_rank_set_is_the_union_of_its_ranges(ranges in ranges()) {
        let model: BTreeSet<_> = ranges.iter().flat_map(|&(start, end)| (start..end).map(Rank)).collect();
        let set = RankSet::from(ranges.clone());
        prop_assert!(set.iter().eq(model.iter().copied()) && set.len() == model.len());
        prop_assert!((0..61).map(Rank).all(|rank| set.contains(rank) == model.contains(&rank)));
        prop_assert_eq!(&set, &model.into_iter().rev().collect::<RankSet>());
        prop_assert_eq!(wire::decode(&wire::encode(&ranges)), Ok(set));
    }

    #[test]
    fn a_process_set_hides_order_and_spelling(spelled in vec((0..3_u32, prop::option::weighted(0.8, 0..5_u32)), 0..12)) {
        let list = ProcList(spelled.iter().map(|&(step, rank)| (StepId(step), rank.map(Rank))).collect());
        let all = (0..3).flat_map(|step| (0..5).map(move |rank| Proc { step: StepId(step), rank: Rank(rank) }));
        let model: Vec<_> = all.filter(|&proc| list.names(proc)).collect();
        let one_by_one = ProcList(model.iter().rev().map(|proc| (proc.step, Some(proc.rank))).collect());
        let set = list.resolve(|_| Some(5)).unwrap();
        prop_assert_eq!(set.iter().collect::<Vec<_>>(), model);
        prop_assert_eq!(one_by_one.resolve(|_| Some(5)), Ok(set));
    }

    #[test]
    fn members_agree_on_one_tree_that_spans_them(trees in trees()) {
        prop_assert_eq!((trees[0].parent(), &trees[0].place.subtree), (None, &(0..trees.len())));
        for tree in &trees {
            let below = tree.place.children.iter().cloned().flatten();
            prop_assert!(below.eq(tree.place.subtree.clone().skip(1)));
            for subtree in &tree.place.children {
                let child = &trees[subtree.start];
                prop_assert_eq!((child.parent(), &child.place.subtree), (Some(tree.me()), subtree));
            }
        }
    }

    #[test]
    fn a_schedule_brings_each_block_to_each_other_member_once(trees in trees(), algorithm in algorithm()) {
        let mut blocks: Vec<_> = (0..trees.len()).map(|own| vec![own]).collect();
        for tree in &trees {
            for transfer in schedule::transfers(algorithm, tree) {
                prop_assert!(schedule::sources(algorithm, &trees[transfer.to]).contains(&tree.me()));
                blocks[transfer.to].extend(transfer.blocks.into_iter().flatten());
            }
        }
        for mut held in blocks {
            held.sort_unstable();
            prop_assert!(held.into_iter().eq(0..trees.len()));
        }
    }

    #[test]
    fn an_exchange_completes_in_any_order(trees in trees(), algorithm in algorithm(), sizes in vec(0..4_usize, 50), order: Index) {
        let block = |member: usize| Bytes::from(vec![member as u8; sizes[member]]);
        let offsets: Vec<_> = (0..=trees.len()).map(|end| sizes[..end].iter().sum::<usize>() as u64).collect();
        let start = |tree: &TreeView| Exchange::new(algorithm, tree, &offsets, block(tree.position())).unwrap();
        let mut exchanges: Vec<_> = trees.iter().map(start).collect();
        let sent = |(from, exchange): (usize, &mut Exchange)| exchange.drain_chunks().into_iter().map(move |chunk| (from, chunk));
        let mut in_flight: Vec<_> = exchanges.iter_mut().enumerate().flat_map(sent).collect();
        let mut results = Parts::default();
        while !in_flight.is_empty() {
            let (from, (to, chunk)) = in_flight.swap_remove(order.index(in_flight.len()));
            let to = trees[0].members.position(to).unwrap();
            if to == from {
                let (ticket, total) = (Ticket(to as u64), exchanges[to].total());
                results.add(Part { ticket, total, spans: chunk.spans, data: chunk.data });
            } else {
                exchanges[to].receive(&chunk);
                in_flight.extend(sent((to, &mut exchanges[to])));
            }
        }
        let whole = Payload::from(Bytes::from(Vec::from_iter((0..trees.len()).map(block)).concat()));
        for (exchange, member) in exchanges.iter().zip(0..) {
            let mut answer = Ok(Reply::Collective { data: Payload::default(), context_id: None });
            results.complete(Ticket(member), &mut answer);
            prop_assert!(exchange.is_complete());
            prop_assert_eq!(answer, Ok(Reply::Collective { data: whole.clone(), context_id: None }));
        }
    }
}

proptest! {
    #[test]
    fn a_set_without_another_has_just_the_other_ranks(
        kept in proptest::collection::btree_set(0..64u32, 0..48),
        taken in proptest::collection::btree_set(0..64u32, 0..48),
    ) {
        let set = |ranks: Vec<&u32>| RankSet::from_iter(ranks.into_iter().map(|&rank| Rank(rank)));
        let left = set(kept.iter().collect()).without(&set(taken.iter().collect()));
        prop_assert_eq!(left, set(kept.difference(&taken).collect()));
    }
}
