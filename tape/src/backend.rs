//! Passes each operation on to the device, and records its adjoint. Rust keeps a trait's methods in one block.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use denforge_formats::{Result, Tensor};
use denforge_kernels::{
    Backend, Batch, Candidates, Compressor, Convolution, CrossSum, DeltaRule, Divergence, Gate, HeadShape,
    HyperConnection, Indexer, InputRules, Norm, Pick, Placement, Rope, Router, Routes, Scan, SharedAttention,
    SharedCache, Softmax, Swiglu, Usage,
};

use crate::adjoints::host::{Host, upload_all};
use crate::adjoints::products::Weights;
use crate::adjoints::{routing, rowwise};
use crate::operations::{Attending, Cache, Stack, unsupported};
use crate::{Tape, Variable};

impl<B: Backend> Backend for Tape<B> {
    type Buf = Variable<B>;
    type Matrix = Arc<Weights<B>>;
    type Stack = Stack<B>;
    type KvCache = Cache<B>;
    type Recording = ();

    const QUEUES_WORK: bool = B::QUEUES_WORK;
    const HAS_OWN_MEMORY: bool = B::HAS_OWN_MEMORY;

    fn name(&self) -> String {
        self.inner.name()
    }

    fn input_rules(&self) -> InputRules {
        self.inner.input_rules()
    }

    fn with_input_rules(&self, rules: InputRules) -> Self {
        self.on(self.inner.with_input_rules(rules))
    }

    fn placement(&self) -> Placement {
        self.inner.placement()
    }

    fn with_placement(&self, placement: Placement) -> Self {
        self.on(self.inner.with_placement(placement))
    }

    fn usage(&self) -> Result<Usage> {
        self.inner.usage()
    }

    fn zeros(&self, rows: usize, columns: usize) -> Result<Variable<B>> {
        self.inner.zeros(rows, columns).map(Variable::constant)
    }

    fn upload(&self, values: &[f32], columns: usize) -> Result<Variable<B>> {
        self.inner.upload(values, columns).map(Variable::constant)
    }

