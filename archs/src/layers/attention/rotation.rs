//! How one layer rotates its queries and its keys.

use denforge_formats::Result;
use denforge_kernels::{Backend, Pick, Rope};

use crate::layers::Builder;
use crate::params::{LongRope, RopeConfig};
use crate::pass::{Pass, State};

#[derive(Clone)]
pub struct Rotation {
    pub rope: Rope,
    /// For sequences that are planned to be longer than this.
    pub long: Option<(usize, Rope)>,
}

impl Rotation {
    pub fn of_keys<B: Backend>(build: &Builder<B>, config: &RopeConfig) -> Result<Self> {
        let long = |long: &LongRope| {
            Ok((long.original_context, build.rope_divided_by(config, LongRope::LONG_TENSOR)?))
        };
        let long: Option<Result<_>> = config.long.as_ref().map(long);
        Ok(Self { rope: build.rope(config)?, long: long.transpose()? })
    }

    pub fn of_queries<B: Backend>(build: &Builder<B>, config: &RopeConfig) -> Result<Self> {
        let mut rotation = Self::of_keys(build, config)?;
        rotation.rope.growth = config.growth;
        Ok(rotation)
    }

    pub fn apply<B: Backend>(
        &self,
        pass: &Pass<B>,
        mut heads: B::Buf,
        states: &[&mut State<B>],
    ) -> Result<B::Buf> {
        let Pass { backend, batch, .. } = *pass;
        let is_long =
            |state: &&mut State<B>| self.long.as_ref().is_some_and(|(limit, _)| state.planned > *limit);
        let Some((_, long)) = self.long.as_ref().filter(|_| states.iter().any(is_long)) else {
            return backend.rope(&mut heads, &self.rope, batch).map(|()| heads);
        };
        if states.iter().all(is_long) {
            return backend.rope(&mut heads, long, batch).map(|()| heads);
        }
        let mut as_short = backend.copy(&heads)?;
        backend.rope(&mut as_short, &self.rope, batch)?;
        backend.rope(&mut heads, long, batch)?;
        let mut picks = Vec::new();
        for (run, state) in batch.runs().zip(states) {
            picks.extend(run.rows.map(|row| Pick { part: usize::from(is_long(state)), row, weight: 1.0 }));
        }
        backend.pick_rows(&[&as_short, &heads], &picks)
    }
}
