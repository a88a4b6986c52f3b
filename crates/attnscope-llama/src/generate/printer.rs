//! Shows tokens as they come.

use crate::terminal;
use anyhow::Result;
use clap::ValueEnum;
use serde::Serialize;
use std::io::IsTerminal;

/// The columns of text that leave room for the margin on a terminal of 80.
const WIDTH: usize = 54;

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    /// Wrapped text, with each line's mean entropy and prefix mass in the margin
    Lines,
    /// The text alone
    Text,
    /// A line of JSON for each new token
    Json,
}

/// A new token, with the attention of the query that predicted it.
#[derive(Serialize)]
pub struct Token {
    pub position: u64,
    pub id: u32,
    pub text: String,
    pub entropy: f32,
    pub prefix_mass: f32,
}

/// Its methods tell whether anyone is still reading.
pub struct Printer {
    format: Format,
    margin: Margin,
}

impl Printer {
    pub fn new(format: Format) -> Self {
        Self { format, margin: Margin::default() }
    }

    pub fn prompt(&mut self, text: &str) -> Result<bool> {
        match self.format {
            Format::Lines => {
                let lines = self.margin.wrap(text, None);
                terminal::write(format_args!("{:WIDTH$} │   token entropy prefix\n{lines}", ""))
            }
            Format::Text => write_text(text),
            Format::Json => Ok(true),
        }
    }

    pub fn token(&mut self, token: &Token) -> Result<bool> {
        match self.format {
            Format::Lines => terminal::write(self.margin.wrap(&token.text, Some(token))),
            Format::Text => write_text(&token.text),
            Format::Json => terminal::write(serde_json::to_string(token)? + "\n"),
        }
    }

    pub fn finish(mut self) -> Result<()> {
        match self.format {
            Format::Lines => terminal::write(self.margin.end_line()).map(drop),
            Format::Text => terminal::write("\n").map(drop),
            Format::Json => Ok(()),
        }
    }
}

fn write_text(text: &str) -> Result<bool> {
    if std::io::stdout().is_terminal() {
        terminal::write(terminal::escape(text))
    } else {
        terminal::write(text)
    }
}

/// The line being written, and sums over its new tokens.
#[derive(Default)]
struct Margin {
    column: usize,
    tokens: u32,
    position: u64,
    entropy: f32,
    prefix_mass: f32,
}

impl Margin {
    fn wrap(&mut self, text: &str, mut token: Option<&Token>) -> String {
        let mut shown = String::new();
        for c in terminal::escape(text).replace('\t', "    ").chars() {
            // The rest of a word is not known yet, so break at a space that is near the edge.
            let soft_break = c == ' ' && self.column >= WIDTH - 12;
            if soft_break || (self.column == WIDTH && c != '\n') {
                shown += &self.end_line();
            }
            self.count(token.take());
            if c == '\n' {
                shown += &self.end_line();
            } else if !soft_break {
                shown.push(c);
                self.column += 1;
            }
        }
        // A token that is only part of a character has no text.
        self.count(token);
        shown
    }

    fn count(&mut self, token: Option<&Token>) {
        if let Some(token) = token {
            self.tokens += 1;
            self.position = token.position;
            self.entropy += token.entropy;
            self.prefix_mass += token.prefix_mass;
        }
    }

    fn end_line(&mut self) -> String {
        let Self { column, tokens, position, entropy, prefix_mass } = std::mem::take(self);
        let padding = " ".repeat(WIDTH - column);
        if tokens == 0 {
            return format!("{padding} │\n");
        }
        let [entropy, prefix_mass] = [entropy, prefix_mass].map(|sum| sum / tokens as f32);
        format!("{padding} │ {position:>7} {entropy:>7.2} {prefix_mass:>6.2}\n")
    }
}
