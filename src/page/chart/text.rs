//! Fitting text into a chart. The reader's font is unknown, so widths are those of a wide one.

/// The size of all text but the title, in the units of a chart that is 400 wide.
pub const SIZE: f64 = 13.0;

pub fn width(text: &str) -> f64 {
    let ems = |letter: char| match letter {
        'i' | 'j' | 'l' | 'f' | 't' | ' ' | '.' | ',' | ':' | '(' | ')' | '-' | '/' => 0.38,
        'm' | 'w' | 'M' | 'W' | '%' | '@' => 1.0,
        'a'..='z' | '0'..='9' | '_' => 0.63,
        '\0'..='\u{52f}' => 0.8,
        _ => 1.1,
    };
    SIZE * text.chars().map(ems).sum::<f64>()
}

/// One line that fits, without its middle if need be, and without the characters that XML forbids.
pub fn fitted(text: &str, room: f64) -> String {
    let allowed = |letter: char| !letter.is_control() && !matches!(letter, '\u{fffe}' | '\u{ffff}');
    let letters: Vec<char> = text.chars().map(|letter| if allowed(letter) { letter } else { ' ' }).collect();
    let whole = String::from_iter(&letters);
    if width(&whole) <= room {
        return whole;
    }
    let with_ends = |kept: usize| {
        String::from_iter(letters[..kept].iter().chain(&['…']).chain(&letters[letters.len() - kept..]))
    };
    (0..=letters.len() / 2).map(with_ends).take_while(|line| width(line) <= room).last().unwrap_or_default()
}

pub fn wrapped(text: &str, room: f64) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split_whitespace().map(|word| fitted(word, room)) {
        match lines.last_mut() {
            Some(line) if width(line) + width(" ") + width(&word) <= room => *line += &format!(" {word}"),
            _ => lines.push(word),
        }
    }
    lines
}
