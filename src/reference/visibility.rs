//! Which keys one query sees, straight from the rules.

use crate::spec::{DType, Mask};
use std::ops::Range;

/// Each list has an element for every key, or one for them all.
pub struct Visibility {
    pub rule: Mask,
    /// False for a padded query.
    pub is_real: bool,
    pub position: i64,
    pub keys: usize,
    pub key_length: usize,
    /// By the mask function. It has only the keys before `key_length`.
    pub allowed: Option<Vec<bool>>,
    /// For the same keys, whether the score function lets their biases count towards the largest.
    pub counted: Option<Vec<bool>>,
    pub mask: Option<Vec<f32>>,
    pub bias: Option<(Vec<f32>, DType)>,
    pub scores: Option<(Vec<f32>, DType)>,
}

fn of_key(list: &[f32], key: usize) -> f32 {
    list[key % list.len()]
}

/// Whether a bias or a score is -1e8 or less, or the lowest number of its type.
fn is_lowest(list: &Option<(Vec<f32>, DType)>, key: usize) -> bool {
    list.as_ref().is_some_and(|(list, dtype)| {
        of_key(list, key) <= -1e8 || (*dtype == DType::F16 && of_key(list, key) <= -65_504.0)
    })
}

impl Visibility {
    pub fn bias(&self, key: usize) -> Option<f32> {
        self.bias.as_ref().map(|(bias, _)| of_key(bias, key))
    }

    pub fn visible_among(&self, keys: Range<usize>) -> impl Iterator<Item = usize> {
        let largest = self.largest_bias();
        keys.filter(move |&key| self.otherwise_sees(key) && !self.is_masked(key, largest))
    }

    /// The first key that neither `mask` nor `bias` hides.
    pub fn first_unmasked_key(&self) -> Option<usize> {
        let largest = self.largest_bias();
        (0..self.keys).find(|&key| !self.is_masked(key, largest))
    }

    /// By every rule but the gap between biases.
    fn otherwise_sees(&self, key: usize) -> bool {
        let (rule, behind) = (&self.rule, i128::from(self.position) - key as i128);
        self.is_real
            && key < self.key_length
            && self.allowed.as_ref().is_none_or(|allowed| allowed[key])
            && rule.lookahead.is_none_or(|keys| -behind <= keys as i128)
            && rule.window.is_none_or(|keys| behind < keys as i128 || key < rule.keep_first)
            && !self.is_masked(key, f64::NEG_INFINITY)
            && !is_lowest(&self.scores, key)
    }

    fn largest_bias(&self) -> f64 {
        let keys = if self.bias.is_some() { self.keys } else { 0 };
        let seen = (0..keys).filter(|&key| self.otherwise_sees(key));
        let counted = seen.filter(|&key| self.counted.as_ref().is_none_or(|counted| counted[key]));
        let finite = counted.filter_map(|key| self.bias(key)).filter(|bias| bias.is_finite());
        finite.map(f64::from).fold(f64::NEG_INFINITY, f64::max)
    }

    fn is_masked(&self, key: usize, largest_bias: f64) -> bool {
        self.mask.as_ref().is_some_and(|mask| of_key(mask, key) == 0.0)
            || is_lowest(&self.bias, key)
            || self.bias(key).is_some_and(|bias| largest_bias - f64::from(bias) >= 9000.0)
    }
}
