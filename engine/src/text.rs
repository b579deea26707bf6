//! Text to and from people: showing theirs so that nothing hides in it, and times and counts in words.

use std::time::Duration;

use chrono::{DateTime, NaiveDate, NaiveTime};
use icu_properties::props::{DefaultIgnorableCodePoint, GeneralCategory};
use icu_properties::{CodePointMapData, CodePointSetData};

use crate::Timestamp;
use crate::limits::{Invalid, Problem};
use crate::time::millis;

/// Whether a reader could miss this character, take it for a space, or have a line reordered by it.
pub fn is_invisible(c: char) -> bool {
    use GeneralCategory::{Control, Format, LineSeparator, ParagraphSeparator, SpaceSeparator};
    const BLANK_BRAILLE: char = '\u{2800}';
    if c.is_ascii() {
        return c.is_ascii_control();
    }
    let category = CodePointMapData::<GeneralCategory>::new().get(c);
    matches!(category, Control | Format | LineSeparator | ParagraphSeparator | SpaceSeparator)
        || CodePointSetData::new::<DefaultIgnorableCodePoint>().contains(c)
        || c == BLANK_BRAILLE
}

/// Spells out each invisible character as JSON does. Inside a JSON string that changes no value.
pub fn escape(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '\n' => safe.push_str("\\n"),
            c if is_invisible(c) => {
                safe.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            }
            c => safe.push(c),
        }
    }
    safe
}

/// A time as people say it, such as `in 3h` or `12m ago`.
pub fn relative(time: Timestamp) -> String {
    let now = Timestamp::wall_clock();
    let span = match time.since(now).max(now.since(time)).as_secs() {
        0 => return "just now".into(),
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", (seconds + 43_200) / 86_400),
    };
    if time > now { format!("in {span}") } else { format!("{span} ago") }
}

/// A number with its noun, such as `1 run` or `2 runs`.
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The start of a period: a day in UTC, an RFC 3339 time, or how long ago, such as `7d`.
pub fn period_start(text: &str) -> Result<Timestamp, Invalid> {
    period_bound(text.trim(), Duration::ZERO)
}

/// The end of a period, which is not part of it. A day is part of it.
pub fn period_end(text: &str) -> Result<Timestamp, Invalid> {
    period_bound(text.trim(), Duration::from_secs(86_400))
}

fn period_bound(text: &str, into_day: Duration) -> Result<Timestamp, Invalid> {
    let midnight =
        |day: NaiveDate| Timestamp(day.and_time(NaiveTime::MIN).and_utc().timestamp_millis()) + into_day;
    // Any other order of day and month, or a year of two digits, is ambiguous.
    let day = text.parse().ok().filter(|_| text.find('-') == Some(4)).map(midnight);
    let time = || DateTime::parse_from_rfc3339(text).ok().map(|time| Timestamp(time.timestamp_millis()));
    let ago = || {
        Some(Timestamp(
            Timestamp::wall_clock()
                .0
                .saturating_sub_unsigned(millis(humantime::parse_duration(text).ok()?))
                .max(0),
        ))
    };
    day.or_else(time).or_else(ago).ok_or_else(|| Problem::NotATime.of(format!("{text:?}")))
}
