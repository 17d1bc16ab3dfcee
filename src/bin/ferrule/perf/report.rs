//! The results, as a table or as JSON.

use super::Plan;
use super::round::Times;
use crate::Failure;
use clap::ValueEnum;
use serde_json::{Map, Value, json};
use std::io::{Write, stdout};
use std::time::Duration;

const MIB: f64 = (1 << 20) as f64;

/// What a rank tells the others of its times.
pub fn summary(plan: &Plan, mut times: Times) -> Value {
    if !plan.is_latency() {
        return json!([times.messages, times.busy.as_secs_f64()]);
    }
    let count = times.latencies.len();
    if count == 0 {
        return Value::Null;
    }
    times.latencies.sort_unstable();
    let micros = |time: Duration| time.as_nanos() as f64 / 1000.0;
    let quantile = |share: f64| micros(times.latencies[((count - 1) as f64 * share) as usize]);
    json!({
        "min_us": quantile(0.0),
        "median_us": quantile(0.5),
        "mean_us": micros(times.latencies.iter().sum::<Duration>() / count as u32),
        "p99_us": quantile(0.99),
        "p99.9_us": quantile(0.999),
        "max_us": quantile(1.0),
    })
}

/// All messages over the time of the slowest sender.
fn bandwidth(size: u32, summaries: &[Value]) -> Value {
    let number = |value: &Value| value.as_f64().unwrap_or(0.0);
    let senders = summaries.iter().map(|summary| (number(&summary[0]), number(&summary[1])));
    let senders = senders.filter(|&(messages, _)| messages > 0.0);
    let messages: f64 = senders.clone().map(|(messages, _)| messages).sum();
    let seconds = senders.clone().map(|(_, seconds)| seconds).fold(0.0, f64::max);
    let mib_per_message = f64::from(size) / MIB;
    let rates = senders.map(|(messages, seconds)| messages / seconds * mib_per_message);
    json!({
        "mib_per_s": messages / seconds * mib_per_message,
        "million_messages_per_s": messages / seconds / 1e6,
        "slowest_mib_per_s": rates.clone().fold(f64::INFINITY, f64::min),
        "fastest_mib_per_s": rates.fold(0.0, f64::max),
    })
}

pub struct Report<'a> {
    plan: &'a Plan,
    as_json: bool,
    rows: Vec<Map<String, Value>>,
}

impl<'a> Report<'a> {
    pub fn new(plan: &'a Plan, as_json: bool) -> Self {
        Self { plan, as_json, rows: Vec::new() }
    }

    /// A table grows as the sizes finish.
    pub fn add(&mut self, size: u32, summaries: &[Value]) -> Result<(), Failure> {
        let figures = match self.plan.is_latency() {
            true => summaries.last().cloned().unwrap_or_default(),
            false => bandwidth(size, summaries),
        };
        let counts = [("bytes", size), ("iterations", self.plan.iters)];
        let mut row = Map::from_iter(counts.map(|(name, count)| (name.into(), count.into())));
        row.extend(figures.as_object().cloned().unwrap_or_default());
        if !self.as_json {
            if self.rows.is_empty() {
                print_line(&row, |name, _| name.into())?;
            }
            print_line(&row, |_, value| match value.as_f64().filter(|_| value.is_f64()) {
                Some(figure) => format!("{figure:.3}"),
                None => value.to_string(),
            })?;
        }
        self.rows.push(row);
        Ok(())
    }

    pub fn end(self) -> Result<(), Failure> {
        let Plan { test, ranks, all_to_all, ordered, check, .. } = *self.plan;
        if self.as_json {
            let report = json!({
                "test": test.to_possible_value().map(|name| name.get_name().to_owned()),
                "ranks": ranks,
                "all_to_all": all_to_all,
                "ordered": ordered,
                "checked": check,
                "results": self.rows,
            });
            writeln!(stdout(), "{report:#}")?;
        } else if check {
            writeln!(stdout(), "Every byte arrived as it was sent.")?;
        }
        Ok(())
    }
}

fn print_line(
    row: &Map<String, Value>,
    cell: impl Fn(&str, &Value) -> String,
) -> Result<(), Failure> {
    let cells =
        row.iter().map(|(name, value)| format!("{:>1$}", cell(name, value), name.len().max(10)));
    Ok(writeln!(stdout(), "{}", cells.collect::<Vec<_>>().join("  "))?)
}
