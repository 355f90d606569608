//! Decides when to probe libpmix's thread, and what an unanswered probe means. It does no I/O.
//!
//! A probe is a command that only libpmix's own thread can answer. One is sent shortly after each sign of
//! work, so an idle step is never probed.

use crate::durations::{SERVER_PROBE_DELAY, SERVER_SAMPLE_INTERVAL, SERVER_STUCK_AFTER};
use std::time::{Duration, Instant};

/// What the kernel says of the server's threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sample {
    /// They sleep, and have used this much CPU time, in any unit.
    Asleep(u64),
    Runnable,
    /// They may be waiting for the machine: for a disk or memory, or for another thread that has yet to get a CPU.
    Delayed,
    Stopped,
    /// They are stopped, and so are the tasks: the job is suspended.
    Suspended,
}

/// What the watchdog's owner is to do now.
#[derive(Debug, PartialEq, Eq)]
pub enum Duty {
    Probe,
    Sample,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Finding {
    Stuck,
    /// The server has been `busy` or `stopped` for this long, which is worth a warning.
    Slow(&'static str, Duration),
    /// The same, for as long as the site's timeout.
    TimedOut(&'static str, Duration),
}

enum ProbeState {
    Idle,
    ProbeDue(Instant),
    Waiting(PendingProbe),
}

struct PendingProbe {
    next_sample: Instant,
    /// Something has happened that the probe does not cover.
    has_new_activity: bool,
    last: Option<Sample>,
    waited: Duration,
    without_progress: Duration,
}

pub struct Watchdog {
    state: ProbeState,
    stall_report: Option<Duration>,
    timeout: Duration,
    /// The first and last times at which a known bug may start an endless loop. From the first until libpmix
    /// answers after the last, CPU time is no sign of progress.
    spin_starts: Option<(Instant, Instant)>,
}

impl Watchdog {
    pub fn new(stall_report: Option<Duration>, timeout: Duration) -> Self {
        Self { state: ProbeState::Idle, stall_report, timeout, spin_starts: None }
    }

    /// libpmix has work, or something waits for this node, so a probe is called for.
    pub fn note_activity(&mut self, now: Instant) {
        match &mut self.state {
            ProbeState::Idle => self.state = ProbeState::ProbeDue(now + SERVER_PROBE_DELAY),
            ProbeState::ProbeDue(_) => {}
            ProbeState::Waiting(wait) => wait.has_new_activity = true,
        }
    }

    /// A known bug of libpmix may start an endless loop at this time.
    pub fn may_spin_from(&mut self, at: Instant) {
        self.spin_starts =
            Some(self.spin_starts.map_or((at, at), |(first, last)| (first.min(at), last.max(at))));
    }

    pub fn may_spin(&self, now: Instant) -> bool {
        self.spin_starts.is_some_and(|(first, _)| first <= now)
    }

    pub fn answered(&mut self, now: Instant) {
        if self.spin_starts.is_some_and(|(_, last)| last + SERVER_SAMPLE_INTERVAL < now) {
            self.spin_starts = None;
        }
        if let ProbeState::Waiting(wait) = &self.state {
            self.state = if wait.has_new_activity {
                ProbeState::ProbeDue(now + SERVER_PROBE_DELAY)
            } else {
                ProbeState::Idle
            };
        }
    }

    /// Whether libpmix may have yet to read what ranks sent a while ago.
    pub fn is_behind(&self) -> bool {
        matches!(self.state, ProbeState::Waiting(PendingProbe { last: Some(_), .. }))
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        match self.state {
            ProbeState::Idle => None,
            ProbeState::ProbeDue(at) | ProbeState::Waiting(PendingProbe { next_sample: at, .. }) => Some(at),
        }
    }

    pub fn due(&mut self, now: Instant) -> Option<Duty> {
        self.next_deadline().filter(|&at| at <= now)?;
        if let ProbeState::Waiting(wait) = &mut self.state {
            wait.next_sample = now + SERVER_SAMPLE_INTERVAL;
            return Some(Duty::Sample);
        }
        self.state = ProbeState::Waiting(PendingProbe {
            next_sample: now + SERVER_PROBE_DELAY,
            has_new_activity: false,
            last: None,
            waited: Duration::ZERO,
            without_progress: Duration::ZERO,
        });
        Some(Duty::Probe)
    }

    /// Takes the sample that [`Duty::Sample`] asked for.
    pub fn judge(&mut self, now: Instant, sample: Sample) -> Option<Finding> {
        let may_spin = self.may_spin(now);
        let ProbeState::Waiting(wait) = &mut self.state else { return None };
        let is_unchanged = wait.last == Some(sample);
        // A delay only pauses the count, since libpmix 4 has a thread that wakes now and then even when it is stuck.
        let is_delayed = sample == Sample::Delayed;
        if !is_delayed || wait.last.is_none() {
            wait.last = Some(sample);
        }
        let (condition, may_be_progressing) = match sample {
            Sample::Suspended => return None,
            Sample::Stopped => ("stopped", true),
            Sample::Delayed => ("busy", true),
            Sample::Runnable => ("busy", !may_spin),
            Sample::Asleep(_) => ("busy", !may_spin && !is_unchanged),
        };
        wait.waited += SERVER_SAMPLE_INTERVAL;
        if !may_be_progressing {
            wait.without_progress += SERVER_SAMPLE_INTERVAL;
        } else if !is_delayed {
            wait.without_progress = Duration::ZERO;
        }
        let is_out_of_time = wait.waited >= self.timeout;
        if wait.without_progress >= SERVER_STUCK_AFTER || (is_out_of_time && !may_be_progressing) {
            Some(Finding::Stuck)
        } else if is_out_of_time {
            Some(Finding::TimedOut(condition, wait.waited))
        } else {
            (self.stall_report == Some(wait.waited)).then_some(Finding::Slow(condition, wait.waited))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const REPORT: Duration = Duration::from_secs(30);
    const TIMEOUT: Duration = Duration::from_secs(300);

    /// The findings for a probe that is never answered, each with the whole seconds since the activity.
    fn findings(
        mut watchdog: Watchdog,
        start: Instant,
        sample: impl Fn(u64) -> Sample,
    ) -> Vec<(u64, Finding)> {
        watchdog.note_activity(start);
        let mut found = Vec::new();
        loop {
            let now = watchdog.next_deadline().unwrap();
            let seconds = (now - start).as_secs();
            if watchdog.due(now) == Some(Duty::Sample) {
                found.extend(watchdog.judge(now, sample(seconds)).map(|finding| (seconds, finding)));
            }
            if matches!(found.last(), Some((_, Finding::Stuck | Finding::TimedOut(..)))) {
                return found;
            }
        }
    }

    fn watchdog() -> Watchdog {
        Watchdog::new(Some(REPORT), TIMEOUT)
    }

    #[test]
    fn a_server_that_sleeps_through_a_probe_is_stuck() {
        assert_eq!(findings(watchdog(), Instant::now(), |_| Sample::Asleep(7)), [(9, Finding::Stuck)]);
    }

    #[test]
    fn a_server_that_uses_cpu_is_reported_and_waited_for() {
        let expected = [(30, Finding::Slow("busy", REPORT)), (300, Finding::TimedOut("busy", TIMEOUT))];
        assert_eq!(findings(watchdog(), Instant::now(), |_| Sample::Runnable), expected);
        assert_eq!(findings(watchdog(), Instant::now(), |second| Sample::Asleep(second / 5)), expected);
    }

    #[test]
    fn a_server_that_waits_for_the_machine_is_not_stuck() {
        let expected = [(30, Finding::Slow("busy", REPORT)), (300, Finding::TimedOut("busy", TIMEOUT))];
        assert_eq!(findings(watchdog(), Instant::now(), |_| Sample::Delayed), expected);
    }

    #[test]
    fn a_short_delay_only_puts_the_finding_off() {
        let sample = |second| if second % 4 == 0 { Sample::Delayed } else { Sample::Asleep(7) };
        assert_eq!(findings(watchdog(), Instant::now(), sample), [(11, Finding::Stuck)]);
    }

    #[test]
    fn suspended_time_does_not_count() {
        let sample = |second| if second <= 1000 { Sample::Suspended } else { Sample::Stopped };
        let expected =
            [(1030, Finding::Slow("stopped", REPORT)), (1300, Finding::TimedOut("stopped", TIMEOUT))];
        assert_eq!(findings(watchdog(), Instant::now(), sample), expected);
    }

    #[test]
    fn cpu_time_is_no_excuse_once_a_known_loop_may_have_begun() {
        let (mut watchdog, start) = (watchdog(), Instant::now());
        watchdog.may_spin_from(start + Duration::from_secs(10));
        assert_eq!(findings(watchdog, start, |_| Sample::Runnable), [(17, Finding::Stuck)]);
    }

    #[test]
    fn an_answer_after_that_time_shows_that_it_has_not() {
        let (mut watchdog, start) = (watchdog(), Instant::now());
        watchdog.may_spin_from(start);
        let later = start + Duration::from_secs(5);
        watchdog.answered(later);
        assert_eq!(findings(watchdog, later, |_| Sample::Runnable)[0], (30, Finding::Slow("busy", REPORT)));
    }

    #[test]
    fn it_sleeps_after_an_answer_unless_there_was_new_activity() {
        let (mut watchdog, start) = (watchdog(), Instant::now());
        for has_new_activity in [true, false] {
            watchdog.note_activity(start);
            let now = watchdog.next_deadline().unwrap();
            assert_eq!(watchdog.due(now), Some(Duty::Probe));
            if has_new_activity {
                watchdog.note_activity(now);
            }
            watchdog.answered(now);
            assert_eq!(watchdog.next_deadline().is_some(), has_new_activity);
        }
    }
}
