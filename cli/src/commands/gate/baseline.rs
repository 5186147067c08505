//! The file of recorded results, with one record for each model and device.

use std::path::{Path, PathBuf};

use denforge_convert::{Claims, write_whole};
use denforge_formats::{Fault, Result, ensure, file, invalid};
use denforge_runtime::suite::prediction::Predictions;
use denforge_runtime::suite::speed::Speed;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::finding::Finding;
use crate::text::{figure, percent};

const VERSION: u32 = 1;
const MAX_ACCURACY_DROP: f64 = 0.01;

/// What a record was measured on.
#[derive(Clone, Serialize, Deserialize)]
pub struct Conditions {
    pub model: String,
    pub device: String,
    pub context: usize,
    /// Of the text's token ids.
    pub text_checksum: u32,
    /// For the reader only: a change of cache is a change to be judged.
    pub kv: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct RecordedResult {
    #[serde(flatten)]
    pub conditions: Conditions,
    #[serde(flatten)]
    pub predictions: Predictions,
    #[serde(flatten)]
    pub speed: Speed,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    version: u32,
    results: Vec<RecordedResult>,
}

pub struct Baseline {
    path: PathBuf,
    conditions: Conditions,
}

impl Baseline {
    pub fn at(path: &Path, conditions: Conditions) -> Self {
        Self { path: path.to_owned(), conditions }
    }

    /// A file that does not exist has no records.
    fn read(&self) -> Result<Vec<RecordedResult>> {
        if !file::is_present(&self.path) {
            return Ok(Vec::new());
        }
        let json = file::read_json(&self.path)?;
        let name = self.path.display();
        ensure!(
            json["version"].as_u64().is_none_or(|version| version <= VERSION.into()),
            "{name}: was written by a later denforge; update this one"
        );
        let contents: Result<Contents, _> = serde_json::from_value(json);
        contents
            .map(|contents| contents.results)
            .map_err(|error| invalid!("{name}: is not a baseline ({error}); choose another --baseline"))
    }

    fn is_own(&self, record: &RecordedResult) -> bool {
        (&record.conditions.model, &record.conditions.device)
            == (&self.conditions.model, &self.conditions.device)
    }

    pub fn record(&self) -> Result<Option<RecordedResult>> {
        Ok(self.read()?.into_iter().find(|record| self.is_own(record)))
    }

    /// The record to judge against, if one is not to be made. Refuses, before any long work, what would fail later.
    pub fn prepare(&self, update: bool) -> Result<Option<RecordedResult>> {
        let Some(record) = self.record()?.filter(|_| !update) else {
            return Claims::default().write_over(&self.path).map(|()| None);
        };
        let then = &record.conditions;
        let now = &self.conditions;
        ensure!(
            (then.context, then.text_checksum) == (now.context, now.text_checksum),
            "{}: its record of {} is of {} tokens that are not these; give the same --text and --ctx, or add --update",
            self.path.display(),
            then.model,
            then.context
        );
        Ok(Some(record))
    }

    /// Reads the file anew, so that records that others have added meanwhile are kept.
    fn save(&self, record: RecordedResult) -> Result<()> {
        let mut results = self.read()?;
        results.retain(|other| !self.is_own(other));
        results.push(record);
        write_whole(&self.path, format!("{:#}\n", json!(Contents { version: VERSION, results })).as_bytes())
    }

    /// Judges against `recorded`, or else makes a record, with the speed that `speed` measures.
    pub fn judge(
        &self,
        found: Predictions,
        recorded: Option<Predictions>,
        max_ratio: f64,
        speed: impl FnOnce() -> Result<Speed>,
    ) -> Result<Finding> {
        let mut faults = Vec::from_iter(
            (!found.perplexity.is_finite()).then(|| Fault::new("perplexity", "is not a number")),
        );
        let records = recorded.is_none() && faults.is_empty();
        if let Some(recorded) = recorded {
            let ratio = found.perplexity / recorded.perplexity;
            let fall = recorded.accuracy - found.accuracy;
            let problem = format!("{ratio:.4} times the recorded one is over the limit of {max_ratio}");
            faults.extend((ratio > max_ratio).then(|| Fault::new("perplexity", problem)));
            let problem = format!("fell from {} to {}", percent(recorded.accuracy), percent(found.accuracy));
            faults.extend((fall > MAX_ACCURACY_DROP).then(|| Fault::new("accuracy", problem)));
        } else if records {
            self.save(RecordedResult {
                conditions: self.conditions.clone(),
                predictions: found,
                speed: speed()?,
            })?;
        }
        let both = |show: fn(Predictions) -> String| {
            show(found)
                + &recorded.map(|recorded| format!(" (recorded {})", show(recorded))).unwrap_or_default()
        };
        let facts = vec![
            ("perplexity", both(|predictions| figure(predictions.perplexity))),
            ("accuracy", both(|predictions| percent(predictions.accuracy))),
            (if records { "recorded in" } else { "baseline" }, self.path.display().to_string()),
        ];
        let json = json!({ "perplexity": found.perplexity, "accuracy": found.accuracy, "baseline": recorded, "recorded": records });
        Ok(Finding { faults, facts, json, ..Finding::default() })
    }
}
