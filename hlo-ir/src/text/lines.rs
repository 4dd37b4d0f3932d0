//! From an offset in a text to its line and column.

use crate::Span;

/// Counts lines from the place asked for last. A table of all lines could be several times the size of the text.
pub(super) struct Lines<'a> {
    text: &'a str,
    offset: usize,
    line: usize,
    line_start: usize,
}

impl<'a> Lines<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, offset: 0, line: 1, line_start: 0 }
    }

    pub fn span(&mut self, offset: usize) -> Span {
        let between = &self.text.as_bytes()[self.offset.min(offset)..self.offset.max(offset)];
        let crossed = between.iter().filter(|&&byte| byte == b'\n').count();
        if crossed > 0 {
            self.line = if offset > self.offset { self.line + crossed } else { self.line - crossed };
            self.line_start = self.text[..offset].rfind('\n').map_or(0, |newline| newline + 1);
        }
        self.offset = offset;
        Span { line: self.line as u32, column: (offset - self.line_start) as u32 + 1 }
    }
}

#[cfg(test)]
mod tests {
    use super::Lines;

    #[test]
    fn places_are_found_in_any_order() {
        let mut lines = Lines::new("ab\n\ncd\ne");
        for (offset, expected) in [(5, (3, 2)), (4, (3, 1)), (1, (1, 2)), (2, (1, 3)), (8, (4, 2)), (3, (2, 1))] {
            let span = lines.span(offset);
            assert_eq!((span.line, span.column), expected, "{offset}");
        }
    }
}
