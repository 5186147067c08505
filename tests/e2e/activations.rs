//! FP4 activations on the CPU, and the marks that tell llama.cpp which tensors were gated without them.

use serde_json::Value;

use crate::fixture::{QUICK, Scratch};

#[test]
fn the_gate_measures_the_mode_and_the_file_marks_what_had_wider_activations() {
    let scratch = Scratch::of("cohere2moe");
    let quantize = |flags: &str| {
        let report =
            scratch.json(&format!("quantize tiny -o a.gguf --force --method fast {QUICK} {flags}"), 0);
        let inspected = scratch.json("inspect a.gguf", 0);
        let list = |key: &str| inspected["metadata"][key].as_array().cloned().unwrap_or_default();
        let marked = list("general.tensor_extra.name");
        assert_eq!(list("general.tensor_extra.prec_a4"), vec![Value::Bool(false); marked.len()]);
        let tensors =
            inspected["tensors"].as_array().unwrap().iter().filter(|tensor| tensor["type"] == "NVFP4");
        let unmarked = tensors.map(|tensor| &tensor["name"]).filter(|name| !marked.contains(name));
        (report, unmarked.map(|name| name.as_str().unwrap().to_owned()).collect::<Vec<_>>(), marked.len())
    };
    let mut klds = Vec::new();
    for (activations, in_fp4) in [("f32", 0), ("fp4-experts", 6), ("fp4", 27)] {
        let (report, unmarked, marked) = quantize(&format!("--activations {activations}"));
        assert!(report["activations"] == activations && unmarked.len() == in_fp4 && marked == 27 - in_fp4);
        assert!(activations != "fp4-experts" || unmarked.iter().all(|name| name.contains("_exps")));
        klds.push(report["kld"]["mean"].as_f64().unwrap());
    }
    assert!(klds[0] != klds[1] && klds[0] < klds[2], "{klds:?}");
    assert_eq!(quantize("--activations fp4 --no-verify").2, 27);
}
