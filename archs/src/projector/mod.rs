//! llama.cpp's `mmproj` file, which holds the towers that turn images and sound into embeddings.

mod gemma4;
mod glm5;
mod kimi;
mod layout;
mod muse;
mod pixtral;
mod preprocessing;
mod qwen;

use std::collections::HashSet;
use std::path::Path;

use denforge_formats::{Encoding, Metadata, Result, Tensor, TensorInfo, Value, ValueType, ensure, invalid};

use crate::config::{Config, missing};
use crate::multimodal::is_in_tower;
use crate::params::check_layers;
use crate::tensors::Checkpoint;
use layout::Layout;
pub use preprocessing::PROCESSOR_FILES;
use preprocessing::Preprocessing;
pub use qwen::deepstack_layers;

/// What may follow a module's name.
const LEAVES: [&str; 6] = [".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max"];
/// Small, so that the towers of a model that streams in little memory do so too.
const RUN_VALUES: usize = 32 << 10;

#[derive(Clone, Copy, PartialEq)]
enum Precision {
    Any,
    /// A convolution's kernel, for which llama.cpp has only F16 and F32.
    Kernel,
    F32,
}

/// One module of a tower. A block's number replaces the `*` in both names.
#[derive(Clone, Copy)]
struct Rule {
    source: &'static str,
    name: &'static str,
    layout: Layout,
    precision: Precision,
    is_optional: bool,
}

const fn rule(source: &'static str, name: &'static str) -> Rule {
    Rule { source, name, layout: Layout::Same, precision: Precision::Any, is_optional: false }
}

impl Rule {
    const fn with(self, layout: Layout, precision: Precision) -> Self {
        Self { layout, precision, ..self }
    }

    const fn exact(self) -> Self {
        self.with(Layout::Same, Precision::F32)
    }

    const fn optional(self) -> Self {
        Self { is_optional: true, ..self }
    }
}

pub struct ProjectorTensor {
    pub name: String,
    pub shape: Vec<usize>,
    pub source: String,
    layout: Layout,
    precision: Precision,
}

pub struct Projector<'a> {
    checkpoint: &'a Checkpoint,
    preprocessing: Preprocessing,
    /// The `clip.` keys.
    pub metadata: Metadata,
    pub tensors: Vec<ProjectorTensor>,
}

/// The sizes that every tower states.
struct Tower {
    width: usize,
    feed_forward: usize,
    blocks: usize,
    heads: usize,
    epsilon: f32,
}

impl Tower {
    /// It has transformers' defaults, which the config overrides under any of its spellings.
    fn updated(self, config: Config) -> Result<Self> {
        let size = |keys: &[&str], usual: usize| Ok(config.first(keys, Config::size)?.unwrap_or(usual));
        let blocks: Result<usize> =
            size(&["num_hidden_layers", "depth", "vt_num_hidden_layers"], self.blocks);
        Ok(Self {
            width: size(&["hidden_size", "vt_hidden_size"], self.width)?,
            feed_forward: size(&["intermediate_size", "vt_intermediate_size"], self.feed_forward)?,
            blocks: check_layers(blocks?)?,
            heads: size(&["num_attention_heads", "num_heads", "vt_num_attention_heads"], self.heads)?,
            epsilon: config
                .first(&["rms_norm_eps", "layer_norm_eps"], Config::positive)?
                .unwrap_or(self.epsilon),
        })
    }
}

fn size(config: Config, key: &str) -> Result<usize> {
    config.size(key)?.ok_or_else(|| missing(key))
}

impl<'a> Projector<'a> {
    /// `None` for a model without towers, or with ones that llama.cpp does not run. The first of the `folders`
    /// that describes the images' preprocessing counts.
    pub fn of(
        config: &serde_json::Value,
        checkpoint: &'a Checkpoint,
        folders: &[&Path],
        token_id: &dyn Fn(&str) -> Result<Option<usize>>,
    ) -> Result<Option<Self>> {
        let config = Config::new(config);
        let Some(vision) = config.section("vision_config")? else { return Ok(None) };
        let preprocessing = Preprocessing::read(folders)?;
        let mut projector =
            Self { checkpoint, preprocessing, metadata: Metadata::default(), tensors: Vec::new() };
        let describe = match checkpoint.family.gguf_name {
            "qwen35" | "qwen35moe" | "qwen4exp" | "qwen3vl" | "qwen3vlmoe" => qwen::describe,
            "gemma4" => gemma4::describe,
            "glm5-next" => glm5::describe,
            "deepseek2" => kimi::describe,
            "muse-glimmer" => muse::describe,
            "mistral3" => {
                pixtral::take_row_break(&mut projector, token_id)?;
                pixtral::describe
            }
            _ => return Ok(None),
        };
        let usual_colours = describe(&mut projector, config, vision)?;
        projector.state_colours(usual_colours)?;
        let sources = projector.tensors.iter().map(|tensor| &tensor.source);
        let used: HashSet<String> =
            sources.flat_map(|name| checkpoint.scale_names(name).into_iter().chain([name.clone()])).collect();
        for (name, stored) in checkpoint.names().filter(|(name, _)| is_in_tower(name)) {
            let is_known = used.contains(name) || Checkpoint::drop_rule(name).is_some();
            ensure!(is_known, "the tensor {stored} has no place in the towers that the config describes");
        }
        Ok(Some(projector))
    }

