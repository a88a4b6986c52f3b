//! A stream's cache as a user states it, and how that must agree with a cache that is resumed.

use super::text::count;
use super::{Options, Result, bail, ensure};
use crate::{CacheConfig, CacheType, Rope, SavedSequence};
use std::fmt::Display;

/// What a stream's cache stores, beyond the `window` and `keep_first` of [`Options`]. Each setting
/// may be left open, so that a resumed cache can fill it in.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CacheOptions {
    /// See [`CacheConfig::cache_type`].
    pub cache_type: Option<CacheType>,
    /// See [`CacheConfig::keep_heavy`].
    pub keep_heavy: Option<usize>,
    /// See [`Rope::new`].
    pub rope_theta: Option<f64>,
    /// See [`Rope::rotated`].
    pub rope_features: Option<usize>,
    /// See [`Rope::adjacent_pairs`].
    pub rope_adjacent: bool,
    /// What each sequence of the batch starts from. With none, the cache starts empty.
    pub resumed: Vec<SavedSequence>,
    /// Whether to copy the sequences out of the cache at the end.
    pub saves: bool,
}

impl CacheOptions {
    /// `given`, with the window and the kept tokens of a resumed cache. A setting that contradicts
    /// that cache is an error.
    pub fn resumed_options(&self, given: Options) -> Result<Options> {
        let Some(saved) = self.resumed_config() else { return Ok(given) };
        let kept = saved.window.map(|_| saved.kept());
        agree("--cache-type", self.cache_type, Some(saved.cache_type))?;
        agree("--window", given.window, saved.window)?;
        // Without a window it has no effect, and so contradicts nothing.
        agree("--keep-first", given.keep_first.filter(|_| kept.is_some()), kept)?;
        agree("--keep-heavy", self.keep_heavy, saved.keep_heavy)?;
        self.check_rotation(saved)?;
        let keep_first = given.keep_first.or(kept.filter(|&kept| kept > 0));
        Ok(Options { window: saved.window, keep_first, ..given })
    }

    /// Whether the cache rotates queries and keys.
    pub fn rotates(&self) -> bool {
        self.resumed_config().map_or(self.rope_theta.is_some(), |saved| saved.rope.is_some())
    }

    /// Which tokens the cache keeps under these options, in a few words.
    pub fn describe_policy(&self, options: &Options) -> String {
        let Some(window) = options.window else { return "everything".into() };
        let heavy = self.resumed_config().map_or(self.keep_heavy, |saved| saved.keep_heavy);
        let older = [
            options.keep_first.filter(|&kept| kept > 0).map(|kept| format!("the first {kept}")),
            heavy.map(|heavy| format!("the heaviest {heavy}")),
        ];
        match Vec::from_iter(older.into_iter().flatten()).join(", ") {
            older if older.is_empty() => format!("the last {window}"),
            older => format!("{older} and the last {window}"),
        }
    }

    /// How many tokens the longest resumed sequence has had.
    pub fn tokens_before(&self) -> u64 {
        self.resumed.iter().map(SavedSequence::tokens).max().unwrap_or(0)
    }

