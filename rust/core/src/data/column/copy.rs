//! The gather loop: cells from wherever they are, into one buffer.

use std::ops::Range;
use std::ptr;

use multiversion::multiversion;

use super::Column;
use crate::os::prefetch;

const LINE: usize = 64;
/// How far ahead of the copy its source is requested, in bytes and at most in rows.
const AHEAD_BYTES: usize = 4096;
const AHEAD_ROWS: usize = 32;
/// Past this much of a cell, the processor's own prefetcher has caught on.
const PREFETCHED_BYTES: usize = 4096;
/// Cells of these sizes are copied a line at a time, between requests for a later cell's lines.
const WOVEN_FROM: usize = 2 * LINE;
const WOVEN_UP_TO: usize = 64 << 10;

impl Column {
    /// Copies the cells of `rows`, end to end, into `out`, which must be just large enough.
    pub fn copy_to(&self, rows: Range<usize>, out: &mut [u8]) {
        assert!(rows.end <= self.len() && out.len() == self.extents.total_size(rows.clone()));
        match self.extents.common_size() {
            Some(size) => self.copy_even(rows, size, out, size),
            None => {
                let mut rest = out;
                for row in rows {
                    let bytes = self.cell_in_sequence(row).bytes;
                    let (slot, after) = rest.split_at_mut(bytes.len());
                    slot.copy_from_slice(bytes);
                    rest = after;
                }
            }
        }
    }

    /// Copies cells that are all alike to every `step`-th byte of `out`.
    pub fn copy_spaced(&self, rows: Range<usize>, out: &mut [u8], step: usize) {
        let size = self.extents.common_size().expect("the cells are alike");
        assert!(rows.end <= self.len() && (rows.is_empty() || (rows.len() - 1) * step + size <= out.len()));
        self.copy_even(rows, size, out, step);
    }

    /// `cell`, for a caller that goes on to the following rows.
    #[inline]
    pub fn cell_in_sequence(&self, row: usize) -> super::Cell<'_> {
        let later = row + 4;
        if later < self.len() && self.addresses.slots.is_some() {
            request(self.addresses.of(later), self.extents.size(later));
        }
        self.cell(row)
    }

    /// The caller has checked `rows` and the length of `out`.
    fn copy_even(&self, rows: Range<usize>, size: usize, out: &mut [u8], step: usize) {
        match size {
            0 => {}
            _ if self.addresses.slots.is_none() && self.addresses.stride == size && step == size => {
                let from = self.addresses.of(rows.start) as *const u8;
                // SAFETY: the cells are adjacent, and `out` has room for them.
                unsafe { ptr::copy_nonoverlapping(from, out.as_mut_ptr(), rows.len() * size) }
            }
            // With a constant size, each copy is a single move.
            1 => self.copy_each(rows, 1, out, step),
            2 => self.copy_each(rows, 2, out, step),
            4 => self.copy_each(rows, 4, out, step),
            8 => self.copy_each(rows, 8, out, step),
            16 => self.copy_each(rows, 16, out, step),
            WOVEN_FROM..=WOVEN_UP_TO if self.addresses.slots.is_some() => {
                copy_woven(self, rows, size, out, step)
            }
            _ => self.copy_each(rows, size, out, step),
        }
    }

    #[inline(always)]
    fn copy_each(&self, rows: Range<usize>, size: usize, out: &mut [u8], step: usize) {
        let (base, stride) = (self.addresses.base, self.addresses.stride);
        let mut copy = |slot: usize, nth: usize| {
            let from = (base + stride * slot) as *const u8;
            // SAFETY: `slot` is that of one of our cells, and `out` has room for the nth.
            unsafe { ptr::copy_nonoverlapping(from, out.as_mut_ptr().add(nth * step), size) }
        };
        let Some((slots, first)) = &self.addresses.slots else {
            return rows.enumerate().for_each(|(nth, row)| copy(row, nth));
        };
        // Looking past `rows` warms the next batch, which matters where batches are small.
        let slots = &slots[first + rows.start..first + self.len()];
        let ahead = AHEAD_BYTES.div_ceil(size).min(AHEAD_ROWS);
        for (nth, &slot) in slots[..rows.len()].iter().enumerate() {
            if let Some(&later) = slots.get(nth + ahead) {
                request(base + stride * later as usize, size);
            }
            copy(slot as usize, nth);
        }
    }
}

/// Requesting a whole cell at once stalls on the processor's few slots for outstanding loads. One request
/// for each line copied keeps them just full. The caller has checked `rows` and the length of `out`.
#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
fn copy_woven(column: &Column, rows: Range<usize>, size: usize, out: &mut [u8], step: usize) {
    let (ahead, last) = (AHEAD_BYTES.div_ceil(size), column.len().saturating_sub(1));
    for (nth, row) in rows.enumerate() {
        let (from, to) = (column.cell(row).bytes, &mut out[nth * step..][..size]);
        let later = column.addresses.of(last.min(row + ahead));
        // An early touch of both ends gets the page walks out of the way.
        let distant = column.addresses.of(last.min(row + ahead + 4));
        [distant, distant + size - 1].into_iter().for_each(prefetch);
        for (line, (to, from)) in to.as_chunks_mut::<LINE>().0.iter_mut().zip(from.as_chunks().0).enumerate()
        {
            prefetch(later + line * LINE);
            *to = *from;
        }
        prefetch(later + size - LINE / 2);
        to[size - LINE..].copy_from_slice(&from[size - LINE..]);
    }
}

#[inline(always)]
fn request(address: usize, size: usize) {
    prefetch(address);
    if size > 16 {
        let end = address + size.min(PREFETCHED_BYTES);
        ((address / LINE + 1) * LINE..end).step_by(LINE).for_each(prefetch);
    }
}
