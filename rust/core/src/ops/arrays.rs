//! `from_tensor_slices` and `from_tensors`: rows that are already in memory.

use std::ffi::OsStr;
use std::fs::{DirEntry, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path};
use std::sync::{Arc, OnceLock};

use crate::Result;
use crate::data::{
    Cell, Column, DType, Nest, Owner, Placement, Rows, Schema, Shape, Spec, Writer, stack, strings,
};
use crate::exec::{self, Pool};
use crate::order::{Keys, hash};
use crate::plan::{Dataset, Effort, Indexed, Length, Node, Op, Options, Site, Traits};

/// One array of the user's, laid out as a cell.
pub struct ArrayLeaf {
    pub dtype: DType,
    pub shape: Shape,
    pub memory: Owner,
}

impl ArrayLeaf {
    /// The array as one cell. Numbers are borrowed.
    fn whole(&self) -> Result<Column> {
        if !self.dtype.is_string() {
            return Ok(Column::view(self.memory.clone(), self.dtype, &self.shape, 1));
        }
        let mut writer = Writer::new(self.dtype, self.shape.len(), 1, Placement::Packed);
        writer.push_cell(Cell { shape: &self.shape, bytes: self.memory.bytes() })?;
        Ok(writer.finish())
    }
}

pub fn from_tensors(nest: Nest, leaves: &[ArrayLeaf], options: Options) -> Result<Dataset> {
    let columns = leaves.iter().map(ArrayLeaf::whole).collect::<Result<_>>()?;
    let specs = leaves.iter().map(|leaf| Spec::fixed(leaf.dtype, &leaf.shape)).collect();
    Arrays::dataset("from_tensors", 1, Schema::new(nest, specs), columns, options)
}

pub fn from_tensor_slices(nest: Nest, leaves: &[ArrayLeaf], options: Options) -> Result<Dataset> {
    let whole: Vec<_> = leaves.iter().map(ArrayLeaf::whole).collect::<Result<_>>()?;
    let len = stack::leading_length(&nest, &whole, 0)
        .map_err(|error| error!(Value, "from_tensor_slices: {error}"))?;
    let slices = |(leaf, whole): (&ArrayLeaf, Column)| match leaf.dtype.is_string() {
        true => stack::unstack(&whole, 0..1),
        false => Column::view(leaf.memory.clone(), leaf.dtype, &leaf.shape[1..], len),
    };
    let specs = leaves.iter().map(|leaf| Spec::fixed(leaf.dtype, &leaf.shape[1..])).collect();
    let columns = leaves.iter().zip(whole).map(slices).collect();
    Arrays::dataset("from_tensor_slices", len, Schema::new(nest, specs), columns, options)
}

struct Arrays {
    kind: &'static str,
    schema: Schema,
    rows: Arc<Rows>,
    /// The arrays must not change while in use, so they are hashed once.
    digest: OnceLock<Vec<u64>>,
}

impl Arrays {
    fn dataset(
        kind: &'static str,
        len: usize,
        schema: Schema,
        columns: Vec<Column>,
        options: Options,
    ) -> Result<Dataset> {
        let rows = Arc::new(Rows::new(len, schema.nest.clone(), columns));
        Node::new(Self { kind, schema, rows, digest: OnceLock::new() }, vec![], options)
    }

    fn hash_values(&self, pool: &Pool) -> Result<Vec<u64>> {
        const PIECE: usize = 1 << 20;
        let mut hashes = Vec::new();
        for column in self.rows.columns() {
            match column.contiguous().filter(|_| !column.dtype().is_string()) {
                Some(bytes) => {
                    for stretch in bytes.chunks(256 * PIECE) {
                        exec::check()?;
                        hashes.extend(
                            pool.map(stretch.chunks(PIECE).collect(), |piece| hash::of_bytes(0, piece)),
                        );
                    }
                }
                None => hashes.push(
                    (0..column.len()).fold(0, |seed, row| hash::of_bytes(seed, column.cell(row).bytes)),
                ),
            }
        }
        Ok(hashes)
    }

    /// The sizes and times of the files that string elements name.
    fn hash_files(&self, pool: &Pool, cache_directory: &Path) -> Result<Vec<u64>> {
        let columns = self.rows.columns().iter().filter(|column| column.dtype().is_string());
        let mut names =
            columns.flat_map(|column| (0..column.len()).flat_map(|row| strings::items(column.cell(row))));
        let mut hashes = Vec::new();
        loop {
            exec::check()?;
            let stretch: Vec<_> = names.by_ref().take(4096).collect();
            if stretch.is_empty() {
                return Ok(hashes);
            }
            let stamp_all = |names: &[&[u8]]| {
                names.iter().fold(0, |sum, name| hash::mix(sum, file_stamp(name, cache_directory)))
            };
            hashes.extend(pool.map(stretch.chunks(256).collect(), stamp_all));
        }
    }
}

/// 0 unless `name` is the path of a file, or of a folder, which counts by the files directly in it.
fn file_stamp(name: &[u8], cache_directory: &Path) -> u64 {
    const LONGEST_PATH: usize = 4096;
    let (path, plausible) =
        (Path::new(OsStr::from_bytes(name)), name.len() < LONGEST_PATH && !name.contains(&b'\n'));
    let stamp =
        |file: Metadata| hash::mix(hash::mix(file.len(), file.mtime() as u64), file.mtime_nsec() as u64);
    // Text is full of words like "data" and "/tmp", whose folders have nothing to do with it.
    let deliberate = || {
        path.components().filter(|part| matches!(part, Component::Normal(_))).count() >= 2
            && std::path::absolute(path).is_ok_and(|path| !cache_directory.starts_with(path))
    };
    match plausible.then(|| path.metadata().ok()).flatten() {
        Some(file) if file.is_file() => stamp(file),
        Some(folder) if folder.is_dir() && deliberate() => {
            let stamp_entry = |entry: DirEntry| {
                let file = entry.path().metadata().ok().filter(Metadata::is_file)?;
                Some(hash::of_bytes(stamp(file), entry.file_name().as_bytes()))
            };
            path.read_dir().into_iter().flatten().flatten().filter_map(stamp_entry).fold(1, u64::wrapping_add)
        }
        _ => 0,
    }
}

impl Op for Arrays {
    fn kind(&self) -> &'static str {
        self.kind
    }

    fn traits(&self) -> Traits {
        Traits::default()
    }

    fn arguments(&self) -> String {
        format!("{} rows", self.rows.len())
    }

    fn contents(&self, cache_directory: &Path) -> Result<String> {
        let pool = Pool::default_pool()?;
        let values = self.digest.get().cloned().map_or_else(|| self.hash_values(&pool), Ok)?;
        let _ = self.digest.set(values.clone());
        let facts = serde_json::to_vec(&(&self.schema, values, self.hash_files(&pool, cache_directory)?));
        Ok(hash::digest(&facts.expect("it is plain data")))
    }

    fn length(&self, _node: &Node, _effort: Effort) -> Result<Length> {
        Ok(Length::Finite(self.rows.len() as u64))
    }

    fn schema(&self, _node: &Node, _effort: Effort) -> Result<Option<Schema>> {
        Ok(Some(self.schema.clone()))
    }

    fn indexed(&self, _site: &Site) -> Result<Arc<dyn Indexed>> {
        Ok(self.rows.clone())
    }
}

impl Indexed for Rows {
    fn gather(&self, keys: Keys) -> Result<Rows> {
        Ok(self.pick(keys.positions))
    }
}
