//! How many rotated pairs follow an image's time, height and width. Text has one position for all three.

/// The three take pairs in turn.
#[derive(Clone, Copy)]
pub struct Sections(pub [usize; 3]);

impl Sections {
    pub const DEFAULT: Self = Self([11, 11, 10]);

    /// Takes the first three; `None` if there are fewer.
    pub fn from_list(counts: impl IntoIterator<Item = Option<usize>>) -> Option<Self> {
        let mut counts = counts.into_iter();
        Some(Self([counts.next()??, counts.next()??, counts.next()??]))
    }

    /// llama.cpp leaves a pair that falls in no section unrotated, and transformers does not. Such
    /// sections give way to even ones, with which both compute the same on text.
    pub fn covering(self, pairs: usize, head_dim: usize) -> Self {
        let total = self.0.into_iter().fold(0, usize::saturating_add);
        let covers =
            (1..=head_dim).contains(&total) && (0..pairs.min(total)).all(|pair| pair / 3 < self.0[pair % 3]);
        if covers { self } else { Self([0, 1, 2].map(|turn| (pairs + 2 - turn) / 3)) }
    }
}
