//! Parsers for the values of options.

use std::ops::RangeInclusive;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use denforge_convert::{Fit, Format, Method, Mmproj, Part};
use denforge_kernels::{Activations, Isa};
use denforge_quantize::Recipe;
use jiff::{Span, SpanRelativeTo};

use crate::device::Device;
use crate::library::Type;

pub fn count(range: RangeInclusive<u64>) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(range)
}

pub fn one_of<T: ToString>(text: &str, options: Vec<T>) -> Result<T, String> {
    let names: Vec<String> = options.iter().map(T::to_string).collect();
    let found = options.into_iter().find(|option| option.to_string().eq_ignore_ascii_case(text));
    found.ok_or_else(|| format!("use one of {}", names.join(", ")))
}

pub fn parse_activations(text: &str) -> Result<Activations, String> {
    one_of(text, Activations::ALL.to_vec())
}

pub fn parse_method(text: &str) -> Result<Method, String> {
    one_of(text, vec![Method::Best, Method::Fast])
}

pub fn parse_isa(text: &str) -> Result<Isa, String> {
    one_of(text, Isa::available()).map_err(|hint| format!("on this processor, {hint}"))
}

pub fn parse_device(text: &str) -> Result<Device, &'static str> {
    match text {
        "auto" => Ok(Device::Auto),
        "cpu" => Ok(Device::Cpu),
        "cuda" => Ok(Device::Cuda(0)),
        _ => text
            .strip_prefix("cuda:")
            .and_then(|index| index.parse().ok())
            .map(Device::Cuda)
            .ok_or("use auto, cpu or cuda[:N]"),
    }
}

pub fn parse_format(text: &str) -> Result<Format, &'static str> {
    match text {
        "gguf" => Ok(Format::Gguf),
        "den" => Ok(Format::Den),
        "compressed-tensors" => Ok(Format::CompressedTensors),
        _ => Err("use gguf, den or compressed-tensors"),
    }
}

pub fn parse_size(text: &str) -> Result<u64, &'static str> {
    let text = text.to_ascii_lowercase();
    let number = text.trim_end_matches(|letter: char| letter.is_ascii_alphabetic());
    let unit = text[number.len()..].strip_suffix('b').unwrap_or(&text[number.len()..]);
    let (prefix, base) = unit.strip_suffix('i').map_or((unit, 1000.0_f64), |prefix| (prefix, 1024.0));
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix);
    let bytes = number
        .trim()
        .parse::<f64>()
        .ok()
        .zip(power)
        .map(|(number, power)| (number * base.powi(power as i32)).round());
    bytes
        .filter(|bytes| (1.0..1e18).contains(bytes))
        .map(|bytes| bytes as u64)
        .ok_or("use bytes, or a size such as 4.2GB or 900MiB")
}

pub fn parse_time(text: &str) -> Result<Duration, &'static str> {
    let span = text.trim().to_ascii_lowercase().parse::<Span>();
    let signed = span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours())).ok();
    let time = signed.and_then(|signed| Duration::try_from(signed).ok());
    time.filter(|time| !time.is_zero())
        .ok_or("use a time above zero with its unit, such as 90s, 45m or 1h30m")
}

pub fn parse_non_negative(text: &str) -> Result<f64, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|number| (0.0..1e30).contains(number))
        .ok_or("use a number that is zero or more")
}

pub fn parse_probability(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number| (0.0..=1.0).contains(number)).ok_or("use a number from 0 to 1")
}

pub fn parse_part(text: &str) -> Result<Part, &'static str> {
    let numbers = text.split_once('/').and_then(|(index, count)| index.parse().ok().zip(count.parse().ok()));
    let part = numbers.map(|(index, count)| Part { index, count });
    part.filter(|part| (1..=part.count).contains(&part.index)).ok_or("use I/N, with I from 1 to N")
}

pub fn parse_type(text: &str) -> Result<Type, String> {
    denforge_quantize::parse_type(text).map(Type).map_err(|error| error.to_string())
}

pub fn parse_mmproj(text: &str) -> Result<Mmproj, &'static str> {
    Ok(match text.to_lowercase().as_str() {
        "f16" => Mmproj::F16,
        "bf16" => Mmproj::Bf16,
        "q8_0" => Mmproj::Q8_0,
        "f32" => Mmproj::F32,
        "none" => Mmproj::None,
        _ => return Err("use f16, bf16, q8_0, f32 or none"),
    })
}

/// A value of `--type`. Some names, such as Q2_K, are both a tensor's type and a file's.
#[derive(Clone, Copy)]
pub struct TypeName {
    pub of_tensor: Option<Type>,
    pub of_file: Option<Recipe>,
}

pub fn parse_type_name(text: &str) -> Result<TypeName, String> {
    let text = text.trim();
    match (parse_type(text), Recipe::named(text)) {
        (Err(error), None) => {
            let mixes = Recipe::ALL
                .map(|recipe| recipe.to_string())
                .into_iter()
                .filter(|name| parse_type(name).is_err());
            Err(format!("{error}, or for quantize one of the mixes {}", mixes.collect::<Vec<_>>().join(", ")))
        }
        (of_tensor, of_file) => Ok(TypeName { of_tensor: of_tensor.ok(), of_file }),
    }
}

/// Sizes with commas between them.
#[derive(Clone)]
pub struct Sizes(pub Vec<u64>);

/// In a list each needs its unit, or a decimal comma would make two sizes.
pub fn parse_sizes(text: &str) -> Result<Sizes, &'static str> {
    let sizes: Vec<&str> = text.split(',').map(str::trim).collect();
    if sizes.len() > 1 && sizes.iter().any(|size| size.ends_with(|last: char| last.is_ascii_digit())) {
        return Err("use a size such as 4.2GB, or several that each have a unit");
    }
    sizes.into_iter().map(parse_size).collect::<Result<_, _>>().map(Sizes)
}

#[derive(Clone)]
pub struct Fits(pub Vec<Fit>);

pub fn parse_fits(text: &str) -> Result<Fits, &'static str> {
    // This refuses a decimal comma.
    parse_sizes(&text.replace('+', ","))?;
    let fit = |text: &str| {
        let (card, host) =
            text.split_once('+').map_or((text, None), |(card, host)| (card, Some(host.trim())));
        Ok(Fit { bytes: parse_size(card.trim())?, host_bytes: host.map(parse_size).transpose()? })
    };
    text.split(',').map(fit).collect::<Result<_, _>>().map(Fits)
}

pub fn parse_tensor_type(text: &str) -> Result<(String, Type), String> {
    let (pattern, name) = text.rsplit_once('=').ok_or("write it as REGEX=TYPE")?;
    Ok((pattern.to_owned(), parse_type(name)?))
}
