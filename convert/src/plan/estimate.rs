//! How long a job will take, and the choice of an effort that fits a time.

use std::time::Duration;

use denforge_formats::{Result, bail};
use denforge_quantize::Effort;
use denforge_runtime::Costs;
use serde::Serialize;

use super::Method;

/// The share of `--time` that is planned for. The rest is for the estimate's error.
const PLANNED_SHARE: f64 = 0.92;
/// Between two efforts of the ladder, tokens are added in steps of so many.
const TOKEN_STEP: usize = 128;
/// A plan that takes longer shows cheaper choices.
const LONG_SECONDS: f64 = 3600.0;
const MOST_CHEAPER_EFFORTS: usize = 4;

/// What a whole job is expected to cost on this device, without its downloads.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Estimate {
    /// Of all phases.
    pub seconds: f64,
    /// The same by phase, with what a card would count.
    #[serde(flatten)]
    pub costs: Costs,
    /// Quicker jobs that leave a higher KLD, the slowest first. There are none unless this takes over an hour.
    pub cheaper: Vec<CheaperChoice>,
}

/// The same job with less calibration, or none.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct CheaperChoice {
    /// `Fast` is the one with none.
    pub method: Method,
    /// Of calibration.
    pub tokens: usize,
    /// Of the whole job.
    pub seconds: f64,
}

/// Gives what a job costs with an effort, or with no calibration.
pub type CostsOf<'a> = dyn Fn(Option<Effort>) -> Result<Costs> + 'a;

impl Estimate {
    pub(crate) fn new(effort: Option<Effort>, ladder: &[Effort], costs_of: &CostsOf) -> Result<Self> {
        let costs = costs_of(effort)?;
        let seconds = costs.seconds();
        let mut cheaper: Vec<CheaperChoice> = Vec::new();
        if effort.is_some() && seconds > LONG_SECONDS {
            for &effort in ladder.iter().rev() {
                let choice = costs_of(Some(effort))?.seconds();
                // One that saves little is not worth a line.
                let saves = choice < 0.75 * cheaper.last().map_or(seconds, |last| last.seconds);
                if saves && cheaper.len() < MOST_CHEAPER_EFFORTS {
                    cheaper.push(CheaperChoice {
                        method: Method::Best,
                        tokens: effort.tokens,
                        seconds: choice,
                    });
                }
            }
            cheaper.push(CheaperChoice {
                method: Method::Fast,
                tokens: 0,
                seconds: costs_of(None)?.seconds(),
            });
        }
        Ok(Self { seconds, costs, cheaper })
    }
}

impl CheaperChoice {
    /// The option that asks for it.
    pub fn option(&self) -> String {
        match self.method {
            Method::Best => format!("--time {}", time_to_allow(self.seconds)),
            Method::Fast => "--method fast".to_owned(),
        }
    }
}

/// A value of `--time` within which a job of so many seconds fits, even if its next estimate is a little higher.
fn time_to_allow(seconds: f64) -> String {
    let seconds = (1.05 * seconds / PLANNED_SHARE).ceil() as u64;
    let minutes = seconds.div_ceil(60);
    match seconds {
        ..600 => format!("{seconds}s"),
        600..3540 => format!("{minutes}m"),
        _ => format!("{}h{}m", minutes / 60, minutes % 60),
    }
}

/// The best of the ladder's efforts that fits, with as many more tokens as there is time for.
pub fn best_within(time: Duration, ladder: &[Effort], costs_of: &CostsOf) -> Result<Effort> {
    let seconds_of = |effort: Effort| costs_of(Some(effort)).map(|costs| costs.seconds());
    let planned = PLANNED_SHARE * time.as_secs_f64();
    let mut best = ladder[0];
    let least = seconds_of(best)?;
    if least > planned {
        bail!(
            "no calibration fits this --time here; allow --time {} or more, or use --method fast, which needs about {}",
            time_to_allow(least),
            time_to_allow(costs_of(None)?.seconds())
        );
    }
    for &next in &ladder[1..] {
        if seconds_of(next)? <= planned {
            best = next;
            continue;
        }
        // Where the next effort adds a costly step, the time before it goes into more tokens than that has.
        let mut too_many = 2 * next.tokens + TOKEN_STEP;
        while best.tokens + 2 * TOKEN_STEP <= too_many {
            let steps = (too_many - best.tokens) / TOKEN_STEP / 2;
            let between = Effort { tokens: best.tokens + steps * TOKEN_STEP, ..best };
            if seconds_of(between)? <= planned { best = between } else { too_many = between.tokens }
        }
        break;
    }
    Ok(best)
}

#[cfg(test)]
mod tests {
    use denforge_runtime::Phase;

    use super::*;

    fn ladder() -> Vec<Effort> {
        let effort = |(tokens, corrects)| Effort { tokens, corrects, ..Effort::default() };
        [(1024, false), (2048, false), (2048, true), (8192, true)].map(effort).to_vec()
    }

    /// A gate of 100 seconds, and a second for each token in each stream.
    fn costs_of(effort: Option<Effort>) -> Result<Costs> {
        let mut costs = Costs::default();
        costs.add(Phase::Scoring, 100.0, None);
        if let Some(Effort { tokens, corrects, .. }) = effort {
            costs.add(Phase::Passes, if corrects { 2 * tokens } else { tokens } as f64, None);
        }
        Ok(costs)
    }

    #[test]
    fn the_best_effort_within_a_time_uses_it_up() {
        let best = |planned: f64| {
            let time = Duration::from_secs_f64(planned / PLANNED_SHARE);
            best_within(time, &ladder(), &costs_of).map(|effort| (effort.tokens, effort.corrects))
        };
        assert_eq!(best(1125.0).unwrap(), (1024, false));
        assert_eq!(best(1700.0).unwrap(), (1536, false));
        assert_eq!(best(4000.0).unwrap(), (3840, false));
        assert_eq!(best(10_000.0).unwrap(), (4864, true));
        assert_eq!(best(1e6).unwrap(), (8192, true));
        let refusal = best(1100.0).unwrap_err().to_string();
        assert!(refusal.contains("--time 22m or more") && refusal.contains("about 115s"), "{refusal}");
    }

    #[test]
    fn only_a_long_job_shows_cheaper_choices() {
        let options = |effort: Option<Effort>| {
            let estimate = Estimate::new(effort, &ladder(), &costs_of).unwrap();
            Vec::from_iter(estimate.cheaper.iter().map(CheaperChoice::option))
        };
        assert!(options(None).is_empty() && options(Some(ladder()[1])).is_empty());
        assert_eq!(options(Some(ladder()[3])), ["--time 1h20m", "--time 41m", "--time 22m", "--method fast"]);
    }
}
