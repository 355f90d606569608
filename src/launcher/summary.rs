use crate::step::text::counted;
use crate::wire::RoundRecord;
use std::time::Duration;

const MOST_LINES: usize = 1000;

/// What `SLURM_PMIX_SUMMARY` prints at the end of a step.
#[derive(Default)]
pub struct Summary {
    records: Vec<RoundRecord>,
    count: usize,
    bytes: u64,
    time: Duration,
}

impl Summary {
    pub fn add(&mut self, record: RoundRecord) {
        self.count += 1;
        self.bytes = self.bytes.saturating_add(record.bytes);
        self.time = self.time.saturating_add(record.time);
        if self.records.len() < MOST_LINES {
            self.records.push(record);
        }
    }

    pub fn lines(&self) -> Vec<String> {
        let milliseconds = |time: Duration| format!("{:.3} ms", time.as_secs_f64() * 1e3);
        let mut lines = Vec::new();
        for (RoundRecord { collective, algorithm, bytes, time, last_node }, number) in
            self.records.iter().zip(1..)
        {
            lines.push(format!(
                "summary: {number}. {collective}: {algorithm}, {bytes} bytes, {}, last to arrive {last_node}",
                milliseconds(*time)
            ));
        }
        if self.count > 0 {
            let shown = if self.count > MOST_LINES {
                format!(" (the first {MOST_LINES} are shown)")
            } else {
                String::new()
            };
            lines.push(format!(
                "summary: {}{shown}, {} bytes, {}",
                counted(self.count, "collective"),
                self.bytes,
                milliseconds(self.time)
            ));
        }
        lines
    }
}
