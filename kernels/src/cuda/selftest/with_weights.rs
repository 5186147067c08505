//! Jobs for the operations on weights.

use denforge_formats::Result;

use super::inputs::Inputs;
use super::operations::{Job, Matrices, Operation};
use crate::{Backend, Batch, Routes};

pub fn prepare<'a, B: Backend>(
    operation: Operation,
    mut inputs: Inputs<'a, B>,
    copies: usize,
) -> Result<Job<'a, B>> {
    let backend = inputs.backend;
    Ok(match operation {
        Operation::Product { encoding, activations, mark, matrices, tokens, size: [rows, columns] } => {
            let backend = backend.with_activations(activations);
            let mut turns = (0..copies).cycle();
            let mut stacks = |count: usize| {
                let matrix = |_| Ok(inputs.matrix(encoding, rows, columns)?.with_mark(mark));
                let tensors = (0..count).map(matrix).collect::<Result<Vec<_>>>()?;
                (0..copies).map(|_| backend.stack(tensors.clone())).collect::<Result<Vec<_>>>()
            };
            match matrices {
                Matrices::One => {
                    let tensor = inputs.matrix(encoding, rows, columns)?.with_mark(mark);
                    let x = inputs.values(tokens, columns)?;
                    let weights =
                        (0..copies).map(|_| backend.matrix(tensor.clone())).collect::<Result<Vec<_>>>()?;
                    Box::new(move |results| {
                        results.keep(&backend.matmul(&x, [&weights[turns.next().unwrap_or(0)]])?[0])
                    })
                }
                Matrices::Groups(count) => {
                    let stacks = stacks(count)?;
                    let x = inputs.values(tokens, count * columns)?;
                    Box::new(move |results| {
                        results.keep(&backend.grouped_matmul(&x, &stacks[turns.next().unwrap_or(0)])?)
                    })
                }
                Matrices::Experts(count, top_k) => {
                    let stacks = stacks(count)?;
                    // One token's experts differ. With more, some get many tokens and the last none.
                    let choose = |slot| if tokens == 1 { slot } else { inputs.below(count).min(inputs.below(count - 1)) } as f32;
                    let experts =
                        backend.upload(&(0..tokens * top_k).map(choose).collect::<Vec<_>>(), top_k)?;
                    let routes = Routes { experts, weights: backend.zeros(tokens, top_k)? };
                    let both = [inputs.values(tokens, columns)?, inputs.values(tokens * top_k, columns)?];
                    Box::new(move |results| {
                        both.iter().try_for_each(|x| {
                            let stack = &stacks[turns.next().unwrap_or(0)];
                            results.keep(&backend.expert_matmul(x, &routes, [stack])?[0])
                        })
                    })
                }
            }
        }
        Operation::Embed { encoding, tokens, size: [rows, columns] } => {
            let table = backend.matrix(inputs.matrix(encoding, rows, columns)?)?;
            let mut batch = Batch::default();
            batch.push(&(0..tokens).map(|_| inputs.below(rows) as u32).collect::<Vec<_>>(), 0);
            Box::new(move |results| results.keep(&backend.embed(&table, &batch, 2)?))
        }
        Operation::Hessian { size: [tokens, width], upper_only, activations } => {
            // The CPU is the judge, and would round to bytes.
            let summing = backend.with_activations(if B::HAS_OWN_MEMORY {
                activations
            } else {
                crate::Activations::F32
            });
            let x = inputs.values(tokens, width)?;
            let mut sum = inputs.values(width, width)?;
            let mut gram = inputs.values(width, width)?;
            let errors = inputs.values(tokens, width)?;
            Box::new(move |results| {
                summing.add_sums(
                    &x,
                    Some(&mut gram),
                    Some(crate::CrossSum { errors: &errors, sum: &mut sum }),
                )?;
                results.keep(if upper_only { &gram } else { &sum })?;
                for values in results.values.iter_mut().flatten().filter(|_| upper_only) {
                    values.chunks_mut(width).enumerate().for_each(|(row, values)| values[..row].fill(0.0));
                }
                Ok(())
            })
        }
        _ => unreachable!("{operation:?} has no weights"),
    })
}
