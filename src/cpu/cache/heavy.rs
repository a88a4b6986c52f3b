//! Eviction by attention: each KV head keeps the older tokens that have drawn the most weight.

use super::Cache;
use super::newcomers::Newcomers;
use crate::cpu::memory::Table;

impl Cache {
    /// A key's place in its stream, and the weight that it has drawn.
    pub(super) fn history(&self, sequence: usize, head: usize, key: usize) -> (u64, f32) {
        let [key_row, _] = self.pool.rows(head, self.slot_of(sequence, key));
        self.pool.format.history(key_row).expect("a cache with heavy keys")
    }

    /// Adds a step's `key_mass`, which has a column for every key, to the histories. Then it moves
    /// the heaviest of the tokens that are about to leave the window into fixed slots.
    pub(super) fn keep_heaviest(&mut self, all: &[Newcomers<'_>], key_mass: &Table, heads: usize) {
        let (columns, group) =
            (*key_mass.shape().last().expect("columns"), heads / self.config.kv_heads);
        for (index, own) in all.iter().enumerate().filter(|(_, own)| own.tokens > 0) {
            let leaving = own.extent.after(&self.config, own.tokens).evicted - own.extent.evicted;
            for head in 0..self.config.kv_heads {
                let masses = &key_mass.as_floats()[(index * heads + head * group) * columns..];
                for key in 0..own.keys() {
                    let drawn = (0..group).map(|head| f64::from(masses[head * columns + key]));
                    self.add_weight(own.sequence, head, key, drawn.sum::<f64>() as f32);
                }
                if leaving > 0 {
                    self.replace_lightest(own.sequence, head, leaving as usize);
                }
            }
        }
    }

    fn add_weight(&mut self, sequence: usize, head: usize, key: usize, drawn: f32) {
        let (format, slot) = (self.pool.format, self.slot_of(sequence, key));
        let [key_row, _] = self.pool.rows_mut(head, slot);
        let (place, weight) = format.history(key_row).expect("a cache with heavy keys");
        format.set_history(key_row, place, weight + drawn);
    }

    /// The `leaving` keys follow the fixed slots, and compete for them with the heavy ones.
    fn replace_lightest(&mut self, sequence: usize, head: usize, leaving: usize) {
        let (kept, fixed) = (self.config.kept(), self.config.fixed_slots());
        let rank = |key| {
            let (place, weight) = self.history(sequence, head, key);
            // No weight is negative, so their bits are in their order.
            (if weight.is_nan() { u32::MAX } else { weight.to_bits() }, place, key)
        };
        let mut ranked = Vec::from_iter((kept..fixed + leaving).map(rank));
        ranked.select_nth_unstable(leaving - 1);
        let (dropped, staying) = ranked.split_at(leaving);
        let [losers, winners] = [(dropped, true), (staying, false)].map(|(ranked, are_fixed)| {
            let keys = ranked.iter().map(|&(.., key)| key);
            let mut keys = Vec::from_iter(keys.filter(|&key| (key < fixed) == are_fixed));
            keys.sort_unstable();
            keys
        });
        for (winner, loser) in winners.into_iter().zip(losers) {
            let [from, to] = [winner, loser].map(|key| self.slot_of(sequence, key));
            self.pool.copy(head, from, to, 1);
        }
    }
}
