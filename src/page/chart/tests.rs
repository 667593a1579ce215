use super::*;

fn texts(chart: &Chart) -> Vec<String> {
    chart.svg().lines().filter(|line| !line.starts_with('<')).map(String::from).collect()
}

#[test]
fn any_two_values_draw_on_any_axis() {
    let values =
        [0.0, 1.0, 1.0 + 1e-15, 1.00002, -3.0, 1e-320, 1e-99, 1e17, 1e100, -1e100, f64::MAX, f64::NAN];
    let values = [&values[..], &[f64::INFINITY]].concat();
    for axis in [Axis::new("a"), Axis::new("a").log(), Axis::new("a").percent().whole()] {
        for (&a, &b) in values.iter().flat_map(|a| values.iter().map(move |b| (a, b))) {
            let points = [(a, b), (b, a)];
            let chart = Chart::new("t", axis.clone(), axis.clone()).line("l", points).dashed("d", points);
            let chart = chart.band("b", [(a, a, b)]).scatter("s", points).whiskers("w", [(a, a, a, b)]);
            let rows = Chart::rows("t", axis.clone()).estimate("r", "e", a, Some((b, a))).mark_x("m", b);
            let histogram = Chart::new("t", axis.clone(), "y").histogram("h", [a, b]).mark_y("m", a);
            for svg in [chart, rows, histogram].map(|chart| chart.svg()) {
                assert!(svg.ends_with("</svg>") && !svg.contains("NaN") && svg.len() < 100_000, "{a} {b}");
            }
        }
    }
}

#[test]
fn an_empty_chart_says_so_and_keeps_its_labels() {
    let texts = texts(&Chart::new("Title", "Across", "Up").line("Nothing", [(1.0, f64::NAN)]));
    assert!(["Title", "Across", "Up", "No data"].iter().all(|text| texts.contains(&text.to_string())));
    assert!(!texts.contains(&"Nothing".into()));
}

#[test]
fn ticks_are_round() {
    let ticks = |axis: Axis, low: f64, high: f64| {
        texts(&Chart::rows("", axis).estimate("", "", low, Some((low, high)))).join(" ").trim().to_string()
    };
    assert_eq!(ticks(Axis::new(""), -0.1, 0.3), "-0.1 0 0.1 0.2 0.3");
    assert_eq!(ticks(Axis::new("").whole(), 1.0, 3.0), "1 2 3");
    assert_eq!(ticks(Axis::new(""), 1.0, 1e6), "0 200k 400k 600k 800k 1M");
    assert_eq!(ticks(Axis::new(""), 0.0, 2e-5), "0 5e-6 1e-5 1.5e-5 2e-5");
    assert_eq!(ticks(Axis::new("").log().percent(), 1e-3, 1.0), "0.1% 1% 10% 100%");
}

#[test]
fn a_chart_of_a_great_many_points_stays_small() {
    let points = || (0..100_000).map(|step| (f64::from(step), f64::from(step % 97)));
    assert!(Chart::new("t", "x", "y").line("l", points()).scatter("s", points()).svg().len() < 400_000);
}

#[test]
fn histograms_share_their_bins_and_show_fractions() {
    let chart =
        Chart::new("t", "x", "y").histogram("a", [0.0, 0.5, 0.9, 40.0]).histogram("b", [7.5]).binned();
    let bars: Vec<_> = chart.data_of(Style::Bars).map(|bar| (bar.low.0, bar.high.0, bar.high.1)).collect();
    assert_eq!(bars, [(0.0, 1.0, 0.75), (39.0, 40.0, 0.25), (7.0, 8.0, 1.0)]);
}

#[test]
fn long_text_loses_its_middle() {
    assert_eq!(text::fitted("runs/a-very-long-name/seed-1", 110.0), "runs/a…seed-1");
    assert_eq!(text::fitted("a\0b", 100.0), "a b");
}
