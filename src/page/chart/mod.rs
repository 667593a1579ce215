//! Charts as plain data. `draw` turns one into SVG.

mod draw;
mod scale;
#[cfg(test)]
mod tests;
mod text;

pub use scale::Axis;

/// The most points that one line or band keeps, and that all scattered points keep together.
const MOST_IN_A_LINE: usize = 1000;
const MOST_SCATTERED: usize = 3000;
const BINS: usize = 40;

/// Series of one name share a colour and an entry in the legend. The empty name has no entry.
///
/// Values that an axis cannot show are left out: those that are not finite, and on a logarithmic axis those
/// that are not positive.
#[derive(Clone, Debug)]
pub struct Chart {
    title: String,
    note: String,
    x: Axis,
    /// None where the chart has named `rows`.
    y: Option<Axis>,
    rows: Vec<String>,
    series: Vec<Series>,
}

#[derive(Clone, Debug)]
struct Series {
    name: String,
    style: Style,
    data: Vec<Datum>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Style {
    Line,
    Dashed,
    Band,
    Scatter,
    /// Only `x` counts, until `Chart::binned` makes `Bars` of it.
    Histogram,
    Bars,
    Whiskers,
    MarkX,
    MarkY,
}

/// A box from `low` to `high` around a point. For a plain point, all three are the same.
#[derive(Clone, Copy, Debug)]
struct Datum {
    at: (f64, f64),
    low: (f64, f64),
    high: (f64, f64),
}

impl Datum {
    fn point(at: (f64, f64)) -> Self {
        Self { at, low: at, high: at }
    }
}

impl Chart {
    /// An axis is its label, or an [`Axis`].
    pub fn new(title: &str, x: impl Into<Axis>, y: impl Into<Axis>) -> Self {
        Self { y: Some(y.into()), ..Self::rows(title, x) }
    }

    /// A chart of named rows, for [`estimate`](Self::estimate) and [`mark_x`](Self::mark_x).
    pub fn rows(title: &str, x: impl Into<Axis>) -> Self {
        Self { title: title.into(), note: String::new(), x: x.into(), y: None, rows: vec![], series: vec![] }
    }

    /// Small text below the title.
    pub fn note(self, note: &str) -> Self {
        Self { note: note.into(), ..self }
    }

    /// A line of few points shows them as dots too.
    pub fn line(self, name: &str, points: impl IntoIterator<Item = (f64, f64)>) -> Self {
        self.with(name, Style::Line, points.into_iter().map(Datum::point))
    }

    pub fn dashed(self, name: &str, points: impl IntoIterator<Item = (f64, f64)>) -> Self {
        self.with(name, Style::Dashed, points.into_iter().map(Datum::point))
    }

    /// Shades from `low` to `high` at each `(x, low, high)`.
    pub fn band(self, name: &str, spans: impl IntoIterator<Item = (f64, f64, f64)>) -> Self {
        let datum = |(x, low, high)| Datum { at: (x, high), low: (x, low), high: (x, high) };
        self.with(name, Style::Band, spans.into_iter().map(datum))
    }

    /// Call it once for each class.
    pub fn scatter(self, name: &str, points: impl IntoIterator<Item = (f64, f64)>) -> Self {
        self.with(name, Style::Scatter, points.into_iter().map(Datum::point))
    }

    /// The fraction of the values in each bin. A chart's histograms share their bins.
    pub fn histogram(self, name: &str, values: impl IntoIterator<Item = f64>) -> Self {
        self.with(name, Style::Histogram, values.into_iter().map(|value| Datum::point((value, 1.0))))
    }

    /// A dot with an upright interval at each `(x, y, low, high)`.
    pub fn whiskers(self, name: &str, points: impl IntoIterator<Item = (f64, f64, f64, f64)>) -> Self {
        let datum = |(x, y, low, high)| Datum { at: (x, y), low: (x, low), high: (x, high) };
        self.with(name, Style::Whiskers, points.into_iter().map(datum))
    }

    /// A dot with its interval, in a chart of [`rows`](Self::rows). Several names may share a row.
    pub fn estimate(mut self, row: &str, name: &str, value: f64, interval: Option<(f64, f64)>) -> Self {
        let place = self.rows.iter().position(|known| known == row).unwrap_or(self.rows.len());
        if place == self.rows.len() {
            self.rows.push(row.into());
        }
        let (y, (low, high)) = (place as f64, interval.unwrap_or((value, value)));
        self.with(name, Style::Whiskers, [Datum { at: (value, y), low: (low, y), high: (high, y) }])
    }

    /// An upright line across the chart, such as zero or a threshold.
    pub fn mark_x(self, name: &str, x: f64) -> Self {
        self.with(name, Style::MarkX, [Datum::point((x, f64::NAN))])
    }

    pub fn mark_y(self, name: &str, y: f64) -> Self {
        self.with(name, Style::MarkY, [Datum::point((f64::NAN, y))])
    }

    /// An `<svg>` element for a page, which is also a whole `.svg` file.
    pub fn svg(&self) -> String {
        draw::svg(&self.clone().binned().thinned())
    }

    fn with(mut self, name: &str, style: Style, data: impl IntoIterator<Item = Datum>) -> Self {
        let shown = |&Datum { at: (x, y), .. }: &Datum| {
            (style == Style::MarkY || self.x.shows(x))
                && (style == Style::MarkX || self.y.as_ref().is_none_or(|axis| axis.shows(y)))
        };
        let data = data.into_iter().filter(shown).collect();
        self.series.push(Series { name: name.into(), style, data });
        self
    }

    fn data_of(&self, style: Style) -> impl Iterator<Item = &Datum> {
        self.series.iter().filter(move |series| series.style == style).flat_map(|series| &series.data)
    }

    fn binned(mut self) -> Self {
        let (start, end) = scale::extent(self.data_of(Style::Histogram).map(|datum| datum.at.0), (0.0, 1.0));
        let width = (end - start) / BINS as f64;
        for series in self.series.iter_mut().filter(|series| series.style == Style::Histogram) {
            let mut counts = [0usize; BINS];
            for datum in &series.data {
                counts[(((datum.at.0 - start) / width) as usize).min(BINS - 1)] += 1;
            }
            let total = series.data.len() as f64;
            let bars = counts.iter().enumerate().filter(|(_, count)| **count > 0).map(|(bin, &count)| {
                let (left, share) = (start + bin as f64 * width, count as f64 / total);
                Datum { at: (left, share), low: (left, 0.0), high: (left + width, share) }
            });
            (series.style, series.data) = (Style::Bars, bars.collect());
        }
        self
    }

    /// Keeps evenly spaced points and the last, so that a chart's size has a bound.
    fn thinned(mut self) -> Self {
        let scattered = self.data_of(Style::Scatter).count();
        for Series { style, data, .. } in &mut self.series {
            let stride = match style {
                Style::Scatter => scattered.div_ceil(MOST_SCATTERED),
                _ => data.len().div_ceil(MOST_IN_A_LINE),
            };
            let kept = (0..data.len()).filter(|index| index % stride == 0 || index + 1 == data.len());
            *data = kept.map(|index| data[index]).collect();
        }
        self
    }
}
