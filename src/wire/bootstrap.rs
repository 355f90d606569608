use super::{FrameError, WireError, decode, encode};
use crate::step::{Secret, hostlist};
use serde::{Deserialize, Serialize};
use std::collections::HashSet;

/// What the launcher tells every node, through the environment. Nodes take it out before tasks start.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bootstrap {
    pub secret: Secret,
    /// Where every node tries to listen, so that none needs to be told of another's port.
    pub node_port: u16,
    /// `None` where the step has no srun to report to.
    pub launcher_port: Option<u16>,
    /// The step's nodes under each leaf switch, as a host list.
    pub switches: Vec<String>,
    /// The number of the job's CPUs, for nodes whose environment does not give it. 0 says that the job has asked
    /// for its tasks alone, so that any other CPUs of their cores are not counted.
    pub slots: Option<u32>,
    /// What the tasks are to run, if a rank of another step spawned this one.
    pub plan: Option<super::SpawnPlan>,
}

impl Bootstrap {
    pub const VARIABLE: &str = "SLURM_PMIX_INVITATION";
    /// The settings that follow from srun's options, as `NAME=value;...`. It too is taken out before tasks start,
    /// so that an srun in a task does not inherit them.
    pub const OPTIONS_VARIABLE: &str = "SLURM_PMIX_SRUN_OPTIONS";
    /// Slurm drops a variable with a longer value from a launch, in silence.
    const LONGEST_TEXT: usize = (256 << 10) - 1;

    /// Takes the nodes that are not in `node_list` out of the switches. A malformed `node_list` changes nothing.
    pub fn narrow_switches_to(&mut self, node_list: &str) {
        let Some(nodes) = hostlist::expand(node_list).map(HashSet::<String>::from_iter) else { return };
        for list in &mut self.switches {
            let names = hostlist::expand(list).unwrap_or_default();
            *list = hostlist::fold(names.iter().filter(|name| nodes.contains(*name)).map(String::as_str));
        }
        self.switches.retain(|list| !list.is_empty());
    }

    pub fn fits_in_a_variable(&self) -> bool {
        self.to_text().len() <= Self::LONGEST_TEXT
    }

    pub fn to_text(&self) -> String {
        format!("{}:{}", super::VERSION, hex::encode(encode(self)))
    }

    /// Enough of any version's bootstrap to tell its launcher that the versions differ. For this, the
    /// first three fields never change, nor does the encoding of `LauncherRequest::End`.
    pub fn from_text_of_any_version(text: &str) -> Option<Self> {
        let bytes = hex::decode(text.split_once(':')?.1).ok()?;
        let (secret, node_port, launcher_port) = postcard::from_bytes(&bytes).ok()?;
        Some(Self { secret, node_port, launcher_port, switches: Vec::new(), slots: None, plan: None })
    }

    pub fn from_text(text: &str) -> Result<Self, WireError> {
        let (version, digits) = text.split_once(':').ok_or(FrameError::Malformed)?;
        match version.parse().map_err(|_| FrameError::Malformed)? {
            super::VERSION => Ok(decode(&hex::decode(digits).map_err(|_| FrameError::Malformed)?)?),
            other => Err(WireError::Version(other)),
        }
    }
}
