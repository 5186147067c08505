//! Quantizes twice and computes logits twice, the second time on another number of threads.

use denforge_convert::{
    Amount, Calibration, Claims, Conversion, Format, Gate, GateOptions, Method, Types, scratch_folder,
};
use denforge_formats::{Encoding, Error, Fault, Result, file};
use denforge_kernels::Backend;
use denforge_quantize::TypeRules;
use denforge_runtime::Progress;
use denforge_runtime::suite::{Subject, repro};
use serde_json::json;

use super::finding::Finding;
use crate::arguments::Gates;
use crate::terminal::Terminal;

/// Enough to take every path of calibration.
const CALIBRATION_TOKENS: usize = 1024;

/// The CRC-32 of the file that `quantize` writes from this one.
fn written_checksum<B: Backend>(subject: &Subject<B>, options: &Gates, terminal: &Terminal) -> Result<u32> {
    let folder = scratch_folder(".".as_ref())?;
    let job = Conversion {
        source: subject.model.path.clone(),
        base: subject.model.base.clone(),
        tokenizer: options.tokenizer.clone(),
        splitter: None,
        output: folder.path().join("repro.den"),
        format: Format::Den,
        types: vec![Types {
            rules: TypeRules::new(Some(Encoding::NVFP4), &[])?,
            saved_plan: None,
            size: None,
            fp4_share: None,
        }],
        mmproj: Default::default(),
        save_plan: None,
        save_imatrix: None,
        context: None,
        calibration: (options.method == Method::Best).then_some(Calibration {
            file: None,
            amount: Amount::Tokens(CALIBRATION_TOKENS),
            trained_tokens: None,
        }),
        gate: Gate::Never,
        gate_options: GateOptions::default(),
        part: None,
        split_size: None,
        max_memory: None,
        dry_run: false,
        claims: Claims::default(),
    };
    let backend = subject.with_exact_cache().backend;
    let converted = job.run(&backend, terminal, &|_, _| ())?;
    let written = converted.models.into_iter().find_map(|converted| converted.written);
    let written = written.map_or(job.output, |judged| judged.path);
    Ok(crc32fast::hash(&file::map(&written)?))
}

pub fn repro<B: Backend>(
    subject: &Subject<B>,
    tokens: &[u32],
    options: &Gates,
    terminal: &Terminal,
) -> Result<Finding> {
    let run = || -> Result<[u32; 2]> {
        let written = written_checksum(subject, options, terminal)?;
        terminal.begin("computing logits", 0);
        Ok([written, repro::logits_checksum(subject, tokens)?])
    };
    let other = rayon::ThreadPoolBuilder::new().num_threads(rayon::current_num_threads() + 1).build();
    let other = other
        .map_err(|error| Error::environment(format!("cannot start threads ({error}); lower --threads")))?;
    let first = run()?;
    let second = other.install(run)?;
    let mut finding = Finding::default();
    for (index, (label, field)) in
        [("written bytes", "file_checksums"), ("logits", "logit_checksums")].into_iter().enumerate()
    {
        let both = [first[index], second[index]].map(|checksum| format!("{checksum:08x}"));
        finding.faults.extend((both[0] != both[1]).then(|| Fault::new(label, "the two runs differ")));
        finding.facts.push((label, format!("CRC-32 {}", both.join(" and "))));
        finding.json[field] = json!(both);
    }
    Ok(finding)
}
