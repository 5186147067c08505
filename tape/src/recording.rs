//! Notes what each result was made of, and goes back through those notes.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use denforge_formats::{Result, Tensor, invalid};
use denforge_kernels::Backend;

use crate::WeightGradient;
use crate::operations::unsupported;

/// A buffer, and the step of the tape that made it. One with no step is a constant.
pub struct Variable<B: Backend> {
    pub(crate) value: Arc<B::Buf>,
    pub(crate) step: Option<usize>,
}

impl<B: Backend> Variable<B> {
    pub(crate) fn constant(value: B::Buf) -> Self {
        Self { value: Arc::new(value), step: None }
    }

    pub fn value(&self) -> &B::Buf {
        &self.value
    }
}

impl<B: Backend> Clone for Variable<B> {
    fn clone(&self) -> Self {
        Self { value: self.value.clone(), step: self.step }
    }
}

/// What an adjoint works with.
pub(crate) struct Backward<'a, B: Backend> {
    pub backend: &'a B,
    pub span_of: fn(&Tensor) -> Option<usize>,
    pub weights: Vec<WeightGradient>,
}

/// Takes the gradient of a result, and gives one for each input in turn. It may leave out the last ones, if
/// they are constants.
type Adjoint<B> =
    Box<dyn FnOnce(&mut Backward<B>, <B as Backend>::Buf) -> Result<Vec<<B as Backend>::Buf>> + Send>;

struct Step<B: Backend> {
    inputs: Vec<Option<usize>>,
    /// `None` for the tape's input.
    adjoint: Option<Adjoint<B>>,
}

pub struct Tape<B: Backend> {
    pub(crate) inner: B,
    span_of: fn(&Tensor) -> Option<usize>,
    steps: Arc<Mutex<Vec<Step<B>>>>,
}

pub struct Gradients<B: Backend> {
    pub input: B::Buf,
    pub weights: Vec<WeightGradient>,
}

impl<B: Backend> Tape<B> {
    /// `span_of` says how many weights of a row share a gradient, for the matrices that are to have any.
    pub fn new(backend: &B, span_of: fn(&Tensor) -> Option<usize>) -> Self {
        Self { inner: backend.with_input_rules(backend.input_rules()), span_of, steps: Arc::default() }
    }

    /// The same tape, on another handle of its device.
    pub(crate) fn on(&self, inner: B) -> Self {
        Self { inner, span_of: self.span_of, steps: self.steps.clone() }
    }

    fn steps(&self) -> MutexGuard<'_, Vec<Step<B>>> {
        self.steps.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts a new recording, from this input.
    pub fn begin(&self, input: B::Buf) -> Variable<B> {
        *self.steps() = vec![Step { inputs: Vec::new(), adjoint: None }];
        Variable { value: Arc::new(input), step: Some(0) }
    }

    pub(crate) fn record(
        &self,
        value: impl Into<Arc<B::Buf>>,
        inputs: &[&Variable<B>],
        adjoint: impl FnOnce(&mut Backward<B>, B::Buf) -> Result<Vec<B::Buf>> + Send + 'static,
    ) -> Variable<B> {
        let mut steps = self.steps();
        let inputs = inputs.iter().map(|input| input.step).collect();
        steps.push(Step { inputs, adjoint: Some(Box::new(adjoint)) });
        Variable { value: value.into(), step: Some(steps.len() - 1) }
    }

    /// For a result that has no adjoint. It is an error for a gradient to reach it.
    pub(crate) fn dead_end(&self, value: B::Buf, operation: &'static str) -> Variable<B> {
        self.record(value, &[], move |_, _| unsupported(operation))
    }

    /// The buffer, for an operation that works in place. It is copied if an adjoint still needs it.
    pub(crate) fn writable<'a>(&self, x: &'a mut Variable<B>) -> Result<&'a mut B::Buf> {
        if Arc::get_mut(&mut x.value).is_none() {
            x.value = Arc::new(self.inner.copy(&x.value)?);
        }
        Ok(Arc::get_mut(&mut x.value).expect("a new buffer has one owner"))
    }

    pub(crate) fn all_writable<'a>(&self, all: &'a mut [&mut Variable<B>]) -> Result<Vec<&'a mut B::Buf>> {
        all.iter_mut().map(|x| self.writable(x)).collect()
    }

    /// Goes back from `output`, which has this gradient, and ends the recording.
    pub fn backward(&self, output: Variable<B>, gradient: B::Buf) -> Result<Gradients<B>> {
        let steps = std::mem::take(&mut *self.steps());
        let backend = &self.inner;
        let mut backward = Backward { backend, span_of: self.span_of, weights: Vec::new() };
        let mut gradients: HashMap<usize, B::Buf> =
            output.step.map(|step| (step, gradient)).into_iter().collect();
        drop(output);
        for (number, Step { inputs, adjoint }) in steps.into_iter().enumerate().rev() {
            let Some(adjoint) = adjoint else { continue };
            let Some(gradient) = gradients.remove(&number) else { continue };
            for (input, gradient) in inputs.into_iter().zip(adjoint(&mut backward, gradient)?) {
                let Some(input) = input else { continue };
                if let Some(sum) = gradients.get_mut(&input) {
                    backend.add(sum, &gradient, 1.0)?;
                } else {
                    gradients.insert(input, gradient);
                }
            }
        }
        let input =
            gradients.remove(&0).ok_or_else(|| invalid!("a stage's output does not depend on its input"))?;
        Ok(Gradients { input, weights: backward.weights })
    }
}
