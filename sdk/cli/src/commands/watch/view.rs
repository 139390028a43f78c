//! Lays out one frame of a run, for a terminal of any size.

use candle_meter_analysis::{Summary, cell, headline};
use candle_meter_report::{State, StoredRun, with_main_steps};
use ratatui::buffer::Buffer;
use ratatui::crossterm::event::KeyCode;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Text};
use ratatui::widgets::{LineGauge, Paragraph, Widget, Wrap};

use super::charts::{self, Plot};
use super::tables;

/// The size of the frame that is printed where there is no terminal.
const PRINTED: Rect = Rect::new(0, 0, 100, 60);
/// The least width of a chart, and its least and its greatest height.
const CHART_WIDTH: u16 = 38;
const CHART_HEIGHTS: [u16; 2] = [6, 11];
const KEYS: &str = "q quit  ←→ charts  ↑↓ findings  f in full";

/// What the user has chosen with the keys.
#[derive(Default)]
pub(super) struct Controls {
    first_chart: usize,
    first_line: usize,
    shows_all_findings: bool,
}

impl Controls {
    pub(super) fn press(&mut self, key: KeyCode) {
        match key {
            KeyCode::Right | KeyCode::Tab => self.first_chart += 1,
            KeyCode::Left | KeyCode::BackTab => {
                self.first_chart = self.first_chart.saturating_sub(1)
            }
            KeyCode::Down => self.first_line += 1,
            KeyCode::Up => self.first_line = self.first_line.saturating_sub(1),
            KeyCode::Char('f') => self.shows_all_findings ^= true,
            _ => {}
        }
    }
}

/// A run as it was last read.
pub(super) struct View {
    run: StoredRun,
    summary: Summary,
    plots: Vec<Plot>,
}

/// A frame with only a message.
pub(super) fn notice(message: &str) -> impl Widget {
    Paragraph::new(format!("{}\n\nq quit", cell::printable(message))).wrap(Wrap { trim: true })
}

impl View {
    pub(super) fn new(run: StoredRun) -> Self {
        let (summary, _) = with_main_steps(run.summary());
        Self {
            plots: charts::plots(&run.first().history, &summary.findings),
            summary,
            run,
        }
    }

    /// One frame as plain text, with every finding.
    pub(super) fn to_text(&self) -> String {
        let mut buffer = Buffer::empty(PRINTED);
        let [_, used] = self.draw_figures(PRINTED, &mut buffer, &mut Controls::default());
        let line = |y| {
            let (mut line, mut x) = (String::new(), 0);
            while let Some(cell) = buffer.cell((x, y)) {
                line += cell.symbol();
                x += Line::raw(cell.symbol()).width().max(1) as u16;
            }
            line.trim_end().to_owned()
        };
        let messages = self
            .messages(PRINTED.width, true)
            .into_iter()
            .map(|line| line.to_string());
        (0..used)
            .map(line)
            .chain(messages)
            .map(|line| line + "\n")
            .collect()
    }

    pub(super) fn draw(&self, area: Rect, buffer: &mut Buffer, controls: &mut Controls) {
        let [body, footer] = area.layout(&Layout::vertical([Fill(1), Length(1)]));
        let [charts, used] = self.draw_figures(body, buffer, controls);
        let [_, rest] = body.layout(&Layout::vertical([Length(used), Fill(1)]));
        let (mut lines, room) = (self.messages(area.width, true), usize::from(rest.height));
        if lines.len() > room && !controls.shows_all_findings {
            lines = self.messages(area.width, false);
        }
        controls.first_line = controls.first_line.min(lines.len().saturating_sub(room));
        let hidden_lines = lines.len().saturating_sub(controls.first_line + room);
        Text::from(lines.split_off(controls.first_line)).render(rest, buffer);

        let hidden_charts = self
            .plots
            .len()
            .saturating_sub(controls.first_chart + usize::from(charts));
        let more = [(hidden_charts, "charts"), (hidden_lines, "lines")].into_iter();
        let more = more
            .filter(|&(count, _)| count > 0)
            .map(|(count, what)| format!("more {what}: {count}"));
        let more = Line::raw(more.collect::<Vec<_>>().join(", ")).dim();
        let keys = Line::raw(KEYS).dim();
        if keys.width() + more.width() < footer.width.into() {
            more.right_aligned().render(footer, buffer);
        }
        keys.render(footer, buffer);
    }

