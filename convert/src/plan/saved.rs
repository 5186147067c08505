//! A saved plan: each matrix's type, as JSON that a person can edit.

use std::collections::BTreeSet;
use std::path::Path;

use denforge_archs::Role;
use denforge_formats::{Context, Result, bail, ensure, file, invalid};
use denforge_quantize::{Fp4Inputs, Recipe, TypeRules, kept_type, parse_type};
use denforge_runtime::Model;
use serde_json::json;

use super::Plan;
use crate::disk::{remove_drafts_of, write_whole};
use crate::work::WorkFolder;

const VERSION: u32 = 1;
const SAVED: &str = "saved-plan";
const FP4_KEY: &str = "fp4_activations";

fn is_planned(role: Role) -> bool {
    !matches!(role, Role::Float | Role::Lookup { .. })
}

/// Whether this is the plan that a stopped job for `output` saved, which that job may save again.
pub fn was_saved_by(path: &Path, output: &Path) -> bool {
    let saved = WorkFolder::files_for(output).recall::<String>(SAVED);
    saved.is_some_and(|saved| path.is_file() && file::read(path).is_ok_and(|found| found == saved.as_bytes()))
}

pub fn save(path: &Path, model: &Model, plan: &Plan, work: Option<&WorkFolder>) -> Result<()> {
    // Written by hand to keep the model's order, one line for each matrix.
    let matrices = model.specs.iter().zip(&plan.choices).filter(|(spec, _)| is_planned(spec.role));
    let lines: Vec<String> = matrices
        .map(|(spec, choice)| {
            format!("    {}: {}", json!(spec.name), json!(choice.target.encoding.name().to_lowercase()))
        })
        .collect();
    let label = plan.label.map_or(String::new(), |label| format!("  \"label\": \"{label}\",\n"));
    let in_fp4: Vec<String> = plan.names_in_fp4().iter().map(|name| format!("    {}", json!(name))).collect();
    let in_fp4 = match in_fp4.join(",\n") {
        names if names.is_empty() => names,
        names => format!(",\n  \"{FP4_KEY}\": [\n{names}\n  ]"),
    };
    let text = format!(
        "{{\n  \"version\": {VERSION},\n{label}  \"types\": {{\n{}\n  }}{in_fp4}\n}}\n",
        lines.join(",\n")
    );
    if let Some(work) = work {
        work.files.remember(SAVED, &text)?;
        remove_drafts_of(path);
    }
    write_whole(path, text.as_bytes())
}

pub fn load(path: &Path, model: &Model, rules: &mut TypeRules) -> Result<()> {
    let json = file::read_json(path)?;
    let entry = |(name, kind): (&String, &serde_json::Value)| {
        let spec = model.spec(name).filter(|spec| is_planned(spec.role));
        let spec =
            spec.ok_or_else(|| invalid!("{name} is no matrix of this model; use a plan made for it"))?;
        let kind = kind.as_str().map_or_else(|| kind.to_string(), str::to_owned);
        let stored = kept_type(model, spec)?;
        // A type that denforge cannot round to can still be kept.
        let is_kept = stored.name().eq_ignore_ascii_case(&kind);
        Ok((name.clone(), if is_kept { stored } else { parse_type(&kind).within(name)? }))
    };
    let mut read = || {
        ensure!(
            json["version"].as_f64() == Some(VERSION.into()),
            "is not a plan of version {VERSION}; make one with --save-plan"
        );
        let types = json["types"]
            .as_object()
            .ok_or_else(|| invalid!("has no `types`; make a plan with --save-plan"))?;
        rules.pinned.extend(types.iter().map(entry).collect::<Result<Vec<_>>>()?);
        if let Some(names) = json.get(FP4_KEY) {
            let names: BTreeSet<String> = serde_json::from_value(names.clone())
                .map_err(|_| invalid!("its `{FP4_KEY}` is no list of names; correct it, or remove it"))?;
            if let Some(name) = names.iter().find(|name| model.spec(name).is_none()) {
                bail!("{name}, in `{FP4_KEY}`, is no matrix of this model; use a plan made for it");
            }
            rules.fp4_inputs = Fp4Inputs::Named(names);
        }
        if let Some(label) = json.get("label") {
            let unknown = || {
                invalid!(
                    "its `label` {label} is not one of llama.cpp's; use a name such as \"Q4_K_M\", or remove it"
                )
            };
            rules.label = Some(label.as_str().and_then(Recipe::named).ok_or_else(unknown)?);
        }
        Ok(())
    };
    read().within(path.display())
}
