//! Whether files that are next to each other in size differ by more than noise.

use denforge_convert::Judged;
use serde::Serialize;

use crate::text::figure;

/// Two files of neighbouring sizes, compared window by window.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Neighbours {
    /// The path of the smaller file.
    pub smaller: String,
    /// That of the larger one.
    pub larger: String,
    /// The smaller file's mean KLD less the larger one's.
    pub difference: f64,
    /// Where that difference lies, with 95% confidence.
    pub interval: [f64; 2],
    /// Whether the interval leaves out zero.
    pub significant: bool,
}

impl Neighbours {
    /// Files that were not scored on the same windows make no pair.
    pub(crate) fn among(files: &[&Judged]) -> Vec<Self> {
        let most = files.iter().filter_map(|file| file.verdict.scores).map(|scores| scores.tokens).max();
        let mut files = files.to_vec();
        files.retain(|file| file.verdict.scores.map(|scores| scores.tokens) == most);
        files.sort_by_key(|file| file.verdict.bytes);
        let pair = |pair: &[&Judged]| {
            let excess = pair[0].verdict.excess_over(&pair[1].verdict)?;
            let [smaller, larger] = [0, 1].map(|side| pair[side].path.to_string_lossy().into_owned());
            let significant = excess.excludes_zero();
            Some(Self { smaller, larger, difference: excess.value, interval: excess.interval, significant })
        };
        files.windows(2).filter_map(pair).collect()
    }

    /// The finding in a sentence, in which `name` turns a path into what the file is called.
    pub(crate) fn sentence(&self, name: impl Fn(&str) -> String) -> String {
        let [smaller, larger] = [&self.smaller, &self.larger].map(|path| name(path));
        let gap = figure(self.difference.abs());
        match (self.significant, self.difference > 0.0) {
            (false, _) => format!("{smaller} and {larger} differ by {gap} in KLD, which is within noise."),
            (true, true) => format!("{larger} has {gap} less KLD than {smaller}, which is more than noise."),
            (true, false) => format!(
                "{smaller} is smaller and has {gap} less KLD than {larger}, which is more than noise."
            ),
        }
    }
}
