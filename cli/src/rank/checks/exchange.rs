//! Tests that synchronise ranks and move their data.

use crate::client::{Client, Fence, Reach, Value, WILDCARD};
use anyhow::{Result, ensure};
use std::thread::sleep;
use std::time::{Duration, Instant};

const LATENESS: Duration = Duration::from_millis(500);
const DATA_BYTES: usize = 1024;
/// Each rank reads a different sample, so a large step is still covered, and quickly.
const MOST_PEERS: usize = 32;

pub fn direct_modex(client: &Client) -> Result<()> {
    const KEY: &str = "fenceline.modex";
    client.publish(KEY, &pattern(KEY, client.rank()))?;
    read_back(client, KEY, &Vec::from_iter(0..client.size), Reach::AnyNode)
}

pub fn barrier(client: &Client) -> Result<()> {
    // The last rank's delay starts after this moment, so neither load nor clocks that disagree can
    // fail a sound barrier. The first fence collects, since a plugin may treat the two kinds apart.
    let (start, last) = (Instant::now(), client.size - 1);
    client.fence(&[WILDCARD], Fence::Collect)?;
    if client.rank() == last {
        sleep(LATENESS);
    }
    client.fence(&[WILDCARD], Fence::Barrier)?;
    ensure!(start.elapsed() > LATENESS.mul_f32(0.9), "it left the fence before rank {last} entered");
    Ok(())
}

pub fn data(client: &Client) -> Result<()> {
    const KEY: &str = "fenceline.data";
    client.publish(KEY, &pattern(KEY, client.rank()))?;
    client.fence(&[WILDCARD], Fence::Collect)?;
    read_back(client, KEY, &Vec::from_iter(0..client.size), Reach::ThisNode)
}

pub fn subsets(client: &Client) -> Result<()> {
    const KEY: &str = "fenceline.subset";
    let members: Vec<_> = (client.rank() % 2..client.size).step_by(2).collect();
    client.publish(KEY, &pattern(KEY, client.rank()))?;
    client.fence(&members, Fence::Collect)?;
    read_back(client, KEY, &members, Reach::ThisNode)
}

fn read_back(client: &Client, key: &str, ranks: &[u32], reach: Reach) -> Result<()> {
    let stride = ranks.len().div_ceil(MOST_PEERS);
    let position = ranks.partition_point(|&rank| rank < client.rank());
    for &rank in ranks.iter().skip((position + 1) % stride).step_by(stride) {
        ensure!(
            client.get(rank, key, reach)? == Value::Bytes(pattern(key, rank)),
            "rank {rank}'s data came changed"
        );
    }
    Ok(())
}

fn pattern(key: &str, rank: u32) -> Vec<u8> {
    format!("{key} of {rank};").bytes().cycle().take(DATA_BYTES).collect()
}