    /// The mean and the deviation of each colour.
    fn state_colours(&mut self, usual: Option<[f32; 2]>) -> Result<()> {
        for (index, key) in ["image_mean", "image_std"].into_iter().enumerate() {
            let values = self.preprocessing.colours(key, usual.map(|usual| usual[index]))?;
            self.metadata.set(format!("clip.vision.{key}"), Value::array(ValueType::F32, values));
        }
        Ok(())
    }

    /// The sizes of the images, and of their patches, in pixels.
    fn state_patches(&mut self, image: usize, patch: usize) {
        self.metadata.set("clip.vision.image_size", image as u32);
        self.metadata.set("clip.vision.patch_size", patch as u32);
    }

    /// `kind` is `vision` or `audio`.
    fn state(&mut self, kind: &str, config: Config, tower: &Tower) -> Result<()> {
        let text = config.section("text_config")?.unwrap_or(config);
        self.metadata.set(format!("clip.has_{kind}_encoder"), true);
        for (key, size) in [
            ("projection_dim", size(text, "hidden_size")?),
            ("embedding_length", tower.width),
            ("feed_forward_length", tower.feed_forward),
            ("block_count", tower.blocks),
            ("attention.head_count", tower.heads),
        ] {
            self.metadata.set(format!("clip.{kind}.{key}"), size as u32);
        }
        self.metadata.set(format!("clip.{kind}.attention.layer_norm_epsilon"), tower.epsilon);
        Ok(())
    }

    /// Takes the tensors of these modules, whose names in the checkpoint begin with `prefix`.
    fn take(&mut self, prefix: &str, rules: &[Rule], blocks: usize) -> Result<()> {
        for rule in rules {
            for block in 0..if rule.source.contains('*') { blocks } else { 1 } {
                let [source, name] =
                    [rule.source, rule.name].map(|name| name.replace('*', &block.to_string()));
                self.take_module(&format!("{prefix}{source}"), &name, rule)?;
            }
        }
        Ok(())
    }

    fn take_module(&mut self, source: &str, name: &str, rule: &Rule) -> Result<()> {
        let before = self.tensors.len();
        // A parameter may stand alone, and a weight may lie in a `linear` whose inputs are clipped.
        let endings =
            LEAVES.map(|leaf| (leaf, leaf)).into_iter().chain([("", ""), (".linear.weight", ".weight")]);
        for (ending, leaf) in endings {
            let source = format!("{source}{ending}");
            if !self.checkpoint.has(&source) {
                continue;
            }
            let stored = self.checkpoint.info(&source)?;
            ensure!(
                !stored.encoding.is_integer(),
                "{} cannot be of the type {}",
                stored.name,
                stored.encoding
            );
            // A matrix's bias belongs to its rows, which keep their order.
            let is_plain_bias =
                leaf == ".bias" && self.tensors[before..].iter().any(|weight| weight.shape.len() > 1);
            let layouts = match rule.layout {
                layout if is_plain_bias && !layout.moves_rows() => vec![("", Layout::Same)],
                Layout::Frame(_) => vec![("", Layout::Frame(0)), (".1", Layout::Frame(1))],
                layout => vec![("", layout)],
            };
            for (suffix, layout) in layouts {
                let unfit = || invalid!("{} cannot have the shape {:?}", stored.name, stored.shape);
                self.tensors.push(ProjectorTensor {
                    name: format!("{name}{leaf}{suffix}"),
                    shape: layout.shape(&stored.shape).ok_or_else(unfit)?,
                    source: source.clone(),
                    layout,
                    precision: rule.precision,
                });
            }
        }
        ensure!(rule.is_optional || self.tensors.len() > before, "the tower lacks {source}");
        Ok(())
    }

    /// Its rows in F32, a run at a time, each with the index of its first.
    pub fn runs(&self, tensor: &ProjectorTensor) -> Result<impl Iterator<Item = Result<(usize, Tensor)>>> {
        let stored = self.checkpoint.load(&tensor.source)?;
        let columns = tensor.columns();
        let rows = tensor.shape.iter().product::<usize>() / columns;
        let step = RUN_VALUES.div_ceil(columns);
        Ok((0..rows).step_by(step).map(move |first| {
            let end = rows.min(first + step);
            let values = tensor.layout.arrange(&stored, first * columns..end * columns);
            stored.release();
            Ok((first, Tensor::from_f32(vec![end - first, columns], &values)?))
        }))
    }

    /// The most memory that [`Self::runs`] holds, with what a caller makes of one run.
    pub fn held_bytes(&self) -> usize {
        let floats = |tensor: &ProjectorTensor| {
            let source = &tensor.source;
            let is_copied =
                self.checkpoint.is_merged(source) || !self.checkpoint.scale_names(source).is_empty();
            let copy = if is_copied { 2 * tensor.shape.iter().product::<usize>() } else { 0 };
            copy + 4 * RUN_VALUES.max(tensor.columns())
        };
        size_of::<f32>() * self.tensors.iter().map(floats).max().unwrap_or(0)
    }
}

impl ProjectorTensor {
    fn columns(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    /// Its place in a file whose matrices are F16, BF16, Q8_0 or F32.
    pub fn info(&self, matrices: Encoding) -> TensorInfo {
        let encoding = match self.precision {
            _ if self.shape.len() == 1 => Encoding::F32,
            Precision::Kernel if matrices == Encoding::F16 => matrices,
            Precision::Kernel | Precision::F32 => Encoding::F32,
            Precision::Any if matrices.row_bytes(self.columns()).is_some() => matrices,
            Precision::Any => Encoding::F16,
        };
        TensorInfo { name: self.name.clone(), encoding, shape: self.shape.clone(), scaled: false }
    }
}
