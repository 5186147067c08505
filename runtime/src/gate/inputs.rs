//! What a matrix is given when the file runs, beside what it is given when the source does.

use denforge_archs::{Batch, Pass, ProbeKind, Probes, Stage, TensorSpec};
use denforge_formats::{Result, invalid};
use denforge_kernels::Backend;

/// One model's side of a tap, on the host.
pub struct Seen {
    /// A row for each token, or for each slot, or a slice of that for each matrix.
    input: Vec<f32>,
    /// The residual stream that the layer adds to, over the factor by which it adds.
    stream: Option<Vec<f32>>,
    /// Each slot's expert, and then its weight.
    routes: Option<[Vec<f32>; 2]>,
}

impl Seen {
    fn new<B: Backend>(
        backend: &B,
        stage: &dyn Stage<B>,
        x: &B::Buf,
        batch: &Batch,
        spec: &TensorSpec,
    ) -> Result<Self> {
        let name = &spec.name;
        let mut pass = Pass::new(backend, batch).tapping(name, true);
        pass.run_fresh(stage, backend.copy(x)?)?;
        let mut tapped = pass.tapped.ok_or_else(|| invalid!("the forward pass never uses {name}"))?;
        tapped.apply_gates(backend)?;
        let download = |rows| backend.download(rows).map(|values| values.into_owned());
        let mut seen = Self { input: download(&tapped.input)?, stream: None, routes: None };
        if let Some(joins) = &tapped.joins {
            seen.stream = Some(download(&joins.stream)?.iter().map(|value| value / joins.scale).collect());
        }
        if let Some(routes) = &tapped.routes {
            seen.routes = Some([download(&routes.experts)?, download(&routes.weights)?]);
        }
        Ok(seen)
    }
}

/// For one matrix, a row for each token that reached it.
#[derive(Clone, Default)]
pub struct Inputs {
    pub tokens: usize,
    /// The file's.
    pub found: Vec<f32>,
    /// The sum of squares of each of its columns.
    pub energies: Vec<f32>,
    /// The file's minus the source's.
    pub errors: Vec<f32>,
    /// Its share of the same for the stream that it adds to. Empty if there is none.
    pub stream_errors: Vec<f32>,
}

/// For one tensor.
pub struct Tapped {
    pub matrices: Vec<Inputs>,
    /// For each head of queries or keys, the directions in which attention feels its outputs.
    pub directions: Vec<Vec<f32>>,
    /// For each channel of the stream that it adds to, the sum of its squares in the source.
    pub channel_energies: Vec<f32>,
}

/// One token's visit to one matrix.
struct Visit {
    matrix: usize,
    token: usize,
    /// Of the input, in the file and in the source. The source may have sent the token elsewhere.
    row: usize,
    source_row: Option<usize>,
    /// The share of the output that the token keeps, and of the stream's error that this matrix answers for.
    weight: f32,
    blame: f32,
}

fn visits(expected: &Seen, found: &Seen, spec: &TensorSpec, tokens: usize) -> Vec<Visit> {
    let rows = found.input.len() / spec.shape[spec.shape.len() - 1];
    let Some(([source_experts, _], [experts, weights])) = expected.routes.as_ref().zip(found.routes.as_ref())
    else {
        let visit = |row| Visit {
            matrix: row % spec.matrices(),
            token: row * tokens / rows,
            row,
            source_row: Some(row),
            weight: 1.0,
            blame: 1.0,
        };
        return (0..rows).map(visit).collect();
    };
    let used = experts.len() / tokens;
    let visit = |slot: usize| {
        let token = slot / used;
        let mut slots = token * used..(token + 1) * used;
        let squares: f32 = weights[slots.clone()].iter().map(|weight| weight * weight).sum();
        let weight = weights[slot];
        let blame = weight * weight / squares.max(f32::MIN_POSITIVE);
        let mut visit = Visit {
            matrix: experts[slot] as usize,
            token,
            row: token,
            source_row: Some(token),
            weight,
            blame,
        };
        if rows == experts.len() {
            visit.row = slot;
            visit.source_row = slots.find(|&other| source_experts[other] == experts[slot]);
        }
        visit
    };
    (0..experts.len()).map(visit).collect()
}

