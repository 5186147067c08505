//! SentencePiece BPE as a GGUF describes it: merge the neighbours that make the best-scoring token.

use std::cmp::Ordering;
use std::collections::{BinaryHeap, HashMap};

pub const SPACE: char = '▁';

/// When a piece of text gets a leading space.
#[derive(Clone, Copy)]
pub enum Prefix {
    Never,
    /// SentencePiece's own rule, and llama.cpp's.
    EveryPiece,
    /// Metaspace: unless it has one, and perhaps only at the start of the text.
    UnlessSpaced {
        first_only: bool,
    },
}

pub struct SentencePiece {
    pub pieces: HashMap<String, (u32, f32)>,
    /// For each byte, its fallback token or else the unknown one.
    pub bytes: Vec<Option<u32>>,
    pub prefix: Prefix,
}

/// Two neighbouring symbols that span `start..end` and meet at `middle`.
struct Merge {
    score: f32,
    start: usize,
    middle: usize,
    end: usize,
}

impl Ord for Merge {
    fn cmp(&self, other: &Self) -> Ordering {
        self.score.total_cmp(&other.score).then(other.start.cmp(&self.start))
    }
}

impl PartialOrd for Merge {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Merge {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Merge {}

impl SentencePiece {
    pub fn encode(&self, text: &str, starts_text: bool, ids: &mut Vec<u32>) {
        let prefixed = match self.prefix {
            Prefix::Never => false,
            Prefix::EveryPiece => true,
            Prefix::UnlessSpaced { first_only } => {
                !text.starts_with([' ', SPACE]) && (starts_text || !first_only)
            }
        };
        let spaced = text.chars().map(|letter| if letter == ' ' { SPACE } else { letter });
        let text: String = prefixed.then_some(SPACE).into_iter().chain(spaced).collect();

        // Symbols are linked by byte offset. An absorbed symbol's end is zero.
        let mut end_of = vec![0; text.len() + 1];
        let mut start_before = vec![0; text.len() + 1];
        for (start, letter) in text.char_indices() {
            end_of[start] = start + letter.len_utf8();
            start_before[end_of[start]] = start;
        }
        let merge_at = |middle: usize, end_of: &[usize], start_before: &[usize]| {
            let start = start_before[middle];
            let end = end_of[middle];
            let &(_, score) =
                self.pieces.get(text.get(start..end).filter(|_| start < middle && middle < end)?)?;
            Some(Merge { score, start, middle, end })
        };
        let mut queue: BinaryHeap<Merge> =
            text.char_indices().filter_map(|(middle, _)| merge_at(middle, &end_of, &start_before)).collect();
        while let Some(Merge { start, middle, end, .. }) = queue.pop() {
            if end_of[start] == middle && end_of[middle] == end {
                end_of[start] = end;
                end_of[middle] = 0;
                start_before[end] = start;
                queue.extend(
                    [start, end].into_iter().filter_map(|middle| merge_at(middle, &end_of, &start_before)),
                );
            }
        }

        let mut start = 0;
        while start < text.len() {
            let symbol = &text[start..end_of[start]];
            match self.pieces.get(symbol) {
                Some(&(id, _)) => ids.push(id),
                None => ids.extend(symbol.bytes().filter_map(|byte| self.bytes[usize::from(byte)])),
            }
            start = end_of[start];
        }
    }
}

/// The byte of a token such as `<0x0A>`.
pub fn fallback_byte(token: &str) -> Option<u8> {
    u8::from_str_radix(token.strip_prefix("<0x")?.strip_suffix('>').filter(|hex| hex.len() == 2)?, 16).ok()
}
