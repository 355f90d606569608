use super::{Layout, StepId};
use serde::{Deserialize, Serialize};
use std::fmt;

/// Known to a step's launcher and nodes, and so to the job's user.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Secret(pub [u8; 32]);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// All that is needed to work with a step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepDescriptor {
    pub id: StepId,
    pub namespace: String,
    pub layout: Layout,
    pub secret: Secret,
    /// Where its nodes listen, unless the port was taken.
    pub port: u16,
}
