//! A keyed bijection of `0..length`, in constant memory.
//!
//! Long ranges go through a Feistel network on a grid just large enough to hold them. The few results
//! that fall outside go through it again. Short ranges, where such a network is visibly uneven, get a table.

use multiversion::multiversion;

use super::hash;

const TABLE_UP_TO: u64 = 64;
const MOST_ROUNDS: usize = 8;
const LANES: usize = 64;

pub enum Permutation {
    Table([u8; TABLE_UP_TO as usize]),
    Network(Network),
}

pub struct Network {
    length: u64,
    /// The grid has `rows` by `1 << column_bits` cells.
    rows: u32,
    column_bits: u32,
    /// Each round changes the row by the column, then the column by the row.
    keys: [[u32; 2]; MOST_ROUNDS],
    rounds: usize,
}

impl Permutation {
    /// `length` is below 2^63.
    pub fn new(length: u64, key: u64) -> Self {
        let key = hash::mix(key, length);
        if length <= TABLE_UP_TO {
            let mut table = std::array::from_fn(|position| position as u8);
            for last in 1..length {
                table.swap(
                    last as usize,
                    hash::below(hash::scramble(key.wrapping_add(last)), last + 1) as usize,
                );
            }
            return Self::Table(table);
        }
        let column_bits = (u64::BITS - (length - 1).leading_zeros()).div_ceil(2);
        let keys = std::array::from_fn(|round| {
            let bits = hash::scramble(key.wrapping_add(round as u64));
            [bits as u32, (bits >> 32) as u32]
        });
        // A narrow grid has few values to hash, and needs more rounds to hide that.
        let rounds = if length < 1 << 14 { MOST_ROUNDS } else { 3 };
        Self::Network(Network {
            length,
            rows: length.div_ceil(1 << column_bits) as u32,
            column_bits,
            keys,
            rounds,
        })
    }

    pub fn get(&self, position: u64) -> u64 {
        match self {
            Self::Table(table) => table[position as usize].into(),
            Self::Network(network) => network.walk(network.step(position)),
        }
    }

    /// Replaces each position by its image.
    pub fn apply(&self, positions: &mut [u64]) {
        match self {
            Self::Network(network) if positions.len() >= 8 => apply_network(network, positions),
            _ => positions.iter_mut().for_each(|position| *position = self.get(*position)),
        }
    }
}

#[inline(always)]
fn noise(value: u32, key: u32) -> u32 {
    let x = (value ^ key).wrapping_mul(0x7FEB_352D);
    let x = (x ^ (x >> 15)).wrapping_mul(0x846C_A68B);
    x ^ (x >> 16)
}

impl Network {
    #[inline(always)]
    fn split(&self, position: u64) -> (u32, u32) {
        ((position >> self.column_bits) as u32, (position & ((1 << self.column_bits) - 1)) as u32)
    }

    #[inline(always)]
    fn join(&self, (row, column): (u32, u32)) -> u64 {
        u64::from(row) << self.column_bits | u64::from(column)
    }

    #[inline(always)]
    fn round(&self, (row, column): (u32, u32), keys: [u32; 2]) -> (u32, u32) {
        let shift = ((u64::from(noise(column, keys[0])) * u64::from(self.rows)) >> 32) as u32;
        let row = (row + shift).min((row + shift).wrapping_sub(self.rows));
        (row, column ^ (noise(row, keys[1]) >> (32 - self.column_bits)))
    }

    fn step(&self, position: u64) -> u64 {
        self.join(
            self.keys[..self.rounds].iter().fold(self.split(position), |cell, keys| self.round(cell, *keys)),
        )
    }

    #[inline]
    fn walk(&self, mut position: u64) -> u64 {
        while position >= self.length {
            position = self.step(position);
        }
        position
    }
}

#[multiversion(targets("x86_64+avx512f+avx512vl+avx512dq", "x86_64+avx2"))]
fn apply_network(network: &Network, positions: &mut [u64]) {
    for block in positions.chunks_mut(LANES) {
        let (mut rows, mut columns) = ([0; LANES], [0; LANES]);
        for (lane, position) in block.iter().enumerate() {
            (rows[lane], columns[lane]) = network.split(*position);
        }
        for keys in &network.keys[..network.rounds] {
            for lane in 0..LANES {
                (rows[lane], columns[lane]) = network.round((rows[lane], columns[lane]), *keys);
            }
        }
        let mut strayed = false;
        for (lane, position) in block.iter_mut().enumerate() {
            *position = network.join((rows[lane], columns[lane]));
            strayed |= *position >= network.length;
        }
        if strayed {
            block.iter_mut().for_each(|position| *position = network.walk(*position));
        }
    }
}
