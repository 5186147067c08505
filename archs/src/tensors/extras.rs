//! The tensors that a checkpoint or a file may have although no layer declares them.

/// Patterns are names, in which one `*` may stand for anything.
#[derive(Default)]
pub struct Extras {
    /// Of a checkpoint, each with the reason. The first that matches counts.
    left_out: Vec<(String, &'static str)>,
    /// Of a file.
    pub tolerated: Vec<String>,
    /// A file's blocks from this one on may hold anything, such as further draft blocks.
    pub first_free_block: Option<usize>,
}

impl Extras {
    pub fn leave_out(&mut self, pattern: &str, reason: &'static str) {
        self.left_out.push((pattern.to_owned(), reason));
    }

    pub fn drop_rule(&self, source_name: &str) -> Option<&'static str> {
        self.left_out.iter().find(|(pattern, _)| matches(pattern, source_name)).map(|&(_, reason)| reason)
    }

    pub fn tolerates(&self, name: &str) -> bool {
        let is_free =
            super::block_of(name).zip(self.first_free_block).is_some_and(|(block, first)| block >= first);
        // Scales of activations and of the cache, which llama.cpp loads and exact arithmetic has no use for.
        let is_scale = [".input_scale", ".k_scale", ".v_scale"].iter().any(|end| name.ends_with(end));
        is_free || is_scale || self.tolerated.iter().any(|pattern| matches(pattern, name))
    }
}

fn matches(pattern: &str, name: &str) -> bool {
    match pattern.split_once('*') {
        Some((start, end)) => name.starts_with(start) && name.ends_with(end),
        None => name == pattern,
    }
}