/// One stage of the source and then of the file, each with its own input.
pub struct Tap<'a, B: Backend> {
    pub backend: &'a B,
    pub batch: &'a Batch,
    pub stages: [&'a dyn Stage<B>; 2],
    pub streams: &'a [B::Buf; 2],
}

impl<B: Backend> Tap<'_, B> {
    /// What this tensor is given on each side, and so is any other that reads the same input.
    pub fn see(&self, spec: &TensorSpec) -> Result<[Seen; 2]> {
        let see =
            |side: usize| Seen::new(self.backend, self.stages[side], &self.streams[side], self.batch, spec);
        Ok([see(0)?, see(1)?])
    }

    /// The source's, if any of these tensors has directions among them.
    pub fn probes<'s>(&self, mut specs: impl Iterator<Item = &'s TensorSpec>) -> Result<Vec<Probes<B::Buf>>> {
        if !specs.any(|spec| spec.probes == Some(ProbeKind::Directions)) {
            return Ok(Vec::new());
        }
        self.stages[0].probes(self.backend, self.batch, &self.streams[0])
    }
}

/// All that a tap has for the tensors that read one input.
pub struct Heard<'a, B: Backend> {
    pub batch: &'a Batch,
    /// The source's, and then the file's.
    pub seen: [Seen; 2],
    pub probes: &'a [Probes<B::Buf>],
}

impl<B: Backend> Heard<'_, B> {
    /// For each of the tensor's matrices that is `wanted`.
    pub fn inputs(&self, spec: &TensorSpec, wanted: impl Fn(usize) -> bool) -> Tapped {
        let [expected, found] = &self.seen;
        let width = spec.shape[spec.shape.len() - 1];
        let tokens = self.batch.tokens.len();
        let mut all = vec![Inputs::default(); spec.matrices()];
        // A first token's huge values would drown all the others.
        let counts = |visit: &Visit| self.batch.positions[visit.token] > 0 && wanted(visit.matrix);
        for visit in visits(expected, found, spec, tokens).into_iter().filter(counts) {
            let Some(inputs) = all.get_mut(visit.matrix) else { continue };
            let row = &found.input[visit.row * width..][..width];
            let source_row = visit.source_row.map_or(row, |at| &expected.input[at * width..][..width]);
            inputs.tokens += 1;
            inputs.found.extend(row.iter().map(|value| visit.weight * value));
            inputs.energies.resize(width, 0.0);
            inputs
                .energies
                .iter_mut()
                .zip(row)
                .for_each(|(sum, value)| *sum += (visit.weight * value).powi(2));
            inputs.errors.extend(
                row.iter().zip(source_row).map(|(found, expected)| visit.weight * (found - expected)),
            );
            if let Some((expected, found)) = expected.stream.as_ref().zip(found.stream.as_ref()) {
                let width = found.len() / tokens;
                let channels = visit.token * width..(visit.token + 1) * width;
                inputs.stream_errors.extend(channels.map(|at| visit.blame * (found[at] - expected[at])));
            }
        }
        let stream = expected.stream.as_deref().unwrap_or_default();
        let channels = stream.len() / tokens;
        let energy = |channel| stream.iter().skip(channel).step_by(channels).map(|value| value * value).sum();
        let own = |probes: &Probes<B::Buf>| match probes {
            Probes::Directions { weight, directions, .. } if *weight == spec.name => Some(directions.clone()),
            _ => None,
        };
        Tapped {
            matrices: all,
            directions: self.probes.iter().find_map(own).unwrap_or_default(),
            channel_energies: (0..channels).map(energy).collect(),
        }
    }
}
