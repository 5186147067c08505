//! Error bars. The tokens of one passage are not independent, so whole passages are resampled.

const RESAMPLES: usize = 2000;
/// With fewer passages, too many resamples hold only one of them.
const FEWEST_TO_RESAMPLE: usize = 4;
/// A resample of one passage alone has no spread but that of rounding.
const MOST_PIVOT: f64 = 1e6;
/// The 97.5th percentile of Student's t, from one degree of freedom up.
const STUDENT: [f64; 6] = [12.706, 4.303, 3.182, 2.776, 2.571, 2.447];

/// The scored tokens of one passage.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Subtotal {
    pub sum: f64,
    pub count: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Mean {
    pub value: f64,
    pub stderr: f64,
    /// With 95% confidence.
    pub interval: [f64; 2],
}

fn student(freedom: usize) -> f64 {
    let inverse = 1.0 / freedom as f64;
    let by_series = 1.960 + inverse * (2.373 + inverse * (2.822 + inverse * 2.556));
    STUDENT.get(freedom.saturating_sub(1)).copied().unwrap_or(by_series)
}

/// The mean over all tokens, and its standard error.
fn ratio(parts: &[Subtotal]) -> [f64; 2] {
    let tokens = parts.iter().map(|part| part.count).sum::<usize>() as f64;
    let mean = parts.iter().map(|part| part.sum).sum::<f64>() / tokens;
    let squares: f64 = parts.iter().map(|part| (part.sum - mean * part.count as f64).powi(2)).sum();
    let count = parts.len() as f64;
    [mean, (squares * count / (count - 1.0).max(1.0)).sqrt() / tokens]
}

/// How many standard errors the true mean may lie below and above. A few passages have most of the KLD, so
/// it is more often above.
fn resampled_reach(parts: &[Subtotal], mean: f64) -> [f64; 2] {
    let mut random = fastrand::Rng::with_seed(0);
    let mut resample = || {
        let drawn: Vec<Subtotal> = parts.iter().map(|_| parts[random.usize(..parts.len())]).collect();
        let [own, stderr] = ratio(&drawn);
        (own - mean) / stderr
    };
    let mut pivots: Vec<f64> =
        (0..RESAMPLES).map(|_| resample()).filter(|pivot| pivot.abs() < MOST_PIVOT).collect();
    if parts.len() < FEWEST_TO_RESAMPLE || pivots.is_empty() {
        return [0.0; 2];
    }
    pivots.sort_by(f64::total_cmp);
    // Resamples of a few skewed passages spread too little, so each tail is 1% and not 2.5%.
    let tail = pivots.len() / 100;
    [pivots[pivots.len() - 1 - tail], -pivots[tail]]
}

impl Mean {
    /// The interval is the wider of Student's and of the bootstrap-t's, on each side.
    pub fn of(parts: &[Subtotal]) -> Self {
        let [value, stderr] = ratio(parts);
        let least = student(parts.len().saturating_sub(1));
        let [below, above] = resampled_reach(parts, value).map(|reach| reach.max(least) * stderr);
        Self { value, stderr, interval: [value - below, value + above] }
    }

    /// For a quantity that is never negative. The interval also holds Student's on its logarithm.
    pub fn of_positive(parts: &[Subtotal]) -> Self {
        let Self { value, stderr, interval: [low, high] } = Self::of(parts);
        let reach = student(parts.len().saturating_sub(1)) * stderr / value;
        let by_logarithm = if value > 0.0 { value * reach.exp() } else { high };
        Self { value, stderr, interval: [low.max(0.0).min(value), high.max(by_logarithm)] }
    }

    /// Of the first less the second. `None` unless they were scored on the same passages.
    pub fn of_difference(first: &[Subtotal], second: &[Subtotal]) -> Option<Self> {
        let is_paired = first.iter().map(|part| part.count).eq(second.iter().map(|part| part.count));
        let less = |(a, b): (&Subtotal, &Subtotal)| Subtotal { sum: a.sum - b.sum, count: a.count };
        let differences: Vec<Subtotal> = first.iter().zip(second).map(less).collect();
        (is_paired && !differences.is_empty()).then(|| Self::of(&differences))
    }

    pub fn excludes_zero(&self) -> bool {
        self.interval[0] > 0.0 || self.interval[1] < 0.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_series_continues_the_table_of_student() {
        for (freedom, expected) in [(7, 2.365), (10, 2.228), (30, 2.042), (1000, 1.962)] {
            assert!((student(freedom) - expected).abs() < 2e-3, "{freedom}");
        }
    }

    #[test]
    fn an_interval_holds_the_mean_of_skewed_windows_nine_times_in_ten() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut normal = || (0..12).map(|_| random.f64()).sum::<f64>() - 6.0;
        let all: Vec<Subtotal> = (0..8000).map(|_| Subtotal { sum: normal().exp(), count: 255 }).collect();
        let [truth, _] = ratio(&all);
        for windows in [4, 8, 20] {
            let intervals = all.chunks(windows).take(400).map(|drawn| Mean::of_positive(drawn).interval);
            let held = intervals.filter(|[low, high]| (*low..=*high).contains(&truth)).count();
            assert!(held >= 360, "{windows}: {held}");
        }
    }

    #[test]
    fn a_steady_difference_shows_through_the_spread_of_windows() {
        let windows =
            |gain: f64| [1.0, 9.0, 3.0, 2.0, 7.0, 4.0].map(|sum| Subtotal { sum: gain + sum, count: 9 });
        assert!(Mean::of_difference(&windows(0.1), &windows(0.0)).unwrap().excludes_zero());
        let mut reversed = windows(0.1);
        reversed.reverse();
        assert!(!Mean::of_difference(&reversed, &windows(0.0)).unwrap().excludes_zero());
        assert!(Mean::of_difference(&reversed[1..], &windows(0.0)).is_none());
    }
}
