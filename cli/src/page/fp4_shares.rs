//! The part of a report that shows what other shares of FP4 activations would cost.

use denforge_quantize::ShareCost;

use super::{Block, Chart, Shape, Subject, table};
use crate::text::{figure, percent};

const SHARES: [f64; 6] = [0.0, 0.25, 0.5, 0.75, 0.9, 1.0];

/// The first point with at least this share, or else the last.
fn reaching(curve: &[ShareCost], share: f64) -> Option<ShareCost> {
    let none = ShareCost { share: 0.0, added_kld: 0.0 };
    let mut points = [&none].into_iter().chain(curve);
    points.find(|point| point.share + 1e-9 >= share).or(curve.last()).copied()
}

pub fn blocks(subject: &Subject) -> Vec<Block> {
    let verdict = &subject.judged.verdict;
    let own = reaching(subject.fp4_curve, verdict.fp4_share).filter(|_| !subject.fp4_curve.is_empty());
    let Some((own, scores)) = own.zip(verdict.scores) else { return Vec::new() };
    let mut points: Vec<_> =
        SHARES.iter().filter_map(|&share| reaching(subject.fp4_curve, share)).chain([own]).collect();
    points.sort_by(|a, b| a.share.total_cmp(&b.share));
    points.dedup_by_key(|point| point.share);
    let kld = |point: &ShareCost| (scores.kld.mean + point.added_kld - own.added_kld).max(0.0);
    let label =
        |point: &ShareCost| if point.share == own.share { "this file" } else { "estimate" }.to_owned();
    let rows = points.iter().map(|point| [percent(point.share), figure(kld(point)), label(point)]);
    let meaning = "Each estimate is this file's KLD, plus or minus what FP4 activations in the other layers added to \
                   the source on the built-in text.";
    vec![
        Block::Heading("FP4 share against KLD".into()),
        Block::Paragraph(meaning.into()),
        Block::Chart(Chart {
            shape: Shape::Scatter(points.iter().map(|point| 100.0 * point.share).collect()),
            axes: ["% of the multiplications in FP4", "mean KLD (lower is better)"],
            points: points.iter().map(|point| (label(point), kld(point))).collect(),
        }),
        Block::Table(table([("In FP4", true), ("Mean KLD", true), ("From", false)], rows)),
    ]
}
