//! A chart as SVG: from the top, the title, the note, the legend and the plot.

use anyhow::Result;
use maud::{PreEscaped, html};
use plotters::coord::Shift;
use plotters::coord::ranged1d::Ranged;
use plotters::element::DashedPathElement;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::scale::Scale;
use super::{Chart, Series, Style, text};

/// Lengths are in units of about a pixel on a phone.
const WIDTH: f64 = 400.0;
const PLOT_HEIGHT: f64 = 200.0;
const BELOW_PLOT: f64 = 44.0;
const EDGE: f64 = 10.0;
const LINE: f64 = 17.0;
const SWATCH: f64 = 18.0;
const TITLE_SIZE: f64 = 14.0;
/// Bold and larger.
const TITLE_WIDENING: f64 = 1.2;
const ROW_LABEL_ROOM: f64 = 140.0;
const ROOM_OF_AN_ESTIMATE: f64 = 12.0;
/// Plotters draws on whole coordinates, so a unit is several of them, or curves would be ragged.
const FINE: f64 = 5.0;
/// The width of a file that is shown by itself, in pixels.
const SHOWN_WIDTH: f64 = 520.0;
const MOST_DOTS_ON_A_LINE: usize = 20;
const MOST_IN_THE_LEGEND: usize = 24;

const INK: RGBColor = RGBColor(0x1f, 0x23, 0x28);
const MUTED: RGBColor = RGBColor(0x59, 0x63, 0x6e);
const GRID: RGBColor = RGBColor(0xe8, 0xe7, 0xe3);
/// The first six stay apart under the common kinds of colour blindness.
const COLOURS: [u32; 10] =
    [0x0072b2, 0xd55e00, 0x009e73, 0xcc79a7, 0xe69f00, 0x56b4e9, 0x5e3c99, 0x8c564b, 0x9aa61c, 0x444444];

type Canvas<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Plot<'a> = DrawingArea<SVGBackend<'a>, Cartesian2d<Scale, Scale>>;

fn fine(length: f64) -> i32 {
    (length * FINE).round() as i32
}

fn font(size: f64, weight: FontStyle, colour: RGBColor) -> TextStyle<'static> {
    // Plotters divides a size by this.
    FontDesc::new(FontFamily::SansSerif, size * FINE * 1.24, weight).color(&colour)
}

fn stroke(colour: impl Color, width: f64) -> ShapeStyle {
    colour.stroke_width(fine(width) as u32)
}

pub fn svg(chart: &Chart) -> String {
    let layout = Layout::new(chart);
    let (mut drawing, size) = (String::new(), (fine(WIDTH) as u32, fine(layout.height()) as u32));
    layout
        .draw(&SVGBackend::with_string(&mut drawing, size).into_drawing_area())
        .expect("a string takes anything");
    let svg = html! {
        svg xmlns="http://www.w3.org/2000/svg" role="img" aria-label=(layout.title.join(" ")) width=(SHOWN_WIDTH)
            height=((layout.height() * SHOWN_WIDTH / WIDTH).round()) viewBox={ "0 0 " (size.0) " " (size.1) }
            stroke-linejoin="round" { (PreEscaped(drawing)) }
    };
    svg.into_string()
}

struct Layout<'a> {
    chart: &'a Chart,
    /// Those that have a colour, in its order.
    names: Vec<&'a str>,
    title: Vec<String>,
    note: Vec<String>,
    /// Each entry's series, label, left end and line.
    legend: Vec<(Option<&'a Series>, String, f64, usize)>,
    rows: Vec<Vec<String>>,
    plot_height: f64,
}

impl<'a> Layout<'a> {
    fn new(chart: &'a Chart) -> Self {
        let mut names = Vec::new();
        for series in chart.series.iter().filter(|series| !series.is_mark()) {
            if !names.contains(&series.name.as_str()) {
                names.push(series.name.as_str());
            }
        }
        let rows: Vec<_> = chart.rows.iter().map(|row| text::wrapped(row, ROW_LABEL_ROOM)).collect();
        let lines = rows.iter().map(Vec::len).max().unwrap_or(1);
        let row_height = (lines as f64 * LINE).max(names.len() as f64 * ROOM_OF_AN_ESTIMATE) + EDGE;
        Self {
            chart,
            names,
            title: text::wrapped(&chart.title, (WIDTH - 2.0 * EDGE) / TITLE_WIDENING),
            note: text::wrapped(&chart.note, WIDTH - 2.0 * EDGE),
            legend: legend(chart),
            plot_height: if chart.y.is_some() { PLOT_HEIGHT } else { row_height * rows.len().max(1) as f64 },
            rows,
        }
    }

    /// The middle of a line of text above the plot.
    fn middle_of(line: usize) -> f64 {
        EDGE + (line as f64 + 0.5) * LINE + if line == 0 { 0.0 } else { 2.0 }
    }

