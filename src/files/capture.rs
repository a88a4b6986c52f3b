//! What a capture's safetensors metadata say about its layer.

use super::source::Source;
use crate::front_end::text::abridge;
use crate::front_end::{Context, Options, Result, bail, ensure};
use std::collections::HashMap;

/// Files without this key are not captures, and their metadata are left alone.
const FORMAT_KEY: &str = "attnscope.format";
const FORMAT: &str = "1";
/// The most characters of a bad value that an error repeats.
const LONGEST_QUOTE: usize = 60;

/// What a capture says about itself. A capture is a safetensors file with one layer's tensors, whose
/// metadata say how that layer attends.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Capture {
    /// Whether any file is a capture.
    pub is_present: bool,
    /// The model's name or folder.
    pub model: Option<String>,
    /// The layer's number in the model.
    pub layer: Option<usize>,
    /// The token of each key.
    pub tokens: Option<Vec<String>>,
    causal: bool,
    window: Option<usize>,
    scale: Option<f32>,
    softcap: Option<f32>,
}

impl Capture {
    /// From the files of one call, which must not contradict each other.
    pub(super) fn of(sources: &[Source]) -> Result<Self> {
        let mut found: Option<(&Source, Self)> = None;
        for source in sources {
            let Some(metadata) = source.archive.metadata() else { continue };
            if !metadata.contains_key(FORMAT_KEY) {
                continue;
            }
            let capture = Self::parse(metadata).with_context(|| {
                let path = source.path.display();
                format!("cannot use the metadata of {path} (--ignore-metadata skips them)")
            })?;
            match &found {
                Some((first, earlier)) if *earlier != capture => bail!(
                    "{} and {} have different metadata, so they are not one layer. To use them \
                     together anyway, add --ignore-metadata",
                    first.path.display(),
                    source.path.display()
                ),
                _ => found = Some((source, capture)),
            }
        }
        Ok(found.map(|(_, capture)| capture).unwrap_or_default())
    }

    fn parse(metadata: &HashMap<String, String>) -> Result<Self> {
        let format = &metadata[FORMAT_KEY];
        ensure!(
            format == FORMAT,
            "`{FORMAT_KEY}` is {}, and this version of attnscope reads only \"{FORMAT}\"",
            quote(format)
        );
        let number = |text: &str| text.parse().ok().filter(|x: &f32| x.is_finite());
        Ok(Self {
            is_present: true,
            model: metadata.get("model").cloned(),
            layer: field(metadata, "layer", "a whole number", |text| text.parse().ok())?,
            tokens: field(metadata, "tokens", "a JSON list of strings", |text| {
                serde_json::from_str(text).ok()
            })?,
            causal: field(metadata, "causal", "true or false", |text| text.parse().ok())?
                .unwrap_or(false),
            window: field(metadata, "window", "a whole number above 0", |text| {
                text.parse().ok().filter(|&keys| keys > 0)
            })?,
            scale: field(metadata, "scale", "a finite number", number)?,
            softcap: field(metadata, "softcap", "a finite number above 0", |text| {
                number(text).filter(|&cap| cap > 0.0)
            })?,
        })
    }

    /// For a stream whose window comes with a saved cache.
    pub fn without_window(self) -> Self {
        Self { window: None, ..self }
    }

    /// Fills in the mask, scale and softcap where `given` leaves them open. `on_note` gets a
    /// sentence on what was taken, if anything was.
    pub fn defaults_for(&self, given: Options, on_note: impl FnOnce(String)) -> Options {
        let takes_causal = self.causal && given.lookahead().is_none();
        let taken = [
            takes_causal.then(|| "--causal".to_owned()),
            self.window.filter(|_| given.window.is_none()).map(|x| format!("--window {x}")),
            self.scale.filter(|_| given.scale.is_none()).map(|x| format!("--scale {x}")),
            self.softcap.filter(|_| given.softcap.is_none()).map(|x| format!("--softcap {x}")),
        ];
        let taken: Vec<_> = taken.into_iter().flatten().collect();
        if !taken.is_empty() {
            on_note(format!("taken from the capture's metadata: {}", taken.join(" ")));
        }
        Options {
            causal: given.causal || takes_causal,
            window: given.window.or(self.window),
            scale: given.scale.or(self.scale),
            softcap: given.softcap.or(self.softcap),
            ..given
        }
    }
}

fn field<T>(
    metadata: &HashMap<String, String>,
    key: &str,
    expected: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>> {
    let checked = |text: &String| {
        parse(text).with_context(|| format!("`{key}` is {}, expected {expected}", quote(text)))
    };
    metadata.get(key).map(checked).transpose()
}

fn quote(text: &str) -> String {
    format!("\"{}\"", abridge(text, LONGEST_QUOTE))
}
