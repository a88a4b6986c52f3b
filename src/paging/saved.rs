//! A sequence on the host, apart from any backend or pool.

use super::{Extent, RowFormat};
use crate::error::{Error, Result};
use crate::spec::CacheConfig;
use ndarray::{Array3, Axis};
use std::borrow::Cow;

/// All that a cache holds of one sequence. Any backend can resume it, and with the `files` feature
/// `attnscope::files` writes it to a file.
#[derive(Clone, Debug, PartialEq)]
pub struct SavedSequence {
    /// That of the cache that saved it.
    pub(crate) config: CacheConfig,
    pub(crate) extent: Extent,
    /// The [rows](RowFormat) of keys and of values, `[kv_heads, held, words]`, in the order of
    /// their slots.
    pub(crate) rows: [Array3<u32>; 2],
}

impl SavedSequence {
    /// The settings of the cache that saved it. A cache that resumes it may differ in its batch,
    /// capacity, page size, margin and `tokens_at_once`, and in the type that tokens arrive in.
    pub fn config(&self) -> &CacheConfig {
        &self.config
    }

    /// How many tokens its stream has had, evicted ones included.
    pub fn tokens(&self) -> u64 {
        self.extent.tokens
    }

    /// Checks that a cache has its policy, and leaves out what is past that cache's margin.
    pub(crate) fn fitted_to(&self, config: &CacheConfig) -> Result<Cow<'_, Self>> {
        for ((name, found), (_, wanted)) in policy(&self.config).into_iter().zip(policy(config)) {
            if found != wanted {
                let expected = format!("this cache's, which is {wanted}");
                return Err(Error::argument("saved", format!("a {name} of {found}"), expected));
            }
        }
        let rotation = |config: &CacheConfig| {
            let pairing = config.rope.as_ref().map(|rope| (rope.adjacent_pairs, rope.score_factor));
            config.frequencies().map(|frequencies| (pairing, frequencies))
        };
        let ((pairing, frequencies), (wanted_pairing, wanted)) =
            (rotation(&self.config)?, rotation(config)?);
        // Two machines may differ in the last bit of a power.
        let is_close = |(a, b): (&f64, &f64)| (a - b).abs() <= 1e-12 * a.abs();
        if (pairing, frequencies.len()) != (wanted_pairing, wanted.len())
            || !frequencies.iter().zip(&wanted).all(is_close)
        {
            return Err(Error::argument("saved", "another rotary embedding", "this cache's"));
        }
        debug_assert_eq!(RowFormat::new(config), RowFormat::new(&self.config));

        let extent = self.extent.after(config, 0);
        if extent == self.extent {
            return Ok(Cow::Borrowed(self));
        }
        let (fixed, skipped) = (config.fixed_slots(), self.extent.held() - extent.held());
        let held = Vec::from_iter((0..fixed).chain(fixed + skipped..self.extent.held()));
        let rows = self
            .rows
            .each_ref()
            .map(|rows| rows.select(Axis(1), &held).as_standard_layout().into_owned());
        Ok(Cow::Owned(Self { config: config.clone(), extent, rows }))
    }
}

fn policy(config: &CacheConfig) -> [(&'static str, String); 7] {
    let optional = |count: Option<usize>| count.map_or("none".into(), |count| count.to_string());
    [
        ("`cache_type`", config.cache_type.to_string()),
        ("`kv_heads`", config.kv_heads.to_string()),
        ("`head_dim`", config.head_dim.to_string()),
        ("`value_dim`", config.value_dim.to_string()),
        ("`window`", optional(config.window)),
        ("`keep_first`", config.kept().to_string()),
        ("`keep_heavy`", optional(config.keep_heavy)),
    ]
}
