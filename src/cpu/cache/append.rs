//! Writes a part's keys and values to their slots.

use super::Cache;
use super::newcomers::Newcomers;
use crate::cpu::tiling::Call;
use rayon::prelude::*;

/// Tokens are encoded on all threads, and then copied to their pages, this many words at a time.
const STAGED_WORDS: usize = 1 << 18;
/// Fewer words than this are not worth another thread.
const FEWEST_WORDS_IN_A_TASK: usize = 1 << 13;

impl Cache {
    /// The sequences have pages for them.
    pub(super) fn append(&mut self, call: &Call<'_>, all: &[Newcomers<'_>]) {
        let [key_words, value_words] = self.pool.format.words;
        let token_words = self.config.kv_heads * (key_words + value_words);
        let tokens = all.iter().flat_map(|own| (0..own.tokens).map(move |token| (own, token)));
        let mut staged = Vec::new();
        for tokens in Vec::from_iter(tokens).chunks(STAGED_WORDS.div_ceil(token_words)) {
            staged.resize(tokens.len() * token_words, 0);
            let tasks = staged.par_chunks_mut(token_words).zip(tokens);
            tasks.with_min_len(FEWEST_WORDS_IN_A_TASK.div_ceil(token_words)).for_each(
                |(words, &(own, token))| self.encode(call, own, own.rows.start + token, words),
            );
            for (words, &(own, token)) in staged.chunks(token_words).zip(tokens) {
                let slot = self.slot_of(own.sequence, own.extent.held() + token);
                for (head, rows) in words.chunks(key_words + value_words).enumerate() {
                    self.pool.write(head, slot, rows.split_at(key_words).into());
                }
            }
        }
    }

    /// Fills `to` with a token's key row and value row for each head.
    fn encode(&self, call: &Call<'_>, own: &Newcomers<'_>, row: usize, to: &mut [u32]) {
        let (format, angles) = (self.pool.format, self.rotation.angles(own.rotary_position(row)));
        let [k, v] = [&call.inputs.k, &call.inputs.v]
            .map(|tensor| call.view(tensor, own.batch).expect("the chunk has tokens"));
        let [mut key, mut value] = format.features.map(|features| vec![0.0; features]);
        for (head, rows) in to.chunks_mut(format.words[0] + format.words[1]).enumerate() {
            k.read(head, row, 0, &mut key);
            v.read(head, row, 0, &mut value);
            self.rotation.rotate(&mut key, &angles, self.config.key_shrinking());
            format.mix_key(&mut key);
            let (key_row, value_row) = rows.split_at_mut(format.words[0]);
            format.encode([&key, &value], [key_row, value_row]);
            format.set_history(key_row, own.place(row), 0.0);
        }
    }
}
