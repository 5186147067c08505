//! The findings of the gates on memory and speed.

use denforge_formats::Fault;
use denforge_runtime::suite::memory::{Memory, Reading};
use denforge_runtime::suite::speed::Speed;
use serde_json::json;

use super::finding::Finding;
use crate::page::table;
use crate::text::size;

/// Times on a shared machine vary by a tenth or more.
const SHARE_OF_RECORDED_SPEED: f64 = 0.8;

pub fn memory(memory: &Memory, limit: Option<u64>) -> Finding {
    let shown = |bytes: Option<u64>| bytes.map_or("not reported".to_owned(), size);
    let row = |reading: &Reading| {
        [reading.context.to_string(), shown(reading.device_bytes), size(reading.cache_bytes as u64)]
    };
    let growth = format!(
        "{:.0} bytes a token (F16 would take {:.0})",
        memory.bytes_per_token, memory.f16_bytes_per_token
    );
    Finding {
        faults: memory.faults(limit),
        facts: vec![("weights", shown(memory.weight_bytes)), ("cache", growth)],
        table: Some(table(
            [("Context", true), ("All in use", true), ("Cache", true)],
            memory.rows.iter().map(row),
        )),
        plot: Some((
            "cache, MB",
            memory.rows.iter().map(|reading| Some(reading.cache_bytes as f64 / 1e6)).collect(),
        )),
        json: json!(memory),
    }
}

/// The higher of the given floor and the one that a record implies.
pub fn floor(given: Option<f64>, recorded: Option<Speed>) -> Option<f64> {
    let recorded = recorded.map(|speed| SHARE_OF_RECORDED_SPEED * speed.decode_tokens_per_second);
    given.into_iter().chain(recorded).reduce(f64::max)
}

pub fn speed(speed: Speed, floor: f64) -> Finding {
    let decode = speed.decode_tokens_per_second;
    let mut json = json!(speed);
    json["min_speed"] = json!(floor);
    let fault = || Fault::new("decode", format!("{decode:.1} tokens/s is under the floor of {floor:.1}"));
    Finding {
        faults: Vec::from_iter((decode < floor).then(fault)),
        facts: vec![
            ("decode", format!("{decode:.1} tokens/s (floor {floor:.1})")),
            ("prefill", format!("{:.1} tokens/s", speed.prefill_tokens_per_second)),
        ],
        json,
        ..Finding::default()
    }
}
