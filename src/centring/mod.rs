//! Keeps calls on host tensors accurate where keys share a large offset.
//!
//! Such a call is rewritten as one with a few more features and small logits, which any kernel can
//! run. `docs/algorithms.md` has the method.

mod centres;
mod gradients;
mod heads;
mod screen;
pub mod shift;

use crate::backend::{Execute, Pending, Private, Sealed};
use crate::cpu::Cpu;
use crate::error::{Error, Result, try_filled};
use crate::spec::{
    Attention, CheckedMeasure, DType, Inputs, Layout, Output, Problem, Request, Stats, Tensor,
    record, search,
};
use crate::unpacking::OwnKeys;
use centres::{Anchor, Centres, exact_dot, exposure};
use heads::Heads;
use ndarray::ArrayD;
use rayon::prelude::*;
use shift::Shift;

/// Up to this many multiply-adds the CPU is done with a survey before a GPU has compiled it.
const SMALL_SURVEY: f64 = 1e8;
/// A sink this far below the largest logit has no weight that a gradient could show.
const NEGLIGIBLE_SINK: f64 = 20.0;

/// The tensors that stand in for those of a call, and what turns its results back.
pub struct Centred {
    q: ArrayD<f32>,
    keys: OwnKeys,
    /// Of `q` and `k`, with those that were added.
    features: usize,
    /// For each KV head of each sequence.
    centres: Vec<Centres>,
    rows: Vec<Row>,
}

#[derive(Clone, Copy)]
struct Row {
    temperature: f32,
    shift: Shift,
    /// The centre of its largest key, if moving all keys together would change no weight.
    main_centre: Option<usize>,
    /// Its index into `centres`. A row past the last packed sequence has none.
    head: Option<usize>,
}

impl Centred {
    /// None where centring would not help, as for all ordinary inputs.
    pub async fn of(
        backend: &dyn Execute,
        request: &Request<'_>,
        measure: Option<&CheckedMeasure>,
    ) -> Result<Option<Self>> {
        let coldest = 1.0 / search::HIGHEST_TEMPERATURE as f32;
        let temperature =
            matches!(measure, Some(CheckedMeasure::Temperatures(_))).then_some(coldest);
        if backend.is_exact() || !screen::finds_offset(request, temperature) {
            return Ok(None);
        }
        let Some(survey) = unless_kernel_refuses(start_survey(backend, request))? else {
            return Ok(None);
        };
        Self::from_survey(request, &survey.await?, measure, temperature)
    }

