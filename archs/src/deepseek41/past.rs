//! What lies before a layer's window: entries that an earlier layer may have made, and chosen among.

use denforge_formats::Result;
use denforge_kernels::{Backend, Candidates, Gate, Indexer, Rope};

use super::sharing::{Sharing, Shortlist};
use super::stream::{Field, Stream};
use crate::deepseek4::attention::PastInputs;
use crate::layers::{Builder, IndexQueries, Normalization};
use crate::pass::{Few, Flow, Linear, Memory, Pass, State};
use crate::tensors::{Place, Role};

/// Places among a state's entries.
const MAIN: usize = 0;
const INDEX: usize = 1;
/// The place of the last token's values and gates among the recent rows, after the window.
const PREVIOUS: usize = 1;

pub struct Shared<B: Backend> {
    ratio: usize,
    maker: Option<Maker<B>>,
    chooser: Option<Chooser<B>>,
}

impl<B: Backend> Shared<B> {
    pub fn new(build: &mut Builder<B>, inputs: PastInputs, sharing: &Sharing, layer: usize) -> Result<Self> {
        let PastInputs { ratio, sizes, .. } = inputs;
        if ratio > 0 {
            build.table.memories.push(Memory::Entries { ratio, width: sizes.head_dim });
        }
        let maker = sharing.makers.contains(&layer).then(|| Maker::new(build, inputs)).transpose()?;
        let shortlist = sharing.shortlist.filter(|shortlist| shortlist.layer <= layer);
        let chooser =
            sharing.choosers.contains(&layer).then(|| Chooser::new(build, inputs, shortlist, layer));
        Ok(Self { ratio, maker, chooser: chooser.transpose()? })
    }

    /// Stores the batch's entries, and gives the numbers of those that each token attends to.
    pub fn recall(
        &self,
        pass: &mut Pass<B>,
        [x, latent]: [&B::Buf; 2],
        stream: &mut Stream<B>,
        states: &mut [&mut State<B>],
    ) -> Flow<Option<B::Buf>> {
        if self.ratio == 0 {
            return Ok(None);
        }
        if let Some(maker) = &self.maker {
            maker.make(pass, x, stream, states)?;
        }
        State::store_entries(states, MAIN, self.ratio, pass, &stream.get(Field::Entry)?)?;
        if let Some(chooser) = &self.chooser {
            State::store_entries(states, INDEX, self.ratio, pass, &stream.get(Field::IndexKey)?)?;
            chooser.choose(pass, [x, latent], stream, states)?;
        }
        Ok(Some(stream.get(Field::Selected)?))
    }
}

/// Makes an entry of each token, or of each two.
struct Maker<B: Backend> {
    values: Linear<B>,
    /// Weighs two tokens against each other, channel by channel.
    gates: Option<Linear<B>>,
    norm: Normalization<B>,
    key: Linear<B>,
    key_norm: Normalization<B>,
    rope: Rope,
    index_rope: Rope,
}

impl<B: Backend> Maker<B> {
    fn new(build: &mut Builder<B>, inputs: PastInputs) -> Result<Self> {
        let entry = inputs.sizes.head_dim;
        let key = inputs.sizes.index_head_dim;
        let shape = [entry, build.outline.width];
        let reads = Role::Precise.at(Place::ReadsStream);
        let values = build.linear("attn_compressor_kv", "compressor.wkv", shape, reads)?;
        let mut gates = None;
        if inputs.ratio == 2 {
            build.table.memories.push(Memory::Recent { rows: 1, columns: 2 * entry });
            gates = Some(build.linear("attn_compressor_gate", "compressor.wgate", shape, reads)?);
        }
        Ok(Self {
            values,
            gates,
            norm: build.norm_of_runs("attn_compressor_norm", "compressor.norm", 1, entry)?,
            key: build.linear("indexer.attn_k", "indexer.wk", [key, entry], Role::Precise)?,
            key_norm: build.norm_of_runs("indexer.k_norm", "indexer.k_norm", 1, key)?,
            rope: inputs.rope.clone(),
            index_rope: inputs.index_rope(),
        })
    }