    /// Draws all that is above the findings. Returns how many charts had room, and the rows that it took.
    fn draw_figures(&self, area: Rect, buffer: &mut Buffer, controls: &mut Controls) -> [u16; 2] {
        let figures = wrapped(&self.figures(), area.width, Style::new());
        let header_height = 2 + figures.len() as u16;
        let [title, progress, header, body] = area.layout(&Layout::vertical([
            Length(1),
            Length(1),
            Length(header_height - 2),
            Fill(1),
        ]));
        self.draw_title(title, buffer);
        self.draw_progress(progress, buffer);
        Text::from(figures).render(header, buffer);
        if controls.shows_all_findings {
            return [self.plots.len() as u16, header_height];
        }

        let ranks_height = tables::ranks_height(&self.run).min(body.height / 4);
        let tables_height =
            tables::height(&self.summary).min(((body.height - ranks_height) / 3).min(11));
        let free =
            (body.height - ranks_height - tables_height).saturating_sub((body.height / 5).max(3));
        let (count, columns) = (self.plots.len() as u16, (area.width / CHART_WIDTH).max(1));
        let rows = count
            .div_ceil(columns)
            .min((free / (CHART_HEIGHTS[0] + 2)).max(u16::from(free >= CHART_HEIGHTS[0])));
        let charts_height = rows * (free / rows.max(1)).min(CHART_HEIGHTS[1]);
        let [charts, ranks, tables] = body.layout(&Layout::vertical(
            [charts_height, ranks_height, tables_height].map(Length),
        ));

        controls.first_chart = controls
            .first_chart
            .min(count.saturating_sub(rows * columns).into());
        let places = Layout::vertical(vec![Fill(1); rows.into()]).split(charts);
        let places = places.iter().flat_map(|row| {
            row.layout_vec(&Layout::horizontal(vec![Fill(1); columns.min(count).into()]).spacing(2))
        });
        for (plot, place) in self.plots[controls.first_chart..].iter().zip(places) {
            plot.draw(place, buffer);
        }
        tables::draw_ranks(&self.run, &self.summary, ranks, buffer);
        tables::draw(&self.summary, tables, buffer);
        [
            rows * columns,
            header_height + charts_height + ranks_height + tables_height,
        ]
    }

    fn draw_title(&self, area: Rect, buffer: &mut Buffer) {
        let (state, summary) = (self.run.state(), &self.summary);
        let status = format!(" {} ", state.name().to_uppercase());
        let [left, right] =
            area.layout(&Layout::horizontal([Fill(1), Length(status.len() as u16)]).spacing(1));
        let device = summary.device_name.as_ref().unwrap_or(&summary.device);
        let about = cell::printable(&format!("  {} on {device}", summary.name));
        Line::from(vec![cell::printable(&self.run.id()).bold(), about.into()]).render(left, buffer);
        Line::raw(status)
            .fg(color_of(state))
            .reversed()
            .render(right, buffer);
    }

    fn draw_progress(&self, area: Rect, buffer: &mut Buffer) {
        let (summary, state) = (&self.summary, self.run.state());
        let done = summary.first_step.saturating_add(summary.training.steps);
        let of_total = summary
            .total_steps
            .map(|total| format!(" of {total}"))
            .unwrap_or_default();
        let mut label = format!(
            "step {done}{of_total}, {}",
            cell::duration(summary.duration_s)
        );
        if let Some(left) = self
            .run
            .first()
            .progress
            .remaining_s
            .filter(|_| state == State::Running)
        {
            label += &format!(", {} left", cell::estimate(left, cell::duration));
        }
        match summary.total_steps.filter(|&total| total > 0) {
            Some(total) => LineGauge::default()
                .label(label)
                .ratio((done as f64 / total as f64).min(1.0))
                .filled_symbol("━")
                .filled_style(color_of(state))
                .unfilled_style(Style::new().dim())
                .render(area, buffer),
            None => Line::raw(label).render(area, buffer),
        }
    }

