//! Turns the inputs into one row at a time: its visible keys, their logits and their values.

use super::Precision;
use super::logits::{LogitOptions, PairRules, TableRead, sink};
use super::storage::Storage;
use super::visibility::Visibility;
use super::weighted_sums::Pair;
use crate::spec::{DType, Inputs, KeyPlaces, Problem, Request, Tensor};
use ndarray::{ArrayD, ArrayView1, ArrayViewD, Axis};

pub struct Row<'a> {
    pub visible: Vec<Key<'a>>,
    pub temperature: f64,
    /// -inf without a sink.
    pub sink: f64,
    /// The keys before this one count towards `prefix_mass`.
    pub prefix_end: usize,
    /// Where its query stands among the keys' indices.
    pub position: i64,
}

impl Row<'_> {
    pub fn pair(&self, key: &Key<'_>) -> Pair {
        Pair {
            position: self.position as f64,
            key: key.place as f64,
            prefix_end: self.prefix_end as f64,
        }
    }
}

pub struct Key<'a> {
    /// Its column in weights and per-key results.
    pub index: usize,
    /// Where it stands in its sequence. Only a cache tells this from its index.
    pub place: u64,
    /// The logit before the temperature divides it.
    pub logit: f64,
    /// Its derivative by the scaled score.
    pub slope: f64,
    pub reads: Vec<TableRead>,
    /// What dropout multiplies its weight by. With 0 its value has no effect, whatever it holds.
    pub gain: f64,
    pub value: Option<ArrayView1<'a, f64>>,
}

/// The gradients of one row's results.
pub struct Incoming {
    /// Of `out`, or of a softmax's `weights`. Empty if there is none.
    pub values: Vec<f64>,
    pub entropy: f64,
    pub lse: f64,
}

pub struct Rows<'a> {
    request: &'a Request<'a>,
    problem: &'a Problem,
    /// Each input but `k` and `v` as f32, which holds every float type exactly, and the shape that it stands for.
    inputs: Inputs<(ArrayD<f32>, Vec<usize>)>,
    k: Option<Storage<'a>>,
    v: Option<Storage<'a>>,
    bias_type: Option<DType>,
    /// Of each sequence, or empty without `mask` and `bias`.
    left_paddings: Vec<usize>,
    precision: Precision,
    pub rules: PairRules<'a>,
}

impl<'a> Rows<'a> {
    pub fn new(request: &'a Request<'_>, precision: Precision) -> Self {
        let Request { problem, inputs } = request;
        let [k, v] = [(&inputs.k, &inputs.k_scale), (&inputs.v, &inputs.v_scale)]
            .map(|(tensor, scale)| Some(Storage::new(request, tensor.as_ref()?, scale.as_ref())));
        let mut rows = Self { k, v, precision, ..Self::of_chunk(request) };
        if (inputs.mask.is_some() || inputs.bias.is_some()) && problem.keys > 0 {
            rows.left_paddings = (0..problem.batch()).map(|b| rows.find_left_padding(b)).collect();
        }
        rows
    }

    /// With no keys and no left padding, for a cache.
    pub fn of_chunk(request: &'a Request<'_>) -> Self {
        let Request { problem, inputs } = request;
        let others = Inputs { k: None, v: None, ..inputs.map(Tensor::view) };
        Self {
            request,
            problem,
            inputs: others
                .map(|tensor| (tensor.without_repeats().to_f32(), tensor.shape().to_vec())),
            k: None,
            v: None,
            bias_type: inputs.bias.as_ref().map(Tensor::dtype),
            left_paddings: Vec::new(),
            precision: Precision::F64,
            rules: PairRules::new(request),
        }
    }

    /// Row `index` of `q`, `scores` or `weights`.
    pub fn first_input(&self, index: usize) -> Vec<f64> {
        let (_, first) = self.inputs.first().expect("checked");
        select(first, &self.place(index), 1).iter().map(|&x| x.into()).collect()
    }

    /// The features of one of the keys of row `index`.
    pub fn key(&self, index: usize, key: usize) -> Vec<f64> {
        let (sequence, _) = self.sequence_of(index).expect("a row that sees a key");
        let keys = self.k.as_ref().expect("attention").head(sequence, self.kv_head_of(index));
        keys.get(key).expect("a key that is held").to_vec()
    }

