//! Experts that do not all fit on the card. Each product takes one of three ways:
//!
//! - *Resident* matrices stay on the card. One that is used far more than another takes that one's place,
//!   and travels while the card goes on computing.
//! - Others with enough tokens are *staged* in waves, of which the next uploads while this one computes.
//! - The rest are computed on the *host*, which reads a matrix no slower than it could send it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Mutex;

use denforge_formats::{Encoding, Fp4Scale, Result, Tensor, TensorInfo, ensure};

use super::event::Event;
use super::overflow::{Overflow, Residents};
use super::weights::{Weights, check_matrices, pitch};
use super::{Buffer, Cuda, all, lock};
use crate::{Activations, Backend, Cpu, Isa, Offload, Routes};

/// From this many tokens on, the host's arithmetic takes longer than an upload.
const STAGED_TOKENS: usize = 6;
const MAX_WAVE_BYTES: usize = 64 << 20;

/// Room for one wave of matrices.
pub struct Wave {
    weights: Weights,
    /// The last product with it has ended.
    spent: Event,
}

/// Two waves for each type and shape of matrix, which all layers share.
pub type Waves = HashMap<(Encoding, usize, usize), [Wave; 2]>;

fn wave_matrices(experts: usize, matrix_bytes: usize) -> usize {
    (experts / 8).min(MAX_WAVE_BYTES / matrix_bytes).max(1)
}

impl Offload {
    /// Keeps the largest share of experts that fits in `budget`, beside the other `tensors` and `working` bytes.
    /// Each tensor comes with its block, if it is a stack of experts.
    pub fn within(
        self,
        budget: u64,
        tensors: &[(TensorInfo, Option<usize>)],
        working: usize,
    ) -> Result<Self> {
        let mut fixed = working;
        let mut movable = 0;
        let mut waves = HashMap::new();
        for (info, block) in tensors {
            let bytes = info.elements() / info.columns() * pitch(info.encoding, info.columns());
            match block {
                // An allocation is rounded up, and has its scales.
                None => fixed += bytes + 1024,
                Some(block) => {
                    let experts = info.shape[0];
                    let matrix = bytes / experts;
                    let wave = wave_matrices(experts, matrix) * matrix;
                    waves.insert((info.encoding, &info.shape[1..]), 2 * wave);
                    fixed += 4 * experts + 1024;
                    movable += if *block < self.host_blocks { 0 } else { bytes };
                }
            }
        }
        let least = fixed + waves.values().sum::<usize>();
        let all_fit = self.host_blocks == 0 && (fixed + movable) as u64 <= budget;
        ensure!(
            all_fit || least as u64 <= budget,
            "needs about {least} bytes on the card with no expert there, and --vram and its free memory give \
             {budget}; raise those, or choose a shorter context or a smaller --kv"
        );
        let share = if all_fit { 1.0 } else { (budget - least as u64) as f64 / movable.max(1) as f64 };
        Ok(Self { share: share.min(1.0), budget: Some(budget), ..self })
    }
}

/// Some of a product's slots, each with the number of its matrix in its tier.
#[derive(Default)]
struct Share {
    slots: Vec<usize>,
    matrices: Vec<f32>,
}

impl Share {
    fn add(&mut self, slots: &[usize], matrix: usize) {
        self.slots.extend(slots);
        self.matrices.resize(self.slots.len(), matrix as f32);
    }
}

/// One product's inputs, and the slots that chose each expert.
struct Routed<'a> {
    x: &'a Buffer,
    /// Downloaded once the host needs it.
    on_host: Option<Vec<f32>>,
    slots: usize,
    tokens: usize,
    slots_of: Vec<Vec<usize>>,
}

impl Routed<'_> {
    fn input_rows(&self, share: &Share) -> Vec<usize> {
        share.slots.iter().map(|slot| slot / (self.slots / self.x.rows)).collect()
    }
}

impl Cuda {
    pub(super) fn upload_experts(&self, matrices: Vec<Tensor>, block: usize) -> Result<Weights> {
        let resident = self.placement.offload.resident(block, matrices.len());
        if resident == matrices.len() {
            return self.upload_weights(&matrices);
        }
        check_matrices(&matrices)?;
        let mut weights = self.room_for(&matrices[0], resident)?;
        self.fill_and_wait(&weights, &matrices[..resident])?;
        let residents =
            Mutex::new(Residents { experts: (0..resident).collect(), heat: vec![0.0; matrices.len()] });
        weights.overflow =
            Some(Box::new(Overflow { matrices, residents, promoted: Event::new(&self.device.card)? }));
        Ok(weights)
    }

    pub(super) fn multiply_experts<const N: usize>(
        &self,
        x: &Buffer,
        chosen: &Buffer,
        stacks: [&Weights; N],
    ) -> Result<[Buffer; N]> {
        let mut routed = None;
        all(stacks.map(|stack| {
            let fp4 = self.fp4(stack, true, chosen.rows);
            let Some(overflow) = &stack.overflow else {
                lock(&self.device.hits).resident += chosen.len() as u64;
                return self.multiply(x, stack, Some(chosen), fp4);
            };
            let routed = match &mut routed {
                Some(routed) => routed,
                None => routed.insert(self.read_routes(x, chosen, overflow.matrices.len())?),
            };
            self.multiply_in_tiers(routed, stack, overflow, fp4)
        }))
    }

