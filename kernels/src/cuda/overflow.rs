//! The experts of a stack that the card has no room for, and which of them earn a place on it.

use std::sync::Mutex;

use denforge_formats::Tensor;

use super::event::Event;

/// What a use still counts for, one token later.
const DECAY: f32 = 1.0 - 1.0 / 256.0;
/// A batch may promote one matrix, and another for each run of this many tokens.
const TOKENS_PER_PROMOTION: usize = 16;

/// What a stack has beside its resident matrices.
pub struct Overflow {
    /// Every expert.
    pub matrices: Vec<Tensor>,
    pub residents: Mutex<Residents>,
    /// The last promotions have arrived.
    pub promoted: Event,
}

pub struct Residents {
    /// The expert at each place on the card.
    pub experts: Vec<usize>,
    /// How much each expert has been used of late.
    pub heat: Vec<f32>,
}

impl Residents {
    /// Notes a batch's uses, and gives places to the experts that have earned them.
    pub fn promote(&mut self, slots_of: &[Vec<usize>], tokens: usize) -> Vec<(usize, usize)> {
        let Self { experts, heat } = self;
        let kept = DECAY.powi(tokens as i32);
        heat.iter_mut().zip(slots_of).for_each(|(heat, slots)| *heat = *heat * kept + slots.len() as f32);
        let mut promote = || {
            let place = (0..experts.len()).min_by(|&a, &b| heat[experts[a]].total_cmp(&heat[experts[b]]))?;
            let missed =
                (0..heat.len()).filter(|expert| !slots_of[*expert].is_empty() && !experts.contains(expert));
            let hottest = missed.max_by(|&a, &b| heat[a].total_cmp(&heat[b]))?;
            // The margin keeps experts of like use from trading places.
            (heat[hottest] > 1.5 * heat[experts[place]] + 2.0).then(|| {
                experts[place] = hottest;
                (place, hottest)
            })
        };
        (0..=tokens / TOKENS_PER_PROMOTION).map_while(|_| promote()).collect()
    }
}