    /// The call to run in place of `original`.
    pub fn request<'a>(&'a self, original: &'a Request<'_>) -> Request<'a> {
        let Request { problem, inputs } = self.keys.request(original);
        let inputs = Inputs { q: Some(Tensor::from(&self.q)), ..inputs };
        Request { problem: widened(&problem, self.features), inputs }
    }

    pub fn measure(&self, original: &CheckedMeasure) -> CheckedMeasure {
        match original {
            CheckedMeasure::Variation(other) => {
                CheckedMeasure::Variation(widened(other, self.features).into())
            }
            _ => original.clone(),
        }
    }

    pub fn shifts(&self) -> Vec<Shift> {
        self.rows.iter().map(|row| row.shift).collect()
    }

    /// Turns the results of [`request`](Self::request) into those of `original`.
    pub fn restore(&self, original: &Request<'_>, output: &mut Output) -> Result<()> {
        let (problem, head_dim) = (&original.problem, original.problem.head_dim);
        shift::undo(&original.problem, &self.shifts(), output)?;
        self.correct_gradients(original, output)?;
        for (name, tensor) in &mut output.tensors {
            if matches!(*name, "d_q" | "d_k") {
                let own = tensor.view().slice(tensor.shape().len() - 1, 0..head_dim)?;
                *tensor = row_major(&own).into();
            }
            let of_gradient = problem.gradient(name).map(Layout::dtype);
            let dtype = if *name == "out" { Some(problem.dtype) } else { of_gradient };
            if let Some(dtype) = dtype.filter(|&dtype| dtype != tensor.dtype()) {
                *tensor = tensor.cast(dtype);
            }
        }
        Ok(())
    }

    fn from_survey(
        request: &Request<'_>,
        survey: &[f32],
        measure: Option<&CheckedMeasure>,
        temperature: Option<f32>,
    ) -> Result<Option<Self>> {
        let Request { problem, inputs } = request;
        let (q, keys) = (row_major(inputs.q.as_ref().expect("attention")), OwnKeys::new(request)?);
        let [all_q, all_k] = [&q, &keys.k].map(|x| x.as_slice().expect("row-major"));
        let (on_own_keys, head_dim) = (keys.request(request), problem.head_dim);
        let heads = Heads::new(&on_own_keys);
        let q_of = |row: usize| &all_q[row * head_dim..][..head_dim];
        let key_of = |key: usize| &all_k[key * head_dim..][..head_dim];
        let record_of = |row: usize| &survey[row * record::WORDS..][..record::WORDS];
        // Rows that sampling passed over may be worse than those that it met.
        let harmful = screen::harmful_exposure(problem) / 4.0;
        let anchor_of = |row: usize| {
            let record = record_of(row);
            shift::largest_in(record)?;
            let key = heads.key_of(row, record[record::ARGMAX].to_bits() as usize)?;
            let harmful = harmful * temperature.unwrap_or(record[record::TEMPERATURE]);
            Some(Anchor { q: q_of(row), key, harmful })
        };

        let of_head = |head| {
            Centres::find(all_k, head_dim, &Vec::from_iter(heads.rows(head).filter_map(anchor_of)))
        };
        let centres: Vec<_> = (0..heads.count()).into_par_iter().map(of_head).collect();
        let most = centres.iter().map(|centres| centres.points.len()).max().unwrap_or(1);
        if most == 1 {
            return Ok(None);
        }

        let (sinks, may_shift) = (sinks(request, measure), may_shift(request, measure));
        let of_row = |row: usize| {
            let temperature = record_of(row)[record::TEMPERATURE];
            let head = heads.of_row(row);
            let mut own = Row { temperature, shift: Shift::default(), main_centre: None, head };
            let (Some(anchor), true) = (anchor_of(row), may_shift) else { return own };
            let key = key_of(anchor.key);
            let centre = centres[head.expect("it has an anchor")].nearest(key);
            let sink = sinks[row / problem.queries % problem.heads];
            let largest = f64::from(record_of(row)[record::M]);
            let size = f64::from(exposure(anchor.q, key)) * problem.scale().abs() + largest.abs();
            if centre > 0 {
                own.shift =
                    Shift::new(largest, 32.0 * f64::from(f32::EPSILON) * size, temperature, sink);
                let lead = largest / f64::from(temperature) - f64::from(sink);
                own.main_centre = (lead > NEGLIGIBLE_SINK).then_some(centre);
            }
            own
        };
        let rows: Vec<_> = (0..problem.rows()).into_par_iter().map(of_row).collect();

        let features = head_dim + most.next_multiple_of(4);
        let wide_q = with_features("q", &q, features, |row, q, added| {
            let shift = rows[row].shift.amount / problem.scale();
            let points = heads.of_row(row).into_iter().flat_map(|head| &centres[head].points);
            for (to, centre) in added.iter_mut().zip(points) {
                // It meets a 0 in the keys of other centres, so it must stay finite.
                *to = ((exact_dot(q, centre) - shift) as f32).clamp(f32::MIN, f32::MAX);
            }
        })?;
        let wide_k = with_features("k", &keys.k, features, |index, key, added| {
            let Some(centres) = heads.of_key(index).map(|head| &centres[head]) else { return };
            let nearest = centres.nearest(key);
            key.iter_mut().zip(&centres.points[nearest]).for_each(|(x, centre)| *x -= centre);
            added[nearest] = 1.0;
        })?;
        drop(heads);
        drop(on_own_keys);
        Ok(Some(Self { q: wide_q, keys: keys.with_k(wide_k), features, centres, rows }))
    }
}

