//! `gate`: which gates apply, and their one report.

mod accuracy;
mod baseline;
mod cost;
mod finding;
mod repro;
mod runner;

use clap::ValueEnum;
use denforge_convert::{Claims, Located, files_of};
use denforge_formats::{Result, bail};
use denforge_kernels::Backend;
use serde_json::json;

use crate::arguments::{GateName, Gates, command_line};
use crate::commands::Report;
use crate::commands::placement::{kv_json, kv_text};
use crate::device::{Backends, measured_on};
use crate::page::{Block, Pages, table};
use crate::terminal::Terminal;
use crate::text::{line, one_line};
use runner::Runner;

impl GateName {
    fn word(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }
}

pub fn gate<B: Backend>(backends: &Backends<B>, options: &Gates, terminal: &Terminal) -> Result<Report> {
    let Backends { exact, fast, .. } = backends;
    let mut claims = Claims::new(options.force);
    claims.read([&options.file].into_iter().chain(&options.text).chain(&options.baseline))?;
    let pages = Pages::claim(&options.report, 1, Some(command_line()), &mut claims)?;
    let located = Located::find(&options.file, terminal)?;
    let model = located.open_with(options.tokenizer.as_deref(), terminal)?;
    let open = |source| Located::find(source, terminal)?.open_beside(options.tokenizer.as_deref(), terminal);
    let reference = options.reference.as_deref().map(open).transpose()?;
    claims.read([&model].into_iter().chain(&reference).flat_map(files_of))?;
    let mut runner =
        Runner::new([exact, fast], &located.name, &model, reference.as_ref(), options, terminal)?;

    let is_all = options.name == GateName::All;
    let mut chosen = Vec::new();
    let mut skipped = Vec::new();
    let mut findings = Vec::new();
    let is_asked = |name: &&GateName| **name != GateName::All && (is_all || **name == options.name);
    for &name in GateName::value_variants().iter().filter(is_asked) {
        match runner.obstacle(name)? {
            Some(obstacle) if is_all => skipped.push((name.word(), obstacle)),
            Some(obstacle) => bail!("gate {}: {obstacle}", name.word()),
            None => chosen.push(name),
        }
    }
    [&model].into_iter().chain(&reference).try_for_each(|model| model.check_values())?;
    for name in chosen {
        let finding = runner.run(name)?;
        if is_all && name == GateName::Needle && finding.json["retrieved"]["reference"] == 0 {
            skipped.push((name.word(), "even the reference found no code".to_owned()));
        } else {
            findings.push((name.word(), finding));
        }
    }

    let passed = findings.iter().all(|(_, finding)| finding.passed());
    let kv = runner.kv();
    let rates = options.placement.hit_rates(exact.usage()?.experts);
    let device = if options.name == GateName::Speed { fast } else { exact };
    let mut facts = vec![
        ("cache", kv_text(kv)),
        ("measured on", measured_on(device, model.fp4_share(device.input_rules())?)),
    ];
    facts.extend(rates.map(|rates| ("experts", rates.text())));
    facts.extend(skipped.iter().map(|(name, reason)| ("skipped", format!("{name}: {reason}"))));
    let file = options.file.to_string_lossy();
    let mut text: String = findings.iter().map(|(name, finding)| finding.text(name) + "\n").collect();
    text += &format!("{} {}\n", if passed { "PASSED" } else { "FAILED" }, one_line(&file));
    text.extend(facts.iter().map(|(label, value)| line(label, value)));

    let mut each: Vec<_> = findings.iter().map(|(name, finding)| finding.json(name)).collect();
    let mut json = if is_all {
        let skipped: Vec<_> =
            skipped.iter().map(|(name, reason)| json!({ "gate": name, "reason": reason })).collect();
        json!({ "gate": "all", "passed": passed, "gates": each, "skipped": skipped })
    } else {
        each.remove(0)
    };
    json["file"] = json!(file);
    json["kv"] = kv_json(kv);
    json["experts"] = json!(rates.map(|rates| rates.json()));
    json["device"] = json!(device.name());
    json["activations"] = json!(device.activations().to_string());
    if !options.report.is_empty() {
        let summary = table(
            [("Measure", false), ("Value", false)],
            facts.into_iter().map(|(label, value)| [label.to_owned(), value]),
        );
        let mut blocks =
            vec![Block::Verdict { passed, subject: located.name.clone() }, Block::Table(summary)];
        blocks.extend(findings.into_iter().flat_map(|(name, finding)| finding.blocks(&name)));
        blocks.extend(Block::warnings(&terminal.warnings()));
        pages.write_blocks(blocks, terminal)?;
    }
    Ok(Report { passed, text, json })
}
