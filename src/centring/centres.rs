//! Finds the few points around which one head's keys lie.

/// Each centre adds a feature to the call.
const MOST_CENTRES: usize = 32;
/// Features are added four at a time, so up to here a key that is like no other is a centre for free.
const FREE_CENTRES: usize = 4;
/// Among how many anchors on each side a key's like is looked for.
const NEIGHBOURS: usize = 4;

/// The size of the terms of a dot product, which its rounding error follows.
pub fn exposure(q: &[f32], k: &[f32]) -> f32 {
    // Several sums, so that they are vectorised.
    let mut sums = [0.0; 8];
    let mut add = |q: &[f32], k: &[f32]| {
        sums.iter_mut().zip(q.iter().zip(k)).for_each(|(sum, (q, k))| *sum += (q * k).abs());
    };
    let len = q.len().min(k.len());
    let ((q, q_rest), (k, k_rest)) = (q[..len].as_chunks::<8>(), k[..len].as_chunks::<8>());
    q.iter().zip(k).for_each(|(q, k)| add(q, k));
    add(q_rest, k_rest);
    sums.iter().sum()
}

pub fn exact_dot(q: &[f32], k: &[f32]) -> f64 {
    q.iter().zip(k).map(|(&q, &k)| f64::from(q) * f64::from(k)).sum()
}

fn exposure_from(centre: &[f32], q: &[f32], k: &[f32]) -> f32 {
    q.iter().zip(k).zip(centre).map(|((q, k), centre)| (q * (k - centre)).abs()).sum()
}

/// Whether measuring one key from the other would take away most of its `exposure`.
pub fn share_an_offset(q: &[f32], key: &[f32], other: &[f32], exposure: f32) -> bool {
    exposure_from(other, q, key) < exposure / 4.0
}

/// A row, and the key with its largest logit.
pub struct Anchor<'a> {
    pub q: &'a [f32],
    pub key: usize,
    /// The exposure that is worth lowering.
    pub harmful: f32,
}

pub struct Centres {
    /// The first is the origin, which leaves a key as it is.
    pub points: Vec<Vec<f32>>,
    /// For each, the query that called for it, which tells the features that count.
    queries: Vec<Vec<f32>>,
}

impl Centres {
    /// Each centre is some row's anchor, and only anchors are compared, so a key that no row sees
    /// plays no part.
    pub fn find(keys: &[f32], head_dim: usize, anchors: &[Anchor<'_>]) -> Self {
        let origin = || vec![vec![0.0; head_dim]];
        let mut centres = Self { points: origin(), queries: origin() };
        let key_at = |index: usize| keys.get(index * head_dim..(index + 1) * head_dim);
        let mut anchored: Vec<_> = anchors.iter().map(|anchor| anchor.key).collect();
        anchored.sort_unstable();
        anchored.dedup();
        for (needs_company, most) in [(true, MOST_CENTRES), (false, FREE_CENTRES)] {
            for &Anchor { q, key: index, harmful } in anchors {
                if centres.points.len() >= most {
                    break;
                }
                let key = key_at(index).expect("the index of a key");
                let left = exposure_from(&centres.points[centres.nearest(key)], q, key);
                let at = anchored.partition_point(|&other| other < index);
                let around =
                    anchored[at.saturating_sub(NEIGHBOURS)..].iter().take(2 * NEIGHBOURS + 1);
                let mut others = around.copied().filter(|&other| other != index).filter_map(key_at);
                // A centre's products must be far from overflowing.
                if left > harmful
                    && exposure(key, key).is_finite()
                    && (!needs_company || others.any(|other| share_an_offset(q, key, other, left)))
                {
                    centres.points.push(key.to_vec());
                    centres.queries.push(q.to_vec());
                }
            }
        }
        centres
    }

    /// The centre that takes most of a key's exposure away. A key that none would halve, or that one
    /// would make much larger to other queries, stays at the origin. So does one that is not finite.
    pub fn nearest(&self, key: &[f32]) -> usize {
        let size: f32 = key.iter().map(|x| x.abs()).sum();
        let mut best = (0, 0.5);
        for (index, (point, q)) in self.points.iter().zip(&self.queries).enumerate().skip(1) {
            let left = exposure_from(point, q, key) / exposure(q, key);
            let distance = || key.iter().zip(point).map(|(x, y)| (x - y).abs()).sum::<f32>();
            if left < best.1 && distance() <= 2.0 * size {
                best = (index, left);
            }
        }
        best.0
    }
}