    fn download<'a>(&self, x: &'a Variable<B>) -> Result<Cow<'a, [f32]>> {
        self.inner.download(&x.value)
    }

    fn copy(&self, x: &Variable<B>) -> Result<Variable<B>> {
        Ok(x.clone())
    }

    fn shape(&self, x: &Variable<B>) -> (usize, usize) {
        self.inner.shape(&x.value)
    }

    fn reserved(&self, planned: usize, columns: usize) -> Result<Variable<B>> {
        self.inner.reserved(planned, columns).map(Variable::constant)
    }

    fn grow(&self, x: &mut Variable<B>, rows: usize) -> Result<()> {
        self.inner.grow(self.writable(x)?, rows)
    }

    fn select_rows(&self, x: &Variable<B>, rows: &[usize]) -> Result<Variable<B>> {
        let out = self.inner.select_rows(&x.value, rows)?;
        let (rows, count) = (rows.to_vec(), self.shape(x).0);
        Ok(self.record_on_host(out, &[x], [], move |[], d_out| [rowwise::select_rows(d_out, &rows, count)]))
    }

    fn select_columns(&self, x: &Variable<B>, columns: Range<usize>, period: usize) -> Result<Variable<B>> {
        let out = self.inner.select_columns(&x.value, columns.clone(), period)?;
        Ok(self.record_on_host(out, &[x], [], move |[], d_out| {
            [rowwise::select_columns(d_out, columns, period)]
        }))
    }

    fn join_columns(&self, parts: &[&Variable<B>]) -> Result<Variable<B>> {
        let out = self.inner.join_columns(&Vec::from_iter(parts.iter().map(|part| part.value())))?;
        let widths = Vec::from_iter(parts.iter().map(|part| self.shape(part).1));
        Ok(self.record(out, parts, move |back, d_out| {
            let mut end = 0;
            let cut = |width: &usize| {
                end += width;
                back.backend.select_columns(&d_out, end - width..end, widths.iter().sum())
            };
            widths.iter().map(cut).collect()
        }))
    }

    fn reshape(&self, x: Variable<B>, columns: usize) -> Variable<B> {
        self.reshaped(x, columns)
    }

    fn matrix(&self, tensor: Tensor) -> Result<Arc<Weights<B>>> {
        Weights::load(&self.inner, tensor).map(Arc::new)
    }

    fn stack(&self, matrices: Vec<Tensor>) -> Result<Stack<B>> {
        Ok(Stack { stored: matrices.clone().into(), inner: self.inner.stack(matrices)? })
    }

    fn experts(&self, matrices: Vec<Tensor>, block: usize) -> Result<Stack<B>> {
        Ok(Stack { stored: matrices.clone().into(), inner: self.inner.experts(matrices, block)? })
    }

    fn kv_cache(&self, shape: HeadShape, window: Option<usize>, planned: usize) -> Result<Cache<B>> {
        Ok(Cache { inner: self.inner.kv_cache(shape, window, planned)?, shape, window })
    }

    fn copy_kv_cache(&self, cache: &Cache<B>) -> Result<Cache<B>> {
        Ok(Cache { inner: self.inner.copy_kv_cache(&cache.inner)?, ..*cache })
    }

    fn fill_kv_cache(&self, cache: &mut Cache<B>, positions: Range<usize>) -> Result<()> {
        self.inner.fill_kv_cache(&mut cache.inner, positions)
    }

    fn resident_bytes(&self, x: &Variable<B>) -> usize {
        self.inner.resident_bytes(&x.value)
    }

    fn resident_cache_bytes(&self, cache: &Cache<B>) -> usize {
        self.inner.resident_cache_bytes(&cache.inner)
    }

    /// A lookup gives its table no gradient.
    fn embed(&self, table: &Arc<Weights<B>>, batch: &Batch, copies: usize) -> Result<Variable<B>> {
        self.inner.embed(&table.matrix, batch, copies).map(Variable::constant)
    }

    fn matmul<const N: usize>(
        &self,
        x: &Variable<B>,
        weights: [&Arc<Weights<B>>; N],
    ) -> Result<[Variable<B>; N]> {
        let outs = self.inner.matmul(&x.value, weights.map(|weights| &weights.matrix))?;
        let mut weights = weights.into_iter().cloned();
        Ok(outs.map(|out| {
            let (input, weights) = (x.value.clone(), weights.next().expect("each product has its weights"));
            self.record(out, &[x], move |back, d_out| Ok(vec![back.product(&input, &weights, &d_out)?]))
        }))
    }

    fn grouped_matmul(&self, x: &Variable<B>, weights: &Stack<B>) -> Result<Variable<B>> {
        let out = self.inner.grouped_matmul(&x.value, &weights.inner)?;
        let (input, matrices) = (x.value.clone(), weights.stored.clone());
        Ok(self.record(out, &[x], move |back, d_out| {
            let backend = back.backend;
            let (tokens, columns) = backend.shape(&input);
            let slices = backend.reshape(backend.copy(&input)?, matrices[0].columns());
            let d_out = backend.reshape(d_out, matrices[0].rows());
            let in_turn = Vec::from_iter((0..tokens * matrices.len()).map(|slice| slice % matrices.len()));
            Ok(vec![backend.reshape(back.routed_product(&slices, &matrices, &in_turn, &d_out)?, columns)])
        }))
    }

    fn norm(&self, x: &Variable<B>, weight: Option<&Variable<B>>, norm: Norm) -> Result<Variable<B>> {
        let out = self.inner.norm(&x.value, weight.map(Variable::value), norm)?;
        let weight = weight.map(|weight| self.on_host(weight)).transpose()?;
        Ok(self.record_on_host(out, &[x], [x], move |[x], d_out| {
            [rowwise::norm(&x, d_out, weight.as_ref(), norm)]
        }))
    }

    fn add(&self, x: &mut Variable<B>, y: &Variable<B>, factor: f32) -> Result<()> {
        self.inner.add(self.writable(x)?, &y.value, factor)?;
        if y.step.is_none() {
            return Ok(());
        }
        assert_eq!(self.shape(x), self.shape(y), "only a constant serves every row");
        *x = self.record(x.value.clone(), &[x, y], move |back, d_out| {
            let mut d_y = back.backend.copy(&d_out)?;
            back.backend.scale(&mut d_y, factor)?;
            Ok(vec![d_out, d_y])
        });
        Ok(())
    }

    fn scale(&self, x: &mut Variable<B>, factor: f32) -> Result<()> {
        self.inner.scale(self.writable(x)?, factor)?;
        self.record_in_place(x, move |backend, gradient| backend.scale(gradient, factor));
        Ok(())
    }

    fn swiglu(&self, gate: &mut Variable<B>, up: &Variable<B>, swiglu: Swiglu) -> Result<()> {
        let mut out = self.inner.copy(&gate.value)?;
        self.inner.swiglu(&mut out, &up.value, swiglu)?;
        *gate = self.record_on_host(out, &[gate, up], [gate, up], move |[gate, up], d_out| {
            rowwise::swiglu([&gate, &up], d_out, swiglu)
        });
        Ok(())
    }

    fn gate(&self, x: &mut Variable<B>, gates: &Variable<B>, gate: Gate) -> Result<()> {
        let mut out = self.inner.copy(&x.value)?;
        self.inner.gate(&mut out, &gates.value, gate)?;
        let [input, factors] = [&*x, gates].map(|kept| kept.value.clone());
        *x = self.record(out, &[gates, x], move |back, mut d_out| {
            let backend = back.backend;
            let host = |rows| Host::of(backend, rows);
            let d_gates = rowwise::gates(&host(&input)?, &host(&factors)?, &Host::of(backend, &d_out)?, gate);
            backend.gate(&mut d_out, &factors, gate)?;
            Ok(upload_all(backend, [d_gates])?.into_iter().chain([d_out]).collect())
        });
        Ok(())
    }

    fn soft_cap(&self, x: &mut Variable<B>, cap: f32) -> Result<()> {
        self.inner.soft_cap(self.writable(x)?, cap)?;
        *x = self.record_on_host(x.value.clone(), &[x], [x], move |[out], d_out| {
            [rowwise::soft_cap(&out, d_out, cap)]
        });
        Ok(())
    }

    fn rope(&self, x: &mut Variable<B>, rope: &Rope, batch: &Batch) -> Result<()> {
        self.inner.rope(self.writable(x)?, rope, batch)?;
        let (reversed, batch) = (rope.reversed(), batch.clone());
        self.record_in_place(x, move |backend, gradient| backend.rope(gradient, &reversed, &batch));
        Ok(())
    }

    fn attention(
        &self,
        qkv: [&Variable<B>; 3],
        softmax: &Softmax<Variable<B>>,
        batch: &Batch,
        caches: &mut [&mut Cache<B>],
    ) -> Result<Variable<B>> {
        let Softmax { scale, sinks, selected } = *softmax;
        let Cache { shape, window, .. } = *caches[0];
        let softmax =
            Softmax { scale, sinks: sinks.map(Variable::value), selected: selected.map(Variable::value) };
        let mut caches = Vec::from_iter(caches.iter_mut().map(|cache| &mut cache.inner));
        let out = self.inner.attention(qkv.map(Variable::value), &softmax, batch, &mut caches)?;
        self.record_attention(out, Attending { qkv, shape, scale, window, sinks, selected }, batch)
    }

    fn route(
        &self,
        logits: &Variable<B>,
        router: &Router<Variable<B>>,
        fixed: Option<Variable<B>>,
    ) -> Result<Routes<Variable<B>>> {
        let Router { gating, top_k, normalised, scale, groups, .. } = *router;
        let bias = router.bias.as_ref().map(|bias| self.unwrapped(bias)).transpose()?;
        let router = Router { gating, top_k, normalised, scale, groups, bias };
        let fixed = fixed.map(|fixed| self.unwrapped(&fixed)).transpose()?;
        let Routes { experts, weights } = self.inner.route(&logits.value, &router, fixed)?;
        let experts = Variable::constant(experts);
        let weights =
            self.record_on_host(weights, &[logits], [logits, &experts], move |[logits, experts], d_out| {
                [routing::route(&logits, &experts, d_out, &router)]
            });
        Ok(Routes { experts, weights })
    }

    fn expert_matmul<const N: usize>(
        &self,
        x: &Variable<B>,
        routes: &Routes<Variable<B>>,
        experts: [&Stack<B>; N],
    ) -> Result<[Variable<B>; N]> {
        let stacks = experts.map(|stack| &stack.inner);
        let outs = self.inner.expert_matmul(&x.value, &self.unwrapped_routes(routes)?, stacks)?;
        let chosen: Arc<[usize]> =
            self.download(&routes.experts)?.iter().map(|&expert| expert as usize).collect();
        let mut stored = experts.into_iter().map(|stack| stack.stored.clone());
        Ok(outs.map(|out| {
            let (input, chosen) = (x.value.clone(), chosen.clone());
            let matrices = stored.next().expect("each product has its weights");
            self.record(out, &[x], move |back, d_out| {
                Ok(vec![back.routed_product(&input, &matrices, &chosen, &d_out)?])
            })
        }))
    }

    fn add_expert_biases(
        &self,
        slots: &mut Variable<B>,
        biases: &Variable<B>,
        routes: &Routes<Variable<B>>,
    ) -> Result<()> {
        self.inner.add_expert_biases(self.writable(slots)?, &biases.value, &self.unwrapped_routes(routes)?)
    }

    fn join_slots(&self, slots: &Variable<B>, routes: &Routes<Variable<B>>) -> Result<Variable<B>> {
        let out = self.inner.join_slots(&slots.value, &self.unwrapped_routes(routes)?)?;
        let (input, weights) = (slots.value.clone(), self.on_host(&routes.weights)?);
        Ok(self.record(out, &[&routes.weights, slots], move |back, d_out| {
            let backend = back.backend;
            let d_weights =
                routing::slot_weights(&Host::of(backend, &input)?, &weights, &Host::of(backend, &d_out)?);
            let pick = |(slot, &weight)| Pick { part: 0, row: slot / weights.columns, weight };
            let d_slots =
                backend.pick_rows(&[&d_out], &Vec::from_iter(weights.values.iter().enumerate().map(pick)))?;
            Ok(upload_all(backend, [d_weights])?.into_iter().chain([d_slots]).collect())
        }))
    }

    fn convolve(
        &self,
        x: &Variable<B>,
        convolution: &Convolution<Variable<B>>,
        batch: &Batch,
        rings: &mut [&mut Variable<B>],
    ) -> Result<Variable<B>> {
        self.convolved(x, convolution, batch, &mut self.all_writable(rings)?)
    }

    fn scan(
        &self,
        inputs: [&Variable<B>; 2],
        scan: &Scan<Variable<B>>,
        batch: &Batch,
        states: &mut [&mut Variable<B>],
    ) -> Result<Variable<B>> {
        self.scanned(inputs, scan, batch, &mut self.all_writable(states)?)
    }

    fn delta_rule(
        &self,
        inputs: [&Variable<B>; 3],
        rule: &DeltaRule<Variable<B>>,
        batch: &Batch,
        states: &mut [&mut Variable<B>],
    ) -> Result<Variable<B>> {
        self.by_delta_rule(inputs, rule, batch, &mut self.all_writable(states)?)
    }

    /// Only latent attention has an adjoint: it has no window, and its entries are the keys that it is given.
    fn shared_attention(
        &self,
        inputs: [&Variable<B>; 2],
        attention: &SharedAttention<Variable<B>>,
        selected: Option<&Variable<B>>,
        batch: &Batch,
        caches: &mut [SharedCache<Variable<B>>],
    ) -> Result<Variable<B>> {
        let SharedAttention { window, ratio, scale, ref sinks } = *attention;
        if window > 0 || ratio != 1 {
            return unsupported("compressed attention");
        }
        let attention = SharedAttention { window, ratio, scale, sinks: self.unwrapped(sinks)? };
        let entries = caches.iter().map(|cache| cache.entries.map(Variable::value));
        let mut caches = Vec::from_iter(entries.map(|entries| SharedCache { recent: None, entries }));
        let chosen = selected.map(Variable::value);
        let out = self.inner.shared_attention(
            inputs.map(Variable::value),
            &attention,
            chosen,
            batch,
            &mut caches,
        )?;
        let [queries, keys] = inputs;
        let head_dim = self.shape(keys).1;
        let shape = HeadShape { heads: self.shape(queries).1 / head_dim, kv_heads: 1, head_dim };
        let qkv = [queries, keys, keys];
        self.record_attention(
            out,
            Attending { qkv, shape, scale, window: None, sinks: Some(sinks), selected },
            batch,
        )
    }

    // What follows fills caches and chooses among their entries, so no gradient passes through it.

    fn compress(
        &self,
        inputs: [&Variable<B>; 2],
        compressor: &Compressor<Variable<B>>,
        batch: &Batch,
        states: &mut [[&mut Variable<B>; 2]],
    ) -> Result<()> {
        let Compressor { ratio, overlaps, epsilon, ref rope, .. } = *compressor;
        let unwrap = |part: &Option<Variable<B>>| part.as_ref().map(|part| self.unwrapped(part)).transpose();
        let (position_bias, norm) = (unwrap(&compressor.position_bias)?, unwrap(&compressor.norm)?);
        let compressor = Compressor { ratio, overlaps, position_bias, norm, epsilon, rope: rope.clone() };
        let states =
            states.iter_mut().map(|[ring, entries]| Ok([self.writable(ring)?, self.writable(entries)?]));
        self.inner.compress(
            inputs.map(Variable::value),
            &compressor,
            batch,
            &mut states.collect::<Result<Vec<_>>>()?,
        )
    }

    fn store_entries(
        &self,
        rows: &Variable<B>,
        ratio: usize,
        batch: &Batch,
        entries: &mut [&mut Variable<B>],
    ) -> Result<()> {
        self.inner.store_entries(&rows.value, ratio, batch, &mut self.all_writable(entries)?)
    }

    fn previous_rows(
        &self,
        x: &Variable<B>,
        batch: &Batch,
        rings: &mut [&mut Variable<B>],
    ) -> Result<Variable<B>> {
        let out = self.inner.previous_rows(&x.value, batch, &mut self.all_writable(rings)?)?;
        Ok(self.dead_end(out, "rows that look back"))
    }

    fn select_entries(
        &self,
        inputs: [&Variable<B>; 2],
        indexer: Indexer,
        among: Option<Candidates<Variable<B>>>,
        batch: &Batch,
        entries: &[&Variable<B>],
    ) -> Result<Variable<B>> {
        let among = among.map(|Candidates { runs, length }| Candidates { runs: runs.value(), length });
        let entries = Vec::from_iter(entries.iter().map(|entries| entries.value()));
        self.inner
            .select_entries(inputs.map(Variable::value), indexer, among, batch, &entries)
            .map(Variable::constant)
    }

    fn positions_in_blocks(
        &self,
        selected: &Variable<B>,
        length: usize,
        batch: &Batch,
    ) -> Result<Variable<B>> {
        self.inner.positions_in_blocks(&selected.value, length, batch).map(Variable::constant)
    }

    // What follows is for a residual of several streams, or is no part of a forward pass.

    fn stream_weights(&self, _: &mut Variable<B>, _: &HyperConnection<Variable<B>>) -> Result<()> {
        unsupported("hyper-connections")
    }

    fn read_streams(&self, _: &Variable<B>, _: &Variable<B>) -> Result<Variable<B>> {
        unsupported("hyper-connections")
    }

    fn write_streams(&self, _: &Variable<B>, _: &Variable<B>, _: &Variable<B>) -> Result<Variable<B>> {
        unsupported("hyper-connections")
    }

    fn average_streams(&self, _: &Variable<B>, _: Option<&Variable<B>>, _: usize) -> Result<Variable<B>> {
        unsupported("several streams")
    }

    fn inject(&self, _: &mut Variable<B>, _: &Variable<B>, _: &Variable<B>) -> Result<()> {
        unsupported("several streams")
    }

    fn pick_rows(&self, _: &[&Variable<B>], _: &[Pick]) -> Result<Variable<B>> {
        unsupported("a batch of sequences with different rotations")
    }

    fn row_peaks(&self, _: &Variable<B>) -> Result<Variable<B>> {
        unsupported("calibration")
    }

    fn limit_rows(&self, _: &mut Variable<B>, _: f32) -> Result<()> {
        unsupported("calibration")
    }

    /// Layers transpose some weights as they load them.
    fn transpose(&self, x: &Variable<B>) -> Result<Variable<B>> {
        match x.step {
            Some(_) => unsupported("transposing"),
            None => self.inner.transpose(&x.value).map(Variable::constant),
        }
    }

    fn add_sums(
        &self,
        _: &Variable<B>,
        _: Option<&mut Variable<B>>,
        _: Option<CrossSum<Variable<B>>>,
    ) -> Result<()> {
        unsupported("calibration")
    }

    fn draw_tokens(&self, logits: &Variable<B>, top_p: f32, seeds: &[u64]) -> Result<Vec<u32>> {
        self.inner.draw_tokens(&logits.value, top_p, seeds)
    }

    fn divergence(
        &self,
        reference: &Variable<B>,
        candidate: &Variable<B>,
        next: &[u32],
    ) -> Result<Vec<Divergence>> {
        self.inner.divergence(&reference.value, &candidate.value, next)
    }
}
