//! Matrix products: picks a kernel by the weights' type, the activations and the number of tokens.

use denforge_formats::{Encoding, Fp4Scale, Result, fp4};

use super::launch::{Argument, Arguments};
use super::modules::{Kernel, Target};
use super::weights::{Format, View};
use super::{Buffer, Cuda, Weights};
use crate::{Activations, Multiplication};

/// Up to this many slots, or one for each matrix, the weights are streamed once for each slot.
const FEW_SLOTS: usize = 4;
/// Up to this many slots for each matrix, narrow tiles waste less than wide ones.
const NARROW_SLOTS: usize = 64;
/// The columns that one warp of a matrix-vector kernel takes at a time.
const SLAB: usize = 512;
/// A warp with fewer rows would spend more on its inputs than on its weights.
const MIN_BAND_ROWS: usize = 4;
/// A share of a product's columns is at least this many blocks, to pay for its own sums.
const MIN_SHARE_BLOCKS: usize = 8;

/// `Summing` in product.cuh.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Summing {
    Replace,
    Add,
    AddUpper,
}

/// `Product` in product.cuh.
#[derive(Clone, Copy)]
pub(super) struct Product<'a> {
    weights: View,
    x: &'a Buffer,
    out: &'a Buffer,
    experts: Option<&'a Buffer>,
    tile_slots: Option<&'a Buffer>,
    tile_matrices: Option<&'a Buffer>,
    slots: usize,
}

impl Argument for Product<'_> {
    fn push(&self, arguments: &mut Arguments) {
        let Self { weights, x, out, experts, tile_slots, tile_matrices, slots } = self;
        let per_input = slots / (x.len() / weights.columns).max(1);
        arguments.structure(&[weights, *x, *out, experts, tile_slots, tile_matrices, slots, &per_input]);
    }
}

/// The kernels take zero for a scale for each token.
impl Argument for Fp4Scale {
    fn push(&self, arguments: &mut Arguments) {
        match *self {
            Self::PerToken => 0.0_f32.push(arguments),
            Self::Static(scale) => scale.push(arguments),
        }
    }
}

impl<'a> Product<'a> {
    pub(super) fn new(weights: View, x: &'a Buffer, out: &'a Buffer, experts: Option<&'a Buffer>) -> Self {
        let slots = out.len() / weights.rows;
        Self { weights, x, out, experts, tile_slots: None, tile_matrices: None, slots }
    }

    pub(super) fn multiplications(&self, summing: Summing) -> usize {
        let all = self.slots * self.weights.rows * self.weights.columns;
        if summing == Summing::AddUpper { all / 2 } else { all }
    }

    fn width(&self) -> &'static str {
        if self.slots <= NARROW_SLOTS * self.weights.matrices { "narrow" } else { "wide" }
    }
}

impl Cuda {
    pub(super) fn fp4(&self, weights: &Weights, is_routed: bool, tokens: usize) -> Option<Fp4Scale> {
        self.rules.fp4(Multiplication { encoding: weights.encoding, mark: weights.mark, is_routed, tokens })
    }

    /// A row for each slot. Without `experts`, `x` is cut into inputs that take the matrices in turn.
    pub(super) fn multiply(
        &self,
        x: &Buffer,
        weights: &Weights,
        experts: Option<&Buffer>,
        fp4: Option<Fp4Scale>,
    ) -> Result<Buffer> {
        let view = weights.view;
        assert_eq!(x.columns, view.columns * if experts.is_some() { 1 } else { view.matrices });
        let slots = experts.map_or(x.rows * view.matrices, Buffer::len);
        let out = self.buffer(slots, view.rows)?;
        let product = Product::new(view, x, &out, experts);
        let few = slots <= FEW_SLOTS.max(view.matrices);
        let activations = self.rules.activations;
        let is_nvfp4 = matches!(weights.encoding, Encoding::Nvfp4(_));
        let is_quantized = !weights.encoding.is_float() && view.format != Format::Fp8;
        let rounded = match fp4 {
            Some(_) if !few && is_nvfp4 && self.device.multiplies_fp4 => {
                return self.on_tensor_cores(product, fp4).map(|()| out);
            }
            Some(scale) => Some(self.round("round_to_fp4", x, view.columns, &[&scale])?),
            None if activations.allows_half() && !few && view.format != Format::F32 => {
                return self.on_tensor_cores(product, None).map(|()| out);
            }
            None if activations == Activations::Int8 && is_quantized => {
                Some(self.round("round_to_int8", x, view.columns, &[])?)
            }
            None => None,
        };
        let product = Product { x: rounded.as_ref().unwrap_or(x), ..product };
        if few { self.by_vector(product) } else { self.in_f32(product, Summing::Replace) }.map(|()| out)
    }

    /// Whether the FP4 instruction computes what its software twin does.
    pub(super) fn fp4_instruction_agrees(&self) -> Result<bool> {
        let disagreements = self.buffer(1, 32)?;
        self.for_each("probe_fp4", 1, &[&disagreements])?;
        Ok(self.receive::<f32>(&disagreements)?.iter().all(|&count| count == 0.0))
    }

    fn round(&self, kernel: &str, x: &Buffer, width: usize, more: &[&dyn Argument]) -> Result<Buffer> {
        let out = self.buffer(x.rows, x.columns)?;
        let kernel = self.kernel(kernel)?;
        let spans = if kernel.rows == 0 { 1 } else { width.div_ceil(kernel.rows) };
        let arguments: &[&dyn Argument] = &[x, &out, &width];
        self.launch(&kernel, [x.len() / width, spans, 1], &[arguments, more].concat()).map(|()| out)
    }

