//! The test that compares what the plugin says of the job with itself and with Slurm's variables.

use crate::client::{Client, WILDCARD, name};
use anyhow::{Context, Result, ensure};
use pmix_sys as sys;
use std::{env, fmt::Display};

pub fn job(client: &Client) -> Result<()> {
    let (rank, size) = (client.rank(), client.size);
    let of_job = |key| client.number(WILDCARD, name(key));
    let of_rank = |key| client.number(rank, name(key));

    agrees("the rank", rank, "SLURM_PROCID")?;
    agrees("PMIX_JOB_SIZE", size, "SLURM_STEP_NUM_TASKS")?;
    agrees("PMIX_HOSTNAME", client.text(rank, name(sys::PMIX_HOSTNAME))?, "SLURMD_NODENAME")?;
    let universe = of_job(sys::PMIX_UNIV_SIZE)?;
    ensure!(universe >= size, "PMIX_UNIV_SIZE is {universe}, in a job of {size}");
    let (node, nodes) = (of_rank(sys::PMIX_NODEID)?, of_job(sys::PMIX_NUM_NODES)?);
    ensure!(node < nodes, "PMIX_NODEID is {node}, and PMIX_NUM_NODES {nodes}");
    let (app, apps) = (of_rank(sys::PMIX_APPNUM)?, of_job(sys::PMIX_JOB_NUM_APPS)?);
    ensure!(app < apps, "PMIX_APPNUM is {app}, and PMIX_JOB_NUM_APPS {apps}");

    let list = client.text(WILDCARD, name(sys::PMIX_LOCAL_PEERS))?;
    let peers: Result<Vec<u32>, _> = list.split(',').map(str::parse).collect();
    let peers = peers.with_context(|| format!("PMIX_LOCAL_PEERS is {list:?}"))?;
    let (local_size, local_rank) = (of_job(sys::PMIX_LOCAL_SIZE)?, of_rank(sys::PMIX_LOCAL_RANK)?);
    ensure!(
        peers.len() == local_size as usize,
        "PMIX_LOCAL_SIZE is {local_size}, and PMIX_LOCAL_PEERS {list}"
    );
    ensure!(
        peers.get(local_rank as usize) == Some(&rank),
        "PMIX_LOCAL_RANK is {local_rank}, and PMIX_LOCAL_PEERS {list}"
    );
    Ok(())
}

/// Under another launcher the variable is not set.
fn agrees(what: &str, value: impl Display, variable: &str) -> Result<()> {
    if let Ok(expected) = env::var(variable) {
        ensure!(value.to_string() == expected, "{what} is {value}, but {variable} is {expected}");
    }
    Ok(())
}