    fn read_routes<'a>(&self, x: &'a Buffer, chosen: &Buffer, experts: usize) -> Result<Routed<'a>> {
        // The launches now depend on the routes.
        self.replayable_before(0);
        let mut slots_of = vec![Vec::new(); experts];
        for (slot, expert) in self.receive::<f32>(chosen)?.into_iter().enumerate() {
            slots_of[(expert as usize).min(experts - 1)].push(slot);
        }
        Ok(Routed { x, on_host: None, slots: chosen.len(), tokens: chosen.rows, slots_of })
    }

    fn multiply_in_tiers(
        &self,
        routed: &mut Routed,
        stack: &Weights,
        overflow: &Overflow,
        fp4: Option<Fp4Scale>,
    ) -> Result<Buffer> {
        let stream = &self.device.stream;
        let residents = &mut *lock(&overflow.residents);
        let mut resident = Share::default();
        let mut staged = Vec::new();
        let mut host = Share::default();
        for (expert, slots) in routed.slots_of.iter().enumerate().filter(|(_, slots)| !slots.is_empty()) {
            match residents.experts.iter().position(|&other| other == expert) {
                Some(place) => resident.add(slots, place),
                None if slots.len() >= STAGED_TOKENS => staged.push(expert),
                None => host.add(slots, expert),
            }
        }
        // Before the card gets more work, which a download would wait for.
        if !host.slots.is_empty() && routed.on_host.is_none() {
            routed.on_host = Some(self.receive(routed.x)?);
        }

        // Each tier's rows follow the last one's, and `places` has each slot's.
        let sorted = self.buffer(routed.slots, stack.view.rows)?;
        let mut places = vec![0; routed.slots];
        let mut filled = 0;
        let mut keep = |share: &Share, rows: Buffer| {
            let first = filled;
            filled += share.slots.len();
            share.slots.iter().zip(first..).for_each(|(&slot, place)| places[slot] = place);
            self.paste(&rows, &sorted, first * rows.columns)
        };
        let on_card = |share: &Share, weights: &Weights| {
            let x = self.gather(routed.x, &routed.input_rows(share))?;
            self.multiply(&x, weights, Some(&self.send(&share.matrices, 1)?), fp4)
        };
        if !resident.slots.is_empty() {
            overflow.promoted.precede(stream)?;
            keep(&resident, on_card(&resident, stack)?)?;
        }
        self.stage(&staged, overflow, |experts, weights| {
            let mut share = Share::default();
            for (place, &expert) in experts.iter().enumerate() {
                share.add(&routed.slots_of[expert], place);
            }
            keep(&share, on_card(&share, weights)?)
        })?;
        if !host.slots.is_empty() {
            keep(&host, self.on_host(routed, &host, overflow, fp4)?)?;
        }

        let promotions = residents.promote(&routed.slots_of, routed.tokens);
        if !promotions.is_empty() {
            let uploader = &mut *lock(&self.device.uploader);
            // Queued products may still read the places that change.
            overflow.promoted.record(stream)?;
            overflow.promoted.precede(&uploader.stream)?;
            for &(place, expert) in &promotions {
                stack.fill(uploader, place, &[&overflow.matrices[expert]])?;
            }
            overflow.promoted.record(&uploader.stream)?;
        }
        let hits = &mut *lock(&self.device.hits);
        hits.resident += resident.slots.len() as u64;
        hits.staged += (routed.slots - resident.slots.len() - host.slots.len()) as u64;
        hits.host += host.slots.len() as u64;
        hits.promoted += promotions.len() as u64;
        self.gather(&sorted, &places)
    }

    /// Has `multiply` queue the work on each wave of these experts.
    fn stage(
        &self,
        experts: &[usize],
        overflow: &Overflow,
        mut multiply: impl FnMut(&[usize], &Weights) -> Result<()>,
    ) -> Result<()> {
        if experts.is_empty() {
            return Ok(());
        }
        let like = &overflow.matrices[0];
        let stream = &self.device.stream;
        let all_waves = &mut *lock(&self.device.waves);
        let waves = match all_waves.entry((like.encoding(), like.rows(), like.columns())) {
            Entry::Occupied(waves) => waves.into_mut(),
            Entry::Vacant(vacant) => {
                let bytes = like.rows() * pitch(like.encoding(), like.columns());
                let count = wave_matrices(overflow.matrices.len(), bytes);
                let wave = || -> Result<_> {
                    Ok(Wave { weights: self.room_for(like, count)?, spent: Event::new(&self.device.card)? })
                };
                vacant.insert([wave()?, wave()?])
            }
        };
        let uploader = &mut *lock(&self.device.uploader);
        for experts in experts.chunks(waves[0].weights.view.matrices) {
            waves.swap(0, 1);
            let Wave { weights, spent } = &waves[0];
            spent.precede(&uploader.stream)?;
            let matrices: Vec<_> = experts.iter().map(|&expert| &overflow.matrices[expert]).collect();
            weights.fill(uploader, 0, &matrices)?;
            // A wait is for the event as it stands, so the same one can mark the upload's end.
            spent.record(&uploader.stream)?;
            spent.precede(stream)?;
            multiply(experts, weights)?;
            spent.record(stream)?;
        }
        Ok(())
    }

    fn on_host(
        &self,
        routed: &Routed,
        share: &Share,
        overflow: &Overflow,
        fp4: Option<Fp4Scale>,
    ) -> Result<Buffer> {
        // The CPU's own fast activations stand in for the card's.
        let activations =
            if self.activations().allows_half() { Activations::Int8 } else { self.activations() };
        let cpu = Cpu::new(Isa::best(), activations);
        let all = cpu.upload(routed.on_host.as_deref().unwrap_or_default(), routed.x.columns)?;
        let routes = Routes { experts: cpu.upload(&share.matrices, 1)?, weights: cpu.zeros(0, 1)? };
        let x = cpu.select_rows(&all, &routed.input_rows(share))?;
        let [rows] = cpu.multiply_routed(&x, &routes, [&overflow.matrices], fp4);
        self.send(&rows, rows.columns())
    }
}
