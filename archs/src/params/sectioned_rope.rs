//! The rotation of Qwen's models that take images. Its pairs follow an image's time, height and width in turn, in
//! three sections; text has one position for all three.

use denforge_formats::{Result, ValueType, ensure, invalid};

use super::*;

const SECTIONS_KEY: &str = "rope.dimension_sections";

/// What transformers takes where a config is silent.
pub struct SectionedRope {
    pub base: f32,
    /// Of a head's values, which start it.
    pub share: f64,
    pub sections: [usize; 3],
}

impl SectionedRope {
    pub fn read(&self, params: &mut Params, head_dim: usize) -> Result<RopeConfig> {
        let rotated = rotated_dimensions(params, head_dim, self.share)?;
        let settings = RopeSettings {
            own_keys: &["mrope_section", "mrope_interleaved"],
            ..RopeSettings::with_base(ROPE_BASE.default(self.base))
        };
        let rope = RopeConfig::read_scaled(params, rotated, settings)?.in_halves(head_dim)?;
        ensure!(
            rope.divisors.is_none(),
            "this rope scaling is not implemented for this family; use none, linear, or yarn with its default betas"
        );
        let sections = covering(sections(params, self.sections)?, rotated / 2, head_dim);
        let [time, height, width] = sections.map(|pairs| pairs as i32);
        params.write_list(SECTIONS_KEY, ValueType::I32, &[time, height, width, 0], &[]);
        Ok(rope)
    }
}

fn sections(params: &Params, usual: [usize; 3]) -> Result<[usize; 3]> {
    let (_, section) = scaling_section(params.config)?;
    if let Some(listed) = section.list("mrope_section")? {
        let counts: Vec<_> = listed.iter().map_while(|count| Some(count.as_u64()? as usize)).collect();
        let wrong = || invalid!("mrope_section must be a list of three whole numbers; correct it");
        return counts.first_chunk().copied().ok_or_else(wrong);
    }
    let stored = params.keys.get::<Vec<u32>>(SECTIONS_KEY)?.unwrap_or_default();
    Ok(stored.first_chunk().map_or(usual, |counts| counts.map(|count| count as usize)))
}

/// llama.cpp leaves a pair that falls in no section unrotated, and transformers does not. Such
/// sections give way to even ones, with which both compute the same on text.
fn covering(sections: [usize; 3], pairs: usize, head_dim: usize) -> [usize; 3] {
    let total = sections.into_iter().fold(0, usize::saturating_add);
    let covers =
        (1..=head_dim).contains(&total) && (0..pairs.min(total)).all(|pair| pair / 3 < sections[pair % 3]);
    if covers { sections } else { [0, 1, 2].map(|turn| (pairs + 2 - turn) / 3) }
}
