//! Which tokens a cache keeps.

use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, PartialEq)]
pub enum Policy {
    Dense,
    Bounded { keep_first: usize, window: usize },
}

impl Policy {
    pub fn keep_first(self) -> usize {
        match self {
            Self::Dense => 0,
            Self::Bounded { keep_first, .. } => keep_first,
        }
    }

    pub fn describe(self) -> String {
        match self {
            Self::Dense => "keep everything".into(),
            Self::Bounded { keep_first: 0, window } => format!("window {window}"),
            Self::Bounded { keep_first, window } => format!("first {keep_first} + window {window}"),
        }
    }
}

impl FromStr for Policy {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let count = |text: &str| text.trim().parse::<u32>().ok().map(|count| count as usize);
        match text.split_once('+').map(|(first, window)| (count(first), count(window))) {
            None if text.trim().eq_ignore_ascii_case("dense") => Ok(Self::Dense),
            Some((Some(keep_first), Some(window @ 1..))) => {
                Ok(Self::Bounded { keep_first, window })
            }
            _ => Err("expected `dense`, or FIRST+WINDOW with a window of 1 or more, such as 4+124"),
        }
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dense => f.write_str("dense"),
            Self::Bounded { keep_first, window } => write!(f, "{keep_first}+{window}"),
        }
    }
}
