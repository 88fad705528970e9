//! Samples by row and column, printed as Markdown.

use std::fmt;

/// The value that this share of the samples lies below.
pub fn quantile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get((sorted.len().saturating_sub(1) as f64 * share).round() as usize).copied().unwrap_or(f64::NAN)
}

/// Three significant digits. What did not happen in the time allowed is infinite.
pub fn number(value: f64) -> String {
    match value {
        _ if value.is_infinite() => "never".into(),
        _ if value.fract() == 0.0 || value.abs() >= 100.0 => format!("{value:.0}"),
        _ if value.abs() >= 10.0 => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}

pub fn markdown(header: &[String], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let all = [header.to_vec(), vec!["---".into(); header.len()]].into_iter().chain(rows);
    all.map(|cells| format!("| {} |\n", cells.join(" | "))).collect()
}

/// Each cell shows the median, and the worst sample where that differs.
#[derive(Default)]
pub struct Table {
    rows: Vec<String>,
    columns: Vec<String>,
    samples: Vec<(String, String, f64)>,
}

impl Table {
    pub fn add(&mut self, row: &str, column: impl fmt::Display, value: f64) {
        let (row, column) = (row.to_owned(), column.to_string());
        eprintln!("{row}, {column}: {}", number(value));
        for (names, name) in [(&mut self.rows, &row), (&mut self.columns, &column)] {
            if !names.contains(name) {
                names.push(name.clone());
            }
        }
        self.samples.push((row, column, value));
    }

    pub fn samples(&self, row: &str, column: &str) -> Vec<f64> {
        self.samples.iter().filter(|s| s.0 == row && s.1 == column).map(|s| s.2).collect()
    }

    fn cell(&self, row: &str, column: &str) -> String {
        let samples = self.samples(row, column);
        match [0.5, 1.0].map(|share| number(quantile(&samples, share))) {
            _ if samples.is_empty() => String::new(),
            [median, worst] if median == worst => median,
            [median, worst] => format!("{median} ({worst})"),
        }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cells =
            |row: &String| [row.clone()].into_iter().chain(self.columns.iter().map(|c| self.cell(row, c))).collect();
        f.write_str(&markdown(&[&[String::new()], &self.columns[..]].concat(), self.rows.iter().map(cells)))
    }
}

#[test]
fn a_cell_shows_the_median_and_the_worst() {
    let mut table = Table::default();
    [3.0, f64::INFINITY, 1.5].into_iter().for_each(|value| table.add("row", "a", value));
    table.add("other", "b", 0.126);
    assert_eq!(table.to_string(), "|  | a | b |\n| --- | --- | --- |\n| row | 3 (never) |  |\n| other |  | 0.13 |\n");
}
