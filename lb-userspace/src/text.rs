//! Text for people. Much of it comes from the cluster, a certificate or a process name, and must stay mere text.

use std::{
    borrow::Cow,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

/// Whether a character could start a line, command a terminal, or reorder what is around it.
fn is_unsafe(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes those characters as JSON would, so that a line of JSON keeps its meaning.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unsafe) {
        return text.into();
    }
    text.chars()
        .map(|c| if is_unsafe(c) { format!("\\u{:04x}", c as u32) } else { c.into() })
        .collect::<String>()
        .into()
}

/// The same for text whose line breaks are our own.
pub fn printable_lines(text: &str) -> String {
    text.split('\n').map(printable).collect::<Vec<_>>().join("\n")
}

pub fn since_1970() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// A duration in its two largest units, as in `3h 12m`.
pub fn rough_duration(seconds: u64) -> String {
    let exact = humantime::format_duration(Duration::from_secs(seconds)).to_string();
    exact.split(' ').take(2).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hostile_text_is_escaped_and_json_keeps_its_meaning() {
        let hostile = "é\n\u{1b}[2J\u{9b}\u{202e}";
        assert_eq!(printable(hostile), "é\\u000a\\u001b[2J\\u009b\\u202e");
        let json = printable(&serde_json::to_string(hostile).unwrap()).into_owned();
        assert!(!json.contains(is_unsafe) && serde_json::from_str::<String>(&json).unwrap() == hostile);
    }

    #[test]
    fn a_duration_has_at_most_two_units() {
        assert_eq!([rough_duration(0), rough_duration(11_525)], ["0s", "3h 12m"]);
    }
}
