//! Numbers as a page shows them. What is not finite shows as a dash.

const MISSING: &str = "–";

/// Four significant digits, or all before the point.
pub fn number(value: f64) -> String {
    match value.abs() {
        size if !size.is_finite() => MISSING.into(),
        0.0 => "0".into(),
        size if (1e-3..1e9).contains(&size) => {
            format!("{value:.*}", (3.0 - size.log10().floor()).max(0.0) as usize)
        }
        _ => format!("{value:.2e}"),
    }
}

pub fn percent(fraction: f64) -> String {
    if fraction.is_finite() { format!("{:.2}%", 100.0 * fraction) } else { MISSING.into() }
}

pub fn duration(seconds: f64) -> String {
    let whole = seconds.round() as u64;
    match whole {
        _ if !seconds.is_finite() => MISSING.into(),
        0..60 => format!("{seconds:.1} s"),
        60..3600 => format!("{} min {} s", whole / 60, whole % 60),
        _ => format!("{} h {} min", whole / 3600, whole / 60 % 60),
    }
}

#[test]
fn numbers_are_short() {
    let shown = [0.0, -0.012345, 3.0, 12345.6, 2e-5, f64::NAN].map(number);
    assert_eq!(shown, ["0", "-0.01235", "3.000", "12346", "2.00e-5", "–"]);
    assert_eq!([1.26, 59.7, 3725.0].map(duration), ["1.3 s", "1 min 0 s", "1 h 2 min"]);
}
