//! What one gate found, for the terminal, for JSON and for a report.

use denforge_formats::Fault;
use serde_json::{Value, json};

use crate::library::Failure;
use crate::page::{Block, Chart, Shape, Table, table};
use crate::text::{bar, line};

#[derive(Default)]
pub struct Finding {
    pub faults: Vec<Fault>,
    pub facts: Vec<(&'static str, String)>,
    pub table: Option<Table>,
    /// What runs up, and a value for each row of the table that has one.
    pub plot: Option<(&'static str, Vec<Option<f64>>)>,
    /// An object.
    pub json: Value,
}

impl Finding {
    pub fn passed(&self) -> bool {
        self.faults.is_empty()
    }

    pub fn json(&self, name: &str) -> Value {
        let mut json = self.json.clone();
        json["gate"] = json!(name);
        json["passed"] = json!(self.passed());
        json["failures"] = json!(Failure::all(&self.faults));
        json
    }

    pub fn text(&self, name: &str) -> String {
        let mut text = format!("{} gate {name}\n", if self.passed() { "PASSED" } else { "FAILED" });
        text.extend(self.facts.iter().map(|(label, value)| line(label, value)));
        if let Some(Table { headers, rows }) = &self.table {
            let values = self.plot.as_ref().map_or(&[][..], |(_, values)| values);
            let largest = values.iter().flatten().copied().fold(0.0, f64::max);
            let titles: Vec<String> = headers.iter().map(|header| header.0.to_lowercase()).collect();
            let all = || [&titles].into_iter().chain(rows);
            for (index, row) in all().enumerate() {
                let cell = |(column, cell): (usize, &String)| {
                    let width = all().map(|row| row[column].chars().count()).max().unwrap_or(0);
                    if headers[column].1 { format!("  {cell:>width$}") } else { format!("  {cell:<width$}") }
                };
                let value = index.checked_sub(1).and_then(|row| *values.get(row)?).unwrap_or(0.0);
                let cells: String = row.iter().enumerate().map(cell).collect();
                text += &format!("{}\n", format!("{cells}  {}", bar(value, largest)).trim_end());
            }
        }
        text.extend(self.faults.iter().map(|fault| line("failure", fault.to_string())));
        text
    }

    pub fn blocks(self, name: &str) -> Vec<Block> {
        let mut blocks = vec![Block::Verdict { passed: self.passed(), subject: format!("Gate {name}") }];
        if !self.facts.is_empty() {
            let facts = self.facts.into_iter().map(|(label, value)| [label.to_owned(), value]);
            blocks.push(Block::Table(table([("Measure", false), ("Value", false)], facts)));
        }
        if let Some(((up, values), rows)) = self.plot.zip(self.table.as_ref()) {
            let points =
                rows.rows.iter().zip(values).filter_map(|(row, value)| Some((row[0].clone(), value?)));
            blocks.push(Block::Chart(Chart {
                shape: Shape::Bars,
                axes: ["tokens of context", up],
                points: points.collect(),
            }));
        }
        blocks.extend(self.table.map(Block::Table));
        blocks.extend(Block::failures(&self.faults));
        blocks
    }
}
