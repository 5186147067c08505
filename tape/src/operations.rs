//! The ways of recording that several operations share, and the operations whose parameters hold buffers.

use std::sync::Arc;

use denforge_formats::{Result, Tensor, invalid};
use denforge_kernels::{Backend, Batch, Convolution, DeltaRule, HeadShape, Routes, Scan};

use crate::adjoints::attention::Attention;
use crate::adjoints::convolution;
use crate::adjoints::delta::Delta;
use crate::adjoints::host::{Host, upload_all};
use crate::adjoints::scan::Recurrence;
use crate::{Tape, Variable};

pub struct Stack<B: Backend> {
    pub(crate) inner: B::Stack,
    pub(crate) stored: Arc<[Tensor]>,
}

pub struct Cache<B: Backend> {
    pub(crate) inner: B::KvCache,
    pub(crate) shape: HeadShape,
    pub(crate) window: Option<usize>,
}

/// What an attention was given.
pub struct Attending<'a, B: Backend> {
    pub qkv: [&'a Variable<B>; 3],
    pub shape: HeadShape,
    pub scale: f32,
    pub window: Option<usize>,
    pub sinks: Option<&'a Variable<B>>,
    pub selected: Option<&'a Variable<B>>,
}

pub fn unsupported<T>(what: &str) -> Result<T> {
    Err(invalid!("denforge has no backward pass for {what}"))
}

fn convolution_of<From, To>(
    of: &Convolution<From>,
    map: impl Fn(&From) -> Result<To>,
) -> Result<Convolution<To>> {
    Ok(Convolution { first_column: of.first_column, taps: map(&of.taps)?, bias: map(&of.bias)? })
}

fn scan_of<From, To>(of: &Scan<From>, map: impl Fn(&From) -> Result<To>) -> Result<Scan<To>> {
    let Scan { heads, head_dim, groups, state_size, step_limits, .. } = *of;
    let (step_bias, decay, skip) = (map(&of.step_bias)?, map(&of.decay)?, map(&of.skip)?);
    Ok(Scan { heads, head_dim, groups, state_size, step_limits, step_bias, decay, skip })
}

fn rule_of<From, To>(of: &DeltaRule<From>, map: impl Fn(&From) -> Result<To>) -> Result<DeltaRule<To>> {
    let DeltaRule { shape, key_run, epsilon, lower_bound, .. } = *of;
    Ok(DeltaRule {
        shape,
        key_run,
        epsilon,
        lower_bound,
        step_bias: map(&of.step_bias)?,
        decay: map(&of.decay)?,
    })
}

impl<B: Backend> Tape<B> {
    /// A copy of a small buffer, for parameters that must own theirs.
    pub(crate) fn unwrapped(&self, x: &Variable<B>) -> Result<B::Buf> {
        self.inner.copy(&x.value)
    }

    pub(crate) fn unwrapped_routes(&self, routes: &Routes<Variable<B>>) -> Result<Routes<B::Buf>> {
        Ok(Routes { experts: self.unwrapped(&routes.experts)?, weights: self.unwrapped(&routes.weights)? })
    }

