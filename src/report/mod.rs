//! Measures a model's layers, and draws them as one HTML page: entropy, sinks, and the cost of a
//! smaller cache. It needs the feature `report`.
//!
//! ```
//! use attnscope::front_end::AnyBackend;
//! use attnscope::report::{Layers, Report, Settings};
//!
//! let layers = Layers::find(&["assets/gpt2_layer5.safetensors"], &Default::default(), drop)?;
//! let report = Report::new(layers, &Settings::default(), &AnyBackend::cpu(), drop, |_, _| {})?;
//! assert_eq!(report.findings().sinks.items[0].layer, 5);
//! assert!(report.html().contains("Strongest sinks"));
//! # Ok::<(), attnscope::front_end::Error>(())
//! ```

mod cache_cost;
mod figures;
mod findings;
mod layer;
mod layers;
mod left_padding;
mod packed;
mod page;
mod pictures;
mod smaller_cache;
mod top_keys;

pub use figures::Comparison;
pub use findings::{Finding, Findings, Ranking};
pub use layers::{LayerInMemory, Layers};

use crate::front_end::text::count;
use crate::front_end::{AnyBackend, Context, Options, Result, Rows, TargetEntropy, ensure};
use layer::MeasuredLayer;
use layers::LayerSource;
use pictures::Resolution;
use smaller_cache::SmallerCache;
use std::collections::BTreeMap;

/// What a report measures.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Settings {
    /// How every layer attends, where its metadata do not say. `stats` has no effect.
    pub options: Options,
    /// The window of the smaller cache that each layer is compared with. The default is the largest
    /// power of two up to a quarter of the keys.
    pub window: Option<usize>,
    /// How many first keys that cache keeps as well. The default is 4.
    pub keep_first: Option<usize>,
    /// An entropy in nats that each row is first brought to, by a temperature of its own.
    pub target_entropy: Option<f32>,
}

/// Everything that was measured of a model.
pub struct Report {
    model: Layers,
    /// The shape that every layer has.
    rows: Rows,
    resolution: Resolution,
    cache: SmallerCache,
    /// The options that the layers share.
    options: Options,
    layers: Vec<MeasuredLayer>,
    target_entropy: Option<TargetEntropy>,
}

impl Report {
    /// Measures the layers in turn, reading one file at a time.
    ///
    /// `on_note` gets a sentence for each thing about a file that a user may not expect. Before each
    /// layer, `on_layer` gets its index and name.
    pub fn new(
        model: Layers,
        settings: &Settings,
        backend: &AnyBackend,
        mut on_note: impl FnMut(String),
        mut on_layer: impl FnMut(usize, &str),
    ) -> Result<Self> {
        ensure!(settings.window != Some(0), "--window is 0, expected at least 1");
        let options = Options { stats: Some(layer::STATS), ..settings.options };
        let (mut first, mut layers, mut searches) = (None, Vec::new(), Vec::new());
        for (index, source) in model.sources.iter().enumerate() {
            on_layer(index, &source.name);
            crate::stopping::check();
            let mut call = source.load(options, &mut on_note)?;
            let (rows, resolution, cache) = &*first.get_or_insert_with(|| {
                let resolution =
                    Resolution::within_budget(model.count(), &call.rows, options.attention().top);
                (call.rows.clone(), resolution, SmallerCache::new(settings, call.rows.keys))
            });
            model.check_shape(source, &call.rows, rows)?;
            let mut measure = || {
                call.move_padding_to_the_end()?;
                if let Some(target) = settings.target_entropy {
                    let (attention, inputs) = (call.options.attention(), &mut call.inputs);
                    searches.push(TargetEntropy::solve(
                        target,
                        &attention,
                        backend.as_dyn(),
                        inputs,
                    )?);
                }
                MeasuredLayer::measure(&call, backend, resolution, cache)
            };
            layers.push(measure().context(&source.name)?);
        }
        let (rows, resolution, cache) = first.expect("there is a layer");
        let target_entropy = searches.into_iter().reduce(|all, next| TargetEntropy {
            rows: all.rows + next.rows,
            unreached: all.unreached + next.unreached,
            ..all
        });
        Ok(Self { model, rows, resolution, cache, options, layers, target_entropy })
    }

    /// The page. It needs no network, and holds no paths.
    pub fn html(&self) -> String {
        page::render(self, &self.findings())
    }

    /// The heads that stand out.
    pub fn findings(&self) -> Findings {
        Findings::of(self)
    }

    /// The smaller cache's [`window`](Settings::window), whether given or chosen.
    pub fn cache_window(&self) -> usize {
        self.cache.window
    }

    /// How the search for [`Settings::target_entropy`] went, over all layers.
    pub fn target_entropy(&self) -> Option<TargetEntropy> {
        self.target_entropy
    }

    /// What computed the first layer, in words.
    pub fn describe_backend(&self) -> &str {
        &self.layers[0].backend
    }

    /// How many layers, heads and tokens there are, in words.
    pub fn describe_shape(&self) -> String {
        let Rows { sequences, heads, queries, keys, .. } = self.rows;
        let mut length = count(keys, "token", "tokens");
        if queries != keys {
            length =
                format!("{} on {}", count(queries, "query", "queries"), count(keys, "key", "keys"));
        }
        if sequences > 1 {
            length = format!("{sequences} sequences of {length}");
        }
        let layers = count(self.layers.len(), "layer", "layers");
        let is_padded = self.layers.iter().any(|layer| layer.is_left_padded);
        let padding = if is_padded { ", counted from the end of the left padding" } else { "" };
        format!("{layers} of {}, {length}{padding}", count(heads, "head", "heads"))
    }

    /// The layers' mask, or each of their masks with how many layers have it.
    pub fn describe_masks(&self) -> String {
        let mut uses = BTreeMap::new();
        self.layers.iter().for_each(|layer| *uses.entry(&layer.mask).or_insert(0) += 1);
        if uses.len() == 1 {
            return self.layers[0].mask.clone();
        }
        let each = |(mask, layers)| format!("{mask} in {}", count(layers, "layer", "layers"));
        Vec::from_iter(uses.into_iter().map(each)).join("; ")
    }

    /// Each layer, with where it came from.
    fn numbered(&self) -> impl Iterator<Item = (&LayerSource, &MeasuredLayer)> {
        self.model.sources.iter().zip(&self.layers)
    }
}
