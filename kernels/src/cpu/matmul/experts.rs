//! Products in which each row of the input picks its own matrix.

use bytemuck::cast_slice_mut;
use denforge_formats::Tensor;

use super::{FEW_TOKENS, Parts, ROWS_PER_BATCH_TASK, rows_per_streaming_task};
use crate::cpu::primitives::buffer::Buffer;
use crate::cpu::simd::Isa;
use crate::{Activations, InputRules};

pub struct Slots<Input, Expert> {
    pub tokens: usize,
    pub per_token: usize,
    /// Gives a slot's row.
    pub input: Input,
    /// Gives a slot's place in the stacks.
    pub expert: Expert,
}

/// A row for each slot: its input times its expert, from each stack.
pub fn multiply<'a, const N: usize>(
    isa: Isa,
    rules: InputRules,
    Slots { tokens, per_token, input, expert }: Slots<
        impl Fn(usize) -> &'a [f32] + Sync,
        impl Fn(usize) -> usize,
    >,
    stacks: [&[Tensor]; N],
) -> [Buffer; N] {
    let slots = tokens * per_token;
    // Sorts the slots by expert, so that each matrix is read once.
    let mut scratch = Buffer::new(3, slots);
    let (order, rest) = cast_slice_mut::<f32, u32>(&mut scratch).split_at_mut(slots);
    let (places, starts) = rest.split_at_mut(slots);
    for (slot, (place, chosen)) in order.iter_mut().zip(places.iter_mut()).enumerate() {
        *place = slot as u32;
        *chosen = expert(slot) as u32;
    }
    order.sort_unstable_by_key(|&slot| (places[slot as usize], slot));
    let mut count = 0;
    for (place, &slot) in order.iter().enumerate() {
        if place == 0 || expert(slot as usize) != expert(order[place - 1] as usize) {
            starts[count] = place as u32;
            count += 1;
        }
    }
    let order = &*order;
    let starts = &starts[..count];
    let experts = &*places;

    let columns = stacks[0][0].columns();
    let mut x = Buffer::new(slots, columns);
    x.for_each_row(isa, |place, row| row.copy_from_slice(input(order[place] as usize)));
    // Rough kernels round otherwise than streaming ones, so the other tokens' experts must not decide.
    let few = if rules.activations == Activations::Rough {
        tokens <= FEW_TOKENS
    } else {
        slots <= FEW_TOKENS * count
    };
    let rows = count * stacks.iter().map(|stack| stack[0].rows()).sum::<usize>();
    let rows_per_task = if few { rows_per_streaming_task(rows, columns) } else { ROWS_PER_BATCH_TASK };
    let part = |index: usize| {
        let tokens = starts[index] as usize..starts.get(index + 1).map_or(slots, |&end| end as usize);
        (tokens.clone(), stacks.map(|stack| &stack[experts[order[tokens.start] as usize] as usize]))
    };
    let sorted = Parts { count, part, few, rows_per_task }.multiply(isa, rules, &x);

    order.iter().zip(0..).for_each(|(&slot, place)| places[slot as usize] = place);
    sorted.map(|sorted| {
        let mut out = Buffer::new(slots, sorted.columns());
        out.for_each_row(isa, |slot, row| row.copy_from_slice(sorted.row(places[slot] as usize)));
        out
    })
}
