//! Errors in HLO text.

use std::fmt;

use super::lines::Lines;
use crate::Span;

/// The characters shown on each side of a fault. Dumps have lines of many thousands.
const CONTEXT: usize = 60;

/// HLO text that cannot be read. It prints with the line at fault and a caret under the place.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub struct ParseError {
    /// What is wrong.
    pub message: String,
    /// Where.
    pub span: Span,
    /// The line at fault. A long one is cut shortly after the fault.
    pub source_line: String,
}

impl ParseError {
    pub(super) fn new(text: &str, offset: usize, message: String) -> Self {
        let offset = text.floor_char_boundary(offset);
        let span = Lines::new(text).span(offset);
        let line = &text[offset + 1 - span.column as usize..text.ceil_char_boundary(offset + 3 * CONTEXT)];
        Self { message, span, source_line: line.lines().next().unwrap_or_default().into() }
    }
}

impl fmt::Display for ParseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}\n{}", self.span, self.message, excerpt(&self.source_line, self.span))
    }
}

/// The part of `line` around `span`, above a caret.
pub fn excerpt(line: &str, span: Span) -> String {
    let at = line.floor_char_boundary(span.column.saturating_sub(1) as usize);
    let (start, end) =
        (line.floor_char_boundary(at.saturating_sub(CONTEXT)), line.ceil_char_boundary(at + 2 * CONTEXT));
    let (opening, closing) = (if start > 0 { "..." } else { "" }, if end < line.len() { "..." } else { "" });
    let shown = line[start..end].replace(char::is_control, " ");
    let indent = opening.len() + line[start..at].chars().count();
    format!("  {opening}{shown}{closing}\n  {:indent$}^", "")
}

/// A hint that names the candidate most like `name`, or nothing if none is close.
pub(crate) fn did_you_mean<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    let limit = (name.len() / 3).clamp(1, 8);
    let lower = name.to_lowercase();
    let comparable =
        candidates.into_iter().filter(|other| name.len() < 200 && other.len().abs_diff(name.len()) <= limit);
    let closest = comparable.map(|other| (strsim::osa_distance(&lower, &other.to_lowercase()), other)).min();
    match closest {
        Some((distance, other)) if distance <= limit => format!("; did you mean `{other}`?"),
        _ => String::new(),
    }
}
