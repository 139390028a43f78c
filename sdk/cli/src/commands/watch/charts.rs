//! A run's curves as charts of Braille dots.

use candle_meter_analysis::cell;
use candle_meter_record::{DEFAULT_PHASE, Finding, LOSS};
use candle_meter_report::{Curve, History, Position};
use ratatui::buffer::Buffer;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::symbols::Marker;
use ratatui::text::{Line, Span};
use ratatui::widgets::{Axis, Chart, Dataset, GraphType, Widget};

const COLORS: [Color; 4] = [Color::Blue, Color::Yellow, Color::Green, Color::Magenta];

type Show = fn(f64) -> String;

/// A horizontal axis: where a moment is on it, and its label.
#[derive(Clone, Copy)]
struct Horizontal(fn(Position) -> f64, Show);

const STEPS: Horizontal = Horizontal(|at| at.step, |step| format!("step {step:.0}"));
const TIME: Horizontal = Horizontal(|at| at.seconds, cell::duration);

/// One chart.
pub(super) struct Plot {
    /// Its name, and each line's latest value.
    title: Line<'static>,
    lines: Vec<Vec<(f64, f64)>>,
    /// Where each problem began.
    marks: Vec<f64>,
    labels: [Show; 2],
    starts_at_zero: bool,
}

/// The loss, the program's other values, and then the step's time, the memory and the power.
pub(super) fn plots(history: &History, findings: &[Finding]) -> Vec<Plot> {
    let marks: Vec<_> = findings
        .iter()
        .filter_map(|finding| history.position_of(finding))
        .collect();
    let mut values: Vec<_> = history.values.iter().collect();
    values.sort_by_key(|(name, _)| *name != LOSS);
    let values = values.into_iter().map(|(name, phases)| {
        let mut curves: Vec<_> = phases
            .iter()
            .map(|(phase, curve)| {
                (
                    if **phase == *DEFAULT_PHASE {
                        ""
                    } else {
                        &**phase
                    },
                    curve,
                )
            })
            .collect();
        curves.sort_by_key(|&(phase, _)| phase);
        Plot::new(
            name,
            &curves,
            STEPS,
            |value| cell::value(Some(value)),
            &marks,
        )
    });
    let memory = if history.is_gpu_memory {
        "GPU memory"
    } else {
        "resident memory"
    };
    let sensors = history
        .power_w
        .iter()
        .map(|(label, curve)| (label.split(", ").next().unwrap_or(label), curve));
    let own = [
        Plot::new(
            "step time",
            &[("", &history.step_ms)],
            STEPS,
            |ms| cell::duration(ms / 1e3),
            &marks,
        ),
        Plot::new(
            memory,
            &[("", &history.memory_bytes)],
            TIME,
            |bytes| cell::bytes(Some(bytes as u64)),
            &marks,
        ),
        Plot::new(
            "power",
            &sensors.collect::<Vec<_>>(),
            TIME,
            |watts| cell::metric(Some(watts), "W"),
            &marks,
        ),
    ];
    // Otherwise a small change of a size would fill its chart.
    let own = own.into_iter().flatten().map(|plot| Plot {
        starts_at_zero: true,
        ..plot
    });
    values.flatten().chain(own).collect()
}

impl Plot {
    /// `None` if no curve has a value.
    fn new(
        name: &str,
        curves: &[(&str, &Curve)],
        Horizontal(x, x_label): Horizontal,
        show: Show,
        marks: &[Position],
    ) -> Option<Self> {
        let (mut title, mut lines) = (Line::from(cell::printable(name).bold()), Vec::new());
        let curves = curves
            .iter()
            .filter_map(|(label, curve)| Some((label, curve.latest()?, curve.points())));
        for ((label, latest, points), color) in curves.zip(COLORS.into_iter().cycle()) {
            let text = format!("{} {}", cell::printable(label), show(latest));
            title.push_span(Span::styled(format!("  {}", text.trim_start()), color));
            lines.push(
                points
                    .iter()
                    .map(|point| (x(point.at), point.mean))
                    .collect(),
            );
        }
        (!lines.is_empty()).then(|| Self {
            title,
            lines,
            marks: marks.iter().copied().map(x).collect(),
            labels: [x_label, show],
            starts_at_zero: false,
        })
    }

    pub(super) fn draw(&self, area: Rect, buffer: &mut Buffer) {
        let [title, body] = area.layout(&Layout::vertical([Length(1), Fill(1)]));
        (&self.title).render(title, buffer);
        let points = || self.lines.iter().flatten();
        let Some((xs, ys)) = bounds(points().map(|point| point.0)).zip(bounds(
            points()
                .map(|point| point.1)
                .chain(self.starts_at_zero.then_some(0.0)),
        )) else {
            return;
        };
        let marks: Vec<_> = self
            .marks
            .iter()
            .map(|&x| ys.map(|y| (x.clamp(xs[0], xs[1]), y)))
            .collect();
        let marks = marks.iter().map(|mark| (&mark[..], Color::Red));
        // A value that is not finite is a gap.
        let stretches =
            (self.lines.iter().zip(COLORS.into_iter().cycle())).flat_map(|(line, color)| {
                line.split(|point| !point.1.is_finite())
                    .map(move |stretch| (stretch, color))
            });
        let dataset = |(points, color)| {
            Dataset::default()
                .data(points)
                .marker(Marker::Braille)
                .graph_type(GraphType::Line)
                .fg(color)
        };
        let axis = |bounds: [f64; 2], show: Show| {
            Axis::default()
                .bounds(bounds)
                .labels(bounds.map(show))
                .style(Style::new().dim())
        };
        Chart::new(marks.chain(stretches).map(dataset).collect())
            .x_axis(axis(xs, self.labels[0]).labels_alignment(ratatui::layout::Alignment::Right))
            .y_axis(axis(ys, self.labels[1]))
            .render(body, buffer);
    }
}

/// The range of the finite values. A constant gets one from 0.
fn bounds(values: impl Iterator<Item = f64>) -> Option<[f64; 2]> {
    let finite = values
        .filter(|value| value.is_finite())
        .map(|value| [value; 2]);
    Some(
        match finite.reduce(|a, b| [a[0].min(b[0]), a[1].max(b[1])])? {
            [0.0, 0.0] => [0.0, 1.0],
            [low, high] if low == high => [low.min(0.0), high.max(0.0)],
            range => range,
        },
    )
}