    /// Where the row's keys start in a per-key result.
    pub fn first_per_key(&self, index: usize) -> usize {
        let (Some((sequence, _)), problem) = (self.sequence_of(index), self.problem) else {
            return 0;
        };
        let head = index / problem.queries % problem.heads;
        match problem.key_places {
            KeyPlaces::Packed { total, .. } => head * total + self.request.key_rows(sequence).start,
            _ => (sequence * problem.heads + head) * problem.keys,
        }
    }

    /// Where the row's keys start among the rows of `k`.
    pub fn first_row_of_k(&self, index: usize) -> usize {
        match (&self.problem.key_places, self.sequence_of(index)) {
            (KeyPlaces::Packed { total, .. }, Some((sequence, _))) => {
                self.kv_head_of(index) * total + self.request.key_rows(sequence).start
            }
            _ => index / self.problem.queries / self.problem.group() * self.problem.keys,
        }
    }

    /// The row's `b`, `h` and `i`.
    fn indices(&self, index: usize) -> [i32; 3] {
        let ((sequence, query), problem) =
            (self.sequence_of(index).unwrap_or((0, 0)), self.problem);
        [problem.first_sequence + sequence, index / problem.queries % problem.heads, query]
            .map(|index| index as i32)
    }

    pub fn incoming(&self, index: usize) -> Incoming {
        let (Inputs { d_out, d_weights, d_entropy, d_lse, .. }, place) =
            (&self.inputs, self.place(index));
        let scalar =
            |tensor: &Option<_>| tensor.as_ref().map_or(0.0, |t| select(t, &place, 0)[[]].into());
        let values = d_out.iter().chain(d_weights).flat_map(|tensor| select(tensor, &place, 1));
        Incoming {
            values: values.map(|&x| x.into()).collect(),
            entropy: scalar(d_entropy),
            lse: scalar(d_lse),
        }
    }

    pub fn left_padding(&self, batch: usize) -> usize {
        self.left_paddings.get(batch).map_or(0, |&keys| keys)
    }

    /// The first keys that `mask` or `bias` hides from all of a sequence's queries.
    fn find_left_padding(&self, batch: usize) -> usize {
        let rows = self.problem.heads * self.problem.queries;
        let real = (batch * rows..(batch + 1) * rows).map(|index| self.visibility(index, 0));
        let first_keys = real.filter(|row| row.is_real).filter_map(|row| row.first_unmasked_key());
        first_keys.min().unwrap_or(self.problem.keys)
    }

    /// Where the row's query stands among the keys.
    pub fn position(&self, index: usize) -> i64 {
        let (query, [query_length, key_length]) = self.query_and_lengths(index);
        query + self.problem.options.mask.query_offset.unwrap_or(key_length - query_length)
    }

    /// The row's sequence, and which of its queries it is. Rows past the last start have none.
    fn sequence_of(&self, index: usize) -> Option<(usize, usize)> {
        let Problem { heads, queries, packing, .. } = *self.problem;
        let (batch, query) = (index / (heads * queries), index % queries);
        let sequence = if packing.is_some() { self.request.sequence_of(query)? } else { batch };
        Some((sequence, query - self.request.query_rows(sequence).start))
    }

    fn kv_head_of(&self, index: usize) -> usize {
        index / self.problem.queries % self.problem.heads / self.problem.group()
    }

    /// Which query of its sequence the row is, and how many queries and keys that has.
    fn query_and_lengths(&self, index: usize) -> (i64, [i64; 2]) {
        self.sequence_of(index).map_or((0, [0, 0]), |(sequence, query)| {
            let lengths = [self.request.query_length(sequence), self.request.key_length(sequence)];
            (query as i64, lengths.map(|length| length as i64))
        })
    }

    /// The row's own part of it.
    pub fn mask(&self, index: usize) -> Option<Vec<f32>> {
        self.lane(&self.inputs.mask, index)
    }

    pub fn bias(&self, index: usize) -> Option<(Vec<f32>, DType)> {
        self.lane(&self.inputs.bias, index).zip(self.bias_type)
    }