    /// Speed, memory, power and cost. A no-break space keeps each figure on one line.
    fn figures(&self) -> String {
        let (summary, steps, progress) = (
            &self.summary,
            &self.summary.training,
            &self.run.first().progress,
        );
        let is_running = self.run.state() == State::Running;
        let rate =
            |rate: Option<f64>, unit| rate.map(|_| format!("{} {unit}/s", cell::count(rate)));
        let tokens = steps
            .tokens_per_s
            .filter(|&tokens| Some(tokens) != steps.samples_per_s);
        let power = match self.run.ranks() {
            [_] if is_running => progress.power_w.map(|watts| cell::metric(Some(watts), "W")),
            _ => summary
                .energy
                .power_avg_w
                .map(|watts| format!("mean {}", cell::metric(Some(watts), "W"))),
        };
        let cost = summary
            .cost
            .as_ref()
            .map(|cost| match cost.final_usd.filter(|_| is_running) {
                Some(last) => format!(
                    "{} of {}",
                    cell::usd(cost.total_usd),
                    cell::usd(Some(last.value))
                ),
                None => cell::usd(cost.total_usd),
            });
        let energy = &summary.energy;
        let basis = cell::basis(
            energy.basis.unwrap_or_default(),
            energy.modelled_j,
            energy.total_j,
        );
        let figures = [
            steps
                .step_ms
                .median
                .map(|ms| format!("{} a step", cell::duration(ms / 1e3))),
            rate(tokens, "tokens").or(rate(steps.samples_per_s, "samples")),
            summary
                .memory
                .as_ref()
                .map(|memory| format!("peak {}", cell::bytes(Some(memory.peak_bytes)))),
            power,
            summary
                .energy
                .total_j
                .map(|joules| format!("{} ({basis})", cell::metric(Some(joules), "J"))),
            cost,
        ];
        let figures = figures
            .into_iter()
            .flatten()
            .map(|figure| figure.replace(' ', "\u{a0}"));
        figures.collect::<Vec<_>>().join(" · ")
    }

    /// How the run stopped, its problems, its warnings and its advice. Each is one line, unless `is_whole`.
    fn messages(&self, width: u16, is_whole: bool) -> Vec<Line<'static>> {
        let (state, summary) = (self.run.state(), &self.summary);
        let (mut problems, mut others) = (Vec::new(), Vec::new());
        if state != State::Running {
            problems.push((state.explanation(), color_of(state)));
        }
        for finding in &summary.findings {
            match headline(&finding.code) {
                Some(headline) => problems.push((
                    format!("{headline} [{}]: {}", finding.code, finding.message),
                    Color::Red,
                )),
                None => others.push((finding.to_string(), Color::Yellow)),
            }
        }
        if summary.findings.is_empty() && !state.is_dead() {
            problems.push(("No problem found.".to_owned(), Color::Reset));
        }
        for advice in &summary.advice {
            let saving = advice
                .saving_percent
                .map(|_| format!(" saves {}", cell::percent(advice.saving_percent)));
            others.push((
                format!(
                    "advice[{}]{}: {}",
                    advice.code,
                    saving.unwrap_or_default(),
                    advice.message
                ),
                Color::Cyan,
            ));
        }
        let lines = |(text, color): (String, Color)| match is_whole {
            true => wrapped(&text, width, color.into()),
            false => vec![Line::styled(cell::printable(&text), color)],
        };
        problems.into_iter().chain(others).flat_map(lines).collect()
    }
}

fn wrapped(text: &str, width: u16, style: Style) -> Vec<Line<'static>> {
    let (text, options) = (
        cell::printable(text),
        textwrap::Options::new(width.into()).subsequent_indent("  "),
    );
    let lines = textwrap::wrap(&text, options).into_iter();
    lines
        .map(|line| Line::styled(line.replace('\u{a0}', " "), style))
        .collect()
}

fn color_of(state: State) -> Color {
    match state {
        State::Running => Color::Blue,
        State::Finished => Color::Green,
        State::Ended => Color::Yellow,
        State::Silent(_) | State::Died => Color::Red,
    }
}
