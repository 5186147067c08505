//! Qwen3.5 rotates the start of each head. Its pairs follow an image's time, height and width in turn, in
//! three sections; text has one position for all three.

use denforge_formats::{Result, ValueType, ensure, invalid};

use crate::params::{Params, ROPE_DIM, RopeConfig, SHARE, scaling_section};

const SECTIONS_KEY: &str = "rope.dimension_sections";
const DEFAULT_SECTIONS: [usize; 3] = [11, 11, 10];

pub fn read(params: &mut Params, head_dim: usize) -> Result<RopeConfig> {
    let rotated = params.derive(ROPE_DIM.file_default(head_dim), |params| {
        let (_, section) = scaling_section(params.config)?;
        let share = section.number(SHARE)?.or(params.config.number(SHARE)?).unwrap_or(0.25);
        ensure!(share <= 1.0, "{SHARE} is {share}, but must be at most 1; correct it");
        Ok((head_dim as f64 * share) as usize)
    })?;
    let rope = RopeConfig::read_scaled(params, rotated, &["mrope_section", "mrope_interleaved"])?;
    let rope = rope.in_halves(head_dim)?;
    ensure!(
        rope.divisors.is_none(),
        "this rope scaling is not implemented for Qwen3.5; use none, linear, or yarn with its default betas"
    );
    let [time, height, width] = covering(sections(params)?, rotated / 2, head_dim).map(|pairs| pairs as i32);
    params.write_list(SECTIONS_KEY, ValueType::I32, &[time, height, width, 0], &[]);
    Ok(rope)
}

fn sections(params: &Params) -> Result<[usize; 3]> {
    let (_, section) = scaling_section(params.config)?;
    if let Some(listed) = section.list("mrope_section")? {
        let counts: Vec<_> = listed.iter().map_while(|count| Some(count.as_u64()? as usize)).collect();
        let wrong = || invalid!("mrope_section must be a list of three whole numbers; correct it");
        return counts.first_chunk().copied().ok_or_else(wrong);
    }
    let stored = params.keys.get::<Vec<u32>>(SECTIONS_KEY)?.unwrap_or_default();
    Ok(stored.first_chunk().map_or(DEFAULT_SECTIONS, |counts| counts.map(|count| count as usize)))
}

/// llama.cpp leaves a pair that falls in no section unrotated, and transformers does not. Such
/// sections give way to even ones, with which both compute the same on text.
fn covering(sections: [usize; 3], pairs: usize, head_dim: usize) -> [usize; 3] {
    let total = sections.into_iter().fold(0, usize::saturating_add);
    let covers =
        (1..=head_dim).contains(&total) && (0..pairs.min(total)).all(|pair| pair / 3 < sections[pair % 3]);
    if covers { sections } else { [0, 1, 2].map(|turn| (pairs + 2 - turn) / 3) }
}
