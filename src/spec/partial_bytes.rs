//! A partial result as bytes, for another process.

use super::Partial;
use crate::error::{Error, Result};
use bytemuck::{cast_slice, pod_collect_to_vec};
use std::hash::{DefaultHasher, Hash, Hasher};

/// With the format's version. A fingerprint of the call and two counts follow, and then the ranges of
/// keys, the shifts and the records.
const START: &[u8; 20] = b"attnscope.partial 1\n";

impl Partial {
    /// For another process that runs the same build on the same kind of machine, and has a part of the
    /// same call. These bytes are a message, and later versions need not read them.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut words = vec![self.fingerprint(), self.keys.len() as u64, self.shifts.len() as u64];
        words.extend(self.keys.iter().flat_map(|keys| [keys.start as u64, keys.end as u64]));
        [START, cast_slice(&words), cast_slice(&self.shifts), cast_slice(&self.records)].concat()
    }

    /// Another part of this one's call, from its [bytes](Self::to_bytes).
    ///
    /// ```
    /// use attnscope::{Attention, Cpu, Inputs, finish, ndarray::array};
    ///
    /// let (q, k) = (array![[1.0f32]], array![[0.0f32]]);
    /// let part = |key, v: f32| Attention::new().partial(&Cpu, &Inputs::new(&q, &k, array![[v]]), key, 2);
    /// let (own, message) = (part(0, 1.0)?, part(1, 3.0)?.to_bytes());
    /// let other = own.other_from_bytes(&message)?;
    /// assert_eq!(finish(&Cpu, &[own, other])?.out::<f32>()?[[0, 0]], 2.0);
    /// # Ok::<(), attnscope::Error>(())
    /// ```
    pub fn other_from_bytes(&self, bytes: &[u8]) -> Result<Self> {
        let damaged =
            || Error::argument("bytes", "other or damaged data", "those of `Partial::to_bytes`");
        let mut rest = bytes.strip_prefix(START).ok_or_else(damaged)?;
        let mut take = |words: u64| {
            let len = usize::try_from(words.saturating_mul(8)).ok();
            len.and_then(|len| rest.split_off(..len)).ok_or_else(damaged)
        };
        let [fingerprint, ranges, shifts]: [u64; 3] = bytemuck::pod_read_unaligned(take(3)?);
        if fingerprint != self.fingerprint() {
            let found = "a part with other options, shapes, `sink` or `total_keys`";
            return Err(Error::argument("bytes", found, "a part of the same call"));
        }
        let keys: Vec<[u64; 2]> = pod_collect_to_vec(take(ranges.saturating_mul(2))?);
        let shifts: Vec<f64> = pod_collect_to_vec(take(shifts)?);
        let fits = rest.len() == size_of_val(&self.records[..])
            && [0, self.problem.rows()].contains(&shifts.len())
            && keys.iter().all(|&[start, end]| start < end && end <= self.problem.keys as u64);
        if !fits {
            return Err(damaged());
        }
        Ok(Self {
            problem: self.problem.clone(),
            sink: self.sink.clone(),
            records: pod_collect_to_vec(rest),
            shifts,
            keys: keys.into_iter().map(|[start, end]| start as usize..end as usize).collect(),
        })
    }

    fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        format!("{:?}", (env!("CARGO_PKG_VERSION"), &self.problem, &self.sink)).hash(&mut hasher);
        hasher.finish()
    }
}
