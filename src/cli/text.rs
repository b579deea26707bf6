//! Text for people: safe on a terminal, aligned, and with times that they can read at a glance.

use anstyle::{AnsiColor, Style};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

pub use crate::text::{count, escape, relative};
use crate::{Resume, Status};

pub const PLAIN: Style = Style::new();
pub const STRONG: Style = Style::new().bold();
pub const FAINT: Style = Style::new().dimmed();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const NOTICE: Style = AnsiColor::Yellow.on_default();
pub const ALARM: Style = AnsiColor::Red.on_default().bold();

/// One word of a shell command.
pub fn quote(word: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_./:@#".contains(c);
    let bare = word.chars().all(plain) && !word.is_empty() && !word.starts_with('#');
    escape(&if bare { word.into() } else { shlex::try_quote(word).unwrap_or(word.into()) })
}

/// Escaped, and cut to `columns`.
pub fn brief(text: &str, columns: usize) -> String {
    let (head, mut width) = (escape(&text[..text.ceil_char_boundary(columns * 4)]), 0);
    let mut widths = head.char_indices().map(|(at, c)| {
        width += c.width().unwrap_or(0);
        (at, width)
    });
    match widths.find(|(_, width)| *width > columns) {
        Some((at, _)) => format!("{}…", &head[..at]),
        None if text.len() > columns * 4 => format!("{head}…"),
        None => head,
    }
}

pub fn status_style(status: Status) -> Style {
    match status {
        Status::Completed => GOOD,
        Status::Interrupted => NOTICE,
        Status::Failed => ALARM,
        _ => PLAIN,
    }
}

pub fn resume_style(resume: Resume) -> Style {
    match resume {
        Resume::SkipCompleted => GOOD,
        Resume::RequireHitl => NOTICE,
        Resume::Start | Resume::Retry | Resume::NotResumable => PLAIN,
    }
}

/// Rows in aligned columns. Cells are escaped here.
#[derive(Default)]
pub struct Table(Vec<Vec<(Style, String)>>);

impl Table {
    pub fn headed(titles: &[&str]) -> Self {
        Self(vec![titles.iter().map(|title| (FAINT, (*title).into())).collect()])
    }

    pub fn row<const N: usize>(&mut self, cells: [(Style, &str); N]) {
        self.0.push(cells.into_iter().map(|(style, text)| (style, escape(text))).collect());
    }
}

impl std::fmt::Display for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let columns = self.0.first().map_or(0, Vec::len);
        let width = |column| {
            self.0.iter().filter_map(|row| row.get(column)).map(|(_, text): &(_, String)| text.width()).max()
        };
        let widths: Vec<usize> = (0..columns.saturating_sub(1)).filter_map(width).collect();
        for (at, row) in self.0.iter().enumerate() {
            f.write_str(if at == 0 { "" } else { "\n" })?;
            for (column, (style, text)) in row.iter().enumerate() {
                let gap = widths.get(column).map_or(0, |width| width - text.width() + 2);
                write!(f, "{style}{text}{style:#}{}", " ".repeat(gap))?;
            }
        }
        Ok(())
    }
}
