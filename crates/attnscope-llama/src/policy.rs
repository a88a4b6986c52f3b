//! Which tokens a cache keeps.

use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, PartialEq)]
pub enum Policy {
    Dense,
    Bounded { keep_first: usize, keep_heavy: Option<usize>, window: usize },
}

impl Policy {
    pub fn keep_first(self) -> usize {
        match self {
            Self::Dense => 0,
            Self::Bounded { keep_first, .. } => keep_first,
        }
    }

    pub fn has_heavy_keys(self) -> bool {
        matches!(self, Self::Bounded { keep_heavy: Some(_), .. })
    }

    /// The most tokens that one token sees, itself included.
    pub fn budget(self) -> Option<usize> {
        match self {
            Self::Dense => None,
            Self::Bounded { keep_first, keep_heavy, window } => {
                Some(keep_first + keep_heavy.unwrap_or(0) + window)
            }
        }
    }

    pub fn describe(self) -> String {
        let Self::Bounded { keep_first, keep_heavy, window } = self else {
            return "keep everything".into();
        };
        let first = if keep_first > 0 { format!("first {keep_first} + ") } else { String::new() };
        let heavy = keep_heavy.map(|heavy| format!("heavy {heavy} + ")).unwrap_or_default();
        format!("{first}{heavy}window {window}")
    }

    fn bounded(text: &str) -> Option<Self> {
        let count = |text: &str| text.parse::<u32>().ok().map(|count| count as usize);
        let (first, keep_heavy, window) = match *Vec::from_iter(text.split('+').map(str::trim)) {
            [first, window] => (first, None, window),
            [first, heavy, window] => {
                (first, Some(count(heavy.strip_suffix(['h', 'H'])?)?), window)
            }
            _ => return None,
        };
        let window = count(window).filter(|&window| window > 0)?;
        Some(Self::Bounded { keep_first: count(first)?, keep_heavy, window })
    }
}

impl FromStr for Policy {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.trim().eq_ignore_ascii_case("dense") {
            return Ok(Self::Dense);
        }
        Self::bounded(text).ok_or(
            "expected `dense`, FIRST+WINDOW such as 4+124, or FIRST+HEAVYh+WINDOW such as \
             4+60h+64, with a window of 1 or more",
        )
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Bounded { keep_first, keep_heavy, window } = self else {
            return f.write_str("dense");
        };
        let heavy = keep_heavy.map(|heavy| format!("{heavy}h+")).unwrap_or_default();
        write!(f, "{keep_first}+{heavy}{window}")
    }
}
