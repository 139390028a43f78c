//! The tables of a frame: the slowest layers and operators, and the ranks.

use candle_meter_analysis::{Summary, cell};
use candle_meter_report::StoredRun;
use ratatui::buffer::Buffer;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::{Line, Text};
use ratatui::widgets::Widget;

/// The width of a row's time and share.
const FIGURES_WIDTH: usize = 16;

/// The rows that the layers and operators would fill.
pub(super) fn height(summary: &Summary) -> u16 {
    match summary
        .training
        .layers
        .len()
        .max(summary.training.operators.len())
    {
        0 => 0,
        rows => rows.min(100) as u16 + 1,
    }
}

pub(super) fn draw(summary: &Summary, area: Rect, buffer: &mut Buffer) {
    let steps = &summary.training;
    let layers = steps.layers.iter().map(|row| (&*row.path, row.self_ms));
    let operators = steps.operators.iter().map(|row| (&*row.op, row.total_ms()));
    let tables: [(_, Vec<_>); 2] = [
        ("layers, own time", layers.collect()),
        ("operators", operators.collect()),
    ];
    let places: [_; 2] = area.layout(&Layout::horizontal([Fill(3), Fill(2)]).spacing(2));
    for ((title, mut rows), place) in tables
        .into_iter()
        .zip(places)
        .filter(|((_, rows), _)| !rows.is_empty())
    {
        let width = usize::from(place.width).saturating_sub(FIGURES_WIDTH);
        let line = |name: &str, ms: &str, share: &str| {
            Line::raw(format!("{}{ms:>9}{share:>7}", cell::name(name, width)))
        };
        rows.sort_by(|a, b| b.1.total_cmp(&a.1));
        let rows = rows.into_iter().take(place.height.into());
        let lines = rows.map(|(name, ms)| {
            line(
                name,
                &cell::millis(Some(ms)),
                &cell::share(ms, steps.breakdown_ms.total()),
            )
        });
        Text::from_iter([line(title, "ms", "share").bold()].into_iter().chain(lines))
            .render(place, buffer);
    }
}

pub(super) fn ranks_height(run: &StoredRun) -> u16 {
    match run.first().run.job.ranks {
        ..=1 => 0,
        _ => run.ranks().len().min(100) as u16 + 1,
    }
}

/// If not all ranks have room, those that have died or hold the others up come first.
pub(super) fn draw_ranks(run: &StoredRun, job: &Summary, area: Rect, buffer: &mut Buffer) {
    let line = |[rank, host, state, steps, step, energy, note]: [&str; 7]| {
        Line::raw(format!(
            "{rank:<14}{} {state:<9}{steps:>9}{step:>11}{energy:>9}  {note}",
            cell::name(host, 14)
        ))
    };
    let is_straggler = |rank: u32| job.job.straggler == Some(rank);
    let mut ranks: Vec<_> = run.ranks().iter().collect();
    if ranks.len() >= area.height.into() {
        ranks.sort_by_key(|rank| (!rank.state.is_dead(), !is_straggler(rank.run.job.rank)));
    }
    let title = format!("{} ranks", job.job.size);
    let [header, body] = area.layout(&Layout::vertical([Length(1), Fill(1)]));
    line([&title, "host", "state", "steps", "step", "energy", ""])
        .bold()
        .render(header, buffer);
    let lines = ranks.into_iter().take(body.height.into()).map(|rank| {
        let (number, steps) = (rank.run.job.rank, &rank.summary.training);
        let line = line([
            &format!("rank {number}"),
            rank.run.host.name.as_deref().unwrap_or("-"),
            rank.state.name(),
            &steps.steps.to_string(),
            &steps
                .step_ms
                .median
                .map(|ms| cell::duration(ms / 1e3))
                .unwrap_or_default(),
            &cell::metric(rank.summary.energy.total_j, "J"),
            if is_straggler(number) {
                "straggler"
            } else {
                ""
            },
        ]);
        if rank.state.is_dead() {
            line.red()
        } else {
            line
        }
    });
    Text::from_iter(lines).render(body, buffer);
}
