//! Sequences that share a batch, outgrow their plan or go back all compute what one alone does.

use denforge_kernels::{Activations, Cpu, Isa};
use denforge_runtime::{Model, Session};

use crate::fixture::{Scratch, VOCABULARY};
use crate::models::{ARCHITECTURES, assert_same_logits, tokens};

fn with_each_session(check: impl Fn(&Session<Cpu>, &str)) {
    let cpu = Cpu::new(Isa::best(), Activations::F32);
    for architecture in ARCHITECTURES {
        let scratch = Scratch::of(architecture);
        check(&Session::load(&cpu, &Model::open(&scratch.path("tiny")).unwrap()).unwrap(), architecture);
    }
}

fn alone(session: &Session<Cpu>, tokens: &[u32]) -> Vec<f32> {
    session.feed(&mut session.sequence(tokens.len()).unwrap(), tokens).unwrap().to_vec()
}

#[test]
fn sequences_at_different_positions_step_together() {
    with_each_session(|session, architecture| {
        let prompts = [3, 120, 530];
        let steps = 12;
        let texts = prompts.map(|length| tokens(length as u64, length + steps));
        let mut sequences = prompts.map(|_| session.sequence(8).unwrap());
        for index in 0..3 {
            session.feed(&mut sequences[index], &texts[index][..prompts[index]]).unwrap();
        }
        let step = |step| {
            session.step(&mut sequences, &[0, 1, 2].map(|index| texts[index][prompts[index] + step])).unwrap()
        };
        let last = (0..steps).map(step).collect::<Vec<_>>().pop().unwrap();
        for (found, text) in last.chunks(VOCABULARY).zip(&texts) {
            assert_same_logits(found, &alone(session, text), architecture);
        }
    });
}

#[test]
fn a_sequence_rewinds_to_a_mark_again_and_again() {
    with_each_session(|session, architecture| {
        let text = tokens(1, 140);
        let mut sequence = session.sequence(0).unwrap();
        // In the middle of a group of 4 and of one of 128.
        session.feed(&mut sequence, &text[..122]).unwrap();
        let mark = session.mark(&sequence).unwrap();
        let expected = alone(session, &text);
        for detour in [1, 7, 300] {
            session.feed(&mut sequence, &tokens(2, detour)).unwrap();
            session.rewind(&mut sequence, &mark).unwrap();
            assert_same_logits(&session.feed(&mut sequence, &text[122..]).unwrap(), &expected, architecture);
            session.rewind(&mut sequence, &mark).unwrap();
        }
        assert!(session.rewind(&mut session.sequence(0).unwrap(), &mark).is_err());
    });
}
