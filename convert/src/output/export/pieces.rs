//! The tensors of an export that stand for one matrix of the model.

use std::borrow::Cow;
use std::ops::Range;

use denforge_archs::SavedPlace;
use denforge_formats::split::take_apart;
use denforge_formats::{Encoding, Fp4Scale, InputMark, Result, Tensor, bail, fp4};
use denforge_quantize::{Choice, FP8};

use super::files::Entry;

#[derive(Clone, Copy, PartialEq)]
enum Content {
    Values,
    Codes,
    Scales,
    TensorDivisor,
    InputDivisor,
    /// Gemma 4's factor for an expert. A packed one has it in its tensor scale.
    Factor,
}

/// One matrix's bytes within a tensor.
pub struct Piece {
    pub entry: Entry,
    pub span: Range<u64>,
    /// Where its bytes start among the matrix's own. `None` for a number that serves all rows.
    first: Option<usize>,
    content: Content,
}

impl Piece {
    fn number(name: String, content: Content, index: usize, count: usize) -> Self {
        let entry = Entry { name, dtype: "F32", shape: vec![count], value_bytes: 4 };
        Self { entry, span: 4 * index as u64..4 * (index as u64 + 1), first: None, content }
    }

    pub fn factor(name: String, expert: usize, experts: usize) -> Self {
        Self::number(name, Content::Factor, expert, experts)
    }

    pub fn all(place: &SavedPlace, choice: &Choice) -> Vec<Self> {
        let name = &place.name;
        let encoding = choice.target.encoding;
        let columns = place.shape[place.shape.len() - 1];
        let mut pieces = Vec::new();
        let mut by_rows = |suffix: &str, content, dtype, value_bytes: usize, width: usize| {
            let mut shape = place.shape.clone();
            if content != Content::Values {
                shape[1] = width;
            }
            let entry = Entry { name: format!("{name}{suffix}"), dtype, shape, value_bytes };
            let mut first = 0;
            for run in &place.rows {
                let [start, end] = [run.start, run.end].map(|row| (row * width * value_bytes) as u64);
                pieces.push(Self { entry: entry.clone(), span: start..end, first: Some(first), content });
                first += run.len() * width * value_bytes;
            }
        };
        match encoding {
            Encoding::NVFP4 => {
                by_rows("_packed", Content::Codes, "U8", 1, columns / 2);
                by_rows("_scale", Content::Scales, "F8_E4M3", 1, columns / fp4::GROUP);
                pieces.push(Self::number(format!("{name}_global_scale"), Content::TensorDivisor, 0, 1));
            }
            FP8 => {
                by_rows("", Content::Codes, "F8_E4M3", 1, columns);
                by_rows("_scale", Content::Scales, "F32", 4, 1);
            }
            _ => by_rows("", Content::Values, encoding.name(), encoding.bits() as usize / 8, columns),
        }
        if choice.fp4_inputs {
            let name = format!("{}input_global_scale", name.trim_end_matches("weight"));
            pieces.push(Self::number(name, Content::InputDivisor, 0, 1));
        }
        pieces
    }

    /// Its share of the bytes of these rows, with the place of that share in its tensor.
    pub fn share<'a>(&self, bytes: &'a [u8], given: Range<usize>) -> (u64, &'a [u8]) {
        let Some(own) = self.first else { return (self.span.start, bytes) };
        let offset = given.start * (bytes.len() / given.len());
        let own_end = own + (self.span.end - self.span.start) as usize;
        let [first, end] = [own, own_end].map(|at| at.clamp(offset, offset + bytes.len()));
        (self.span.start + first.saturating_sub(own) as u64, &bytes[first - offset..end - offset])
    }
}

/// Some rows of a matrix, as its pieces hold them.
pub struct Contents<'a> {
    rows: &'a Tensor,
    codes: Vec<u8>,
    scales: Vec<u8>,
}

impl<'a> Contents<'a> {
    pub fn of(rows: &'a Tensor) -> Result<Self> {
        let [codes, scales] = if rows.encoding().is_float() { Default::default() } else { take_apart(rows)? };
        Ok(Self { rows, codes, scales })
    }

    pub fn bytes(&self, piece: &Piece) -> Result<Cow<'_, [u8]>> {
        let number = match (piece.content, self.rows.mark()) {
            (Content::Values, _) => return Ok(self.rows.data().into()),
            (Content::Codes, _) => return Ok(self.codes[..].into()),
            (Content::Scales, _) => return Ok(self.scales[..].into()),
            (Content::TensorDivisor, _) => self.rows.scale_of_row(0).recip(),
            (Content::InputDivisor, InputMark::Fp4(Fp4Scale::Static(scale))) => scale.recip(),
            (Content::InputDivisor, _) => bail!("{} was never calibrated", piece.entry.name),
            (Content::Factor, _) if self.rows.encoding().is_float() => self.rows.scale_of_row(0),
            (Content::Factor, _) => 1.0,
        };
        Ok(number.to_le_bytes().to_vec().into())
    }
}
