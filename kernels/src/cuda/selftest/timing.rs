//! Measuring speed, as the median of several rounds after a warm-up.

use std::time::{Duration, Instant};

use cudarc::driver::sys;
use denforge_formats::Result;

use crate::cuda::graph::Graph;
use crate::{Backend, Cuda};

const ROUNDS: usize = 5;
const ROUND: Duration = Duration::from_millis(10);
/// Runs in one graph, as a step has many.
const RUNS: usize = 48;
const COPY_FLOATS: usize = 128 << 20;

/// The seconds that one call takes, once the card has done it.
pub fn seconds(cuda: &Cuda, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut round = |calls: usize| {
        let started = Instant::now();
        (0..calls).try_for_each(|_| call())?;
        cuda.device.stream.finish().map(|()| started.elapsed().as_secs_f64() / calls as f64)
    };
    round(1)?;
    let calls = (ROUND.as_secs_f64() / round(1)?.max(1e-6)).ceil() as usize;
    let mut rounds = (0..ROUNDS).map(|_| round(calls)).collect::<Result<Vec<_>>>()?;
    rounds.sort_by(f64::total_cmp);
    Ok(rounds[ROUNDS / 2])
}

/// The same for calls that follow one another in a graph, each waiting for the last.
pub fn seconds_in_graph(cuda: &Cuda, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    let (graph, ()) = Graph::capture(cuda, || (0..RUNS).try_for_each(|_| call()))?;
    Ok(seconds(cuda, || graph.launch())? / RUNS as f64)
}

/// Bytes read plus bytes written, in a second of the driver's own copy.
pub fn copy_bandwidth(cuda: &Cuda) -> Result<f64> {
    let from = cuda.zeros(1, COPY_FLOATS)?;
    let to = cuda.buffer(1, COPY_FLOATS)?;
    let bytes = COPY_FLOATS * size_of::<f32>();
    let stream = cuda.device.stream.handle.0;
    // SAFETY: both buffers hold that many bytes.
    let copy = || unsafe { sys::cuMemcpyDtoDAsync_v2(to.address, from.address, bytes, stream) };
    Ok(2.0 * bytes as f64 / seconds(cuda, || cuda.device.card.call("copying", copy))?)
}
