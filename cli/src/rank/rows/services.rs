//! Rows for what MPI Sessions, dynamic processes and fault tolerance are built on.

use crate::client::{Client, Fence, Reach, Value, WILDCARD, name};
use anyhow::{Context, Result, bail, ensure};
use pmix_sys as sys;
use std::sync::atomic::Ordering;
use std::thread::sleep;
use std::time::{Duration, Instant};

const EVENT_TIME: Duration = Duration::from_secs(3);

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
    let heard = client.listen_for_events();
    client.fence(&[WILDCARD], Fence::Collect)?;
    if client.rank() == 0 {
        return client.raise_event();
    }
    let (heard, start) = (heard?, Instant::now());
    while heard.load(Ordering::Relaxed) == 0 {
        ensure!(start.elapsed() < EVENT_TIME, "rank 0's event did not come in {} s", EVENT_TIME.as_secs());
        sleep(Duration::from_millis(10));
    }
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