    /// The same, on the host.
    pub(crate) fn on_host(&self, x: &Variable<B>) -> Result<Host<'static>> {
        let Host { values, columns } = Host::of(&self.inner, &x.value)?;
        Ok(Host { values: values.into_owned().into(), columns })
    }

    /// For an adjoint that runs on the host. It gets the `kept` values, and the gradient of `out`.
    pub(crate) fn record_on_host<const KEPT: usize, const INPUTS: usize>(
        &self,
        out: impl Into<Arc<B::Buf>>,
        inputs: &[&Variable<B>; INPUTS],
        kept: [&Variable<B>; KEPT],
        adjoint: impl FnOnce([Host; KEPT], &Host) -> [Host<'static>; INPUTS] + Send + 'static,
    ) -> Variable<B> {
        let kept = kept.map(|kept| kept.value.clone());
        self.record(out, inputs, move |back, d_out| {
            let backend = back.backend;
            let kept = kept.iter().map(|kept| Host::of(backend, kept)).collect::<Result<Vec<_>>>()?;
            let Ok(kept) = kept.try_into() else { unreachable!("there is one for each kept value") };
            upload_all(backend, adjoint(kept, &Host::of(backend, &d_out)?))
        })
    }

    /// For an operation that has changed `x`, and whose adjoint changes the gradient likewise.
    pub(crate) fn record_in_place(
        &self,
        x: &mut Variable<B>,
        adjoint: impl FnOnce(&B, &mut B::Buf) -> Result<()> + Send + 'static,
    ) {
        *x = self.record(x.value.clone(), &[x], |back, mut gradient| {
            adjoint(back.backend, &mut gradient).map(|()| vec![gradient])
        });
    }

    pub(crate) fn reshaped(&self, x: Variable<B>, columns: usize) -> Variable<B> {
        let before = self.inner.shape(&x.value).1;
        let Variable { value, step } = x;
        let value = Arc::into_inner(value).expect("no layer reshapes a buffer that an adjoint keeps");
        let x = Variable::<B> { value: Arc::new(self.inner.reshape(value, columns)), step };
        self.record(x.value.clone(), &[&x], move |back, d_out| Ok(vec![back.backend.reshape(d_out, before)]))
    }

    pub(crate) fn record_attention(
        &self,
        out: B::Buf,
        given: Attending<B>,
        batch: &Batch,
    ) -> Result<Variable<B>> {
        let Attending { qkv, shape, scale, window, sinks, selected } = given;
        let sinks = sinks.map(|sinks| self.on_host(sinks)).transpose()?;
        let selected = selected.map(|selected| self.on_host(selected)).transpose()?;
        let batch = batch.clone();
        Ok(self.record_on_host(out, &qkv, qkv, move |[q, k, v], d_out| {
            Attention { qkv: [q, k, v], shape, scale, window, sinks, selected }.backward(&batch, d_out)
        }))
    }

    pub(crate) fn convolved(
        &self,
        x: &Variable<B>,
        parameters: &Convolution<Variable<B>>,
        batch: &Batch,
        rings: &mut [&mut B::Buf],
    ) -> Result<Variable<B>> {
        let on_device = convolution_of(parameters, |part| self.unwrapped(part))?;
        let out = self.inner.convolve(&x.value, &on_device, batch, rings)?;
        let (on_host, batch) = (convolution_of(parameters, |part| self.on_host(part))?, batch.clone());
        Ok(self.record_on_host(out, &[x], [x], move |[x], d_out| {
            [convolution::backward(&x, &on_host, &batch, d_out)]
        }))
    }

    pub(crate) fn scanned(
        &self,
        inputs: [&Variable<B>; 2],
        scan: &Scan<Variable<B>>,
        batch: &Batch,
        states: &mut [&mut B::Buf],
    ) -> Result<Variable<B>> {
        let on_device = scan_of(scan, |part| self.unwrapped(part))?;
        let out = self.inner.scan(inputs.map(Variable::value), &on_device, batch, states)?;
        let (scan, batch) = (scan_of(scan, |part| self.on_host(part))?, batch.clone());
        Ok(self.record_on_host(out, &inputs, inputs, move |[projected, convolved], d_out| {
            Recurrence { projected, convolved, scan }.backward(&batch, d_out)
        }))
    }

    pub(crate) fn by_delta_rule(
        &self,
        inputs: [&Variable<B>; 3],
        rule: &DeltaRule<Variable<B>>,
        batch: &Batch,
        states: &mut [&mut B::Buf],
    ) -> Result<Variable<B>> {
        let on_device = rule_of(rule, |part| self.unwrapped(part))?;
        let out = self.inner.delta_rule(inputs.map(Variable::value), &on_device, batch, states)?;
        let (rule, batch) = (rule_of(rule, |part| self.on_host(part))?, batch.clone());
        Ok(self.record_on_host(out, &inputs, inputs, move |[qkv, alpha, beta], d_out| {
            Delta { qkv, alpha, beta, rule }.backward(&batch, d_out)
        }))
    }
}
