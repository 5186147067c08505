//! Recovers channel scales. What the producer lost, the readers must show that they gained.

use denforge_archs::{Channels, Side, bias_of};
use denforge_formats::Result;

use super::Recovery;
use super::gains::Gain;
use crate::precision::SIGNIFICANCE;
use crate::transform::{channel_count, side_of_producer};

/// Error compensation changes a channel's gain by up to so many times the noise of its type.
const COMPENSATION: f64 = 1.5;

/// What the two sides say of one channel's scale.
#[derive(Clone, Copy)]
struct Testimony {
    producer: Option<Gain>,
    readers: Option<Gain>,
}

fn agree(first: Gain, second: Gain) -> bool {
    let bias = first.bias + second.bias;
    let margin =
        SIGNIFICANCE * (first.chance + second.chance).sqrt() + 2.0 * bias + COMPENSATION * bias.sqrt();
    first.is_negative == second.is_negative && (first.log - second.log).abs() <= margin
}

impl Testimony {
    /// The more precise side, and then the other.
    fn ranked(self) -> Option<[Gain; 2]> {
        let (producer, readers) = self.producer.zip(self.readers)?;
        Some(if producer.variance() < readers.variance() { [producer, readers] } else { [readers, producer] })
    }

    fn scale(self) -> f32 {
        let gain = match self.ranked() {
            Some([precise, rough]) if agree(precise, rough) => Gain::pooled(&[precise, rough]),
            // One side is damaged. Unless the precise one is untouched, it is to show the whole difference.
            Some([precise, _]) if agree(precise, Gain::ONE) => Some(precise),
            Some([_, rough]) => Some(rough),
            None => self.producer.or(self.readers),
        };
        gain.map_or(1.0, Gain::value)
    }
}

/// How badly the rough sides fit the scales that `expected` takes from the precise ones.
fn misfit(channels: &[[Gain; 2]], expected: impl Fn(Gain) -> Gain) -> f64 {
    let weight = |[precise, rough]: &[Gain; 2]| (precise.chance + rough.chance).recip();
    let gap = |&[precise, rough]: &[Gain; 2]| rough.log - expected(precise).log;
    let total: f64 = channels.iter().map(weight).sum();
    let mean = |of: &dyn Fn(&[Gain; 2]) -> f64| {
        channels.iter().map(|sides| weight(sides) * of(sides)).sum::<f64>() / total
    };
    // An encoder's own shrinkage must not pass for a scale.
    let bias = mean(&|[precise, rough]| precise.bias + rough.bias);
    let offset = mean(&gap).clamp(-bias, bias);
    let cost = |sides: &[Gain; 2]| {
        let has_sign = sides[1].is_negative == expected(sides[0]).is_negative;
        let squares = if has_sign { weight(sides) * (gap(sides) - offset).powi(2) } else { f64::INFINITY };
        // A few damaged channels must not outvote the rest, nor one channel's noise convince alone.
        squares.ln_1p().min(2.0 * SIGNIFICANCE)
    };
    channels.iter().map(cost).sum()
}

/// Whether both sides show the same scales, as opposed to one side having changed alone.
fn is_fold(channels: &[Testimony]) -> bool {
    let ranked: Vec<[Gain; 2]> = channels.iter().filter_map(|channel| channel.ranked()).collect();
    let agreeing = ranked.iter().filter(|&&[precise, rough]| agree(precise, rough)).count();
    2 * agreeing > ranked.len() && misfit(&ranked, |precise| precise) + 3.0 < misfit(&ranked, |_| Gain::ONE)
}

impl Recovery<'_> {
    /// What a part of a tensor says of each place along this side. Nothing, if a model lacks it.
    fn ask(&self, name: &str, side: Side, part: usize) -> Result<Vec<Option<Gain>>> {
        let is_vector = self.file.spec(name).is_some_and(|spec| spec.shape.len() == 1 || self.is_norm(name));
        Ok(self
            .pair(name, part)?
            .map(|pair| if is_vector { pair.gains_of_entries() } else { pair.gains(side) })
            .unwrap_or_default())
    }

    fn is_norm(&self, name: &str) -> bool {
        let own = self.file.arch.symmetries().channels.iter().find(|channels| channels.producer == name);
        own.is_some_and(|channels| side_of_producer(self.file, channels) == Side::Columns)
    }

    /// For the channels of one of the producer's parts.
    fn testimony(&self, channels: &Channels, part: usize) -> Result<Vec<Testimony>> {
        let count = channel_count(self.file, channels);
        let first_of_pair = |channel: usize| {
            let place = channel % channels.run;
            let pair = channels.pairs.iter().find(|pair| pair[1] == place);
            channel - place + pair.map_or(place, |pair| pair[0])
        };
        let mut of_producer = vec![Vec::new(); count];
        let side = side_of_producer(self.file, channels);
        for (channel, gain) in self.ask(&channels.producer, side, part)?.into_iter().enumerate() {
            of_producer[first_of_pair(channel)].extend(gain.map(Gain::inverse));
        }
        if side == Side::Rows {
            let bias = self.ask(&bias_of(&channels.producer), Side::Columns, 0)?;
            for (channel, gain) in bias.into_iter().enumerate() {
                of_producer[first_of_pair(channel)].extend(gain.map(Gain::inverse));
            }
        }
        let mut of_readers = vec![Vec::new(); count];
        let has_own_parts = self.parts(&channels.producer) > 1;
        for (reader, side) in channels.sided_readers() {
            for part in if has_own_parts { part..part + 1 } else { 0..self.parts(reader) } {
                for (place, gain) in self.ask(reader, side, part)?.into_iter().enumerate() {
                    of_readers[first_of_pair(channels.of_column(place))].extend(gain);
                }
            }
        }
        let sides = of_producer.iter().zip(&of_readers);
        let testify = |(producer, readers): (&Vec<Gain>, &Vec<Gain>)| Testimony {
            producer: Gain::pooled(producer),
            readers: Gain::pooled(readers),
        };
        Ok(sides.map(testify).collect())
    }

    pub(super) fn find_scales(&mut self, channels: &Channels) -> Result<()> {
        let mut scales = Vec::new();
        let mut has_fold = false;
        for part in 0..self.parts(&channels.producer) {
            let testimony = self.testimony(channels, part)?;
            let is_fold = is_fold(&testimony);
            scales.push(
                testimony.into_iter().map(|channel| if is_fold { channel.scale() } else { 1.0 }).collect(),
            );
            has_fold |= is_fold;
        }
        if has_fold {
            self.found.scale(self.file, channels, scales);
        }
        Ok(())
    }

    /// Takes a norm's word for its scales.
    pub(super) fn claim_scales(&mut self, channels: &Channels) -> Result<()> {
        let gains = self.ask(&channels.producer, Side::Columns, 0)?;
        let scales: Vec<f32> =
            gains.iter().map(|gain| gain.map_or(1.0, |gain| gain.inverse().value())).collect();
        if scales.iter().any(|&scale| scale != 1.0) {
            self.claimed.scale(self.file, channels, vec![scales]);
        }
        Ok(())
    }

    pub(super) fn withdraw_claim(&mut self, channels: &Channels) {
        self.claimed.edits.remove(&channels.producer);
        channels.sided_readers().for_each(|(reader, _)| drop(self.claimed.edits.remove(reader)));
    }
}
