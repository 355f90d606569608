use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    /// One line of Fenceline's own, for srun's stderr.
    Diagnosis,
    /// A rank's `PMIx_Log` text, printed as it is.
    Stdout,
    Stderr,
}

/// Something for the user to read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub stream: Stream,
    /// Only the step's first report on a topic is printed.
    pub topic: Option<String>,
    pub text: String,
}

impl Report {
    pub fn on(topic: impl Into<String>, text: impl Into<String>) -> Self {
        Self { stream: Stream::Diagnosis, topic: Some(topic.into()), text: text.into() }
    }

    /// A diagnosis that is its own topic.
    pub fn once(text: impl Into<String>) -> Self {
        let text = text.into();
        Self::on(text.clone(), text)
    }
}
