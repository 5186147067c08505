//! `diff`, and differential files.

use std::fs;

use serde_json::json;

use crate::fixture::{QUICK, Scratch};

/// Two weights of one tensor differ from the fixture's, in two tiles.
fn version(scratch: &Scratch, name: &str, value: f32) {
    scratch.edit_weights(|weights| {
        let values = &mut weights.get_mut("model.layers.1.mlp.up_proj.weight").unwrap().1;
        values[3] = value;
        values[5000] = value;
    });
    scratch.run(&format!("quantize tiny -o {name} --method fast --no-verify"), 0);
}

#[test]
fn a_differential_is_small_opens_like_any_file_and_flattens() {
    for (old, new) in [("a.den", "b.den"), ("a.gguf", "b.gguf"), ("a.gguf", "b.den")] {
        let scratch = Scratch::new();
        version(&scratch, old, 0.1);
        version(&scratch, new, -0.1);
        scratch.run(&format!("edit {new} --set general.name=new --remove general.type"), 0);
        let found = scratch.json(&format!("diff {old} {new} -o update.den"), 0);
        assert_eq!(
            found["metadata"][0],
            json!({ "key": "general.name", "change": "changed", "old": "\"tiny\"", "new": "\"new\"" })
        );
        assert_eq!(found["metadata"][1]["change"], "removed");
        let [tensor] = &found["tensors"].as_array().unwrap()[..] else { panic!("{found}") };
        assert!(tensor["name"] == "blk.1.ffn_up.weight" && tensor["changed_tiles"] == 2, "{tensor}");
        assert!(
            found["bytes"] == scratch.read("update.den").len() && scratch.read("update.den").len() < 10_000
        );

        scratch.run(&format!("verify update.den --reference tiny {QUICK}"), 0);
        assert_eq!(scratch.json(&format!("diff update.den {new}"), 0)["identical"], true);
        let flat = new.replace("b.", "flat.");
        scratch.run(&format!("convert update.den -o {flat}"), 0);
        scratch.assert_same(&flat, new);
    }
}

#[test]
fn differentials_chain_and_take_other_types() {
    let scratch = Scratch::new();
    version(&scratch, "a.den", 0.1);
    version(&scratch, "b.den", -0.1);
    scratch.run("quantize tiny -o c.den --method fast --no-verify --tensor-type attn_v=q8_0", 0);
    scratch.run("diff a.den b.den -o first.den", 0);
    scratch.run("diff first.den c.den -o second.den", 0).says(&["attn_v", "NVFP4", "-> Q8_0"]);
    scratch.run("convert second.den -o flat.den", 0);
    scratch.assert_same("flat.den", "c.den");
    scratch.run("diff a.den a.den -o empty.den", 0);
    scratch.run("verify empty.den", 0);
    scratch.run("convert second.den -o a.den --force", 2).says(&["never overwritten"]);
}

#[test]
fn the_parent_is_found_by_its_hash_and_damage_to_either_is_found() {
    let scratch = Scratch::new();
    version(&scratch, "a.den", 0.1);
    version(&scratch, "b.den", -0.1);
    scratch.run("diff a.den b.den -o update.den", 0);
    for name in ["update.den", "a.den"] {
        scratch.flip(name, 200);
        scratch.run("verify update.den", 1).says(&["checksum"]);
        scratch.flip(name, 200);
    }
    fs::rename(scratch.path("a.den"), scratch.path("renamed.den")).unwrap();
    scratch.run("verify update.den", 0);
    fs::remove_file(scratch.path("renamed.den")).unwrap();
    scratch.run("verify update.den", 2).says(&["a.den is missing", "hash"]);
    scratch.write("a.den", scratch.read("b.den"));
    scratch.run("verify update.den", 2).says(&["a.den is not the parent"]);
    scratch.write("a.den", scratch.read("update.den"));
    scratch.run("verify update.den", 2).says(&["over 16 parents"]);
}
