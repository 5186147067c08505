//! Encoders for the types of under eight bits. One search and one error compensation serve them all.

mod descent;
mod factor;
mod feedback;
mod grid;
mod inputs;
mod integer;
mod nonlinear;
mod nvfp4;
mod outputs;
mod panel;
pub mod rows;
mod search;
mod solver;

use denforge_formats::{Encoding, Result, Tensor, bail, invalid};
use faer::{Mat, MatRef};
use rayon::prelude::*;

pub use factor::add_outer;
use feedback::Feedback;
use grid::Grid;
pub use inputs::{InputKind, Inputs};
pub use outputs::Outputs;
use panel::Panel;
use rows::row_peaks;
use search::WIDTH;
pub use solver::Solver;

/// With fewer tokens than this, a matrix is rounded by the data-free search.
pub const MIN_TOKENS: usize = 32;
/// Puts the largest weight's plain group scale at 224, half the largest, so the search has room above it.
pub const PEAK_OVER_SCALE: f32 = 6.0 * 224.0;

/// What is known of a matrix's inputs.
#[derive(Clone, Copy)]
pub enum Guide<'a> {
    Nothing,
    /// The mean square of each.
    Importance(&'a [f32]),
    Compensated {
        /// Their correlations.
        solver: &'a Solver,
        /// `inputs × outputs`: each quantized-side input times the output error that it comes with.
        drift: MatRef<'a, f32>,
        outputs: Option<&'a Outputs>,
    },
}

/// The weights that share a scale, in the types that this module writes.
pub fn group_size(encoding: Encoding) -> Option<usize> {
    match encoding.canonical() {
        Encoding::NVFP4 | Encoding::Q6_K => Some(16),
        Encoding::Q4_K | Encoding::Q5_K | Encoding::Q5_0 | Encoding::IQ4_NL | Encoding::IQ4_XS => Some(32),
        _ => None,
    }
}

pub fn peak(tensor: &Tensor) -> f32 {
    row_peaks(tensor).reduce(|| 0.0, f32::max)
}

/// NVFP4 gets the tensor scale that suits `scaled_peak`, if there is one.
pub fn round(tensor: &Tensor, encoding: Encoding, scaled_peak: Option<f32>, guide: Guide) -> Result<Tensor> {
    let round_as = match encoding {
        Encoding::NVFP4 => round_as::<nvfp4::Nvfp4>,
        Encoding::Q5_0 => round_as::<integer::Q5>,
        Encoding::Q6_K => round_as::<integer::Q6K>,
        Encoding::Q4_K => round_as::<integer::WithOffsets<15>>,
        Encoding::Q5_K => round_as::<integer::WithOffsets<31>>,
        Encoding::IQ4_NL => round_as::<nonlinear::Iq4<32>>,
        Encoding::IQ4_XS => round_as::<nonlinear::Iq4<256>>,
        other => bail!("denforge cannot write {other}"),
    };
    let columns = tensor.columns();
    let row_bytes =
        encoding.row_bytes(columns).ok_or_else(|| invalid!("{encoding} cannot hold rows of {columns}"))?;
    let scale = scaled_peak.map(|peak| if peak < 1e-20 { 1.0 } else { peak / PEAK_OVER_SCALE });
    let mut data = vec![0; tensor.rows() * row_bytes];
    round_as(tensor, 1.0 / scale.unwrap_or(1.0), guide, &mut data);
    Tensor::new(encoding, tensor.shape().to_vec(), data)?.with_scales(scale.into_iter().collect())
}

fn round_as<G: Grid>(tensor: &Tensor, gain: f32, guide: Guide, data: &mut [u8]) {
    let row_bytes = data.len() / tensor.rows();
    let (costs, peak, outputs) = match guide {
        Guide::Nothing => (Vec::new(), 0.0, None),
        Guide::Importance(importance) => (Feedback::of_importance(importance, G::GROUP), 0.0, None),
        Guide::Compensated { outputs, .. } => (Vec::new(), gain * peak(tensor), outputs),
    };
    let task_rows = outputs.map_or(WIDTH, Outputs::rows_per_task);
    data.par_chunks_mut(task_rows * row_bytes).with_max_len(1).enumerate().for_each(|(task, out)| {
        let own = task * task_rows..task * task_rows + out.len() / row_bytes;
        let mut round = |rows: &[usize], shifts: Option<MatRef<f32>>| {
            let mut panel = Panel::<G>::new(tensor, rows, gain);
            let errors = if let Guide::Compensated { solver, drift, .. } = guide {
                let weights = solver.corrected(&panel, drift, rows, gain, peak);
                solver.round(&mut panel, &if let Some(shifts) = shifts { weights + shifts } else { weights })
            } else {
                panel.round_in_order(&costs);
                Mat::new()
            };
            for (lane, row) in rows.iter().enumerate() {
                panel.pack(lane, &mut out[(row - own.start) * row_bytes..][..row_bytes]);
            }
            errors
        };
        match outputs {
            Some(outputs) => {
                outputs.round(own.clone(), tensor.columns(), |rows, shifts| round(rows, Some(shifts)))
            }
            None => drop(round(&Vec::from_iter(own.clone()), None)),
        }
    });
}