    fn plot_top(&self) -> f64 {
        let legend = self.legend.last().map_or(0, |entry| entry.3 + 1);
        Self::middle_of(self.title.len() + self.note.len() + legend) + 2.0
    }

    fn height(&self) -> f64 {
        self.plot_top() + self.plot_height + BELOW_PLOT
    }

    fn colour(&self, series: &Series) -> RGBColor {
        let place = self.names.iter().position(|name| *name == series.name).filter(|_| !series.is_mark());
        place.map_or(MUTED, |place| {
            let [_, red, green, blue] = COLOURS[place % COLOURS.len()].to_be_bytes();
            RGBColor(red, green, blue)
        })
    }

    fn draw(&self, canvas: &Canvas) -> Result<()> {
        let plain = font(text::SIZE, FontStyle::Normal, MUTED);
        let write = |text: &str, style: &TextStyle, side: HPos, (x, y): (f64, f64)| {
            canvas.draw_text(text, &style.pos(Pos::new(side, VPos::Center)), (fine(x), fine(y)))
        };
        canvas.fill(&WHITE)?;
        let bold = font(TITLE_SIZE, FontStyle::Bold, INK);
        for (line, text) in self.title.iter().chain(&self.note).enumerate() {
            let style = if line < self.title.len() { &bold } else { &plain };
            write(text, style, HPos::Left, (EDGE, Self::middle_of(line)))?;
        }
        for (series, label, left, line) in &self.legend {
            let middle = Self::middle_of(self.title.len() + self.note.len() + line);
            series.map_or(Ok(()), |series| self.draw_swatch(canvas, series, (*left, middle)))?;
            write(label, &plain.color(&INK), HPos::Left, (left + SWATCH + 4.0, middle))?;
        }

        let corners = || {
            let data = self.chart.series.iter().flat_map(|series| &series.data);
            data.flat_map(|datum| [datum.at, datum.low, datum.high])
        };
        let (y, beside) = match &self.chart.y {
            Some(axis) => {
                let y = Scale::fit(axis, corners().map(|corner| corner.1));
                let beside = LINE + y.widest_label();
                (y, beside)
            }
            None => {
                let widest = self.rows.iter().flatten().map(|line| text::width(line)).fold(LINE, f64::max);
                (Scale::of_rows(self.rows.len()), widest)
            }
        };
        let x = Scale::fit(&self.chart.x, corners().map(|corner| corner.0));
        let (left, top) = (EDGE + beside + 8.0, self.plot_top());
        let right = WIDTH - (x.widest_label() / 2.0).max(EDGE) - 2.0;
        let mut frame = ChartBuilder::on(canvas)
            .margin_top(fine(top))
            .margin_right(fine(WIDTH - right))
            .x_label_area_size(fine(BELOW_PLOT))
            .y_label_area_size(fine(left))
            .build_cartesian_2d(x.within(right - left), y)?;
        frame
            .configure_mesh()
            .bold_line_style(stroke(GRID, 1.0))
            .axis_style(stroke(MUTED.mix(0.6), 1.0))
            .set_all_tick_mark_size(fine(3.0))
            .label_style(plain.clone())
            .draw()?;

        let centre = ((left + right) / 2.0, top + self.plot_height / 2.0);
        let x_label = text::fitted(&self.chart.x.label, WIDTH - 2.0 * EDGE);
        let across = centre.0.min(WIDTH - EDGE - text::width(&x_label) / 2.0);
        write(&x_label, &plain, HPos::Center, (across, self.height() - 13.0))?;
        if let Some(axis) = &self.chart.y {
            let upright = plain.transform(FontTransform::Rotate270);
            write(
                &text::fitted(&axis.label, PLOT_HEIGHT + LINE),
                &upright,
                HPos::Center,
                (EDGE + 4.0, centre.1),
            )?;
        }
        for (row, lines) in self.rows.iter().enumerate() {
            let middle = top + self.plot_height * (row as f64 + 0.5) / self.rows.len() as f64;
            for (line, text) in lines.iter().enumerate() {
                let down = middle + LINE * (line as f64 + 0.5 - lines.len() as f64 / 2.0);
                write(text, &plain.color(&INK), HPos::Right, (left - 8.0, down))?;
            }
        }
        if self.chart.series.iter().all(|series| series.data.is_empty() || series.is_mark()) {
            write("No data", &plain, HPos::Center, centre)?;
        }
        let (bands, others): (Vec<_>, Vec<_>) =
            self.chart.series.iter().partition(|series| series.style == Style::Band);
        bands.into_iter().chain(others).try_for_each(|series| self.draw_series(frame.plotting_area(), series))
    }