/// None if the caller forced a kernel that cannot run what centring asks of it.
pub fn unless_kernel_refuses<T>(started: Result<T>) -> Result<Option<T>> {
    match started {
        Err(Error::Argument { name: "kernel", .. }) => Ok(None),
        started => started.map(Some),
    }
}

/// Each row's record, for its largest logit and that key. Both may be a little off.
fn start_survey(backend: &dyn Execute, request: &Request<'_>) -> Result<Pending<Vec<f32>>> {
    let problem = Problem {
        options: request.problem.options.clone().stats(Stats::ARGMAX),
        value_dim: 0,
        kv_dtypes: [request.problem.kv_dtypes[0]; 2],
        backward: None,
        has_f32_operand: false,
        ..request.problem.clone()
    };
    let work = problem.rows() as f64 * problem.held_keys.len() as f64 * problem.head_dim as f64;
    let backend = if work <= SMALL_SURVEY { Cpu.executor(Private) } else { backend };
    backend.partial(&Request { problem, inputs: request.inputs.map(Tensor::view).for_weights() })
}

/// Of each head. The search for temperatures leaves them out.
fn sinks(request: &Request<'_>, measure: Option<&CheckedMeasure>) -> Vec<f32> {
    let Request { problem, inputs: Inputs { sink, .. } } = request;
    match (measure, sink) {
        (Some(CheckedMeasure::Temperatures(_)), _) => vec![f32::NEG_INFINITY; problem.heads],
        (_, Some(sink)) => sink.to_f32().into_iter().collect(),
        (_, None) => vec![problem.options.sink(); problem.heads],
    }
}

/// A softcap needs the true logits, and so do most score functions. So do two settings of which one
/// has a sink, since they would need a shift each.
fn may_shift(request: &Request<'_>, measure: Option<&CheckedMeasure>) -> bool {
    let own = &request.problem.options;
    let allows = |options: &Attention| {
        options.softcap.is_none() && options.score_function.iter().all(|x| x.passes_shifts_on)
    };
    let Some(CheckedMeasure::Variation(other)) = measure else { return allows(own) };
    let settings = [own, &other.options];
    request.inputs.sink.is_none() && settings.iter().all(|x| allows(x) && !x.softmax_1)
}

/// The same problem in f32, with this many features in `q` and `k`.
fn widened(problem: &Problem, head_dim: usize) -> Problem {
    let options = problem.options.clone().scale(problem.scale() as f32);
    let mut wide = Problem {
        options,
        dtype: DType::F32,
        kv_dtypes: [DType::F32; 2],
        head_dim,
        has_f32_operand: false,
        ..problem.clone()
    };
    for (name, layout) in wide.backward.iter_mut().flat_map(|backward| &mut backward.gradients) {
        let mut shape = layout.shape().to_vec();
        if let ("d_q" | "d_k", Some(features)) = (*name, shape.last_mut()) {
            *features = head_dim;
        }
        *layout = Layout::new(DType::F32, &shape);
    }
    wide
}

fn row_major(tensor: &Tensor<'_>) -> ArrayD<f32> {
    let values = tensor.to_f32();
    if values.is_standard_layout() { values } else { values.as_standard_layout().into_owned() }
}

/// A copy with longer rows. `fill` gets each one's index, its old features and its new zeros.
fn with_features(
    name: &str,
    array: &ArrayD<f32>,
    features: usize,
    fill: impl Fn(usize, &mut [f32], &mut [f32]) + Sync,
) -> Result<ArrayD<f32>> {
    let (&old, outer) = array.shape().split_last().expect("a feature axis");
    let mut values = try_filled(name, array.len() / old * features, 0.0)?;
    let rows =
        values.par_chunks_mut(features).zip(array.as_slice().expect("row-major").par_chunks(old));
    rows.enumerate().for_each(|(index, (to, from))| {
        let (own, added) = to.split_at_mut(old);
        own.copy_from_slice(from);
        fill(index, own, added);
    });
    let shape = [outer, &[features]].concat();
    Ok(ArrayD::from_shape_vec(shape, values).expect("sized from the shape"))
}
