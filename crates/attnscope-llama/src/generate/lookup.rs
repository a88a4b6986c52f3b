//! Prompt lookup: a text often goes on as it did when it last had the same few tokens.

/// How many tokens back it looks, which bounds the memory and the time of an endless text.
const REACH: usize = 1 << 14;
/// The lengths of the ending that it looks for. A single token is too weak a sign.
const LONGEST_MATCH: usize = 4;
const SHORTEST_MATCH: usize = 2;

/// The latest tokens of a text.
#[derive(Default)]
pub struct Lookup(Vec<u32>);

impl Lookup {
    pub fn push(&mut self, token: u32) {
        if self.0.len() == 2 * REACH {
            self.0.drain(..REACH);
        }
        self.0.push(token);
    }

    /// Up to `most` tokens that followed the longest ending which the text has had before.
    pub fn guesses(&self, most: usize) -> &[u32] {
        let text = &self.0[self.0.len().saturating_sub(REACH)..];
        let after_match = (SHORTEST_MATCH..=LONGEST_MATCH).rev().find_map(|length| {
            let ending = &text[text.len().checked_sub(length)?..];
            let start = text[..text.len() - 1].windows(length).rposition(|part| part == ending)?;
            Some(&text[start + length..])
        });
        after_match.map_or(&[], |rest| &rest[..most.min(rest.len())])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        for (text, expected) in [
            (&[1, 2, 3, 7, 8, 9, 2, 3, 5, 1, 2, 3][..], &[7, 8, 9][..]),
            (&[2, 3, 7, 2, 3, 8, 4, 2, 3], &[8, 4, 2]),
            (&[5, 5, 5], &[5]),
            (&[1, 2, 3, 2], &[]),
            (&[1], &[]),
        ] {
            assert_eq!(Lookup(text.to_vec()).guesses(3), expected, "{text:?}");
        }
    }
}
