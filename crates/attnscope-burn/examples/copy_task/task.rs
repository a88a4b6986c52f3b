//! The task: at each position of a random sequence, name the token three places back.

use burn::prelude::*;
use fastrand::Rng;

pub const VOCABULARY: usize = 32;
pub const LENGTH: usize = 16;
pub const DISTANCE: usize = 3;
const SEQUENCES: usize = 16;
/// How many positions of a batch have an answer: the first `DISTANCE` of a sequence have none.
pub const ANSWERS: usize = SEQUENCES * (LENGTH - DISTANCE);

pub struct Batch {
    sequences: Vec<[i32; LENGTH]>,
}

impl Batch {
    /// There are 2^80 sequences, so in practice none comes twice.
    pub fn random(rng: &mut Rng) -> Self {
        let mut sequence = || std::array::from_fn(|_| rng.i32(0..VOCABULARY as i32));
        Self { sequences: (0..SEQUENCES).map(|_| sequence()).collect() }
    }

    /// `[SEQUENCES, LENGTH]`
    pub fn tokens(&self, device: &Device) -> Tensor<2, Int> {
        Tensor::from_data(TensorData::new(self.sequences.concat(), [SEQUENCES, LENGTH]), device)
    }

    /// `[ANSWERS]`
    pub fn targets(&self, device: &Device) -> Tensor<1, Int> {
        Tensor::from_data(TensorData::new(self.answers().collect(), [ANSWERS]), device)
    }

    /// How many answers have a logit above all the others of their row, so a tie or a NaN is wrong.
    pub fn count_right(&self, logits: &[f32]) -> usize {
        let is_right = |&(answer, row): &(i32, &[f32])| {
            row.iter().filter(|&&other| other < row[answer as usize]).count() == VOCABULARY - 1
        };
        self.answers().zip(logits.chunks(VOCABULARY)).filter(is_right).count()
    }

    fn answers(&self) -> impl Iterator<Item = i32> {
        self.sequences.iter().flat_map(|sequence| &sequence[..LENGTH - DISTANCE]).copied()
    }
}

/// From `[SEQUENCES, LENGTH, VOCABULARY]` to a row for each answer.
pub fn answer_rows(logits: Tensor<3>) -> Tensor<2> {
    logits.slice(s![.., DISTANCE.., ..]).reshape([ANSWERS, VOCABULARY])
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The answer rows of a model that names the token `distance` places back.
    fn copier(batch: &Batch, distance: usize) -> Vec<f32> {
        let mut logits = vec![0f32; SEQUENCES * LENGTH * VOCABULARY];
        for (index, sequence) in batch.sequences.iter().enumerate() {
            for position in distance..LENGTH {
                let token = sequence[position - distance] as usize;
                logits[(index * LENGTH + position) * VOCABULARY + token] = 1.0;
            }
        }
        let data = TensorData::new(logits, [SEQUENCES, LENGTH, VOCABULARY]);
        answer_rows(Tensor::from_data(data, &Device::flex())).try_into_vec_as().unwrap()
    }

    #[test]
    fn only_the_token_three_places_back_is_right() {
        let counting = |first| std::array::from_fn(|position| first + position as i32);
        let batch = Batch { sequences: (0..16).map(counting).collect() };
        let right = [0, 2, 3, 4].map(|distance| batch.count_right(&copier(&batch, distance)));
        assert_eq!(right, [0, 0, 16 * 13, 0]);
    }

    #[test]
    fn ties_and_nans_are_wrong() {
        let batch = Batch::random(&mut Rng::with_seed(0));
        let mut logits = copier(&batch, 3);
        logits[..VOCABULARY].fill(1.0);
        logits[VOCABULARY] = f32::NAN;
        assert_eq!(batch.count_right(&logits), ANSWERS - 2);
    }

    #[test]
    fn the_seed_chooses_the_batch() {
        let sequences = |seed| Batch::random(&mut Rng::with_seed(seed)).sequences;
        assert_eq!(sequences(1), sequences(1));
        assert_ne!(sequences(1), sequences(2));
    }
}