    fn draw_swatch(&self, canvas: &Canvas, series: &Series, (left, middle): (f64, f64)) -> Result<()> {
        let colour = self.colour(series);
        let at = |across: f64, down: f64| (fine(left + across), fine(middle + down));
        let ends = [at(0.0, 0.0), at(SWATCH, 0.0)];
        match series.style {
            Style::Line => canvas.draw(&PathElement::new(ends, stroke(colour, 2.4))),
            Style::Dashed | Style::MarkX | Style::MarkY => {
                canvas.draw(&DashedPathElement::new(ends, fine(4.0), fine(3.0), stroke(colour, 2.0)))
            }
            Style::Scatter | Style::Whiskers => {
                canvas.draw(&Circle::new(at(12.0, 0.0), fine(4.0), colour.filled()))
            }
            _ => canvas.draw(&Rectangle::new([at(4.0, -5.0), at(SWATCH, 5.0)], colour.mix(0.55).filled())),
        }?;
        Ok(())
    }

    fn draw_series(&self, plot: &Plot, series: &Series) -> Result<()> {
        let (colour, data) = (self.colour(series), &series.data);
        let points = || data.iter().map(|datum| datum.at);
        let dots = |radius: f64, opacity: f64| {
            points()
                .try_for_each(|at| plot.draw(&Circle::new(at, fine(radius), colour.mix(opacity).filled())))
        };
        let dashes = |points: Vec<(f64, f64)>, width: f64| {
            plot.draw(&DashedPathElement::new(points, fine(5.0), fine(3.0), stroke(colour, width)))
        };
        let (across, up) = (plot.as_coord_spec().x_spec().range(), plot.as_coord_spec().y_spec().range());
        match series.style {
            _ if data.is_empty() => {}
            Style::Line | Style::Dashed => {
                match series.style {
                    Style::Line => {
                        plot.draw(&PathElement::new(Vec::from_iter(points()), stroke(colour, 1.6)))?
                    }
                    _ => dashes(points().collect(), 1.6)?,
                }
                if data.len() <= MOST_DOTS_ON_A_LINE {
                    dots(2.2, 1.0)?;
                }
            }
            Style::Band => {
                let outline =
                    data.iter().map(|datum| datum.low).chain(data.iter().rev().map(|datum| datum.high));
                plot.draw(&Polygon::new(Vec::from_iter(outline), colour.mix(0.16).filled()))?;
            }
            Style::Scatter => dots(if data.len() <= MOST_DOTS_ON_A_LINE { 3.0 } else { 1.6 }, 0.65)?,
            Style::Histogram | Style::Bars => {
                for datum in data {
                    plot.draw(&Rectangle::new([datum.low, datum.high], colour.mix(0.55).filled()))?;
                }
            }
            Style::Whiskers => {
                // Those of one row stand below each other.
                let place = self.names.iter().position(|name| *name == series.name).unwrap_or(0) as f64;
                let row_height = self.plot_height / self.rows.len() as f64;
                let drop = (place - (self.names.len() - 1) as f64 / 2.0) * ROOM_OF_AN_ESTIMATE / row_height;
                let moved = |(x, y): (f64, f64)| (x, if self.rows.is_empty() { y } else { y + drop });
                for datum in data {
                    let ends = [datum.low, datum.high].map(moved);
                    if !ends.iter().any(|(x, y)| x.is_nan() || y.is_nan()) {
                        plot.draw(&PathElement::new(ends, stroke(colour, 1.8)))?;
                    }
                    plot.draw(&Circle::new(moved(datum.at), fine(3.6), colour.filled()))?;
                }
            }
            Style::MarkX => dashes(vec![(data[0].at.0, up.start), (data[0].at.0, up.end)], 1.2)?,
            Style::MarkY => dashes(vec![(across.start, data[0].at.1), (across.end, data[0].at.1)], 1.2)?,
        }
        Ok(())
    }
}

impl Series {
    fn is_mark(&self) -> bool {
        matches!(self.style, Style::MarkX | Style::MarkY)
    }
}

/// Sets the entries in lines, like words.
fn legend(chart: &Chart) -> Vec<(Option<&Series>, String, f64, usize)> {
    let mut named: Vec<&Series> = Vec::new();
    for series in chart.series.iter().filter(|series| !series.name.is_empty() && !series.data.is_empty()) {
        match named.iter_mut().find(|known| known.name == series.name) {
            Some(known) if known.style == Style::Band => *known = series,
            Some(_) => {}
            None => named.push(series),
        }
    }
    let label = |series: &Series| text::fitted(&series.name, WIDTH - 2.0 * EDGE - SWATCH - 4.0);
    let shown = named.iter().take(MOST_IN_THE_LEGEND).map(|&series| (Some(series), label(series)));
    let more = named.len().checked_sub(MOST_IN_THE_LEGEND).filter(|&more| more > 0);
    let (mut left, mut line) = (EDGE, 0);
    let placed = shown.chain(more.map(|more| (None, format!("and {more} more")))).map(|(series, label)| {
        let width = SWATCH + 4.0 + text::width(&label);
        if left > EDGE && left + width > WIDTH - EDGE {
            (left, line) = (EDGE, line + 1);
        }
        let entry = (series, label, left, line);
        left += width + EDGE;
        entry
    });
    placed.collect()
}
