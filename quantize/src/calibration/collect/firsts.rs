//! The first token of each sequence, where attention rests. A model that fails to turn it into such a *sink* loses
//! the whole sequence, so it counts for more than other tokens.

use denforge_formats::Result;
use denforge_kernels::{Backend, Pick};

use crate::tuning::Tuning;

/// The inputs of some tokens, and the errors that come with them.
pub struct Rows<B: Backend> {
    pub input: B::Buf,
    pub errors: Option<B::Buf>,
}

impl<B: Backend> Rows<B> {
    /// For each token, its largest input and its largest error. The input stands in where there are no errors.
    fn peaks(&self, backend: &B) -> Result<B::Buf> {
        let of_errors = backend.row_peaks(self.errors.as_ref().unwrap_or(&self.input))?;
        backend.join_columns(&[&backend.row_peaks(&self.input)?, &of_errors])
    }
}

/// First tokens wait here until the others have shown what sizes are usual.
pub struct Firsts<B: Backend> {
    parts: Vec<Rows<B>>,
    usual_peaks: Option<B::Buf>,
}

pub struct Sorted<B: Backend> {
    /// They may join the sums, and already have their weight.
    pub usual: Option<Rows<B>>,
    /// Inputs that would drown all others, and the damping with them. On the host, row by row.
    pub huge: Vec<f32>,
}

/// What is huge about one first token.
struct Hugeness {
    input: bool,
    error: bool,
}

impl<B: Backend> Firsts<B> {
    pub fn new() -> Self {
        Self { parts: Vec::new(), usual_peaks: None }
    }

    pub fn add(&mut self, rows: Rows<B>) {
        self.parts.push(rows);
    }

    /// Takes tokens that are not first.
    pub fn note_usual(&mut self, backend: &B, rows: &Rows<B>) -> Result<()> {
        if self.usual_peaks.is_none() {
            self.usual_peaks = Some(rows.peaks(backend)?);
        }
        Ok(())
    }

    /// For each first token. It takes one download.
    fn hugeness(&self, backend: &B, usual_peaks: &B::Buf) -> Result<Vec<Hugeness>> {
        let peaks = self.parts.iter().map(|rows| rows.peaks(backend)).collect::<Result<Vec<_>>>()?;
        let parts = Vec::from_iter([usual_peaks].into_iter().chain(&peaks));
        let peaks = backend.pick_rows(&parts, &all_rows(backend, &parts))?;
        let peaks = backend.download(&peaks)?;
        let (usual, firsts) = peaks.as_chunks::<2>().0.split_at(backend.shape(usual_peaks).0);
        let [usual_input, usual_error] = [0, 1].map(|column| {
            let mut peaks = Vec::from_iter(usual.iter().map(|peaks| peaks[column]));
            peaks.sort_by(f32::total_cmp);
            peaks[peaks.len() / 2]
        });
        let judge = |&[input, error]: &[f32; 2]| Hugeness {
            input: input > Tuning::HUGE_FIRST_INPUT * usual_input,
            error: error > Tuning::MAX_TOKEN_ERROR * usual_error,
        };
        Ok(firsts.iter().map(judge).collect())
    }

    pub fn sort(self, backend: &B) -> Result<Sorted<B>> {
        let mut sorted = Sorted { usual: None, huge: Vec::new() };
        let Some(usual_peaks) = self.usual_peaks.as_ref().filter(|_| !self.parts.is_empty()) else {
            return Ok(sorted);
        };
        let inputs = Vec::from_iter(self.parts.iter().map(|rows| &rows.input));
        let errors: Option<Vec<_>> = self.parts.iter().map(|rows| rows.errors.as_ref()).collect();
        let weight = Tuning::FIRST_WEIGHT.sqrt();
        let (mut huge, mut usual_inputs, mut usual_errors) = (Vec::new(), Vec::new(), Vec::new());
        for (pick, is_huge) in
            all_rows(backend, &inputs).into_iter().zip(self.hugeness(backend, usual_peaks)?)
        {
            if is_huge.input {
                huge.push(pick);
                continue;
            }
            usual_inputs.push(Pick { weight, ..pick });
            // Once a token is a sink, its error is past correcting, and matters little.
            usual_errors.push(Pick { weight: if is_huge.error { 0.0 } else { weight }, ..pick });
        }
        if !usual_inputs.is_empty() {
            let errors = errors.map(|errors| backend.pick_rows(&errors, &usual_errors)).transpose()?;
            sorted.usual = Some(Rows { input: backend.pick_rows(&inputs, &usual_inputs)?, errors });
        }
        if !huge.is_empty() {
            sorted.huge = backend.download(&backend.pick_rows(&inputs, &huge)?)?.into_owned();
        }
        Ok(sorted)
    }
}

fn all_rows<B: Backend>(backend: &B, parts: &[&B::Buf]) -> Vec<Pick> {
    let rows_of =
        |part: usize| (0..backend.shape(parts[part]).0).map(move |row| Pick { part, row, weight: 1.0 });
    (0..parts.len()).flat_map(rows_of).collect()
}

#[cfg(test)]
mod tests {
    use denforge_kernels::{Activations, Cpu, Isa};

    use super::*;

    #[test]
    fn first_tokens_count_more_unless_they_have_become_sinks() {
        let cpu = Cpu::new(Isa::best(), Activations::F32);
        let rows = |input: &[f32], errors: &[f32]| Rows::<Cpu> {
            input: cpu.upload(input, 2).unwrap(),
            errors: Some(cpu.upload(errors, 1).unwrap()),
        };
        let mut firsts = Firsts::new();
        firsts.add(rows(&[1.0, -3.0, 2.0, -900.0], &[0.25, 0.25]));
        // One token's outlier does not change what is usual.
        firsts.note_usual(&cpu, &rows(&[1.0, 0.0, 0.0, -2.0, 500.0, 1.0], &[0.25, 0.5, 80.0])).unwrap();
        firsts.add(rows(&[4.0, 5.0], &[-60.0]));

        let Sorted { usual, huge } = firsts.sort(&cpu).unwrap();
        let Rows { input, errors } = usual.unwrap();
        assert_eq!(huge, [2.0, -900.0]);
        assert_eq!(*cpu.download(&input).unwrap(), [2.0, -6.0, 8.0, 10.0]);
        assert_eq!(*cpu.download(&errors.unwrap()).unwrap(), [0.5, 0.0]);
    }
}
