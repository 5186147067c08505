//! Every symmetry that a layer declares leaves the logits as they are, and `verify` finds it again.

use std::path::Path;

use denforge_formats::Tensor;
use denforge_runtime::Model;
use denforge_runtime::transform::{Rotation, Transform, channel_count};
use fastrand::Rng;

use crate::fixture::{QUICK, Scratch};
use crate::heads::WITH_HEADS;
use crate::models::{ARCHITECTURES, tokens};
use crate::verdicts::foreign;

fn rotation(random: &mut Rng, size: usize) -> Rotation {
    Rotation::fit(&Vec::from_iter((0..size * size).map(|_| random.f32() - 0.5))).unwrap().rotation
}

fn shuffled(random: &mut Rng, count: usize) -> Vec<usize> {
    let mut order = Vec::from_iter(0..count);
    random.shuffle(&mut order);
    order
}

/// A rotation, or an order with signs where a tied head or a draft head allows no more.
fn of_stream(random: &mut Rng, model: &Model) -> Transform {
    let Some(stream) = &model.arch.symmetries().stream else { return Transform::default() };
    let width = model.arch.dimensions().stream_width;
    let mut order = vec![0.0; width * width];
    for (row, column) in shuffled(random, width).into_iter().enumerate() {
        order[row * width + column] = if random.bool() { 1.0 } else { -1.0 };
    }
    let choices = [rotation(random, width), Rotation::fit(&order).unwrap().rotation];
    choices
        .iter()
        .find_map(|choice| Transform::of_stream(model, model, stream, choice).unwrap().ok())
        .unwrap()
}

fn of_everything(model: &Model) -> Transform {
    let mut random = Rng::with_seed(11);
    let mut transform = of_stream(&mut random, model);
    let symmetries = model.arch.symmetries();
    let parts = |name: &str| model.spec(name).unwrap().parts();
    for order in &symmetries.orders {
        let mut origins = || {
            let groups = shuffled(&mut random, order.units / order.group).into_iter();
            let units = |group: usize| {
                shuffled(&mut random, order.group).into_iter().map(move |unit| group * order.group + unit)
            };
            groups.flat_map(units).collect()
        };
        transform.reorder(
            model,
            order,
            &Vec::from_iter((0..parts(&order.members[0].tensor)).map(|_| origins())),
        );
    }
    for heads in &symmetries.value_heads {
        let count = channel_count(model, heads) / heads.run;
        transform.rotate_heads(
            model,
            heads,
            &Vec::from_iter((0..count).map(|_| rotation(&mut random, heads.run))),
        );
    }
    for channels in &symmetries.channels {
        let mut scales =
            || (0..channel_count(model, channels)).map(|_| (random.f32() - 0.5).exp2()).collect();
        transform.scale(model, channels, (0..parts(&channels.producer)).map(|_| scales()).collect());
    }
    transform
}

fn transformed(path: &Path) -> Model {
    let model = Model::open(path).unwrap();
    of_everything(&model).applied_to(model)
}

#[track_caller]
fn check(scratch: &Scratch, what: &str, has_draft_head: bool) {
    scratch.run("convert tiny -o a.den --type f32", 0);
    let model = transformed(&scratch.path("a.den"));
    let mut changed = 0;
    let file = foreign(scratch, "a.den", |file| {
        for spec in model.specs.iter().filter(|spec| model.is_copied(spec)) {
            let values: Vec<f32> =
                (0..spec.parts()).flat_map(|part| model.part(spec, part).unwrap().to_f32()).collect();
            let tensor = &mut file.tensors[&spec.name];
            changed += usize::from(values != tensor.to_f32());
            *tensor = Tensor::from_f32(tensor.shape().to_vec(), &values).unwrap();
        }
    });
    assert!(changed >= 6, "{what}: {changed}");

    scratch.write("ids", tokens(1, 16).into_iter().flat_map(u32::to_le_bytes).collect::<Vec<_>>());
    for flags in ["", " --draft-head"].into_iter().take(1 + usize::from(has_draft_head)) {
        let [expected, found] = ["a.den", &file].map(|file| {
            scratch.run(&format!("logits {file} --tokens ids -o out.f32 --force{flags}"), 0);
            scratch.floats("out.f32")
        });
        let error = expected
            .iter()
            .zip(found)
            .map(|(expected, found)| (expected - found).abs())
            .max_by(f32::total_cmp);
        assert!(error.unwrap() < 2e-3, "{what}{flags}: {error:?}");
    }
    scratch.run(&format!("verify {file} --reference tiny {QUICK}"), 0).says(&["folded in"]);
}

#[test]
fn every_declared_symmetry_keeps_the_logits_and_is_recovered() {
    ARCHITECTURES.iter().for_each(|architecture| check(&Scratch::of(architecture), architecture, false));
}

#[test]
fn a_draft_head_keeps_its_logits_too() {
    WITH_HEADS.iter().for_each(|architecture| check(&Scratch::with_head(architecture), architecture, true));
}

#[test]
fn own_scales_are_recorded_and_need_no_recovery() {
    let scratch = Scratch::new();
    let flags = format!("--activations fp4 --calib-tokens 512 {QUICK}");
    for output in ["a.gguf", "a.den", "out --format compressed-tensors"] {
        let planned = scratch.json(&format!("quantize tiny -o {output} {flags} --dry-run"), 0);
        let run = scratch.run(&format!("quantize tiny -o {output} {flags} --json"), 0);
        assert!(!run.stderr.contains("looking for a transform"), "{}", run.stderr);
        let written: serde_json::Value = serde_json::from_str(&run.stdout).unwrap();
        assert_eq!(planned["bytes"], written["bytes"]);
    }
    scratch.run("convert a.gguf -o b.den", 0);
    assert!(
        scratch.json(&format!("verify b.den --reference a.gguf {QUICK}"), 0)["warnings"]
            == serde_json::json!([])
    );

    // A record that is lost or wrong costs only time.
    let lost = foreign(&scratch, "a.gguf", |_| ());
    scratch.run(&format!("verify {lost} --reference tiny {QUICK}"), 0).says(&["channel scales"]);
    for record in [
        "[]",
        r#"{"blk.0.attn_norm.weight":"é"}"#,
        &format!(r#"{{"blk.0.attn_norm.weight":"{}"}}"#, "~".repeat(128)),
    ] {
        scratch.write("out/denforge_transform.json", record);
        scratch.run(&format!("verify out --reference tiny {QUICK}"), 0).says(&["channel scales"]);
    }
}

#[test]
fn parts_record_the_scales_of_the_whole() {
    let scratch = Scratch::new();
    let flags = "--activations fp4 --calib-tokens 512 --no-verify";
    scratch.run(&format!("quantize tiny -o whole.gguf {flags}"), 0);
    for part in 1..=2 {
        scratch.run(&format!("quantize tiny -o {part}.gguf --part {part}/2 {flags}"), 0);
    }
    scratch.run("merge 1.gguf 2.gguf -o merged.gguf --no-verify", 0);
    let [whole, merged] =
        ["whole", "merged"].map(|file| scratch.json(&format!("inspect {file}.gguf"), 0)["metadata"].take());
    assert_eq!(whole["denforge.transform.tensors"].as_array().unwrap().len(), 8);
    assert_eq!(whole["denforge.transform.steps"], merged["denforge.transform.steps"]);
}
