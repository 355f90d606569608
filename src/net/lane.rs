use super::{Event, Mailbox, guarded};
use std::{
    sync::{Arc, Mutex, mpsc},
    thread,
    time::{Duration, Instant},
};

/// With its share of `in_progress`.
type Job = (Box<dyn FnOnce(&Mailbox) + Send>, Arc<()>);

/// Runs blocking calls off the loop. Threads start when first needed; with one, jobs keep their order.
pub struct Lane {
    name: &'static str,
    spare_threads: usize,
    started_threads: usize,
    mailbox: Mailbox,
    sender: mpsc::Sender<Job>,
    receiver: Arc<Mutex<mpsc::Receiver<Job>>>,
    /// Each unfinished job holds a share.
    in_progress: Arc<()>,
}

impl Lane {
    pub fn new(name: &'static str, threads: usize, mailbox: &Mailbox) -> Self {
        let (sender, receiver) = mpsc::channel();
        let (mailbox, receiver) = (mailbox.clone(), Arc::new(Mutex::new(receiver)));
        Self {
            name,
            spare_threads: threads,
            started_threads: 0,
            mailbox,
            sender,
            receiver,
            in_progress: Arc::new(()),
        }
    }

    pub fn backlog(&self) -> usize {
        Arc::strong_count(&self.in_progress) - 1
    }

    pub fn run(&mut self, job: impl FnOnce(&Mailbox) + Send + 'static) {
        let _ = self.sender.send((Box::new(job), self.in_progress.clone()));
        if self.backlog() <= self.started_threads || self.spare_threads == 0 {
            return;
        }
        let (name, receiver, mailbox) = (self.name, self.receiver.clone(), self.mailbox.clone());
        let work = move || {
            while let Some((job, _share)) = receiver.lock().ok().and_then(|receiver| receiver.recv().ok()) {
                let outcome = guarded(|| {
                    crate::fault::panic_if_asked(name);
                    job(&mailbox)
                });
                if let Err(text) = outcome {
                    mailbox.post(Event::Panicked(text));
                }
            }
        };
        match thread::Builder::new().name(self.name.into()).spawn(work) {
            Ok(_) => {
                (self.spare_threads, self.started_threads) =
                    (self.spare_threads - 1, self.started_threads + 1)
            }
            Err(error) => log::error!("cannot start a thread: {error}"),
        }
    }

    /// Slurm tears itself down after the plugin, so no call into it should be left running.
    pub fn wait_until_idle(&self, deadline: Instant) {
        while self.backlog() > 0 && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(2));
        }
    }
}
