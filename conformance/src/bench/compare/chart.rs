//! A comparison as a bar chart. Each scenario has its own scale, on which the longest bar is full.

use askama::Template;

use super::Report;
use super::broker::Kind;
use crate::bench::outcome::figure;

const COLUMNS: usize = 2;
const PANEL_WIDTH: usize = 440;
const BAR_PITCH: usize = 20;
const LONGEST_BAR: f64 = 230.0;

#[derive(Template)]
#[template(path = "chart.svg", escape = "html")]
pub struct Chart {
    width: usize,
    height: usize,
    panels: Vec<Panel>,
}

struct Panel {
    x: usize,
    y: usize,
    title: String,
    bars: Vec<Bar>,
}

struct Bar {
    y: usize,
    length: usize,
    name: String,
    figure: String,
    class: &'static str,
}

impl Chart {
    pub fn of(report: &Report) -> Self {
        let panel_height = (report.brokers.len() + 2) * BAR_PITCH;
        let panels = report.rows.iter().enumerate().map(|(index, row)| {
            let kinds = report.brokers.iter().map(|broker| broker.kind);
            let medians = kinds.zip(&row.medians).filter_map(|(kind, it)| Some((kind, (*it)?)));
            let longest = row.medians.iter().flatten().copied().fold(f64::MIN_POSITIVE, f64::max);
            let bars = medians.enumerate().map(|(line, (kind, median))| Bar {
                y: (line + 1) * BAR_PITCH,
                length: (LONGEST_BAR * median / longest).ceil() as usize,
                name: kind.to_string(),
                figure: figure(row.scenario, median),
                class: match kind {
                    Kind::Relay => "floor",
                    Kind::FlashMQ | Kind::Mosquitto => "peer",
                    _ => "ours",
                },
            });
            let hint = if row.scenario.is_a_cost() { " (shorter is better)" } else { "" };
            Panel {
                x: index % COLUMNS * PANEL_WIDTH,
                y: index / COLUMNS * panel_height + BAR_PITCH,
                title: format!("{}{hint}", row.scenario),
                bars: bars.collect(),
            }
        });
        let height = report.rows.len().div_ceil(COLUMNS) * panel_height;
        Self { width: COLUMNS * PANEL_WIDTH, height, panels: panels.collect() }
    }
}
