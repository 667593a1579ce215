//! An axis: its range, and ticks whose labels have room.

use std::ops::Range;

use plotters::coord::ranged1d::{KeyPointHint, NoDefaultFormatting, Ranged, ValueFormatter};

use super::text;

/// Beyond these, differences between values overflow or vanish.
const LARGEST: f64 = 1e100;
const SMALLEST: f64 = 1e-100;
/// The free part of the range at each end.
const MARGIN: f64 = 0.03;
const MOST_TICKS: usize = 7;

#[derive(Clone, Debug, Default)]
pub struct Axis {
    pub(super) label: String,
    log: bool,
    percent: bool,
    whole: bool,
    included: Vec<f64>,
}

impl From<&str> for Axis {
    fn from(label: &str) -> Self {
        Self::new(label)
    }
}

impl Axis {
    pub fn new(label: &str) -> Self {
        Self { label: label.into(), ..Self::default() }
    }

    pub fn log(self) -> Self {
        Self { log: true, ..self }
    }

    /// Shows fractions as percentages.
    pub fn percent(self) -> Self {
        Self { percent: true, ..self }
    }

    /// Has ticks only at whole numbers, as for epochs.
    pub fn whole(self) -> Self {
        Self { whole: true, ..self }
    }

    /// Reaches this value, whatever the data.
    pub fn including(mut self, value: f64) -> Self {
        self.included.push(value);
        self
    }

    pub(super) fn shows(&self, value: f64) -> bool {
        value.abs() <= LARGEST && (!self.log || value >= SMALLEST)
    }

    fn position(&self, value: f64) -> f64 {
        if self.log { value.max(f64::MIN_POSITIVE).log10() } else { value }
    }

    /// The shortest text that tells ticks apart.
    fn tick_label(&self, value: f64) -> String {
        let (value, unit) = if self.percent { (100.0 * value, "%") } else { (value, "") };
        // Drops the noise in the last bits, and the sign of zero.
        let value = format!("{value:.8e}").parse().unwrap_or(value) + 0.0;
        match value.abs() {
            0.0 | 1e-3..1e4 => format!("{value}{unit}"),
            1e4..1e6 if !self.percent => format!("{}k", (value / 1e3) as f32),
            1e6..1e9 if !self.percent => format!("{}M", (value / 1e6) as f32),
            _ => format!("{value:e}{unit}"),
        }
    }
}

/// The least and the greatest, moved apart if they are too close to draw.
pub fn extent(values: impl Iterator<Item = f64>, of_none: (f64, f64)) -> (f64, f64) {
    let (low, high) =
        values.fold((f64::MAX, f64::MIN), |(low, high), value| (low.min(value), high.max(value)));
    let size = low.abs().max(high.abs());
    match () {
        _ if low > high => of_none,
        _ if size < SMALLEST => (-1.0, 1.0),
        _ if high - low < 1e-5 * size => (low - 0.05 * size, high + 0.05 * size),
        _ => (low, high),
    }
}

/// An axis fitted to its data, as plotters draws it.
#[derive(Clone)]
pub struct Scale {
    axis: Axis,
    /// The ends, as positions.
    low: f64,
    high: f64,
    ticks: Vec<f64>,
}

impl Scale {
    pub fn fit(axis: &Axis, values: impl Iterator<Item = f64>) -> Self {
        let shown = values.chain(axis.included.iter().copied()).filter(|&value| axis.shows(value));
        let (low, high) = extent(shown, if axis.log { (1.0, 10.0) } else { (0.0, 1.0) });
        let (low, high) = (axis.position(low), axis.position(high));
        let margin = MARGIN * (high - low);
        let mut scale = Self { axis: axis.clone(), low: low - margin, high: high + margin, ticks: vec![] };
        scale.ticks = scale.round_values(MOST_TICKS);
        scale
    }

    /// Row 0 is at the top.
    pub fn of_rows(count: usize) -> Self {
        Self { axis: Axis::default(), low: count.max(1) as f64 - 0.5, high: -0.5, ticks: vec![] }
    }

    /// Drops ticks until their labels fit side by side.
    pub fn within(mut self, width: f64) -> Self {
        for most in (2..MOST_TICKS).rev() {
            let room = |pair: &[f64]| width * (self.fraction(pair[1]) - self.fraction(pair[0]));
            if self.ticks.windows(2).any(|pair| room(pair) < self.widest_label() + 6.0) {
                self.ticks = self.round_values(most);
            }
        }
        self
    }

    pub fn widest_label(&self) -> f64 {
        self.ticks.iter().map(|&tick| text::width(&self.axis.tick_label(tick))).fold(0.0, f64::max)
    }

    fn fraction(&self, value: f64) -> f64 {
        (self.axis.position(value) - self.low) / (self.high - self.low)
    }

    fn round_values(&self, most: usize) -> Vec<f64> {
        let Range { start, end } = self.range();
        let mut ticks = Vec::new();
        if self.axis.log && self.high - self.low > 0.9 {
            let decades = self.low.floor() as i32..=self.high.ceil() as i32;
            let leading: &[f64] = match self.high - self.low {
                ..2.0 => &[1.0, 2.0, 5.0],
                2.0..3.0 => &[1.0, 3.0],
                _ => &[1.0],
            };
            ticks.extend(
                decades.flat_map(|decade| leading.iter().map(move |digit| digit * 10f64.powi(decade))),
            );
            ticks.retain(|tick| (start..=end).contains(tick));
            ticks = ticks.iter().copied().step_by(ticks.len().div_ceil(most).max(1)).collect();
        } else {
            // Plotters' own search never ends on some narrow ranges.
            let unit = 10f64.powf(((end - start) / most as f64).log10().floor());
            let multiples = |step: f64| (start / step).ceil() as i64..=(end / step).floor() as i64;
            let steps = [1.0, 2.0, 5.0, 10.0].map(|digit| digit * unit);
            let step = steps.into_iter().find(|&step| multiples(step).count() <= most).unwrap_or(20.0 * unit);
            ticks.extend(multiples(step).map(|multiple| multiple as f64 * step));
        }
        ticks.retain(|tick| !self.axis.whole || (tick - tick.round()).abs() < 1e-6);
        ticks
    }
}

impl Ranged for Scale {
    type FormatOption = NoDefaultFormatting;
    type ValueType = f64;

    /// What lies outside, as the end of an interval may, is drawn at the edge.
    fn map(&self, value: &f64, (start, end): (i32, i32)) -> i32 {
        start + (f64::from(end - start) * self.fraction(*value).clamp(0.0, 1.0)).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        if hint.weight().allow_light_points() { vec![] } else { self.ticks.clone() }
    }

    fn range(&self) -> Range<f64> {
        if self.axis.log { 10f64.powf(self.low)..10f64.powf(self.high) } else { self.low..self.high }
    }
}

impl ValueFormatter<f64> for Scale {
    fn format_ext(&self, value: &f64) -> String {
        self.axis.tick_label(*value)
    }
}
