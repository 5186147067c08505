//! Which layers make entries and choose among them. The others use those of the last such layer.

use denforge_formats::{Result, ensure};

use crate::deepseek4::DeepSeek4;
use crate::params::*;

const CANDIDATE_LAYER_KEY: &str = "attention.indexer.candidate_source_layer";
const CANDIDATE_LAYER: &str = "candidate_source_layer_id";
const CANDIDATE_RUNS: Param<usize> =
    size("attention.indexer.candidate_top_k_blocks").config(&["candidate_topk_blocks"]);
const CANDIDATE_LENGTH: Param<usize> =
    size("attention.indexer.candidate_block_size").config(&["candidate_block_size"]);

pub struct Sharing {
    pub makers: Vec<usize>,
    pub choosers: Vec<usize>,
    pub shortlist: Option<Shortlist>,
}

/// One chooser also keeps so many runs of entries, and the later ones choose only within those.
#[derive(Clone, Copy)]
pub struct Shortlist {
    pub layer: usize,
    pub runs: usize,
    pub length: usize,
}

impl Sharing {
    pub fn read(params: &mut Params, base: &DeepSeek4) -> Result<Self> {
        let makers = read_layers(params, "attention.kv_source_layers", "kv_source_layer_ids")?;
        let choosers = read_layers(params, "attention.indexer.source_layers", "index_source_layer_ids")?;
        params.not_for_gguf(makers.is_empty(), "no layer has entries, and llama.cpp would refuse to load it");
        let sharing = Self { makers, choosers, shortlist: read_shortlist(params)? };
        let ratios: Vec<_> = base.blocks.iter().map(|block| block.ratio).collect();
        sharing.check(&ratios, base.attention.index_top_k).map(|()| sharing)
    }

    fn check(&self, ratios: &[usize], top_k: usize) -> Result<()> {
        for (layer, &ratio) in ratios.iter().enumerate() {
            let last = |sources: &[usize]| sources.iter().copied().filter(|&source| source <= layer).max();
            let fits = match (last(&self.makers), last(&self.choosers)) {
                (maker, chooser) if ratio == 0 => maker != Some(layer) && chooser != Some(layer),
                (Some(maker), Some(chooser)) => {
                    chooser >= maker && ratios[maker] == ratio && ratios[chooser] == ratio
                }
                _ => false,
            };
            ensure!(
                fits,
                "layer {layer} has the compression ratio {ratio}, which does not go with the source layers of \
                 its keys and its index; correct kv_source_layer_ids and index_source_layer_ids"
            );
        }
        let Some(Shortlist { layer, runs, length }) = self.shortlist else { return Ok(()) };
        let mut later = self.choosers.iter().filter(|&&chooser| chooser > layer);
        ensure!(
            self.choosers.contains(&layer) && later.all(|&chooser| ratios[chooser] == ratios[layer]),
            "layer {layer} has no index, or another ratio than the later indexes; correct {CANDIDATE_LAYER}"
        );
        // The newest run may hold one entry. With fewer, llama.cpp fills up with entries in no defined order.
        ensure!(
            (runs - 1) * length + 1 >= top_k,
            "{runs} candidate blocks of {length} may hold fewer than the {top_k} entries that the indexer \
             keeps; correct candidate_topk_blocks"
        );
        Ok(())
    }
}

/// A list of layers, which may be absent.
pub fn read_layers(params: &mut Params, key: &str, spelling: &str) -> Result<Vec<usize>> {
    params.layer_numbers(key, spelling, params.config.numbers(spelling)?)
}

fn read_shortlist(params: &mut Params) -> Result<Option<Shortlist>> {
    let layer = match params.keys.get::<i64>(CANDIDATE_LAYER_KEY)? {
        Some(stored) => usize::try_from(stored).ok(),
        None if params.config.only(CANDIDATE_LAYER, [-1]).is_ok() => None,
        None => params.config.count(CANDIDATE_LAYER)?,
    };
    let Some(layer) = layer else { return Ok(None) };
    params.write(CANDIDATE_LAYER_KEY, layer as i32);
    let runs = params.get(CANDIDATE_RUNS)?;
    let length = params.get(CANDIDATE_LENGTH)?;
    check_limit("the number of candidate blocks", runs, 1 << 16)?;
    check_limit("the size of a candidate block", length, 1 << 12)?;
    Ok(Some(Shortlist { layer, runs, length }))
}
