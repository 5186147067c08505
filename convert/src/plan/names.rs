//! What a model and its files are called.

use std::sync::LazyLock;

use denforge_formats::Encoding;
use denforge_quantize::TypeRules;
use regex::Regex;

use crate::public;
use crate::source::Located;

const NAMELESS: &str = "model";

/// The source's id or its own name. That of a home folder is a user's, and is not published.
pub fn source_name(source: &Located) -> &str {
    if public::is_home(&source.path) { NAMELESS } else { &source.name }
}

/// Without its owner, and without what a file's name says of that one file.
pub fn model_name(source: &Located) -> String {
    static OF_THE_FILE: LazyLock<Regex> = LazyLock::new(|| {
        let size = r"-[0-9.]+(?:bpw|GB|MB)";
        let label = r"(?:^|[-._])(?:UD-|i1-)?(?:B?FP?(?:16|32)|[IT]?Q[0-9]_[0-9A-Z_]+|(?:NV|MX)FP4(?:_MOE)?)";
        let shard = r"-[0-9]{5}-of-[0-9]{5}";
        let ending = r"(?:\.gguf|\.den)?(?:(?:\.[0-9]+)?\.rejected)?";
        Regex::new(&format!("(?i-u)(?:(?:{size})?{label})?(?:{shard})?{ending}$")).expect("it is valid")
    });
    let mut name = source_name(source).rsplit('/').next().unwrap_or_default();
    if source.path.is_file() {
        name = &name[..OF_THE_FILE.find(name).map_or(name.len(), |found| found.start())];
    }
    if name.is_empty() { NAMELESS } else { name }.to_owned()
}

/// The end of a file's name. The hub knows only llama.cpp's types of files, and not those of tensors.
pub fn label(rules: &TypeRules) -> String {
    match (rules.label, rules.default) {
        (Some(recipe), _) => recipe.to_string(),
        (_, Some(pure @ (Encoding::Q3_K | Encoding::Q4_K | Encoding::Q5_K))) => format!("{pure}_S"),
        (_, Some(Encoding::Mxfp4)) => "MXFP4_MOE".to_owned(),
        (_, pure) => pure.map(|pure| pure.to_string()).unwrap_or_default(),
    }
}
