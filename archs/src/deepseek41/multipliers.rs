//! The multipliers of Engram's hash. No checkpoint stores them: the model was trained with those that numpy's
//! `default_rng` draws, so this repeats its seeding, its generator (PCG64) and its bounded draw.

/// Odd, and small enough that a class times one fits an `i64`.
pub fn multipliers(layer: usize, classes: usize) -> impl Iterator<Item = u64> {
    let bound = i64::MAX as u64 / classes as u64 / 2;
    let mut generator = Generator::new(10_007 * layer as u32);
    std::iter::repeat_with(move || 2 * generator.below(bound) + 1)
}

struct Generator {
    state: u128,
    increment: u128,
}

impl Generator {
    fn new(seed: u32) -> Self {
        let words = spread(seed).map(u128::from);
        let join = |four: &[u128]| four[1] << 96 | four[0] << 64 | four[3] << 32 | four[2];
        let increment = join(&words[4..]) << 1 | 1;
        let mut generator = Self { state: increment.wrapping_add(join(&words[..4])), increment };
        generator.next();
        generator
    }

    fn next(&mut self) -> u64 {
        self.state =
            self.state.wrapping_mul(0x2360_ed05_1fc6_5da4_4385_df64_9fcc_f645).wrapping_add(self.increment);
        ((self.state >> 64) as u64 ^ self.state as u64).rotate_right((self.state >> 122) as u32)
    }

    /// By Lemire's method, for a bound above 2³².
    fn below(&mut self, bound: u64) -> u64 {
        loop {
            let product = u128::from(self.next()) * u128::from(bound);
            if product as u64 >= bound.wrapping_neg() % bound {
                return (product >> 64) as u64;
            }
        }
    }
}

/// A hash whose key changes with each use.
fn scrambler(mut key: u32, step: u32) -> impl FnMut(u32) -> u32 {
    move |value| {
        let mixed = value ^ key;
        key = key.wrapping_mul(step);
        folded(mixed.wrapping_mul(key))
    }
}

fn folded(value: u32) -> u32 {
    value ^ value >> 16
}

/// What numpy's `SeedSequence` makes of one word.
fn spread(seed: u32) -> [u32; 8] {
    let mut scramble = scrambler(0x43b0_d7e5, 0x931e_8875);
    let mut pool = [seed, 0, 0, 0].map(&mut scramble);
    for from in 0..pool.len() {
        for to in (0..pool.len()).filter(|&to| to != from) {
            let taken = scramble(pool[from]).wrapping_mul(0x4973_f715);
            pool[to] = folded(pool[to].wrapping_mul(0xca01_f9dd).wrapping_sub(taken));
        }
    }
    let mut scramble = scrambler(0x8b51_f9dd, 0x58f3_8ded);
    std::array::from_fn(|word| scramble(pool[word % pool.len()]))
}

#[cfg(test)]
mod tests {
    use super::multipliers;

    #[test]
    fn those_of_the_release_are_numpys() {
        let drawn = |layer| Vec::from_iter(multipliers(layer, 99_092).take(4));
        assert_eq!(drawn(1), [76632096046245, 4839876093313, 35959672319349, 73987337458391]);
        assert_eq!(drawn(14), [67716810739261, 51510806800915, 30921347202721, 82619226485591]);
    }
}
