//! What the event loops in slurmstepd and srun share: tokens, the wait for events, a mailbox for other
//! threads, and a pool of threads for calls that block.
#![forbid(unsafe_code)]

use crate::step::text::one_line;
use mio::{Events, Poll, Token, Waker};
use std::{
    collections::VecDeque,
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{AtomicUsize, Ordering},
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, mpsc},
    thread,
    time::{Duration, Instant},
};

/// Runs `work`, and turns a panic into an error.
pub fn guarded<T>(work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(io::Error::other(format!("internal error: {}", one_line(text.unwrap_or("a panic"), 500))))
    })
}

/// Ignores poisoning: a panic fails the step, and reporting that needs the same locks.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A token that is larger than all earlier ones, so tokens also order their sockets by age.
pub fn fresh_token() -> Token {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    Token(NEXT.fetch_add(1, Ordering::Relaxed))
}

/// Sleeps until there are events, a signal comes or the deadline passes.
pub fn wait_for_events(poll: &mut Poll, events: &mut Events, deadline: Option<Instant>) -> io::Result<()> {
    match poll.poll(events, deadline.map(|at| at.saturating_duration_since(Instant::now()))) {
        Err(error) if error.kind() == io::ErrorKind::Interrupted => {
            events.clear();
            Ok(())
        }
        result => result,
    }
}

/// A queue from other threads to an event loop, which it wakes. Unlike a channel, it reuses its memory.
pub struct Mailbox<T> {
    queue: Arc<Mutex<VecDeque<io::Result<T>>>>,
    waker: Arc<Waker>,
}

impl<T> Clone for Mailbox<T> {
    fn clone(&self) -> Self {
        Self { queue: self.queue.clone(), waker: self.waker.clone() }
    }
}

impl<T> Mailbox<T> {
    /// mio allows one waker for each loop, so a loop's mailboxes share it.
    pub fn new(waker: Arc<Waker>) -> Self {
        Self { queue: Arc::default(), waker }
    }

    pub fn post(&self, item: T) {
        self.push(Ok(item));
    }

    fn push(&self, entry: io::Result<T>) {
        lock(&self.queue).push_back(entry);
        let _ = self.waker.wake();
    }

    /// Fails if a job of a [`ThreadPool`] has panicked. The loop may be waiting for that job, so it must end.
    pub fn take(&self) -> io::Result<Option<T>> {
        lock(&self.queue).pop_front().transpose()
    }
}

type Job<T> = Box<dyn FnOnce(&Mailbox<T>) + Send>;

/// Runs jobs that block, which post their results to a mailbox. Threads start when they are first needed.
/// With one thread, jobs keep their order.
pub struct ThreadPool<T> {
    name: &'static str,
    threads: usize,
    most_threads: usize,
    jobs: mpsc::Sender<Job<T>>,
    shared: Arc<PoolShared<T>>,
}

struct PoolShared<T> {
    jobs: Mutex<mpsc::Receiver<Job<T>>>,
    mailbox: Mailbox<T>,
    unfinished: Mutex<usize>,
    job_finished: Condvar,
}

impl<T: Send + 'static> ThreadPool<T> {
    pub fn new(name: &'static str, most_threads: usize, mailbox: &Mailbox<T>) -> Self {
        let (jobs, receiver) = mpsc::channel();
        let shared = PoolShared {
            jobs: Mutex::new(receiver),
            mailbox: mailbox.clone(),
            unfinished: Mutex::new(0),
            job_finished: Condvar::new(),
        };
        Self { name, threads: 0, most_threads, jobs, shared: Arc::new(shared) }
    }

    /// The jobs that wait or run.
    pub fn backlog(&self) -> usize {
        *lock(&self.shared.unfinished)
    }

    /// If no thread can be started, the job waits for one that a later call starts.
    pub fn run(&mut self, job: impl FnOnce(&Mailbox<T>) + Send + 'static) {
        if let Err(error) = self.reserve_thread() {
            log::error!("cannot start a thread: {error}");
        }
        *lock(&self.shared.unfinished) += 1;
        let _ = self.jobs.send(Box::new(job));
    }

    /// Starts a thread if all are busy and the pool may have another.
    pub fn reserve_thread(&mut self) -> io::Result<()> {
        if self.threads <= self.backlog() && self.threads < self.most_threads {
            let (name, shared) = (self.name, self.shared.clone());
            thread::Builder::new().name(name.into()).spawn(move || shared.work(name))?;
            self.threads += 1;
        }
        Ok(())
    }

    pub fn wait_until_idle(&self, timeout: Duration) {
        let unfinished = lock(&self.shared.unfinished);
        drop(self.shared.job_finished.wait_timeout_while(unfinished, timeout, |count| *count > 0));
    }
}

impl<T> PoolShared<T> {
    /// Returns when the pool has been dropped and no job is left.
    fn work(&self, name: &str) {
        loop {
            let Ok(job) = lock(&self.jobs).recv() else { return };
            let outcome = guarded(|| {
                crate::fault::panic_if_asked(name);
                job(&self.mailbox);
                Ok(())
            });
            if let Err(panic) = outcome {
                self.mailbox.push(Err(panic));
            }
            *lock(&self.unfinished) -= 1;
            self.job_finished.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_thread_runs_jobs_in_order_and_a_panic_reaches_the_loop() {
        let poll = Poll::new().unwrap();
        let mailbox = Mailbox::new(Arc::new(Waker::new(poll.registry(), fresh_token()).unwrap()));
        let mut pool = ThreadPool::new("test", 1, &mailbox);
        pool.run(|mailbox| mailbox.post(1));
        pool.run(|_| panic!("a bug"));
        pool.run(|mailbox| mailbox.post(2));
        pool.wait_until_idle(Duration::MAX);
        assert_eq!(mailbox.take().unwrap(), Some(1));
        assert_eq!(mailbox.take().unwrap_err().to_string(), "internal error: a bug");
        assert_eq!(mailbox.take().unwrap(), Some(2));
    }
}
