//! The files under `shaders/`, and the common pieces that they use.

/// A file under `shaders/`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source {
    /// Such as `attention/prefill`.
    pub path: &'static str,
    pub text: &'static str,
}

/// Equality looks at the text too, but hashing it for every dispatch would be slow.
impl std::hash::Hash for Source {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.path.hash(state);
    }
}

macro_rules! source {
    ($path:literal) => {
        $crate::gpu::shader::Source {
            path: $path,
            text: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/shaders/", $path, ".wgsl")),
        }
    };
}
pub(crate) use source;

/// Every shader has these.
const BASICS: [Source; 2] = [source!("common/job"), source!("common/narrowing")];

/// A file names those that it needs, each in a line `#use NAME`.
const PIECES: &[Source] = &[
    source!("common/backward_passes"),
    source!("common/bf16_scaling"),
    source!("common/block"),
    source!("common/cache_state"),
    source!("common/cache_step"),
    source!("common/dropout"),
    source!("common/floats"),
    source!("common/functions"),
    source!("common/key_storage"),
    source!("common/key_sums"),
    source!("common/key_tokens"),
    source!("common/lanes"),
    source!("common/logits"),
    source!("common/long_numbers"),
    source!("common/mask_tiles"),
    source!("common/matrices"),
    source!("common/matrix_sums"),
    source!("common/merge_lanes"),
    source!("common/multipliers"),
    source!("common/online_softmax"),
    source!("common/packed_inputs"),
    source!("common/packing"),
    source!("common/page_allocator"),
    source!("common/pair_gradients"),
    source!("common/pair_sums"),
    source!("common/powers"),
    source!("common/results"),
    source!("common/rotary"),
    source!("common/row_state"),
    source!("common/saved_row"),
    source!("common/sequence"),
    source!("common/softmax_options"),
    source!("common/statistics"),
    source!("common/tile_softmax"),
    source!("common/tiles"),
    source!("common/top_keys"),
    source!("common/merge_top_keys"),
    source!("common/store_top_keys"),
    source!("common/visibility"),
    source!("common/weighted_sums"),
];

impl Source {
    /// Without its folder.
    pub fn name(self) -> &'static str {
        self.path.rsplit_once('/').map_or(self.path, |(_, name)| name)
    }

    /// Every piece that it needs, each after those that it uses in turn, and then itself.
    pub fn with_pieces(self) -> Vec<Self> {
        let mut files = BASICS.to_vec();
        self.add_to(&mut files);
        files
    }

    fn add_to(self, files: &mut Vec<Self>) {
        for name in self.text.lines().filter_map(|line| line.trim().strip_prefix("#use ")) {
            let Some(piece) = PIECES.iter().find(|piece| piece.name() == name) else {
                panic!("{}.wgsl uses `{name}`, which is not among the pieces", self.path)
            };
            if !files.contains(piece) {
                piece.add_to(files);
            }
        }
        files.push(self);
    }
}
