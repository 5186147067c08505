//! Capturing a token's step as a CUDA graph, and replaying it for the tokens that follow.
//!
//! A sequence's second single token is captured, and again only after a prompt, a rewind or a state's
//! growth. A pass with guesses has no graph. Nor have DeepSeek V4.1 and Qwen 4, whose n-grams the host looks up.

use std::ptr;
use std::sync::atomic::Ordering;

use cudarc::driver::sys;
use denforge_formats::Result;

use super::driver::Handle;
use super::memory::Idle;
use super::{Buffer, Cuda};
use crate::{Backend, Batch};

pub struct Graph {
    cuda: Cuda,
    executable: Handle<sys::CUgraphExec_st>,
    scratch: Idle,
}

impl Graph {
    /// Records the launches that `work` makes, and runs none of them.
    pub fn capture<T>(cuda: &Cuda, work: impl FnOnce() -> Result<T>) -> Result<(Self, T)> {
        let card = &cuda.device.card;
        let stream = cuda.device.stream.handle.0;
        let doing = "capturing a graph";
        // The relaxed mode allows allocations on the way.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream lives as long as the device.
        card.call(doing, || unsafe { sys::cuStreamBeginCapture_v2(stream, mode) })?;
        cuda.device.pool.begin_capture();
        let result = work();
        let mut captured = ptr::null_mut();
        let scratch = cuda.device.pool.end_capture();
        let mut graph = Self { cuda: cuda.clone(), executable: Handle(ptr::null_mut()), scratch };
        // SAFETY: the pointers are to locals, and the executable keeps nothing of `captured`.
        let made = card.call(doing, || unsafe { sys::cuStreamEndCapture(stream, &mut captured) }).and_then(
            |()| unsafe {
                let made = card
                    .call(doing, || sys::cuGraphInstantiateWithFlags(&mut graph.executable.0, captured, 0));
                sys::cuGraphDestroy(captured);
                made
            },
        );
        result.and_then(|result| made.map(|()| (graph, result)))
    }

    pub fn launch(&self) -> Result<()> {
        let device = &self.cuda.device;
        // SAFETY: both handles live as long as `self`.
        device.card.call("replaying a graph", || unsafe {
            sys::cuGraphLaunch(self.executable.0, device.stream.handle.0)
        })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let device = &self.cuda.device;
        if !self.executable.0.is_null() {
            // SAFETY: this is the only owner, and the driver lets a queued launch finish.
            let _ = device
                .card
                .call("destroying a graph", || unsafe { sys::cuGraphExecDestroy(self.executable.0) });
        }
        device.pool.recycle(std::mem::take(&mut self.scratch).into_values().flatten());
    }
}

#[derive(Default)]
pub struct Recording {
    /// Before this position, no state of the last step has to grow.
    limit: usize,
    /// The step, and where it leaves its result.
    graph: Option<(Graph, Buffer)>,
}

impl Cuda {
    /// Tells the step under way that its launches would not be the same from this position on.
    pub(super) fn replayable_before(&self, position: usize) {
        self.device.replay_limit.fetch_min(position, Ordering::Relaxed);
    }

    /// Runs a step as it is until one has neither made nor grown a state. Then captures the next.
    pub(super) fn step_or_replay(
        &self,
        recording: &mut Recording,
        batch: &Batch,
        step: impl FnOnce() -> Result<Buffer>,
    ) -> Result<Buffer> {
        let repeats = matches!(batch.positions[..], [position] if (position as usize) < recording.limit);
        let limit = &self.device.replay_limit;
        self.send_batch(batch)?;
        let (graph, out) = match &recording.graph {
            Some(captured) if repeats => captured,
            _ => {
                *recording = Recording::default();
                limit.store(if batch.tokens.len() == 1 { usize::MAX } else { 0 }, Ordering::Relaxed);
                if !repeats {
                    return step().inspect(|_| recording.limit = limit.load(Ordering::Relaxed));
                }
                let captured = Graph::capture(self, step)?;
                recording.limit = limit.load(Ordering::Relaxed);
                recording.graph.insert(captured)
            }
        };
        graph.launch()?;
        self.copy(out)
    }
}
