//! The sized shuffle: blocks of consecutive rows are permuted, then each window of them is.

use super::{Permutation, hash};

const BLOCKS_PER_WINDOW: u64 = 32;

#[derive(Clone, Copy)]
pub struct Windows {
    size: u64,
    block: u64,
}

impl Windows {
    /// Windows of about `size` rows.
    pub fn new(size: u64) -> Self {
        let block = size.div_ceil(BLOCKS_PER_WINDOW);
        Self { size: size / block * block, block }
    }

    pub fn size(self) -> u64 {
        self.size
    }

    pub fn block(self) -> u64 {
        self.block
    }

    /// The order within the `number`-th window, which has `length` rows.
    pub fn within(key: u64, number: u64, length: u64) -> Permutation {
        Permutation::new(length, hash::mix(key, number))
    }

    /// Replaces each position by the row that lands there. An endless input keeps its blocks in order.
    pub fn apply(self, key: u64, length: Option<u64>, positions: &mut [u64]) {
        let mut rest = &mut *positions;
        while let Some(&position) = rest.first() {
            let number = position / self.size;
            let first = number * self.size;
            let size = length.map_or(self.size, |length| self.size.min(length - first));
            let count = rest.iter().take_while(|position| position.wrapping_sub(first) < size).count();
            let (window, after) = rest.split_at_mut(count);
            window.iter_mut().for_each(|position| *position -= first);
            Self::within(key, number, size).apply(window);
            window.iter_mut().for_each(|position| *position += first);
            rest = after;
        }
        if let Some(length) = length {
            self.permute_blocks(hash::scramble(key), length, positions);
        }
    }

    /// A row of each block in the `number`-th window.
    pub fn blocks_of(self, key: u64, length: u64, number: u64) -> Vec<u64> {
        let (first, end) =
            (number.saturating_mul(self.size), length.min((number + 1).saturating_mul(self.size)));
        let mut rows: Vec<_> =
            (first..end).step_by(self.block as usize).chain((first < end).then(|| end - 1)).collect();
        self.permute_blocks(hash::scramble(key), length, &mut rows);
        rows
    }

    fn permute_blocks(self, key: u64, length: u64, positions: &mut [u64]) {
        // The short block at the end goes in between two full ones, anywhere.
        let (full_blocks, short) = (length / self.block, length % self.block);
        let short_starts = hash::below(hash::scramble(key), full_blocks + 1) * self.block;
        let among_full = |position: u64| match position.checked_sub(short_starts) {
            Some(offset) if offset < short => Err(offset),
            Some(_) => Ok(position - short),
            None => Ok(position),
        };
        let mut blocks: Vec<_> = positions.iter().map(|&p| among_full(p).unwrap_or(0) / self.block).collect();
        let before = blocks.clone();
        Permutation::new(full_blocks, key).apply(&mut blocks);
        for ((position, old), new) in positions.iter_mut().zip(before).zip(blocks) {
            *position = match among_full(*position) {
                Ok(at) => at - old * self.block + new * self.block,
                Err(offset) => full_blocks * self.block + offset,
            };
        }
    }
}
