//! What things cost, in seconds.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::{thread, time::Instant};

#[derive(Clone, Copy, Debug)]
pub struct Costs {
    pub latency: f64,
    /// In place of `latency`, between two switches.
    pub far_latency: f64,
    /// On a node's port, in each direction.
    pub wire_byte: f64,
    /// CPU time, paid by the sender and again by the receiver.
    pub message: f64,
    pub byte: f64,
    /// CPU time that a node spends outside the engine, half before the fence and half after.
    pub libpmix: f64,
    /// The cores that all nodes share, or `None` if each has its own.
    pub shared_cores: Option<usize>,
}

impl Costs {
    /// Assumed, not measured: TCP on 10 Gbit/s Ethernet.
    pub const ETHERNET: Self = Self {
        latency: 25e-6,
        far_latency: 50e-6,
        wire_byte: 8.0 / 10e9,
        message: 5e-6,
        byte: 0.25e-9,
        libpmix: 0.0,
        shared_cores: None,
    };

    /// Nodes that are all on this machine. `floor` is their fence's time with a host that answers at once.
    pub fn on_this_machine(nodes: u32, floor: f64) -> io::Result<Self> {
        const LARGE: usize = 256 << 10;
        let cores = thread::available_parallelism()?.get();
        let (small, large) = (loopback_half_trip(1)?, loopback_half_trip(LARGE)?);
        Ok(Self {
            latency: 0.0,
            far_latency: 0.0,
            wire_byte: 0.0,
            message: small / 2.0,
            byte: (large - small).max(0.0) / 2.0 / LARGE as f64,
            libpmix: floor * cores.min(nodes as usize) as f64 / f64::from(nodes),
            shared_cores: Some(cores),
        })
    }

    pub(crate) fn handling(&self, bytes: u64) -> f64 {
        self.message + self.byte * bytes as f64
    }
}

/// The median time for one thread to hand another this many bytes by TCP.
fn loopback_half_trip(size: usize) -> io::Result<f64> {
    const TRIPS: usize = 301;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let (mut near, (mut far, _)) = (TcpStream::connect(listener.local_addr()?)?, listener.accept()?);
    near.set_nodelay(true)?;
    far.set_nodelay(true)?;
    thread::spawn(move || {
        let mut buffer = vec![0; size];
        while far.read_exact(&mut buffer).and_then(|()| far.write_all(&buffer)).is_ok() {}
    });
    let (mut buffer, mut times) = (vec![0; size], Vec::new());
    for _ in 0..TRIPS {
        let began = Instant::now();
        near.write_all(&buffer)?;
        near.read_exact(&mut buffer)?;
        times.push(began.elapsed().as_secs_f64() / 2.0);
    }
    times.sort_by(f64::total_cmp);
    Ok(times[TRIPS / 2])
}
