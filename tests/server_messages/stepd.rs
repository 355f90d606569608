//! What slurmstepd does with the server's bytes, without the I/O. The fuzz target uses it too.

use fenceline::collective::Shape;
use fenceline::engine::{Config, Engine, Input, Output};
use fenceline::step::{App, Layout, NodeId, Rank, Secret, StepDescriptor, StepId, settings};
use fenceline::stepd::server::Admission;
use fenceline_common::channel::{self, Command, Notice};
use fenceline_common::frame::{FrameError, FrameReader, Framed, Received};
use std::{io::Write, os::unix::net::UnixStream, sync::Arc, thread, time::Duration, time::Instant};

pub const NAMESPACE: &str = "step";
/// Of the step's four.
pub const LOCAL_RANKS: [Rank; 2] = [Rank(0), Rank(1)];

fn engine(now: Instant) -> Engine {
    let app = App { ranks: (0..4).into(), command: None };
    let layout =
        Layout::new(vec!["n0".into(), "n1".into()], [0, 0, 1, 1].map(NodeId).into(), vec![app]).unwrap();
    let (settings, id) = (Arc::new(settings::resolve(&[], &[]).settings), StepId(0));
    let shape = Arc::new(Shape::new(&settings, &layout, &[]));
    let descriptor = Arc::new(StepDescriptor {
        id,
        namespace: NAMESPACE.into(),
        layout,
        secret: Secret([0; 32]),
        port: 0,
    });
    let members = Config::members(&descriptor, &shape);
    Engine::new(
        Config { descriptor, node: NodeId(0), settings, shape, members, fence_errors_reach_all: true },
        now,
    )
}

/// Sends the pieces through a socket. Returns the notices with their sizes, and the error that ended them.
pub fn read<'a>(
    pieces: impl IntoIterator<Item = &'a [u8]> + Send,
) -> (Vec<(Notice, usize)>, Option<FrameError>) {
    thread::scope(|scope| {
        let (mut sender, receiver) = UnixStream::pair().unwrap();
        scope.spawn(move || pieces.into_iter().try_for_each(|piece| sender.write_all(piece)));
        let (mut reader, mut notices) = (FrameReader::new(Notice::FORMAT), Vec::new());
        loop {
            match reader.receive(&receiver) {
                Ok(Received::Frame(frame)) => match channel::from_frame(&frame) {
                    Ok(notice) => notices.push((notice, frame.len())),
                    Err(error) => return (notices, Some(error)),
                },
                Ok(Received::Bytes) => {}
                end => return (notices, end.err()),
            }
        }
    })
}

/// Gives the bytes to a node's engine as slurmstepd would, and lets its timers run. Returns how many notices
/// were admitted before the first that was not.
pub fn feed(bytes: &[u8]) -> usize {
    let mut now = Instant::now();
    let mut engine = engine(now);
    let (mut admission, mut admitted) = (Admission::new(NAMESPACE, &LOCAL_RANKS), 0);
    for (mut notice, size) in read([bytes]).0 {
        if admission.check(&mut notice, size).is_err() {
            break;
        }
        admitted += 1;
        match notice {
            Notice::Request(ticket, request) => engine.handle(now, Input::Request(ticket, request)),
            Notice::LocalData { id, data } => {
                engine.handle(now, Input::LocalData { id, data: data.map(|data| data.joined()) })
            }
            Notice::Saved(rank, data) => engine.handle(now, Input::Saved(rank, data.joined())),
            Notice::SavedAll(rank) => engine.handle(now, Input::SavedAll(rank)),
            _ => {}
        }
        drain(&mut engine, &mut admission);
    }
    engine.handle(now, Input::ServerEnded);
    for seconds in [1, 30, 300] {
        now += Duration::from_secs(seconds);
        engine.handle(now, Input::Tick);
        drain(&mut engine, &mut admission);
    }
    admitted
}

fn drain(engine: &mut Engine, admission: &mut Admission) {
    while let Some(output) = engine.poll_output() {
        if let Output::Answer(ticket, result) = output {
            admission.answered(ticket);
            channel::to_frame(Command::Answer(ticket, result)).expect("an answer can be sent");
        }
    }
}
