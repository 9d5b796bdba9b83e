//! Weighted mixing with random access.
//!
//! Draws come in blocks. Each block holds every input in proportion to its weight, with the rounding
//! carried into the next, in a random order. So how often an input was drawn before any block is
//! arithmetic, and the proportions never drift.

use super::{Permutation, hash};

const BLOCK: u64 = 256;

pub struct Mixture {
    /// For each input, the share that it takes of the draws that those before it left, out of 2^64.
    shares: Vec<u128>,
    key: u64,
    block: Option<u64>,
    draws: Vec<(u32, u64)>,
}

impl Mixture {
    /// At least one weight is positive.
    pub fn new(weights: &[f64], key: u64) -> Self {
        let (mut shares, mut rest) = (vec![0; weights.len()], 0.0);
        for (share, weight) in shares.iter_mut().zip(weights).rev() {
            rest += weight;
            *share = if *weight > 0.0 { (weight / rest * 2f64.powi(64)) as u128 } else { 0 };
        }
        Self { shares, key, block: None, draws: Vec::new() }
    }

    /// How often each input is drawn before a block.
    fn counts(&self, block: u64) -> impl Iterator<Item = u64> {
        let mut left = block * BLOCK;
        self.shares.iter().enumerate().map(move |(input, share)| {
            let phase = u128::from(hash::mix(self.key, input as u64));
            let count = ((u128::from(left) * share + phase) >> 64) as u64;
            left -= count;
            count
        })
    }

    /// The input of a draw, and how often it was drawn before.
    #[inline]
    pub fn draw(&mut self, position: u64) -> (u32, u64) {
        if self.block != Some(position / BLOCK) {
            self.lay_out(position / BLOCK);
        }
        self.draws[(position % BLOCK) as usize]
    }

    fn lay_out(&mut self, block: u64) {
        let mut before: Vec<_> = self.counts(block).collect();
        let mut inputs = Vec::with_capacity(BLOCK as usize);
        for (input, after) in self.counts(block + 1).enumerate() {
            inputs.extend(std::iter::repeat_n(input as u32, (after - before[input]) as usize));
        }
        let mut order: Vec<_> = (0..BLOCK).collect();
        Permutation::new(BLOCK, hash::mix(!self.key, block)).apply(&mut order);
        self.draws.clear();
        self.draws.extend(order.into_iter().map(|slot| {
            let input = inputs[slot as usize];
            before[input as usize] += 1;
            (input, before[input as usize] - 1)
        }));
        self.block = Some(block);
    }
}
