//! Feeds bytes to everything that reads them from a socket. The first byte picks the reader.
#![no_main]

use bytes::Bytes;
use fenceline::step::{NodeId, Peer, Secret, StepId};
use fenceline::wire::handshake::{self, Protocol, Hello, NONCE_BYTES};
use fenceline::wire::{self, Frame, Framed, Inbox, Bootstrap, LauncherRequest, Message, NodeStatus, Outbox};

const SECRET: Secret = Secret([7; 32]);
const JOB: u32 = 1;
const ME: Peer = Peer { step: StepId(0), node: NodeId(0) };

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((reader, bytes)) = input.split_first() else { return };
    match reader % 4 {
        0 => message(Bytes::copy_from_slice(bytes)),
        1 => stream(bytes),
        2 => greeting(bytes),
        _ => {
            let _ = wire::decode::<LauncherRequest>(bytes);
            let _ = wire::decode::<wire::StatusRequest>(bytes);
            let _ = wire::decode::<NodeStatus>(bytes);
            let _ = wire::decode::<wire::InspectRequest>(bytes);
            if let Ok(wire::Optional::Stacks { stacks, .. }) = wire::decode(bytes) {
                wire::stacks::draw(&wire::stacks::rows(&stacks, |_| String::new()));
            }
            let _ = Bootstrap::from_text(&String::from_utf8_lossy(bytes));
        }
    }
});

/// Whatever is accepted survives being passed on.
fn message(body: Bytes) {
    if let Ok(message) = Message::from_body(body) {
        let again = message.clone().into_body().expect("what came in can go out");
        assert_eq!(Message::from_body(again.joined()), Ok(message));
    }
}

fn stream(bytes: &[u8]) {
    let (mut buffer, mut inbox, mut outbox) = (Bytes::copy_from_slice(bytes), Inbox::default(), Outbox::default());
    while let Some(frame) = Frame::split_from(&mut buffer) {
        outbox.acknowledge(frame.acknowledged);
        if inbox.admit(&frame) {
            assert!(!inbox.admit(&frame), "a frame was admitted twice");
            message(frame.body.joined());
            outbox.push(frame.body, false);
            assert!(outbox.next_frame(&mut inbox).is_some());
        }
    }
}

/// The bytes are tried as they are, and as changes to a genuine hello.
fn greeting(bytes: &[u8]) {
    let (protocol, nonce) = (Protocol { wire: wire::VERSION, pmix_major: 4, shape: 0 }, [1; NONCE_BYTES]);
    let hello = Hello { protocol, job: JOB, from: ME, to: ME, port: 0, nonce }.seal(&SECRET);
    let mut changed = hello.clone();
    changed.iter_mut().zip(bytes).for_each(|(byte, change)| *byte ^= change);
    assert_eq!(Hello::open(&changed, &SECRET, JOB, ME).is_ok(), changed == hello);
    assert_eq!(Hello::open(bytes, &SECRET, JOB, ME).is_ok(), bytes == hello);
    let challenge = handshake::challenge(&SECRET, &hello, &nonce);
    let proof = handshake::respond(&SECRET, &hello, &challenge).expect("the challenge is genuine");
    if let Ok(answer) = handshake::respond(&SECRET, &hello, bytes) {
        assert_eq!(answer, proof);
    }
    assert_eq!(handshake::conclude(&SECRET, &hello, &nonce, bytes).is_ok(), bytes == proof);
}
