//! FP4 activations: the marks that a file has for them, the scales that are folded in, and their share.

use serde_json::{Value, json};

use crate::fixture::{QUICK, Scratch};
use crate::models::ARCHITECTURES;

/// Random models lose most of their top tokens to FP4 activations.
const CALIBRATED: &str = "--calib-tokens 1024 --max-kld 9";

/// The tensors that are marked for FP4 activations, and the number of those that are marked against them.
fn marks(scratch: &Scratch, file: &str) -> (Vec<String>, usize) {
    let inspected = scratch.json(&format!("inspect {file}"), 0);
    let list = |key: &str| inspected["metadata"][key].as_array().cloned().unwrap();
    let pairs = list("general.tensor_extra.name").into_iter().zip(list("general.tensor_extra.prec_a4"));
    let (in_fp4, wide): (Vec<_>, Vec<_>) = pairs.partition(|(_, in_fp4)| *in_fp4 == true);
    (in_fp4.iter().map(|(name, _)| name.as_str().unwrap().to_owned()).collect(), wide.len())
}

fn kld(report: &Value) -> f64 {
    report["kld"]["mean"].as_f64().unwrap()
}

#[test]
fn a_file_records_its_activations_and_verify_follows_them_unless_told() {
    let scratch = Scratch::of("cohere2moe");
    let verify = |flags: &str| scratch.json(&format!("verify a.gguf --reference tiny {QUICK}{flags}"), 0);
    let mut klds = Vec::new();
    for (activations, count) in [("f32", 0), ("fp4-experts", 6), ("fp4", 27)] {
        let line =
            format!("quantize tiny -o a.gguf --force --method fast {QUICK} --activations {activations}");
        let report = scratch.json(&line, 0);
        let (in_fp4, wide) = marks(&scratch, "a.gguf");
        assert!(report["activations"] == activations && in_fp4.len() == count && wide == 27 - count);
        assert!(activations != "fp4-experts" || in_fp4.iter().all(|name| name.contains("_exps")));
        let followed = verify("");
        assert_eq!([&followed["kld"], &followed["fp4_share"]], [&report["kld"], &report["fp4_share"]]);
        klds.push(kld(&report));
    }
    assert!(klds[0] != klds[1] && klds[0] < klds[2], "{klds:?}");
    let wide = verify(" --activations f32");
    assert!(kld(&wide) == klds[0] && wide["fp4_share"] == 0.0);
    scratch.run("convert a.gguf -o a.den", 0);
    assert_eq!(kld(&scratch.json(&format!("verify a.den --reference tiny {QUICK}"), 0)), klds[2]);
}

/// Makes some channels of every norm large, and their columns small, as training does.
fn with_outliers() -> Scratch {
    let scratch = Scratch::new();
    scratch.edit_weights(|weights| {
        for (name, (_, values)) in weights.iter_mut() {
            let reads_norm =
                ["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"].iter().any(|end| name.contains(end));
            let gain = if name.contains("layernorm") {
                16.0
            } else if reads_norm {
                1.0 / 16.0
            } else {
                1.0
            };
            values.iter_mut().step_by(16).for_each(|value| *value *= gain);
        }
    });
    scratch
}

#[test]
fn folded_scales_undo_outliers_and_the_gate_still_sees_damage() {
    let scratch = with_outliers();
    scratch.run(&format!("quantize tiny -o wide.gguf {CALIBRATED} {QUICK}"), 0);
    let unaware =
        scratch.json(&format!("verify wide.gguf --reference tiny --activations fp4 --max-kld 9 {QUICK}"), 0);
    let folded = scratch.json(&format!("quantize tiny -o a.gguf --activations fp4 {CALIBRATED} {QUICK}"), 0);
    assert!(kld(&folded) < 0.5 * kld(&unaware), "{} {}", kld(&folded), kld(&unaware));
    scratch
        .run(&format!("quantize tiny -o b.gguf --activations fp4 {CALIBRATED} --no-verify --threads 3"), 0);
    assert!(scratch.read("a.gguf") == scratch.read("b.gguf"));

    // Against another source, the scales that the norms imply no longer cancel.
    scratch.edit_weights(|weights| {
        weights
            .get_mut("model.layers.0.input_layernorm.weight")
            .unwrap()
            .1
            .iter_mut()
            .for_each(|value| *value *= 1.5)
    });
    scratch.run(&format!("verify a.gguf --reference tiny --max-kld 9 {QUICK}"), 1).says(&["blk.0.attn_"]);
}

#[test]
fn folds_cancel_in_every_architecture() {
    for architecture in ARCHITECTURES {
        let scratch = Scratch::of(architecture);
        scratch.run(&format!("quantize tiny -o a.den --activations fp4 {CALIBRATED} {QUICK}"), 0);
        scratch.run("quantize tiny -o b.den --method fast --no-verify", 0);
        let line = format!("verify a.den b.den --reference tiny --activations f32 --max-kld 9 {QUICK}");
        let files = &scratch.json(&line, 0)["files"];
        let [folded, plain] = [kld(&files[0]), kld(&files[1])];
        assert!(folded < 1.3 * plain, "{architecture}: {folded} {plain}");
    }
}

#[test]
fn a_share_goes_to_the_cheapest_layers_and_is_saved_with_the_plan() {
    let scratch = Scratch::new();
    // The first block then adds next to nothing, so its activations are nearly free.
    scratch.edit_weights(|weights| {
        for name in ["self_attn.o_proj", "mlp.down_proj"] {
            weights
                .get_mut(&format!("model.layers.0.{name}.weight"))
                .unwrap()
                .1
                .iter_mut()
                .for_each(|value| *value *= 0.01);
        }
    });
    let flags = format!("{CALIBRATED} {QUICK}");
    let line =
        format!("quantize tiny -o a.gguf --fp4-share 0.3 --save-plan plan.json --report a.html {flags}");
    let share = scratch.json(&line, 0)["fp4_share"].as_f64().unwrap();
    let (in_fp4, wide) = marks(&scratch, "a.gguf");
    assert!((0.3..=0.5).contains(&share) && wide > 0, "{share}");
    assert!(in_fp4.iter().all(|name| name.starts_with("blk.0.")), "{in_fp4:?}");
    assert!(String::from_utf8(scratch.read("a.html")).unwrap().contains("FP4 share against KLD"));
    assert_eq!(
        scratch.json(&format!("quantize tiny -o b.gguf --plan plan.json {flags}"), 0)["fp4_share"],
        share
    );
    assert!(scratch.read("a.gguf") == scratch.read("b.gguf"));

    scratch.edit_json("plan.json", |plan| plan["fp4_activations"] = json!(["blk.9.attn_q.weight"]));
    for (flags, message) in [
        ("--plan plan.json", "no matrix"),
        ("--fp4-share 1.5", "from 0 to 1"),
        ("--fp4-share 0.9 --tensor-type ffn=q8_0", "lower --fp4-share"),
        ("--fp4-share 0.5 --activations int8", "would not measure"),
        ("--activations fp4 --type nvfp4,q8_0", "one file"),
    ] {
        scratch.run(&format!("quantize tiny -o c.gguf {flags}"), 2).says(&[message]);
    }
}
