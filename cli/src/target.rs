//! The job and step that `fenceline status` is asked about.

use fenceline::step::StepId;
use std::str::FromStr;

/// `JOB[.STEP]`, where the job may be `ARRAY_TASK` or `JOB+COMPONENT`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub job: String,
    pub step: Option<StepId>,
}

impl FromStr for Target {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "it takes a job's number, and perhaps a step's: 4711, 4711.0 or 4700_11.0";
        let number = |text: &str| text.parse::<u32>().ok().filter(|_| !text.starts_with('+')).ok_or(FORM);
        let (job, step) = text.split_once('.').map_or((text, None), |(job, step)| (job, Some(step)));
        job.splitn(2, ['_', '+']).try_for_each(|part| number(part).map(drop))?;
        Ok(Self { job: job.into(), step: step.map(number).transpose()?.map(StepId) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_slurms_own_forms_pass() {
        assert_eq!("7_2.3".parse(), Ok(Target { job: "7_2".into(), step: Some(StepId(3)) }));
        assert_eq!("7+1".parse(), Ok(Target { job: "7+1".into(), step: None }));
        for text in ["", "7.", "7.batch", "7,8", "--all", "7_", "7.1.2", "99999999999"] {
            assert!(text.parse::<Target>().is_err(), "{text}");
        }
    }
}
