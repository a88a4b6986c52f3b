//! Which pairs dropout keeps, straight from the definition.

use crate::spec::Dropout;

/// What multiplies a pair's weight on its way to `out`. `indices` are `b`, `h`, `i` and `j`.
pub fn gain(dropout: &Dropout, indices: [i32; 4]) -> f64 {
    let [b, h, i, j] = indices.map(i32::cast_unsigned);
    let [low, high] = threefry(threefry(dropout.seed_words(), [b, h]), [i, j / 4]);
    let bits = (u64::from(high) << 32 | u64::from(low)) >> (j % 4 * 16) & 0xffff;
    if bits < dropout.threshold().into() { 0.0 } else { dropout.gain() }
}

/// Threefry-2x32 with 13 rounds (Salmon et al., 2011).
fn threefry(key: [u32; 2], counter: [u32; 2]) -> [u32; 2] {
    let words = [key[0], key[1], key[0] ^ key[1] ^ 0x1bd1_1bda];
    let [mut x, mut y] = counter;
    for round in 0..13 {
        if round % 4 == 0 {
            let turn = round / 4;
            x = x.wrapping_add(words[turn % 3]);
            y = y.wrapping_add(words[(turn + 1) % 3]).wrapping_add(turn as u32);
        }
        x = x.wrapping_add(y);
        y = y.rotate_left([13, 15, 26, 6, 17, 29, 16, 24][round % 8]) ^ x;
    }
    [x, y]
}

/// The answers are those that Random123 publishes.
#[test]
fn threefry_gives_the_known_answers() {
    assert_eq!(threefry([0; 2], [0; 2]), [0x9d1c_5ec6, 0x8bd5_0731]);
    assert_eq!(threefry([!0; 2], [!0; 2]), [0xfd36_d048, 0x2d17_272c]);
    let (key, counter) = ([0x1319_8a2e, 0x0370_7344], [0x243f_6a88, 0x85a3_08d3]);
    assert_eq!(threefry(key, counter), [0xba3e_4725, 0xf27d_669e]);
}