    /// Each token with the one before, under a softmax of their gates.
    fn pooled(&self, pass: &mut Pass<B>, x: &B::Buf, states: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let Pass { backend, batch, .. } = *pass;
        let Some(gates) = &self.gates else { return pass.project(x, [&self.values]).map(|[values]| values) };
        let [mut values, gates] = pass.project(x, [&self.values, gates])?;
        let width = self.rope.head_dim;
        let own = backend.join_columns(&[&values, &gates])?;
        let mut differences = backend.previous_rows(&own, batch, &mut State::recent_of(states, PREVIOUS))?;
        backend.add(&mut differences, &own, -1.0)?;
        // A softmax of two is a sigmoid of their difference.
        let mut change = backend.select_columns(&differences, 0..width, 2 * width)?;
        let lead = backend.select_columns(&differences, width..2 * width, 2 * width)?;
        backend.gate(&mut change, &lead, Gate::Sigmoid)?;
        backend.add(&mut values, &change, 1.0)?;
        Ok(values)
    }

    fn make(
        &self,
        pass: &mut Pass<B>,
        x: &B::Buf,
        stream: &mut Stream<B>,
        states: &mut [&mut State<B>],
    ) -> Flow<()> {
        let Pass { backend, batch, .. } = *pass;
        let mut entry = self.norm.apply(backend, &self.pooled(pass, x, states)?)?;
        let [key] = pass.project(&entry, [&self.key])?;
        let mut key = self.key_norm.apply(backend, &key)?;
        // An entry is rotated as its first token.
        let lag = u32::from(self.gates.is_some());
        let firsts = &mut states[0].spare_batch;
        firsts.tokens.clone_from(&batch.tokens);
        firsts.positions.clear();
        firsts.positions.extend(batch.positions.iter().map(|position| position.saturating_sub(lag)));
        backend.rope(&mut entry, &self.rope, firsts)?;
        backend.rope(&mut key, &self.index_rope, firsts)?;
        stream.set(Field::Entry, entry)?;
        Ok(stream.set(Field::IndexKey, key)?)
    }
}

struct Chooser<B: Backend> {
    queries: IndexQueries<B>,
    rope: Rope,
    indexer: Indexer,
    /// That of this layer or an earlier one.
    shortlist: Option<Shortlist>,
    makes_shortlist: bool,
}

impl<B: Backend> Chooser<B> {
    fn new(
        build: &mut Builder<B>,
        inputs: PastInputs,
        shortlist: Option<Shortlist>,
        layer: usize,
    ) -> Result<Self> {
        let PastInputs { ratio, sizes, .. } = inputs;
        build.table.memories.push(Memory::Entries { ratio, width: sizes.index_head_dim });
        Ok(Self {
            queries: inputs.index_queries(&mut build.within("indexer"))?,
            rope: inputs.index_rope(),
            indexer: Indexer { ratio, top_k: sizes.index_top_k, run: None },
            shortlist,
            makes_shortlist: shortlist.is_some_and(|shortlist| shortlist.layer == layer),
        })
    }

    fn choose(
        &self,
        pass: &mut Pass<B>,
        [x, latent]: [&B::Buf; 2],
        stream: &mut Stream<B>,
        states: &[&mut State<B>],
    ) -> Flow<()> {
        let Pass { backend, batch, .. } = *pass;
        let [mut queries, weights] = self.queries.project(pass, x, latent)?;
        backend.rope(&mut queries, &self.rope, batch)?;
        let keys: Few<_> = states.iter().map(|state| &state.entries[INDEX]).collect();
        let select =
            |indexer, among| backend.select_entries([&queries, &weights], indexer, among, batch, &keys);
        let runs;
        let mut among = None;
        if let Some(Shortlist { runs: top_k, length, .. }) = self.shortlist {
            if self.makes_shortlist {
                stream.set(
                    Field::Shortlist,
                    select(Indexer { top_k, run: Some(length), ..self.indexer }, None)?,
                )?;
            } else {
                runs = stream.get(Field::Shortlist)?;
                among = Some(Candidates { runs: &runs, length });
            }
        }
        Ok(stream.set(Field::Selected, select(self.indexer, among)?)?)
    }
}