    fn lane(&self, tensor: &Option<(ArrayD<f32>, Vec<usize>)>, index: usize) -> Option<Vec<f32>> {
        Some(select(tensor.as_ref()?, &self.place(index), 1).iter().copied().collect())
    }

    /// With the keys before `kept` exempt from the window.
    fn visibility(&self, index: usize, kept: usize) -> Visibility {
        let problem = self.problem;
        let (query, [query_length, key_length]) = self.query_and_lengths(index);
        Visibility {
            rule: problem.options.mask.keep_first(kept),
            is_real: query < query_length,
            position: self.position(index),
            keys: problem.keys,
            key_length: key_length as usize,
            allowed: self.rules.allowed(self.indices(index), 0..key_length as u64),
            counted: self.rules.counted(self.indices(index), 0..key_length as u64),
            mask: self.mask(index),
            bias: self.bias(index),
            scores: self.lane(&self.inputs.scores, index).map(|scores| (scores, problem.dtype)),
        }
    }

    pub fn row(&self, index: usize) -> Row<'_> {
        let Self { problem, precision, .. } = self;
        let sequence = self.sequence_of(index).map(|(sequence, _)| sequence);
        let padding = sequence.map_or(0, |sequence| self.left_padding(sequence));
        let after_padding = |keys: usize| if keys == 0 { 0 } else { keys.saturating_add(padding) };
        let visibility = self.visibility(index, after_padding(problem.options.mask.keep_first));

        let [k, v] = [&self.k, &self.v]
            .map(|storage| Some(storage.as_ref()?.head(sequence?, self.kv_head_of(index))));
        let options = self.logit_options(index);
        let first = self.first_input(index);

        let key = |j: usize| {
            let score = match &k {
                Some(k) => precision.sum(first.iter().zip(k.get(j)?).map(|(q, k)| q * k)),
                None => first[j],
            };
            let distance = (visibility.position - j as i64).abs() as f64;
            let value = v.as_ref().and_then(|v| v.get(j));
            Some(options.key((j, j as u64), score, visibility.bias(j), distance, value))
        };
        let visible = visibility.visible_among(problem.held_keys.clone());
        Row {
            prefix_end: after_padding(problem.options.prefix),
            ..options.row(visibility.position, visible.filter_map(key))
        }
    }

    pub fn logit_options(&self, index: usize) -> LogitOptions<'_> {
        let (Self { problem, inputs, precision, .. }, place) = (self, self.place(index));
        let head = place[place.len() - 2];
        let scalar =
            |tensor: &Option<_>, at: &[usize]| tensor.as_ref().map(|t| select(t, at, 0)[[]]);
        LogitOptions {
            problem,
            rules: &self.rules,
            precision: *precision,
            indices: self.indices(index),
            slope: scalar(&inputs.alibi, &[head]),
            temperature: scalar(&inputs.temperature, &place)
                .or(problem.options.temperature)
                .unwrap_or(1.0)
                .into(),
            sink: self.sink_of(head),
        }
    }

    pub fn sink_of(&self, head: usize) -> f64 {
        sink(self.problem, self.inputs.sink.as_ref().map(|sink| select(sink, &[head], 0)[[]]))
    }

    /// The row's index along each batch axis, then its head and its query.
    pub fn place(&self, mut index: usize) -> Vec<usize> {
        let mut place =
            [&self.problem.batch_shape[..], &[self.problem.heads, self.problem.queries]].concat();
        for axis in place.iter_mut().rev() {
            (*axis, index) = (index % *axis, index / *axis);
        }
        place
    }
}

/// Indexes all but the last `kept` axes, broadcasting as NumPy does.
fn select<'t>(
    tensor: &'t (ArrayD<f32>, Vec<usize>),
    at: &[usize],
    kept: usize,
) -> ArrayViewD<'t, f32> {
    let mut view = tensor.0.broadcast(&tensor.1[..]).expect("only repeats were dropped");
    for &index in &at[at.len() - view.ndim().saturating_sub(kept)..] {
        let index = if view.len_of(Axis(0)) == 1 { 0 } else { index };
        view = view.index_axis_move(Axis(0), index);
    }
    view
}
