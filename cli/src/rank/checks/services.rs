//! Tests for what MPI Sessions, dynamic processes and fault tolerance are built on.

use crate::client::{Client, Fence, Reach, Value, WILDCARD, name};
use crate::services::{OWN_EVENT, received};
use anyhow::{Context, Result, bail, ensure};
use pmix_sys as sys;
use std::thread::sleep;
use std::time::{Duration, Instant};

const EVENT_TIME: Duration = Duration::from_secs(5);

pub fn groups(client: &Client) -> Result<()> {
    const GROUP: &str = "fenceline.group";
    let id = client.construct(GROUP, &Vec::from_iter(0..client.size))?;
    client.destruct(GROUP)?;
    let spelled = format!("{id:?}").into_bytes();
    client.publish(GROUP, &spelled)?;
    client.fence(&[WILDCARD], Fence::Collect)?;
    id.context("the group has no context id")?;
    ensure!(client.get(0, GROUP, Reach::AnyNode)? == Value::Bytes(spelled), "rank 0 got another context id");
    Ok(())
}

pub fn names(client: &Client) -> Result<()> {
    const KEY: &str = "fenceline.name";
    let owner = client.size - 1;
    let published = if client.rank() == owner { client.publish_name(KEY, owner) } else { Ok(()) };
    client.fence(&[WILDCARD], Fence::Collect)?;
    let found = client.look_up(KEY);
    client.fence(&[WILDCARD], Fence::Collect)?;
    published?;
    ensure!(found? == Some(Value::Number(owner)), "the name's value came changed");
    if client.rank() == owner {
        client.unpublish_all()?;
        ensure!(client.look_up(KEY).is_err(), "the name is still there after PMIx_Unpublish");
    }
    Ok(())
}

pub fn events(client: &Client) -> Result<()> {
    let listening = client.listen_for(OWN_EVENT);
    client.fence(&[WILDCARD], Fence::Collect)?;
    if client.rank() == 0 {
        return client.raise_event();
    }
    listening?;
    await_event(OWN_EVENT, "rank 0's event").map(drop)
}

/// Returns the rank that it is about, if any.
fn await_event(code: sys::pmix_status_t, what: &str) -> Result<Option<u32>> {
    let start = Instant::now();
    loop {
        if let Some(affected) = received(code) {
            return Ok(affected);
        }
        ensure!(start.elapsed() < EVENT_TIME, "{what} did not come in {} s", EVENT_TIME.as_secs());
        sleep(Duration::from_millis(10));
    }
}

/// The text is empty, so that nothing mixes with the table.
pub fn log(client: &Client) -> Result<()> {
    if client.rank() == 0 { client.log(c"") } else { Ok(()) }
}

pub fn recovery(client: &Client) -> Result<()> {
    let (listening, victim) = (client.listen_for(sys::PMIX_ERR_PROC_TERM_WO_SYNC), client.size - 1);
    client.fence(&[WILDCARD], Fence::Barrier)?;
    if client.rank() == victim {
        // The code is 0, so that srun's exit code is decided by the tests' verdicts.
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit(0) };
    }
    client.leave_out_last_rank();
    let affected =
        listening.and_then(|()| await_event(sys::PMIX_ERR_PROC_TERM_WO_SYNC, "the news of the loss"));
    client.fence(&client.remaining(), Fence::Barrier)?;
    ensure!(affected? == Some(victim), "the event does not name rank {victim}");
    Ok(())
}

pub fn process_sets(client: &Client) -> Result<()> {
    let Value::Text(names) = client.query(sys::PMIX_QUERY_PSET_NAMES)? else {
        bail!("the names are no string")
    };
    let applications = client.number(WILDCARD, name(sys::PMIX_JOB_NUM_APPS))?;
    ensure!(
        names.split(',').count() == applications as usize,
        "the sets of {applications} applications: {names}"
    );
    Ok(())
}

pub fn query(client: &Client) -> Result<()> {
    let Value::Text(names) = client.query(sys::PMIX_QUERY_NAMESPACES)? else {
        bail!("the names are no string")
    };
    let own = std::env::var("PMIX_NAMESPACE")?;
    ensure!(names.split(',').any(|name| name == own), "{own} is not among {names}");
    Ok(())
}
