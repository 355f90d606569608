//! Publish, lookup and unpublish. The step's head keeps the directory, and every node is its client.

mod client;
mod directory;
mod head;
#[cfg(test)]
mod tests;
mod waiting;

#[derive(Default)]
pub struct PubSub {
    pub client: client::NameClient,
    pub head: head::NameServer,
}

impl PubSub {
    pub fn is_idle(&self) -> bool {
        self.client.is_idle() && self.head.is_idle()
    }
}
