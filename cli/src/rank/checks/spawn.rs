//! Starting a new step.

use crate::client::Client;
use anyhow::{Result, ensure};

pub fn one_task(client: &Client) -> Result<()> {
    ensure!(client.rank() != 0 || client.spawn(c"true")?, "the child has no namespace of its own");
    Ok(())
}