    fn by_vector(&self, product: Product) -> Result<()> {
        self.device.card.counters.other_multiplications.add(product.multiplications(Summing::Replace));
        if let Format::Packed(encoding) = product.weights.format {
            let kernel = self.kernel(&["matvec_", encoding.name()].concat())?;
            let blocks = product.weights.rows.div_ceil(kernel.rows);
            return self.launch(&kernel, [blocks * product.slots, 1, 1], &[&product]);
        }
        let kernel = self.kernel(&["matvec_", product.weights.format.suffix()].concat())?;
        let View { rows, columns, .. } = product.weights;
        let slots = product.slots.max(1);
        let slabs = columns.div_ceil(SLAB);
        let warps = kernel.threads / 32;
        let across = slabs.div_ceil(slabs.div_ceil(warps));
        let down = (warps / across).min(rows.div_ceil(MIN_BAND_ROWS));
        // Whole waves of one block for each multiprocessor, unless the matrix is small.
        let wave = (self.device.card.multiprocessors / slots).clamp(1, rows.div_ceil(down * MIN_BAND_ROWS));
        let blocks = rows.div_ceil(down * kernel.rows).next_multiple_of(wave);
        let grid = [blocks * product.slots, 1, 1];
        self.launch_warps(&kernel, grid, across * down, &[&product, &across, &(blocks * down)])
    }

    /// Hands `multiply` the product with its slots sorted into tiles, and the number of tiles.
    fn tiled(
        &self,
        product: Product,
        kernel: &Kernel,
        multiply: impl FnOnce(Product, usize) -> Result<()>,
    ) -> Result<()> {
        let matrices = product.weights.matrices;
        let tokens = kernel.tokens;
        if matrices == 1 {
            return multiply(product, product.slots.div_ceil(tokens));
        }
        // Each matrix may leave one tile nearly empty.
        let tiles = (product.slots + matrices * (tokens - 1)) / tokens;
        let slots = self.buffer(tiles, tokens)?;
        let owners = self.buffer(tiles, 1)?;
        let cursors = self.buffer(matrices, 1)?;
        self.for_each("sort_slots", 1, &[&product, &slots, &owners, &cursors, &tiles, &tokens])?;
        multiply(Product { tile_slots: Some(&slots), tile_matrices: Some(&owners), ..product }, tiles)
    }

    pub(super) fn in_f32(&self, product: Product, summing: Summing) -> Result<()> {
        self.device.card.counters.other_multiplications.add(product.multiplications(summing));
        let mut kernel = self.kernel(&["gemm_f32_", product.width()].concat())?;
        let row_blocks = product.weights.rows.div_ceil(kernel.rows);
        if 2 * row_blocks * product.slots.div_ceil(kernel.tokens) < self.device.card.multiprocessors {
            kernel = self.kernel("gemm_f32_narrow")?;
        }
        self.tiled(product, &kernel, |product, tiles| {
            self.launch(&kernel, [tiles, row_blocks, 1], &[&product, &(summing as usize)])
        })
    }

    fn on_tensor_cores(&self, product: Product, scale: Option<Fp4Scale>) -> Result<()> {
        self.device.card.counters.tensor_core_multiplications.add(product.multiplications(Summing::Replace));
        let in_fp4 = scale.is_some();
        let View { format, rows, columns, .. } = product.weights;
        let stem = if in_fp4 { "gemm_fp4" } else { "gemm" };
        let kernel = self.kernel(&[stem, product.width(), format.suffix()].join("_"))?;
        self.tiled(product, &kernel, |product, tiles| {
            let places = tiles * kernel.tokens;
            let blocks = columns.div_ceil(fp4::BLOCK);
            let block_bytes = if in_fp4 { fp4::BLOCK_BYTES } else { 2 * fp4::BLOCK };
            let packed = self.buffer(places, blocks * block_bytes / 4)?;
            let scales = self.buffer(places, 1)?;
            if let Some(scale) = scale {
                self.for_each("pack_fp4", places, &[&product, &kernel.tokens, &scale, &packed, &scales])?;
            } else {
                let brain = format.decodes_to_bf16();
                self.for_each("pack_halves", places, &[&product, &kernel.tokens, &brain, &packed, &scales])?;
            }

            // Where the tiles alone would leave multiprocessors idle, the columns are shared out too.
            let row_blocks = rows.div_ceil(kernel.rows);
            let room = self.device.card.multiprocessors * kernel.resident / (tiles * row_blocks);
            let shares = room.min(blocks / MIN_SHARE_BLOCKS).max(1);
            let sums = (shares > 1).then(|| self.buffer(shares * product.slots, rows)).transpose()?;
            let shared = Product { out: sums.as_ref().unwrap_or(product.out), ..product };
            self.launch(&kernel, [tiles, row_blocks, shares], &[&shared, &packed, &scales])?;
            sums.map_or(Ok(()), |sums| {
                self.by_rows("sum_shares", [product.slots, rows], &[&sums, product.out, &rows, &shares])
            })
        })
    }

    /// Whether the card has the FP4 instruction.
    pub fn has_fp4(&self) -> bool {
        self.device.kernels.uses(Target::Blackwell)
    }
}
