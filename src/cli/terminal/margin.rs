//! Keeps a progress bar off the last columns. A bar fills the width that it is given, so a
//! terminal's echo of `^C` would start a new line, and the wrong line would be cleared.

use console::Term;
use indicatif::TermLike;
use std::io::Result;

const MARGIN: u16 = 4;

#[derive(Debug)]
pub struct WithMargin(Term);

impl WithMargin {
    pub fn stderr() -> Self {
        Self(Term::buffered_stderr())
    }
}

impl TermLike for WithMargin {
    fn width(&self) -> u16 {
        self.0.size().1.saturating_sub(MARGIN).max(1)
    }

    fn move_cursor_up(&self, cells: usize) -> Result<()> {
        self.0.move_cursor_up(cells)
    }

    fn move_cursor_down(&self, cells: usize) -> Result<()> {
        self.0.move_cursor_down(cells)
    }

    fn move_cursor_right(&self, cells: usize) -> Result<()> {
        self.0.move_cursor_right(cells)
    }

    fn move_cursor_left(&self, cells: usize) -> Result<()> {
        self.0.move_cursor_left(cells)
    }

    fn write_line(&self, text: &str) -> Result<()> {
        self.0.write_line(text)
    }

    fn write_str(&self, text: &str) -> Result<()> {
        self.0.write_str(text)
    }

    fn clear_line(&self) -> Result<()> {
        self.0.clear_line()
    }

    fn flush(&self) -> Result<()> {
        self.0.flush()
    }
}