    /// Gives a policy to a cache of the right shape, through which `tokens` will go.
    pub(super) fn apply(
        &self,
        mut config: CacheConfig,
        options: &Options,
        tokens: usize,
    ) -> Result<CacheConfig> {
        let options = self.resumed_options(*options)?;
        if let Some(saved) = self.resumed_config() {
            self.check_shape(saved, &config)?;
            config = config.cache_type(saved.cache_type).margin(saved.margin);
            (config.keep_heavy, config.rope) = (saved.keep_heavy, saved.rope.clone());
        } else {
            ensure!(
                self.keep_heavy.is_none() || options.window.is_some(),
                "--keep-heavy needs --window, without which every token is kept"
            );
            config.cache_type = self.cache_type.unwrap_or(config.cache_type);
            (config.keep_heavy, config.rope) = (self.keep_heavy, self.rope()?);
        }
        let Some(window) = options.window else { return Ok(config) };

        // Slots that no token will reach would only take memory. A policy that outlives this run
        // must stay as it is, so then the pool is made smaller instead.
        let longest = self.tokens_before().saturating_add(tokens as u64).max(1);
        let longest = usize::try_from(longest).unwrap_or(usize::MAX);
        let most = if self.saves || !self.resumed.is_empty() { usize::MAX } else { longest };
        config.keep_heavy = config.keep_heavy.map(|heavy| heavy.min(most));
        config = config.window(window.min(most));
        config = config.keep_first(options.keep_first.unwrap_or(0).min(most));
        config.check()?;
        if config.most_seen(config.margin).is_some_and(|held| longest <= held) {
            let pages = longest.next_multiple_of(config.page_size);
            config.capacity = Some(pages.saturating_mul(config.batch));
        }
        Ok(config)
    }

    fn resumed_config(&self) -> Option<&CacheConfig> {
        self.resumed.first().map(SavedSequence::config)
    }

    fn rope(&self) -> Result<Option<Rope>> {
        let Some(theta) = self.rope_theta else {
            ensure!(
                self.rope_features.is_none() && !self.rope_adjacent,
                "--rope-features and --rope-adjacent need --rope-theta"
            );
            return Ok(None);
        };
        let mut rope = Rope::new(theta);
        if let Some(features) = self.rope_features {
            rope = rope.rotated(features);
        }
        Ok(Some(if self.rope_adjacent { rope.adjacent_pairs() } else { rope }))
    }

    fn check_rotation(&self, saved: &CacheConfig) -> Result<()> {
        let frequencies = saved.frequencies()?;
        let features = saved.rope.as_ref().map(|_| 2 * frequencies.len());
        agree("--rope-features", self.rope_features, features)?;
        ensure!(
            !self.rope_adjacent || saved.rope.as_ref().is_some_and(|rope| rope.adjacent_pairs),
            "--rope-adjacent contradicts the resumed cache, which was saved without it"
        );
        let Some(theta) = self.rope_theta else { return Ok(()) };
        let (Some(rope), Some(features)) = (&saved.rope, features) else {
            return agree("--rope-theta", Some(theta), None);
        };
        let given = Rope::new(theta).rotated(features).frequencies(saved.head_dim)?;
        // Two machines may differ in the last bit of a power.
        let is_close = |(a, b): (&f64, &f64)| (a - b).abs() <= 1e-12 * a.abs();
        ensure!(
            rope.score_factor == 1.0 && given.iter().zip(&frequencies).all(is_close),
            "--rope-theta {theta} contradicts the resumed cache, which has another rotary embedding"
        );
        Ok(())
    }

    fn check_shape(&self, saved: &CacheConfig, of_inputs: &CacheConfig) -> Result<()> {
        for (one, many, held, given) in [
            ("sequence", "sequences", self.resumed.len(), of_inputs.batch),
            ("KV head", "KV heads", saved.kv_heads, of_inputs.kv_heads),
            ("feature a key", "features a key", saved.head_dim, of_inputs.head_dim),
            ("feature a value", "features a value", saved.value_dim, of_inputs.value_dim),
        ] {
            ensure!(
                held == given,
                "the resumed cache has {}, and the input has {given}",
                count(held, one, many)
            );
        }
        Ok(())
    }
}

fn agree<T: PartialEq + Display>(flag: &str, given: Option<T>, saved: Option<T>) -> Result<()> {
    match (given, saved) {
        (Some(given), Some(saved)) if given != saved => {
            bail!("{flag} {given} contradicts the resumed cache, which has {flag} {saved}")
        }
        (Some(given), None) => {
            bail!("{flag} {given} contradicts the resumed cache, which was saved without it")
        }
        _ => Ok(()),
    }
}
